"""The report of an export: flash, RAM and instructions, in all and by layer."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from snn_deploy.targets import Written
from snn_exporters.c import cortex_m4
from snn_exporters.c.counting import Instructions, counted
from snn_exporters.c.emit.network import NetworkCode

SHARED = "(shared)"
BYTES_A_LINE, INTERFACE_BYTES = 10, 600  # of Thumb-2 code; fitted to what GCC 12 gives
LAYERS_NAMED = 5


@dataclass(frozen=True)
class LayerCost:
    path: str
    flash_bytes: int
    ram_bytes: int
    instructions: int | None


def measured(code: NetworkCode, folder: Path, samples: np.ndarray) -> Written:
    """Tables and RAM are exact. Code is measured where the cross compiler is installed, else estimated."""
    symbols, counts, obstacle = estimated_symbols(code), None, None
    flash_measured = False
    with tempfile.TemporaryDirectory(prefix="snn-deploy-") as scratch:
        try:
            if max(symbols.total(), code.state_bytes) > cortex_m4.BOARD_BYTES:
                raise cortex_m4.EmulationUnavailable("the network does not fit the emulated board's 4 MB")
            build = cortex_m4.Build(code, folder, Path(scratch))
            symbols, flash_measured = build.symbol_sizes(), True
            counts = counted(build, samples)
        except cortex_m4.EmulationUnavailable as error:
            obstacle = error
    layers, flash = _by_layer(code, symbols, counts), symbols.total()
    how = "compiled for a Cortex-M4" if flash_measured else "with the size of the code estimated"
    if code.needs_libm:
        how += ", without libm"
    notes = [f"Flash: {flash:,} bytes, {how}. RAM: {code.state_bytes:,} bytes, and a little stack."]
    if counts:
        notes += _notes_of(counts, code.prefix)
    else:
        notes.append(f"It is not checked on an emulated Cortex-M4: {obstacle}.")
    details = {
        "flash_bytes": flash,
        "ram_bytes": code.state_bytes,
        "flash_measured": flash_measured,
        "emulated_samples": counts and counts.samples,
        "emulated_instructions": counts and counts.a_sample,
        "worst_step_instructions": counts and counts.worst_step,
        "emulated_instructions_from_events": counts and counts.a_sample_from_events,
        "worst_step_instructions_from_events": counts and counts.worst_step_from_events,
        "layers": [asdict(layer) for layer in layers],
    }
    return Written(tuple(notes), details)


def _notes_of(counts: Instructions, prefix: str) -> Iterator[str]:
    samples = f"{counts.samples} samples from across the data" if counts.samples > 1 else "one sample"
    yield (
        f"On an emulated Cortex-M4 the stored samples match. Over {samples} it takes {counts.a_sample:,} "
        f"instructions a sample, and {counts.worst_step:,} in the worst step. "
        "These are not cycles, and nothing ran on a board."
    )
    if counts.a_sample_from_events is not None:
        yield (
            f"With {prefix}_step_events it takes {counts.a_sample_from_events:,} a sample, "
            f"and {counts.worst_step_from_events:,} in the worst step."
        )
    shares = (
        f"{path} {taken / counts.a_sample:.0%}" for path, taken in counts.by_layer.most_common(LAYERS_NAMED)
    )
    yield f"The layers with the most instructions: {', '.join(shares)}."


def estimated_symbols(code: NetworkCode) -> Counter[str]:
    """The bytes of each function and table, without a compiler."""
    sizes = Counter({kernel.name: kernel.estimated_bytes for kernel in code.kernels})
    sizes[SHARED] = INTERFACE_BYTES
    for function in code.functions:
        sizes[function.name] = BYTES_A_LINE * len(function.lines)
        sizes.update({name: values.nbytes for name, values in function.tables.items()})
    return sizes


def _by_layer(code: NetworkCode, symbols: Counter[str], counts: Instructions | None) -> list[LayerCost]:
    flash: Counter[str] = Counter()
    ram: Counter[str] = Counter()
    for function in code.functions:
        flash[function.path] += sum(symbols[name] for name in (function.name, *function.tables))
        ram[function.path] += sum(member.bytes for member in function.members)
    layers = [
        LayerCost(path, flash[path], ram[path], counts.by_layer[path] if counts else None) for path in flash
    ]
    others = counts.a_sample - counts.by_layer.total() if counts else None
    return [
        *layers,
        LayerCost(SHARED, symbols.total() - flash.total(), code.state_bytes - ram.total(), others),
    ]
