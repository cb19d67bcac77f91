"""An integer program as the core sees it: it runs, and states the error of each rounding."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.integers.network import IntegerNetwork, QuantisedLayer, Rounding
from snn_deploy.integers.programs.domains import Integers, Intervals
from snn_deploy.integers.programs.formats import Approximated, QuantisationRecord
from snn_deploy.integers.programs.growth import Filling
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.program import Domain, FloatProgram, Interpreter, Outcome, Pointwise, Program


class Scales(NamedTuple):
    """What the model's values are multiplied by: at the input, in a step's output, and in the result.

    For inputs in mixed units, `input` is an array that broadcasts to the shape of one step's input.
    """

    input: float | np.ndarray
    step_output: float
    output: float


@dataclass(frozen=True, kw_only=True, eq=False)
class IntegerProgram(IntegerNetwork):
    """`program` is the float program `exact` in integers, and `record` says how each value was rounded.

    `lowered` is `exact` before an offset was taken from its input, so it rounds in float32 as the graph does.
    """

    graph: ir.Graph
    lowered: Program
    exact: Program
    program: Program
    record: QuantisationRecord
    filling: Filling | None = None
    layers: tuple[QuantisedLayer, ...] = ()

    @property
    def scales(self) -> Scales:
        ends = self.program.input, self.program.output, self.program.result
        given, step, result = (self.record.formats[node.name] for node in ends)
        return Scales(given.scale, step.single_scale, result.single_scale)

    def encode(self, batch: np.ndarray) -> np.ndarray:
        """The input as the program takes it: scaled, rounded and limited to its width."""
        self._check_input(batch)
        return self.record.formats[self.program.input.name].encode(batch)

    def decode(self, result: np.ndarray, spikes: Mapping[str, np.ndarray]) -> ir.Trace:
        """From the program's integers, [B, ...] and by layer [T, B, *shape], to the model's units."""
        return self.graph.trace_of(result / self.scales.output, self._in_model_units(spikes))

    def integers(self, batch: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The result and the spikes, exactly as a printed program must give them."""
        outcome = self._run(batch)
        return outcome.result[0].numpy(), _arrays(outcome.spikes)

    def trace(self, batch: np.ndarray, record: bool = False) -> ir.Trace:
        result, spikes = self.integers(batch)
        return self.decode(result, spikes if record else {})

    def run(self, batch: np.ndarray, forced: ir.Spikes | None = None) -> ir.Trace:
        outcome = self._run(batch, forced)
        steps = outcome.steps[0].numpy() / self.scales.step_output
        decoded = self.decode(outcome.result[0].numpy(), _arrays(outcome.spikes))
        return ir.Trace(steps.astype(np.float32), decoded.spikes)

    def saturations(self, batch: np.ndarray) -> Counter[str]:
        """By layer, how many values were clamped."""
        integers = Integers(self.program, self.record)
        Interpreter(self.program, integers).run(batch)
        return integers.saturations

    def weights_in_use(self) -> dict[str, np.ndarray]:
        """The sums into which a layer is split have its weights, and its name before ".sum"."""
        shapes = {n.name: n.weight.shape for n in self.graph.nodes if isinstance(n, ir.Conv | ir.Linear)}
        rounded = [node for node in self.program.nodes if isinstance(node, ir.Conv | ir.Linear)]
        named = {n.name if n.name in shapes else n.name.rpartition(".sum")[0]: n.weight for n in rounded}
        return {name: weight != 0 for name, weight in named.items() if weight.shape == shapes.get(name)}

    def float_form(self) -> ir.Source:
        return FloatProgram(self.graph, self.lowered)

    def roundings(self, batch: np.ndarray, spikes: ir.Spikes) -> Iterator[Rounding]:
        yield from self._constants()
        yield from self._currents(batch, spikes)
        yield from self._functions(batch, spikes)

    def _check_input(self, batch: np.ndarray) -> None:
        given = self.record.formats[self.program.input.name]
        if not np.isfinite(batch).all():
            raise DeployError("the input has NaN or infinite values, which integers cannot hold")
        if given.whole and not np.array_equal(np.rint(batch), batch):
            raise DeployError("the input is taken as events, but has fractions; use --input-kind analog")
        frames = batch.reshape(-1, *self.program.input.shape)
        least, most = (np.rint(end.astype(float) * given.scale) for end in (frames.min(0), frames.max(0)))
        if (clipped := (least < given.low) | (most > given.high)).any():
            limit = np.broadcast_to(given.high / given.scale, clipped.shape)[clipped].min()
            warn(
                f"Some inputs are past {limit:.4g} in size, and were clipped; "
                "calibrate on data of the full range."
            )

    def _run(self, batch: np.ndarray, forced: ir.Spikes | None = None) -> Outcome:
        self._check_input(batch)
        integers = Integers(self.program, self.record)
        outcome = Interpreter(self.program, integers).run(batch, forced)
        for path in integers.saturations:
            warn(f"Some values of layer {path} are far past its usual range, and saturate in integers.")
        return outcome

    def _in_model_units(self, spikes: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        scales = {name: self.record.formats[name].single_scale for name in spikes}
        return {name: x if scales[name] == 1 else x / scales[name] for name, x in spikes.items()}

    def _name_in_graph(self, node: ir.Node) -> str:
        """A program has nodes that the graph lacks. For those, another of the same module stands in."""
        same = [each.name for each in self.graph.nodes if each.path == node.path]
        return node.name if node.name in same else next(iter(same), self.graph.output)

    def _constants(self) -> Iterator[Rounding]:
        nodes = [node for node in self.program.nodes if isinstance(node, Pointwise)]
        owners = {name: node for node in nodes for name in node.formula.constants}
        for each in self.record.constants:
            if node := owners.get(each.name):
                integer = node.formula.constants[each.name] / each.scale
                yield Rounding(self._name_in_graph(node), each.quantity, integer, each.exact, each.error)

    def _currents(self, batch: np.ndarray, spikes: ir.Spikes) -> Iterator[Rounding]:
        """Three runs on the same spikes: in integers, in double precision, and on intervals."""
        formats, exact, output = self.record.formats, self.exact, self.graph.output
        neurons = {
            name: node.name for node in self.graph.spiking for name in _arguments(node) if name in formats
        }
        interpreter = Interpreter(self.program, Integers(self.program, self.record))
        integers = _watch(interpreter, batch, spikes, {formats[name].name for name in neurons})
        values = _watch(Interpreter(exact, Domain(torch.float64)), batch, spikes, set(neurons))
        intervals = _watch(Interpreter(exact, Intervals(self.record)), batch, spikes, set(neurons))
        for name, neuron in neurons.items():
            integer = integers.inside[formats[name].name].double() / torch.tensor(
                np.asarray(formats[name].scale, float)
            )
            yield _rounding(neuron, "current", integer, values.inside[name], intervals.inside[name])
        integer = integers.steps.double() / self.scales.step_output
        yield _rounding(output, "current", integer, values.steps, intervals.steps)
        if exact.result is not exact.collect:
            integer = integers.result.double() / self.scales.output
            yield _rounding(output, "final output", integer, values.result, intervals.result)

    def _functions(self, batch: np.ndarray, spikes: ir.Spikes) -> list[Rounding]:
        """Each table and each product of analog values, beside the exact function of its integer operands."""
        found = []

        def observe(node: ir.Node, step: int, values: Mapping[str, Tensor]) -> None:
            for each in self.record.approximated:
                if each.result.name in values:
                    found.append(_least_exact(self._name_in_graph(self.exact[each.node]), each, values))

        if self.record.approximated:
            Interpreter(self.program, Integers(self.program, self.record)).run(batch, spikes, observe)
        return found


def _least_exact(name: str, call: Approximated, values: Mapping[str, Tensor]) -> Rounding:
    """The one element that comes nearest to its bound, or goes furthest past it."""
    given, *operands = (values[x.name].double() / x.single_scale for x in (call.result, *call.operands))
    if call.function == "log":
        operands = [operands[0].clamp(min=1 / call.operands[0].single_scale)]
    limit = float(call.bound.limit)
    wanted = ir.FUNCTIONS[call.function].evaluate(*operands)
    result, exact = (x.clamp(-limit, limit).numpy().ravel() for x in (given, wanted))
    error = call.bound.error + call.bound.relative * np.abs(exact)
    worst = np.argmax(np.abs(result - exact) - error)
    quantity = "product" if call.function == "mul" else f"value of {call.function}"
    return Rounding(name, quantity, result[worst], exact[worst], error[worst])


def _arrays(values: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: x[0].numpy() for name, x in values.items()}


def _arguments(node: ir.Stateful) -> list[str]:
    """The names that its inputs have in a program."""
    return [f"{node.name}:{argument}" for argument in node.cell.formula.arguments]


class _Watched(NamedTuple):
    """Each is [1, T, batch, ...]: values `inside` neurons, the output as it is collected, and the result."""

    inside: dict[str, Tensor]
    steps: Tensor
    result: Tensor


def _watch(interpreter: Interpreter, batch: np.ndarray, forced: ir.Spikes, names: set[str]) -> _Watched:
    program, seen = interpreter.program, defaultdict(list)

    def observe(node: ir.Node, step: int, values: Mapping[str, Tensor]) -> None:
        if step in program.recorded.get(node.name, ()):
            for name in names & values.keys():
                seen[name].append(values[name].expand_as(values[node.name]))

    outcome = interpreter.run(batch, forced, observe)
    inside = {name: torch.stack(values, dim=1) for name, values in seen.items()}
    return _Watched(
        inside, interpreter.domain.read(program.collect, 0, outcome.steps), outcome.result[:, None]
    )


def _rounding(name: str, quantity: str, integer: Tensor, exact: Tensor, intervals: Tensor) -> Rounding:
    error = (
        (intervals - exact).abs().amax(0).nan_to_num(torch.inf, torch.inf)
    )  # an endless interval times zero
    return Rounding(name, quantity, integer[0].numpy(), exact[0].numpy(), error.numpy())
