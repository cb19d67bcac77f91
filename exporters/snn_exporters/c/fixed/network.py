"""The integer network as the core sees it: it runs, and states the error of each rounding."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.integers import IntegerNetwork, QuantisedLayer, Rounding
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_exporters.c.engine import FloatProgramSource, ProgramEngine, as_recorded, read_out, whole_output
from snn_exporters.c.fixed.engine import IntegerEngine
from snn_exporters.c.fixed.formats import FixedPoint, InterfaceScales, QuantisationRecord, RoundingBound
from snn_exporters.c.fixed.intervals import DoubleEngine, IntervalEngine, rescaled
from snn_exporters.c.program import Pointwise, StepProgram


@dataclass(frozen=True, kw_only=True, eq=False)
class CNetwork(IntegerNetwork):
    """`program` is the float program `exact` in integers. A step's output has the format `step_output`."""

    graph: ir.Graph
    exact: StepProgram
    program: StepProgram
    record: QuantisationRecord
    step_output: FixedPoint
    scales: InterfaceScales
    layers: tuple[QuantisedLayer, ...] = ()

    def encode(self, batch: np.ndarray) -> np.ndarray:
        """The input as firmware must give it: scaled, rounded and limited to 16 bits."""
        given = self.record.formats[self.exact.input.name]
        integers = np.rint(batch.astype(np.float64) * given.scale)
        if not np.isfinite(integers).all():
            raise DeployError("the input has NaN or infinite values, which integers cannot hold")
        if given.whole and not np.array_equal(integers, batch):
            raise DeployError("the input is taken as events, but has fractions; use --input-kind analog")
        if integers.min() < given.low or integers.max() > given.high:
            warn(
                f"Some inputs are past {given.high / given.single_scale:.4g} in size, and were clipped; "
                "calibrate on data of the full range."
            )
        return np.clip(integers, given.low, given.high).astype(np.int16)

    def decode(self, output: np.ndarray, spikes: Mapping[str, np.ndarray]) -> ir.Trace:
        """From the integers that the C code gives to the model's units."""
        shaped = output.reshape(len(output), *self.graph.output_shape)
        return ir.Trace((shaped / self.scales.output).astype(np.float32), self._decoded(spikes))

    def run(self, batch: np.ndarray, forced: ir.Spikes | None = None) -> ir.Trace:
        steps, spikes = self._run(batch, forced or {})
        output = steps[:, 0].numpy() / self.step_output.scale
        return ir.Trace(output.astype(np.float32), self._decoded(spikes))

    def trace(self, batch: np.ndarray, record: bool = False) -> ir.Trace:
        output, spikes = self.integers(batch)
        return self.decode(output, spikes if record else {})

    def integers(self, batch: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The output and the spikes, exactly as the C code holds them."""
        steps, spikes = self._run(batch, {})
        return whole_output(IntegerEngine(self.program), steps).numpy(), spikes

    def saturations(self, batch: np.ndarray) -> Counter[str]:
        engine = IntegerEngine(self.program)
        engine.run(self._samples(batch))
        return engine.saturations

    def float_form(self) -> ir.Source:
        return FloatProgramSource(self.graph, self.exact)

    def roundings(self, batch: np.ndarray, spikes: ir.Spikes) -> Iterator[Rounding]:
        yield from self._constants(self.program, self.record)
        if self.program.head and self.record.head:
            yield from self._constants(self.program.head, self.record.head)
        yield from self._currents(batch, spikes)

    def _run(self, batch: np.ndarray, forced: ir.Spikes) -> tuple[Tensor, dict[str, np.ndarray]]:
        engine = IntegerEngine(self.program)
        steps, spikes = engine.run(self._samples(batch), self._forced(forced))
        for path in engine.saturations:
            warn(f"Some values of layer {path} are far past its usual range, and saturate in integers.")
        return steps, {name: values[:, 0].numpy() for name, values in spikes.items()}

    def _samples(self, batch: np.ndarray) -> Tensor:
        return torch.from_numpy(self.encode(batch)).long()[None]

    def _forced(self, spikes: ir.Spikes) -> dict[str, Tensor]:
        forced = {}
        for name, values in spikes.items():
            stored = self.record.formats[name]
            integers = values if values.dtype == bool else np.rint(values * np.float64(stored.single_scale))
            forced[name] = torch.tensor(integers).long().clamp(stored.low, stored.high)[:, None]
        return forced

    def _decoded(self, spikes: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        scales = {name: self.record.formats[name].single_scale for name in spikes}
        return as_recorded(self.graph, {n: x if scales[n] == 1 else x / scales[n] for n, x in spikes.items()})

    def _name_in_graph(self, node: ir.Node) -> str:
        """A program has nodes that the graph lacks. For those, another of the same module stands in."""
        same = [each.name for each in self.graph.nodes if each.path == node.path]
        return node.name if node.name in same else next(iter(same), self.graph.output)

    def _constants(self, program: StepProgram, record: QuantisationRecord) -> Iterator[Rounding]:
        nodes = [node for node in program.nodes if isinstance(node, Pointwise)]
        owners = {name: node for node in nodes for name in node.formula.constants}
        for each in record.constants:
            if node := owners.get(each.name):
                integer = node.formula.constants[each.name] / each.scale
                yield Rounding(self._name_in_graph(node), each.quantity, integer, each.exact, each.error)

    def _currents(self, batch: np.ndarray, spikes: ir.Spikes) -> Iterator[Rounding]:
        """Three runs on the same spikes: in integers, in double precision, and on intervals."""
        formats, exact = self.record.formats, self.exact
        neurons = {
            name: node.name for node in self.graph.spiking for name in _arguments(node) if name in formats
        }
        samples = torch.tensor(batch, dtype=torch.float64)[None]
        forced = {name: torch.tensor(values, dtype=torch.float64)[:, None] for name, values in spikes.items()}
        integers, integer_steps = _run_recording(
            IntegerEngine(self.program),
            self._samples(batch),
            self._forced(spikes),
            {formats[name].name for name in neurons},
        )
        values, exact_steps = _run_recording(DoubleEngine(exact), samples, forced, set(neurons))
        intervals, interval_steps = _run_recording(
            IntervalEngine(exact, self.record),
            rescaled(samples, _bound_of(formats[exact.input.name])),
            {name: _rescaled_steps(x, _bound_of(formats[name])) for name, x in forced.items()},
            set(neurons),
        )
        for name, neuron in neurons.items():
            integer = integers[formats[name].name].double() / formats[name].single_scale
            yield _rounding(neuron, "current", integer, values[name], intervals[name])
        yield from self._outputs(integer_steps, exact_steps, interval_steps)

    def _outputs(self, integers: Tensor, values: Tensor, intervals: Tensor) -> Iterator[Rounding]:
        """From the output's steps in each of the three runs."""
        exact, record, name = self.exact, self.record, self.graph.output
        intervals = _rescaled_steps(intervals, record.results[exact.output.name])
        yield _rounding(name, "current", integers.double() / self.step_output.single_scale, values, intervals)
        if exact.head and record.head:
            intervals, _ = IntervalEngine(exact.head, record.head).run(read_out(exact, intervals))
            intervals = _rescaled_steps(intervals, record.head.results[exact.head.output.name])
            integer = whole_output(IntegerEngine(self.program), integers).double() / self.scales.output
            value = whole_output(DoubleEngine(exact), values)
            yield _rounding(name, "final output", integer[None, None], value[None, None], intervals)


def _arguments(node: ir.Stateful) -> list[str]:
    """The names that its inputs have in a program."""
    return [f"{node.name}:{argument}" for argument in node.cell.formula.arguments]


def _bound_of(stored: FixedPoint) -> RoundingBound:
    """For an exact value that is put into this format."""
    error = 0.0 if stored.whole else 0.5 / stored.single_scale
    return RoundingBound(error, stored.magnitude / stored.single_scale - 2 * error)


def _rescaled_steps(steps: Tensor, bound: RoundingBound) -> Tensor:
    return rescaled(steps.movedim(1, 0), bound).movedim(0, 1)


def _run_recording(
    engine: ProgramEngine, samples: Tensor, forced: Mapping[str, Tensor], names: set[str]
) -> tuple[dict[str, Tensor], Tensor]:
    """The steps of the values `names` inside neurons, and the steps of the output."""
    seen = defaultdict(list)

    def observe(node: ir.Node, step: int, values: Mapping[str, Tensor]) -> None:
        if isinstance(node, Pointwise) and node.cell and step - node.lag < engine.program.steps:
            for name in names & values.keys():
                seen[name].append(values[name].expand_as(values[node.name]))

    steps, _ = engine.run(samples, forced, observe)
    return {name: torch.stack(values) for name, values in seen.items()}, steps


def _rounding(name: str, quantity: str, integer: Tensor, exact: Tensor, intervals: Tensor) -> Rounding:
    error = (intervals - exact).abs().amax(1)
    return Rounding(name, quantity, integer[:, 0].numpy(), exact[:, 0].numpy(), error.numpy())
