"""What each temporal shift of a graph costs."""

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.profiler.addends import moved_by, operations_caused, with_unit_weights
from snn_deploy.profiler.pricing import with_memory
from snn_deploy.profiler.result import ShiftCost
from snn_deploy.profiler.structure import Structure, look_ahead
from snn_deploy.profiler.tally import Tally
from snn_energy import CostTable


def shift_costs(structure: Structure, tally: Tally, table: CostTable) -> list[ShiftCost]:
    """Shifts that are written inline in one module share its path, and so one entry."""
    by_path: dict[str, list[ir.Shift]] = {}
    for node in structure.folded.nodes:
        if isinstance(node, ir.Shift):
            by_path.setdefault(node.path, []).append(node)
    if not by_path:
        return []
    engine, costs = with_unit_weights(SequenceEngine(structure.folded)), []
    for path, shifts in by_path.items():
        moved = {shift.name: moved_by(shift, tally.into_shift[shift.name]) for shift in shifts}
        spiking = filter(structure.carries_spikes, moved)
        ac = sum(operations_caused(structure, engine, name, moved[name]) for name in spiking) / tally.samples
        costs.append(
            ShiftCost(
                path=path,
                events=sum(int(events.sum()) for events in moved.values()) / tally.samples,
                ac=ac,
                energy_j=table.price(with_memory({"ac": ac})),
                buffer_bits=structure.buffer_bits.get(path, 0),
                latency_steps=sum(map(look_ahead, shifts)),
            )
        )
    return costs
