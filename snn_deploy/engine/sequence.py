"""The reference engine: one layer at a time over all steps, and a recurrent loop one step at a time."""

import os
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import CellRun, Fire, heaviside
from snn_deploy.engine.torch_settings import full_precision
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


def widest_float(device: torch.device) -> torch.dtype:
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):  # MPS has no float64
        return torch.float32


def _is_loop(stage: Sequence[ir.Node]) -> bool:
    return len(stage) > 1 or stage[0].name in stage[0].inputs


class SequenceEngine:
    """Runs any graph, lowered or not. It is differentiable wherever `fire` is.

    The values of the nodes that an observer `ignores` may not be kept, and it is then shown NaN for them.
    """

    def __init__(self, graph: ir.Graph, device: str | torch.device = "cpu") -> None:
        self.graph = graph
        self.device = choose_device(device)
        self.parameters = {node.name: node.tensors(self.device) for node in graph.nodes}
        self.stages = graph.stages
        self.ignores: Collection[str] = ()
        self.duration = graph.steps + graph.latency

    def run(
        self,
        batch: Tensor,
        fire: Fire = heaviside,
        observe: Observe | None = None,
        forced: ir.Spikes | None = None,
    ) -> Tensor:
        """From a sample-first batch to the output node's values [T, batch, ...], in the model's steps.

        A `forced` layer is not computed. Nor is what it alone reads, unless that is to be observed.
        """
        graph = self.graph
        values = {name: self._recorded(graph[name], spikes) for name, spikes in (forced or {}).items()}
        skipped = set(values) if observe or not values else self._not_needed(values.keys())
        reads_left = Counter([graph.output, *(name for node in graph.nodes for name in node.inputs)])
        with full_precision():
            for stage in self.stages if observe else self._stages_for(len(batch)):
                if computed := [node for node in stage if node.name not in skipped]:
                    if _is_loop(stage):
                        values |= self._loop(computed, values, len(batch), fire, observed=bool(observe))
                    else:
                        values[stage[0].name] = self._alone(stage[0], values, batch, fire)
                if observe:
                    for node in stage:
                        observe(node, [values[name] for name in node.inputs], values[node.name])
                for name in (name for node in stage for name in node.inputs):
                    reads_left[name] -= 1
                    if not reads_left[name]:
                        values.pop(name, None)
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

    def _stages_for(self, samples: int) -> Sequence[Sequence[ir.Node]]:
        """Of a run that is not observed. A stage of several nodes goes a step at a time."""
        return self.stages

    def _alone(self, node: ir.Node, known: dict[str, Tensor], batch: Tensor, fire: Fire) -> Tensor:
        if not node.inputs:
            return self._source(node, batch.to(self.device))
        return self.compute(node, [known[name] for name in node.inputs], fire)

    def _loop(
        self, stage: Sequence[ir.Node], known: dict[str, Tensor], samples: int, fire: Fire, observed: bool
    ) -> dict[str, Tensor]:
        graph, own = self.graph, {node.name for node in stage}
        wanted = {name for name in own if any(reader.name not in own for reader in graph.readers[name])}
        wanted |= own.difference(self.ignores) if observed else set()
        missing = torch.tensor(torch.nan, device=self.device)
        unkept = {node.name: missing.expand(self.duration, samples, *node.shape) for node in stage}
        return unkept | self._step_through(stage, known, samples, fire, wanted | (own & {graph.output}))

    def _not_needed(self, forced: Collection[str]) -> set[str]:
        """The `forced` nodes, and those that reach the output only through them."""
        left, waiting = {node.name for node in self.graph.nodes}, [self.graph.output]
        while waiting:
            if (name := waiting.pop()) in left and name not in forced:
                left.remove(name)
                waiting += self.graph[name].inputs
        return left

    def _source(self, node: ir.Node, batch: Tensor) -> Tensor:
        if isinstance(node, ir.Valid):
            return self._from_its_lag(node, batch.new_ones(self.graph.steps, len(batch), *node.shape))
        return self._from_its_lag(node, batch.transpose(0, 1) if self.graph.temporal else batch[None])

    def _recorded(self, node: ir.Node, spikes: np.ndarray) -> Tensor:
        return self._from_its_lag(node, torch.tensor(spikes, device=self.device).float())

    def _from_its_lag(self, node: ir.Node, x: Tensor) -> Tensor:
        """The model's steps of a node, with zeros in the steps before and after them."""
        steps = self.graph.steps
        if self.duration == steps:
            return x
        before, after = (x.new_zeros(n, *x.shape[1:]) for n in (node.lag, self.duration - steps - node.lag))
        return torch.cat([before, x.expand(steps, *x.shape[1:]), after])

    def _step_through(
        self, stage: Sequence[ir.Node], known: dict[str, Tensor], samples: int, fire: Fire, wanted: set[str]
    ) -> dict[str, Tensor]:
        """Gives at least the `wanted` nodes."""
        outside = {name for node in stage for name in node.inputs} - {node.name for node in stage}
        given = {name: self.every_step(known[name]).unbind() for name in outside}
        history: dict[str, list[Tensor]] = {name: [] for name in wanted}
        lines = {node.name: deque[Tensor](maxlen=node.steps) for node in stage if isinstance(node, ir.Delay)}
        runs = {node.name: self.start(node, fire) for node in stage if isinstance(node, ir.Stateful)}
        held = {*wanted, *(self.graph[name].inputs[0] for name in lines)}  # to the end of a step
        last_reader = {name: node for node in stage for name in node.inputs if name not in held}
        for step in range(self.duration):
            now = {name: steps[step] for name, steps in given.items()}
            for node in stage:
                if isinstance(node, ir.Delay) and step < node.steps:
                    now[node.name] = torch.zeros(samples, *node.shape, device=self.device)
                elif isinstance(node, ir.Delay):
                    now[node.name] = lines[node.name][0]
                elif node.name in runs:
                    now[node.name] = runs[node.name].step(step, [now[name] for name in node.inputs])
                else:
                    now[node.name] = self.apply(node, [now[name][None] for name in node.inputs], step)[0]
                for name in set(node.inputs):
                    if last_reader.get(name) is node:
                        del now[name]
            for name, line in lines.items():
                line.append(now[self.graph[name].inputs[0]])
            for name, values in history.items():
                values.append(now[name])
        return {name: torch.stack(values) for name, values in history.items()}
