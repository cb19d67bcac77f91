"""Flash and RAM by layer, and instructions a sample."""

import tempfile
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from snn_deploy.targets import Written
from snn_exporters.c import cortex_m4
from snn_exporters.c.emit.network import NetworkCode

SHARED = "(shared)"
BYTES_A_LINE, BYTES_A_SUM = 10, 24  # of Thumb-2 code; fitted to what GCC 12 gives


@dataclass(frozen=True)
class LayerSize:
    path: str
    flash_bytes: int
    ram_bytes: int


def measured(code: NetworkCode, folder: Path) -> Written:
    """Tables and RAM are exact. Code is measured where the cross compiler is installed, else estimated."""
    symbols, instructions, obstacle = _estimated_symbols(code), None, None
    flash_measured = False
    with tempfile.TemporaryDirectory(prefix="snn-deploy-") as scratch:
        try:
            if max(symbols.total(), code.state_bytes) > cortex_m4.BOARD_BYTES:
                raise cortex_m4.EmulationUnavailable("the network does not fit the emulated board's 4 MB")
            network = cortex_m4.compile_network(folder, code.prefix, Path(scratch))
            symbols, flash_measured = cortex_m4.symbol_sizes(network), True
            instructions = cortex_m4.instructions(cortex_m4.emulate(folder, network, code.needs_libm))
        except cortex_m4.EmulationUnavailable as error:
            obstacle = error
    layers, flash = _by_layer(code, symbols), symbols.total()
    how = "compiled for a Cortex-M4" if flash_measured else "with the size of the code estimated"
    if code.needs_libm:
        how += ", without libm"
    notes = [f"Flash: {flash:,} bytes, {how}. RAM: {code.state_bytes:,} bytes, and a little stack."]
    if obstacle:
        notes.append(f"It is not checked on an emulated Cortex-M4: {obstacle}.")
    else:
        notes.append(
            f"On an emulated Cortex-M4 the stored samples match, at {instructions:,} instructions a sample. "
            "These are not cycles, and nothing ran on a board."
        )
    details = {
        "flash_bytes": flash,
        "ram_bytes": code.state_bytes,
        "flash_measured": flash_measured,
        "emulated_instructions": instructions,
        "layers": [asdict(layer) for layer in layers],
    }
    return Written(tuple(notes), details)


def _estimated_symbols(code: NetworkCode) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for function in code.functions:
        sums = sum(adder.width for adder in function.adders)
        sizes[function.name] = BYTES_A_LINE * len(function.lines) + BYTES_A_SUM * sums
        sizes.update({name: values.nbytes for name, values in function.tables.items()})
    return sizes


def _by_layer(code: NetworkCode, symbols: Counter[str]) -> list[LayerSize]:
    flash: Counter[str] = Counter()
    ram: Counter[str] = Counter()
    for function in code.functions:
        flash[function.path] += sum(symbols[name] for name in (function.name, *function.tables))
        ram[function.path] += sum(member.bytes for member in function.members)
    shared = LayerSize(SHARED, symbols.total() - flash.total(), code.state_bytes - ram.total())
    return [*(LayerSize(path, flash[path], ram[path]) for path in flash), shared]
