"""What a design costs: by layer from the design and a simulation, and in all from place and route."""

from typing import Any

from snn_deploy.targets import Written, counted
from snn_exporters.verilog.bench import BenchRun
from snn_exporters.verilog.emit.design import Design
from snn_exporters.verilog.emit.layers import Printed
from snn_exporters.verilog.synthesis import Fit


def measured(design: Design, run: BenchRun, part: str | None, fit: Fit | None) -> Written:
    layers = [_layer(design, *each) for each in zip(design.layers, run.cycles, run.rows_added, strict=True)]
    totals = {key: sum(each[key] for each in layers) for key in ("cycles", "memory_bits", "multipliers")}
    notes = [
        f"A sample takes {totals['cycles']:,} cycles in Verilator, as the mean of {len(run.results)} from "
        f"the data. The design holds {totals['memory_bits']:,} bits, and has "
        f"{counted(totals['multipliers'], 'multiplier')}. Nothing has run on a board.",
    ]
    details = totals | {"layers": layers, "streams": False}
    if fit is None:
        return Written(tuple(notes), details)
    details |= {use.key: use.used for use in fit.uses} | {"part": part, "fmax_mhz": fit.fmax_mhz}
    if fit.fmax_mhz is None:
        cure = "Choose a larger part, fewer --lanes or fewer --bits."
        return Written(tuple(notes), details, (f"The design does not fit the {part}: {fit.failure}. {cure}",))
    taken = ", ".join(f"{use.used:,} of {use.available:,} {use.words}" for use in fit.uses)
    notes.append(
        f"On the {part} it takes {taken}. nextpnr estimates up to {fit.fmax_mhz:.1f} MHz, "
        f"which is {totals['cycles'] / fit.fmax_mhz / 1000:.3g} ms a sample."
    )
    return Written(tuple(notes), details)


def _layer(design: Design, printed: Printed, cycles: float, rows_added: float) -> dict[str, Any]:
    """`lanes_busy` is the share of its cycles in which a lane adds a weight of a real channel."""
    scan = printed.layer.scan if printed.layer else None
    filled = scan.channels_a_group / (scan.passes * scan.lanes) if scan else 0
    return {
        "path": printed.path,
        "module": f"{design.prefix}_{printed.name}",
        "cycles": round(cycles),
        "memory_bits": printed.module.table_bits + sum(memory.bits for memory in printed.memories),
        "multipliers": printed.module.multipliers,
        "lanes": scan.lanes if scan else 0,
        "lanes_busy": float(filled * rows_added / cycles) if scan and cycles else None,
    }
