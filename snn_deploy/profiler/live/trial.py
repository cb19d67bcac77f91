"""What a graph does not show of its model, found by running the model on one sample."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import nn

from snn_deploy import ir
from snn_deploy.frontends.pytorch.feeding import Example
from snn_deploy.frontends.pytorch.source import TorchSource
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.profiler.live.probing import Runner
from snn_deploy.profiler.live.run import Run
from snn_deploy.profiler.structure import Structure, Weighted


class Trial:
    """The model is run only if the graph gives cause."""

    def __init__(self, graph: ir.Graph, source: TorchSource, example: Example) -> None:
        self.harness, self._feeding = source.harness, source.feeding
        self._graph, self._example = graph, example

    @cached_property
    def _run(self) -> Run:
        feeding = replace(self._feeding, steps=self._graph.steps)
        return Runner(self.harness, self._example, feeding).run(self._example.batch[:1])[0]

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
        shifts = {node.path for node in self._graph.nodes if isinstance(node, ir.Shift)}
        for visit in (visit for call in self._run.calls for visit in call.visits) if shifts else ():
            if visit.connections and visit.site.path in shifts:
                own = sum(layer.connections for layer in structure.outline.layers) * self._run.samples
                if own < sum(each.connections for call in self._run.calls for each in call.visits):
                    return f"{visit.site.path} has weights across time, which the graph holds as free delays"
        return None
