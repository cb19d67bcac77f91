"""What each temporal shift of a graph costs."""

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import heaviside
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.ir.nodes import shifted
from snn_deploy.profiler.actions import with_memory
from snn_deploy.profiler.addends import with_unit_weights
from snn_deploy.profiler.result import ShiftCost
from snn_deploy.profiler.structure import Structure, Weighted, look_ahead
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
        moved = {shift.name: _moved_by(shift, tally.into_shift[shift.name]) for shift in shifts}
        spiking = filter(structure.carries_spikes, moved)
        ac = sum(_operations_caused(structure, engine, name, moved[name]) for name in spiking) / tally.samples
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


def _moved_by(shift: ir.Shift, arriving: np.ndarray) -> Tensor:
    """Of the events [steps, *shape] that reach a shift, those it puts at another step, as a batch of one."""
    x = torch.from_numpy(arriving).double()[:, None]
    taps = zip(shift.offsets, torch.from_numpy(shift.weights != 0), strict=True)
    return sum((used * shifted(x, offset) for offset, used in taps if offset), torch.zeros_like(x))


def _operations_caused(structure: Structure, unit_engine: SequenceEngine, source: str, spikes: Tensor) -> int:
    """The ACs that these addends of node `source` cause in the weighted layers that they reach."""
    graph, held, total = structure.folded, {source: spikes}, 0
    for node in graph.nodes:
        if node.name == source or held.keys().isdisjoint(node.inputs):
            continue
        if isinstance(node, Weighted):
            total += int((held[node.inputs[0]].numpy() * structure.fan_outs[node.name]).sum())
        elif structure.passes_addends(node):
            silent = {name: spikes.new_zeros(len(spikes), 1, *graph[name].shape) for name in node.inputs}
            inputs = [held.get(name, silent[name]) for name in node.inputs]
            held[node.name] = unit_engine.compute(node, inputs, heaviside)
    return total
