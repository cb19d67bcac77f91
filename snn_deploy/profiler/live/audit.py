"""What a graph does not show of its model, found by running the model on one sample."""

from collections import Counter
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import nn

from snn_deploy import ir
from snn_deploy.diagnostics import warn
from snn_deploy.errors import DeployError
from snn_deploy.frontends.pytorch.running.feeding import Example
from snn_deploy.frontends.pytorch.source import TorchSource
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.profiler.live.batch_run import WEIGHTED, BatchRun
from snn_deploy.profiler.live.records import ModelCall
from snn_deploy.profiler.live.runner import LiveRunner
from snn_deploy.profiler.structure import Structure, Weighted


class GraphAudit:
    def __init__(self, graph: ir.Graph, source: TorchSource, example: Example) -> None:
        self.harness, self._feeding = source.harness, source.feeding
        self._graph, self._example = graph, example

    @cached_property
    def _run(self) -> BatchRun:
        feeding = replace(self._feeding, steps=self._graph.steps)
        return LiveRunner(self.harness, self._example, feeding).run(self._example.batch[:1])[0]

    @cached_property
    def _calls(self) -> list[ModelCall]:
        try:
            return self._run.calls
        except DeployError:  # a model may take only batches of one size
            return []

    def self_weights(self) -> dict[str, np.ndarray]:
        """Capture folds one-to-one recurrence into the neuron."""
        paths = {node.path for node in self._graph.spiking}
        neurons = (module for path, module in self.harness.pristine.named_modules() if path in paths)
        children = (child for module in neurons for child in module.children())
        scales = (child for child in children if not isinstance(child, nn.Linear | nn.modules.conv._ConvNd))
        if not any([*child.parameters(), *child.buffers()] for child in scales):
            return {}
        return {path: used for call in self._run.calls for path, used in call.self_weights.items()}

    def stepped(self, structure: Structure) -> set[str]:
        """The modules that are called for each step. It matters where only some steps hold plain spikes."""
        graph = structure.folded
        weighted = (node for node in graph.nodes if isinstance(node, Weighted | ir.MatMul))
        doubtful = (structure.made_of_spikes | structure.made_of_data) - graph.static
        read = (name for node in weighted for name in node.inputs if name in doubtful)
        if graph.layout is ir.Layout.STEP or all(graph.bounds[name].binary for name in read):
            return set()
        return self._run.stepped

    def objection(self, structure: Structure) -> str | None:
        """Why the graph, although it computes what the model does, would not count as the model does."""
        for node in self._graph.head.nodes if self._graph.head else ():
            functions = node.formula.instructions if isinstance(node, ir.Elementwise) else ()
            if isinstance(node, Weighted | ir.MatMul) or any(FUNCTIONS[f.function].jumps for f in functions):
                return f"{node.path} works on all time steps at once"
        if paths := [path for call in self._calls for path in sorted(call.broadcast_weights)]:
            return (
                f"{paths[0]} has weights that it multiplies and sums, which the graph holds as element-wise"
            )
        shifts = {node.path for node in self._graph.nodes if isinstance(node, ir.Shift)}
        for record in (record for call in self._run.calls for record in call.records) if shifts else ():
            if record.connections and record.site.path in shifts:
                own = sum(layer.connections for layer in structure.outline.layers) * self._run.samples
                if own < sum(each.connections for call in self._run.calls for each in call.records):
                    return f"{record.site.path} has weights across time, which the graph holds as free delays"
        return None

    def warn_of_differences(self, structure: Structure) -> None:
        """The graph runs each layer at every step, and leaves out what does not reach its output."""
        if not self._calls or self._graph.latency:
            return
        in_graph, in_model = Counter[str](), Counter[str]()
        for layer in (layer for layer in structure.outline.layers if layer.weighted):
            in_graph[layer.path] += layer.dense + layer.connections
        for charge in (charge for charge in self._run.charges() if charge.kind in WEIGHTED):
            in_model[charge.path] += charge.sums["dense"] + charge.sums["connections"]
        if in_graph.total() != in_model.total():
            paths = ", ".join(path for path in in_graph | in_model if in_graph[path] != in_model[path])
            warn(
                f"The graph and the model as written do different amounts of work in {paths}, as for weights "
                "behind a readout over time, or for a second output. These are the graph's counts; "
                "--live gives the model's."
            )

    def notes(self, structure: Structure) -> list[str]:
        records = (record for call in self._calls for record in call.records if record.site.kind == "neuron")
        firing = {layer.path for layer in structure.outline.layers if layer.neurons}
        unread = dict.fromkeys(v.site.path for v in records if not v.used and v.site.path not in firing)
        return [f"Activation sparsity leaves out {path}, whose spikes nothing reads." for path in unread]
