"""Runs a model on one sample, to learn whether a count on its graph would be its own.

A graph computes what its model does, but not always by the same operations: capture moves linear layers in
front of a mean over time, splits a convolution along time, and folds one-to-one recurrence into the neuron.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.messages.errors import DeployError
from snn_deploy.profiler.live.layer_counts import count_layers
from snn_deploy.profiler.live.runner import LiveRunner
from snn_deploy.profiler.meter import Meter
from snn_deploy.profiler.structure import Structure, Weighted
from snn_deploy.profiler.tally import ARITHMETIC, COLUMNS, LayerOutline
from snn_deploy.watch.feeding import Way
from snn_deploy.watch.harness import Harness

ROUNDED_TO_ZERO = 1e-4  # the share of analog values that may be zero in only one of two orders of summation
_COMPARED = [COLUMNS.index(column) for column in (*ARITHMETIC, "spikes")]
_EVENTS = [COLUMNS.index(column) for column in ("events_ac", "events_mac", "spikes")]


class GraphAudit:
    """`structure` is that of the graph, with the hints that make it count as the model does."""

    def __init__(self, graph: ir.Graph, harness: Harness, way: Way) -> None:
        example, self.structure, runner = way.example, Structure(graph), LiveRunner(harness, way)
        try:
            run, _ = runner.run(example.batch[:1])
        except DeployError:  # a model may take only batches of one size
            self._run, self._model_layers = None, []
            return
        self._run, self._sample, self._counts = run, example.batch[:1], list(count_layers(run))
        self._model_layers = [layer.outline(run.samples) for layer in self._counts]
        hints = ir.CountingHints(
            self_weights={path: used for call in run.calls for path, used in call.self_weights.items()},
            stepped=frozenset(run.stepped),
            after_readout=self._after_readout(),
        )
        self.structure = self.structure.with_hints(hints)

    def _after_readout(self) -> frozenset[str]:
        """The last layers of the graph, as far back as it charges them more than the model does."""
        graph = self.structure.captured
        if graph.readout is ir.Readout.STEPS or graph.latency:
            return frozenset()
        excess, found = Counter[str](), set[str]()
        for layer in self.structure.outline.layers:
            excess[layer.path] += layer.dense
        for layer in self._model_layers:
            excess[layer.path] -= layer.dense
        last_layers = _behind_all_state(graph)
        for node in reversed(last_layers):
            saving = self.structure.dense_operations(node)[1:].sum()
            if 0 < saving <= excess[node.path]:
                excess[node.path] -= saving
                found.add(node.name)
        for node in last_layers:
            if not found.isdisjoint(node.inputs):
                found.add(node.name)
        return frozenset(found)

    def reason_to_count_live(self) -> str | None:
        """Why a count on the graph would not equal the model's."""
        if path := self._work_in_head():
            return f"{path} works on all time steps at once"
        if self._run is None or self.structure.captured.latency:
            return None
        if path := self._other_structure() or self._other_counts(_COMPARED):
            return f"the graph computes {path} by other operations than the model does"
        return None

    def events_agree(self) -> bool:
        """Whether the graph counts as the model does under `events`, if not under every convention."""
        return not self._work_in_head() and (self._run is None or not self._other_counts(_EVENTS))

    def _work_in_head(self) -> str | None:
        head = self.structure.captured.head
        nodes = head.nodes if head else ()
        return next((n.path for n in nodes if isinstance(n, Weighted | ir.MatMul) or _thresholds(n)), None)

    def _other_structure(self) -> str | None:
        """Only totals must agree, since the two may book the same work to different modules."""
        in_graph, in_model = (
            _by_path((layer.path, _work(layer)) for layer in layers)
            for layers in (self.structure.outline.layers, self._model_layers)
        )
        return _first_difference(in_graph, in_model, lambda total: 0.5)

    def _other_counts(self, columns: list[int]) -> str | None:
        """On the sample that the model ran. A spike that rounding flips changes all counts behind it."""
        meter = Meter(self.structure, SequenceEngine(self.structure.folded))
        empty = self.structure.captured.input.empty_steps
        meter.count(np.pad(self._sample, [(0, empty * (axis == 1)) for axis in range(self._sample.ndim)]))
        paths = (layer.path for layer in self.structure.outline.layers)
        in_graph = _by_path(zip(paths, meter.tally.by_step.sum(2).T[:, columns], strict=True))
        in_model = _by_path((layer.path, layer.columns.sum(1)[columns]) for layer in self._counts)
        spikes = [sum(figures[-1] for figures in each.values()) for each in (in_graph, in_model)]
        if not in_model or spikes[0] != spikes[1]:
            return None
        return _first_difference(in_graph, in_model, lambda total: ROUNDED_TO_ZERO * total)

    def notes(self) -> list[str]:
        firing = {layer.path for layer in self.structure.outline.layers if layer.neurons}
        unread = self._run.unread_neurons if self._run else []
        return [
            f"Activation sparsity leaves out {path}, whose spikes nothing reads."
            for path in unread
            if path not in firing
        ]


def _behind_all_state(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that change from step to step, and from which no state or delay lies on the way out."""
    found: dict[str, ir.Node] = {}
    for node in reversed(graph.nodes):
        stateless = node.inputs and not node.varies_in_time and node.name not in graph.static
        if stateless and all(reader.name in found for reader in graph.readers[node.name]):
            found[node.name] = node
    return list(reversed(found.values()))


def _thresholds(node: ir.Node) -> bool:
    instructions = node.formula.instructions if isinstance(node, ir.Elementwise) else ()
    return any(FUNCTIONS[each.function].jumps for each in instructions)


def _work(layer: LayerOutline) -> np.ndarray:
    """What it costs under the conventions, whatever the data."""
    static = layer.operations if layer.static and layer.steps > 1 and not layer.operands else 0
    at_rate = layer.spiking_operations * min((sum(shares.values()) for shares in layer.operands), default=0)
    return np.array([layer.dense, layer.connections, static, layer.spiking_operations, at_rate])


def _by_path(layers: Iterable[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
    sums: dict[str, np.ndarray] = {}
    for path, figures in layers:
        sums[path] = sums.get(path, 0) + figures
    return sums


def _first_difference(
    in_graph: dict[str, np.ndarray], in_model: dict[str, np.ndarray], tolerance: Callable[[Any], Any]
) -> str | None:
    """The module that differs most, in the first figure whose totals differ."""
    gaps: dict[str, Any] = {
        path: in_graph.get(path, 0) - in_model.get(path, 0) for path in in_model | in_graph
    }
    differing = np.flatnonzero(abs(sum(gaps.values())) > tolerance(sum(in_graph.values())))
    return max(gaps, key=lambda path: abs(gaps[path][differing[0]])) if len(differing) else None
