"""Write a manifest and its arrays, and what makes a folder of them stand alone."""

import json
import shutil
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from snn_exporters.lava.processes import MODULE
from snn_exporters.lava.supervisor import SCRIPTS
from snn_exporters.lava.wiring import Entry
from snn_exporters.loihi.circuit import Population, Role
from snn_exporters.loihi.fixed import FixedNetwork

VECTORS = 4


def write_network(manifest: Entry, folder: Path, compress: bool = False) -> None:
    arrays: dict[str, np.ndarray] = {}

    def stored(array: np.ndarray) -> Entry:
        arrays[key := f"array{len(arrays)}"] = array
        return {"array": key}

    folder.mkdir(exist_ok=True)
    if source := manifest.get("processes"):
        (folder / MODULE).parent.mkdir(exist_ok=True)
        (folder / MODULE).write_text(source, encoding="utf-8")
        manifest = manifest | {"processes": MODULE}
    text = json.dumps(manifest, indent=1, default=stored, allow_nan=False)
    (folder / "manifest.json").write_text(text + "\n", encoding="utf-8")
    save: Any = np.savez_compressed if compress else np.savez
    save(folder / "parameters.npz", **arrays)


def interface(network: FixedNetwork) -> Entry:
    """How to make inputs for the network, and what its outputs mean."""
    graph = network.graph
    return {
        "input_shape": list(graph.sample_shape),
        "input_scale": network.input_scale,
        "input_limit": network.input_limit,
        "clips_input": network.clips_input,
        "input_levels": network.circuit.input_levels,
        "output_shape": list(graph[graph.output].shape),
        "output_scale": network.output_scale,
        "output_first_step": graph.latency,
        "readout": str(graph.readout),
    }


def write_kit(network: FixedNetwork, examples: np.ndarray, caveats: Sequence[str], folder: Path) -> None:
    """Vectors from the fixed-point engine, the script that checks them, and a README."""
    from snn_exporters.loihi.engine import Activity, FixedEngine

    examples = examples[:VECTORS]
    inputs = network.encode(examples).astype(np.int32)
    inputs = inputs.reshape(len(inputs), network.graph.steps if network.graph.temporal else 1, -1)

    def save(population: Population, activity: Activity) -> None:
        if population.name == network.circuit.output:
            outputs = activity.voltages if population.role is Role.READOUT else activity.spikes
            np.savez_compressed(
                folder / "vectors.npz", inputs=inputs, outputs=outputs.swapaxes(0, 1).astype(np.int32)
            )

    FixedEngine(network).run(examples, save)
    for script in ("run.py", "compat.py"):
        shutil.copyfile(SCRIPTS / script, folder / script)
    readme = (files(__package__) / "folder_readme.md").read_text(encoding="utf-8")
    (folder / "README.md").write_text(readme + "".join(f"- {line}\n" for line in caveats), encoding="utf-8")
