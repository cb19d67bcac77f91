"""The table that the demo ends with."""

from dataclasses import asdict
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from snn_deploy.api.demonstration import Demonstration
from snn_deploy.report.deployment import records_table
from snn_deploy.report.figures import joules


def demo_report(result: Demonstration, folder: Path) -> RenderableType:
    profile, few = result.profile, result.pytorch_on_few_samples
    lines = [
        "Agreement is with PyTorch. Fixed is Loihi's arithmetic, or that of C and Verilog. No chip was used.",
        f"Energy per image (45 nm estimate): {joules(profile.per_sample.energy_j)}; "
        f"without spikes, {joules(profile.non_spiking.energy_j)}.",
        f"The shifts add {profile.latency_steps} steps of latency and {profile.buffer_bits:,} buffer bits.",
        f"demo.nir, demo.onnx and report.html are in {folder}",
    ]
    if any(row.samples == few.samples for row in result.rows):
        lines.insert(
            0,
            f"Slow simulators run the first {few.samples} images; PyTorch scores {few.accuracy:.2%} there.",
        )
    title = f"TS + SEW network, T={profile.timesteps}, Fashion-MNIST"
    return Group(records_table(title, [asdict(row) for row in result.rows]), *map(Text, lines))
