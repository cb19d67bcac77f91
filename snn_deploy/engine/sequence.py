"""The reference engine: one layer at a time over all steps, and a recurrent loop one step at a time."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import CellRun, Fire, heaviside
from snn_deploy.engine.replay import Replay
from snn_deploy.messages.errors import DeployError

Observe = Callable[[ir.Node, Sequence[Tensor], Tensor], None]
"""Is shown each node with its inputs and output, as [steps, batch, ...]; a static value has one step."""


def choose_device(name: str | torch.device) -> torch.device:
    """Under torchrun, plain "cuda" is this rank's own card."""
    try:
        if name == "cuda" and "LOCAL_RANK" in os.environ:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, AttributeError, ImportError, TypeError) as error:
        raise DeployError(f"device {name} is not available: {str(error).splitlines()[0]}") from error


def full_precision() -> AbstractContextManager[None]:
    """cuDNN rounds to 10 bits by default, which flips spikes."""
    return torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False)


class SequenceEngine:
    """Runs any graph, lowered or not. It is differentiable wherever `fire` is."""

    def __init__(self, graph: ir.Graph, device: str | torch.device = "cpu") -> None:
        self.graph = graph
        self.device = choose_device(device)
        self.parameters = {node.name: node.tensors(self.device) for node in graph.nodes}
        self.stages = graph.stages
        self.duration = graph.steps + graph.latency

    def run(self, batch: Tensor, fire: Fire = heaviside, observe: Observe | None = None) -> Tensor:
        """From a sample-first batch to the output node's values [T, batch, ...], in the model's steps."""
        graph = self.graph
        values: dict[str, Tensor] = {}
        reads_left = Counter([graph.output, *(name for node in graph.nodes for name in node.inputs)])
        with full_precision():
            for stage in self.stages:
                first = stage[0]
                if not first.inputs:
                    values[first.name] = self._source(first, batch.to(self.device))
                elif len(stage) == 1 and first.name not in first.inputs:
                    values[first.name] = self.compute(first, [values[name] for name in first.inputs], fire)
                else:
                    values |= self._step_through(stage, values, len(batch), fire)
                if observe:
                    for node in stage:
                        observe(node, [values[name] for name in node.inputs], values[node.name])
                for name in (name for node in stage for name in node.inputs):
                    reads_left[name] -= 1
                    if not reads_left[name]:
                        del values[name]
        return self.every_step(values[graph.output])[graph.latency :]

    def trace(self, batch: np.ndarray, record: bool = False) -> ir.Trace:
        """Run a batch, keeping every neuron's spikes if asked to `record`."""
        spikes = {}

        def keep(node: ir.Node, inputs: Sequence[Tensor], output: Tensor) -> None:
            if isinstance(node, ir.Neuron | ir.Cell):
                own = output[node.lag : node.lag + self.graph.steps]
                spikes[node.name] = (own.bool() if self.graph.bounds[node.name].binary else own).cpu().numpy()

        with torch.no_grad():
            steps = self.run(
                torch.from_numpy(np.require(batch, requirements=("C", "W"))), observe=keep if record else None
            )
        return ir.Trace(self.graph.read_out(steps).contiguous().cpu().numpy(), spikes)

    def compute(self, node: ir.Node, inputs: Sequence[Tensor], fire: Fire) -> Tensor:
        """One node over all steps."""
        if isinstance(node, ir.Stateful):
            run, steps = self.start(node, fire), zip(*map(self.every_step, inputs), strict=True)
            return torch.stack([run.step(*given) for given in enumerate(steps)])
        if node.name not in self.graph.static and all(len(x) == 1 for x in inputs):
            inputs = [self.every_step(x) for x in inputs]
        return self.apply(node, inputs)

    def start(self, node: ir.Stateful, fire: Fire) -> CellRun:
        """A node with state, before the first step."""
        return CellRun(node, self.parameters[node.name], fire)

    def apply(self, node: ir.Node, inputs: Sequence[Tensor], first_step: int = 0) -> Tensor:
        """A node without memory."""
        return node.evaluate(self.parameters[node.name], inputs, first_step)

    def every_step(self, x: Tensor) -> Tensor:
        return x.expand(self.duration, *x.shape[1:])

    def _source(self, node: ir.Node, batch: Tensor) -> Tensor:
        steps = self.graph.steps
        if isinstance(node, Replay):
            x = node.values.to(self.device)
        elif isinstance(node, ir.Valid):
            x = batch.new_ones(steps, len(batch), *node.shape)
        else:
            x = batch.transpose(0, 1) if self.graph.temporal else batch[None]
        if self.duration == steps:
            return x
        before, after = (x.new_zeros(n, *x.shape[1:]) for n in (node.lag, self.duration - steps - node.lag))
        return torch.cat([before, x.expand(steps, *x.shape[1:]), after])

    def _step_through(
        self, stage: Sequence[ir.Node], known: dict[str, Tensor], samples: int, fire: Fire
    ) -> dict[str, Tensor]:
        history: dict[str, list[Tensor]] = {node.name: [] for node in stage}
        outside = {name for node in stage for name in node.inputs} - history.keys()
        past = history | {name: list(self.every_step(known[name])) for name in outside}
        runs = {node.name: self.start(node, fire) for node in stage if isinstance(node, ir.Stateful)}
        for step in range(self.duration):
            for node in stage:
                if isinstance(node, ir.Delay) and step < node.steps:
                    value = torch.zeros(samples, *node.shape, device=self.device)
                elif isinstance(node, ir.Delay):
                    value = past[node.inputs[0]][step - node.steps]
                elif node.name in runs:
                    value = runs[node.name].step(step, [past[name][step] for name in node.inputs])
                else:
                    inputs = [past[name][step][None] for name in node.inputs]
                    value = self.apply(node, inputs, step)[0]
                history[node.name].append(value)
        return {name: torch.stack(values) for name, values in history.items()}
