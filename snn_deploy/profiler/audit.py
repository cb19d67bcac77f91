"""Runs a model on one sample, to learn what its graph does not show about its cost.

A graph computes what its model does, but not always by the same operations: capture moves linear layers in
front of a mean over time, splits a convolution along time, and folds one-to-one recurrence into the neuron.
"""

from collections import Counter
from dataclasses import replace

from snn_deploy import ir
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.messages.errors import DeployError
from snn_deploy.profiler.live.layer_counts import count_layers
from snn_deploy.profiler.live.rules.arithmetic import DECAYS_OF_A_STATE
from snn_deploy.profiler.live.runner import LiveRunner
from snn_deploy.profiler.structure import Structure, Weighted
from snn_deploy.profiler.tally import LayerOutline
from snn_deploy.watch.feeding import Way
from snn_deploy.watch.harness import Harness


class GraphAudit:
    """`structure` is that of the graph, with the hints that make it count as the model does."""

    def __init__(self, graph: ir.Graph, harness: Harness, way: Way) -> None:
        example, feeding = way
        self.structure, self._steps_given = Structure(graph), feeding.steps is not None
        runner = LiveRunner(harness, Way(example, replace(feeding, steps=graph.steps)))
        try:
            run, _ = runner.run(example.batch[:1])
        except DeployError:  # a model may take only batches of one size
            self._run, self._model_layers = None, []
            return
        self._run = run
        self._model_layers = [layer.outline(run.samples) for layer in count_layers(run)]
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
        """Why no count on the graph could equal the model's."""
        graph = self.structure.captured
        if graph.head:
            for node in graph.head.nodes:
                if isinstance(node, Weighted | ir.MatMul) or _thresholds(node):
                    return f"{node.path} works on all time steps at once"
        taken_as_one_step = graph.steps == 1 and not self._steps_given
        if taken_as_one_step and self._run and self._run.shown_steps > 1:
            return f"it works on all its {self._run.shown_steps} time steps at once"
        if path := self._spikes_held_as_analog():
            return f"the graph holds the spikes that reach {path} as analog values"
        if self._run and (paths := [path for call in self._run.calls for path in call.broadcast_weights]):
            return f"{min(paths)} multiplies by weights and then sums, which the graph holds as element-wise"
        shifts = {node.path for node in graph.nodes if isinstance(node, ir.Shift)}
        for path in self._differing():
            if path in shifts:
                return f"{path} has weights across time, which the graph holds as delays"
        return None

    def _spikes_held_as_analog(self) -> str | None:
        """Over two steps, a trace of spikes has not yet shown that it is one."""
        layers = self.structure.outline.layers
        if self.structure.captured.steps <= DECAYS_OF_A_STATE:
            return None
        analog = {layer.path for layer in layers if layer.weighted}
        analog -= {layer.path for layer in layers if layer.weighted and layer.takes_spikes}
        spiking = (layer.path for layer in self._model_layers if layer.weighted and layer.takes_spikes)
        return next((path for path in spiking if path in analog), None)

    def difference(self) -> str | None:
        """A sentence on the weighted layers that the graph still counts otherwise than the model."""
        if not (paths := self._differing()):
            return None
        in_graph, in_model = _work(self.structure.outline.layers), _work(self._model_layers)
        if all(in_graph[path] == 0 for path in paths):
            return f"The model also runs {', '.join(paths)}, for which the graph needs no layer."
        more = "more" if in_graph.total() > in_model.total() else "less"
        where = ", ".join(paths)
        return f"The graph runs each layer once a step, which is {more} than the model does in {where}."

    def _differing(self) -> list[str]:
        """Only if the totals differ too: the two may book the same work to different modules."""
        in_graph, in_model = _work(self.structure.outline.layers), _work(self._model_layers)
        if self._run is None or self.structure.captured.latency or in_graph.total() == in_model.total():
            return []
        return [path for path in in_graph | in_model if in_graph[path] != in_model[path]]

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


def _work(layers: list[LayerOutline]) -> Counter[str]:
    """The dense operations of each module's weights and batch norm, under `paper` and `neurobench`."""
    work = Counter[str]()
    for layer in layers:
        if layer.weighted or layer.kind == "batch_norm":
            work[layer.path] += layer.dense + layer.connections
    return work
