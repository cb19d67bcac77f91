"""Counts a network as a target holds it: the spikes and zeros of its integers, and the neurons it adds."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.deployment.request import Request
from snn_deploy.engine.cells import Fire, heaviside
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.engine.sequence import Observe, SequenceEngine
from snn_deploy.integers import IntegerNetwork
from snn_deploy.profiler.conventions import Counts
from snn_deploy.profiler.meter import Meter
from snn_deploy.profiler.structure import Structure, Weighted
from snn_deploy.profiler.tally import CONVENTIONS, LayerOutline
from snn_deploy.targets import AddedNeurons, Job, SynapticWork


class TargetMeter(Meter):
    """The neurons that the target adds are further rows of the tally.

    In integers, any `SynapticWork` of the target takes the place of the graph's under `events`.
    `in_float`, the job's integers show only which neurons are added, and the spikes are the graph's.
    """

    def __init__(
        self, structure: Structure, request: Request, job: Job, device: torch.device, in_float: bool = False
    ) -> None:
        fixed = None if in_float else job.fixed
        name, self._work, self._trains = (
            request.target_name,
            request.runner.work(job),
            dict[str, np.ndarray](),
        )
        trial = list(self._work(job.examples[:1], {})) if self._work else []
        self._own_synapses = bool(fixed) and any(isinstance(each, SynapticWork) for each in trial)
        if fixed and (used := fixed.weights_in_use()):
            structure = Structure(_pruned(structure.captured, used)).with_hints(structure.hints)
        outline, added = structure.outline, [each for each in trial if isinstance(each, AddedNeurons)]
        kinds, names = dict.fromkeys(each[:2] for each in added), ir.Names(structure.rows)
        self._added_rows = {key: len(outline.layers) + index for index, key in enumerate(kinds)}
        rows = [
            LayerOutline(name=names.fresh(f"{path}.{kind}"), path=path, kind=kind) for path, kind in kinds
        ]
        notes = [f"The spikes and the zero weights are those of {name}'s integers."] if fixed else []
        if added:
            notes.append(
                f"Under events, the {sum(each.neurons for each in added):,} neurons that an export to {name} "
                f"adds ({', '.join(dict.fromkeys(kind for _, kind in kinds))}) count too, at each step."
            )
        counted = tuple(each for each in CONVENTIONS if each != "neurobench" or not self._own_synapses)
        structure = structure.with_outline(
            replace(
                outline, layers=outline.layers + rows, notes=(*outline.notes, *notes), conventions=counted
            )
        )
        folded = structure.folded
        engine = FixedSpikes(folded, fixed) if fixed else fastest_engine(folded, device)
        super().__init__(structure, engine)
        self._between = cache(self._weights_between)

    def count(self, batch: np.ndarray) -> Tensor:
        steps = super().count(batch)
        for each in self._work(batch, self._trains) if self._work else ():
            if isinstance(each, AddedNeurons):
                counts = {"neuron_updates": each.neurons, "events_ac": each.operations, "spikes": each.spikes}
                for column, found in counts.items():
                    self.add(self._added_rows[each.path, each.kind], column, found)
            elif self._own_synapses:
                self._share_out(each)
        return steps

    def _record(self, node: ir.Node, counts: Counts) -> None:
        kept = (each for each in counts if not (self._own_synapses and each[0].startswith("events")))
        super()._record(node, kept)

    def _spikes(self, node: ir.Node, spikes: Tensor) -> np.ndarray:
        if self._work:
            self._trains[node.name] = spikes[node.lag : node.lag + self._graph.steps].bool().cpu().numpy()
        return super()._spikes(node, spikes)

    def _share_out(self, work: SynapticWork) -> None:
        """A chip merges the weights between two populations, so their layers share the work by their size."""
        structure, graph = self.structure, self._graph
        analog = work.source == graph.input.name and not structure.carries_spikes(work.source)
        sizes = self._between(work.source, work.target)
        parts = np.cumsum([0, *sizes.values()]) / sum(sizes.values())
        shares = np.diff(np.rint(np.multiply.outer(parts, work.operations)).astype(np.int64), axis=0)
        for name, share in zip(sizes, shares, strict=True):
            self.add(structure.rows[name], "events_mac" if analog else "events_ac", share)

    def _weights_between(self, source: str, target: str) -> dict[str, int]:
        """The synapses of each layer on the way. A shortcut has none, and then `target` stands in."""
        graph, structure = self._graph, self.structure
        target = target if target in structure.runs else graph.output

        def behind(name: str) -> set[str]:
            found, waiting = set[str](), list(graph[name].inputs)
            while waiting:
                if (each := waiting.pop()) not in found:
                    found.add(each)
                    waiting += () if each in structure.firing else graph[each].inputs
            return found

        weighted = sorted((behind(target) | {target}) & structure.fan_outs.keys())
        on_the_way = [name for name in weighted if source not in structure.runs or source in behind(name)]
        return {name: max(int(structure.fan_outs[name].sum()), 1) for name in on_the_way} or {target: 1}


class FixedSpikes(SequenceEngine):
    """The float graph made to fire as a network in integers does. Its output is that network's."""

    def __init__(self, graph: ir.Graph, network: IntegerNetwork) -> None:
        super().__init__(graph)
        self._fixed = network

    def run(
        self,
        batch: Tensor,
        fire: Fire = heaviside,
        observe: Observe | None = None,
        forced: ir.Spikes | None = None,
    ) -> Tensor:
        trace = self._fixed.run(batch.numpy())
        super().run(batch, fire, observe, trace.spikes)
        return torch.from_numpy(trace.output)


def _pruned(graph: ir.Graph, used: Mapping[str, np.ndarray]) -> ir.Graph:
    nodes = (
        replace(node, weight=node.weight * used[node.name])
        if isinstance(node, Weighted) and node.name in used
        else node
        for node in graph.nodes
    )
    return graph.with_nodes(nodes)
