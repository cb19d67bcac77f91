"""The integer network as the core sees it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.doubts import warn
from snn_deploy.errors import DeployError
from snn_deploy.integers import IntegerNetwork, QuantisedLayer, Rounding
from snn_deploy.integers.network import Spikes
from snn_exporters.c.engine import Engine, FloatForm, as_recorded, read_out, whole_output
from snn_exporters.c.fixed.engine import IntegerEngine
from snn_exporters.c.fixed.formats import Grain, Held, Ledger, Scales
from snn_exporters.c.fixed.intervals import ExactEngine, IntervalEngine, widened
from snn_exporters.c.program import Pointwise, Program


@dataclass(frozen=True, kw_only=True, eq=False)
class CNetwork(IntegerNetwork):
    """`program` is `exact` in integers. One step of its output is in the format `step_output`."""

    graph: ir.Graph
    exact: Program
    program: Program
    ledger: Ledger
    step_output: Held
    scales: Scales
    layers: tuple[QuantisedLayer, ...] = ()

    def encode(self, batch: np.ndarray) -> np.ndarray:
        """The input as firmware must give it: scaled, rounded and limited to 16 bits."""
        held = self.ledger.held[self.exact.input.name]
        integers = np.rint(batch.astype(np.float64) * held.scale)
        if not np.isfinite(integers).all():
            raise DeployError("the input has NaN or infinite values, which integers cannot hold")
        if held.whole and not np.array_equal(integers, batch):
            raise DeployError("the input is taken as events, but has fractions; use --input-kind analog")
        if integers.min() < held.low or integers.max() > held.high:
            warn(
                f"Some inputs are past {held.high / held.single_scale:.4g} in size, and were clipped; "
                "calibrate on data of the full range."
            )
        return np.clip(integers, held.low, held.high).astype(np.int16)

    def decode(self, output: np.ndarray, spikes: Mapping[str, np.ndarray]) -> ir.Trace:
        """From the integers that the C code gives to the model's units."""
        shaped = output.reshape(len(output), *self.graph.output_shape)
        return ir.Trace((shaped / self.scales.output).astype(np.float32), self._decoded(spikes))

    def run(self, batch: np.ndarray, forced: Spikes | None = None) -> ir.Trace:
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
        return FloatForm(self.graph, self.exact)

    def roundings(self, batch: np.ndarray, spikes: Spikes) -> Iterator[Rounding]:
        yield from self._parameters(self.program, self.ledger)
        if self.program.head and self.ledger.head:
            yield from self._parameters(self.program.head, self.ledger.head)
        yield from self._currents(batch, spikes)

    def _run(self, batch: np.ndarray, forced: Spikes) -> tuple[Tensor, dict[str, np.ndarray]]:
        engine = IntegerEngine(self.program)
        steps, spikes = engine.run(self._samples(batch), self._forced(forced))
        for path in engine.saturations:
            warn(f"Some values of layer {path} are far past its usual range, and saturate in integers.")
        return steps, {name: values[:, 0].numpy() for name, values in spikes.items()}

    def _samples(self, batch: np.ndarray) -> Tensor:
        return torch.from_numpy(self.encode(batch)).long()[None]

    def _forced(self, spikes: Spikes) -> dict[str, Tensor]:
        forced = {}
        for name, values in spikes.items():
            held = self.ledger.held[name]
            integers = values if values.dtype == bool else np.rint(values * np.float64(held.single_scale))
            forced[name] = torch.tensor(integers).long().clamp(held.low, held.high)[:, None]
        return forced

    def _decoded(self, spikes: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        scales = {name: self.ledger.held[name].single_scale for name in spikes}
        return as_recorded(self.graph, {n: x if scales[n] == 1 else x / scales[n] for n, x in spikes.items()})

    def _in_graph(self, node: ir.Node) -> str:
        """The node of the graph that stands for one of a program."""
        same = [each.name for each in self.graph.nodes if each.path == node.path]
        return node.name if node.name in same else next(iter(same), self.graph.output)

    def _parameters(self, program: Program, ledger: Ledger) -> Iterator[Rounding]:
        nodes = [node for node in program.nodes if isinstance(node, Pointwise)]
        owners = {name: node for node in nodes for name in node.formula.constants}
        for each in ledger.parameters:
            if node := owners.get(each.name):
                integer = node.formula.constants[each.name] / each.scale
                yield Rounding(self._in_graph(node), each.quantity, integer, each.exact, each.error)

    def _currents(self, batch: np.ndarray, spikes: Spikes) -> Iterator[Rounding]:
        held, exact = self.ledger.held, self.exact
        currents = {name: node.name for node in self.graph.spiking for name in _arguments(node)}
        samples = torch.tensor(batch, dtype=torch.float64)[None]
        forced = {name: torch.tensor(values, dtype=torch.float64)[:, None] for name, values in spikes.items()}
        loose = {name: _held_as(x.movedim(1, 0), held[name]).movedim(0, 1) for name, x in forced.items()}
        integers, steps = _watched(
            IntegerEngine(self.program),
            self._samples(batch),
            self._forced(spikes),
            {held[n].name for n in currents if n in held},
        )
        values, exact_steps = _watched(ExactEngine(exact), samples, forced, set(currents))
        given = _held_as(samples, held[exact.input.name])
        ends, end_steps = _watched(IntervalEngine(exact, self.ledger), given, loose, set(currents))
        for name in currents.keys() & held.keys():
            integer = integers[held[name].name].double() / held[name].single_scale
            yield _rounding(currents[name], "current", integer, values[name], ends[name])
        end_steps = _after_output(exact, self.ledger, end_steps)
        integer = steps.double() / self.step_output.single_scale
        yield _rounding(self.graph.output, "current", integer, exact_steps, end_steps)
        if exact.head and self.ledger.head:
            head_ends, _ = IntervalEngine(exact.head, self.ledger.head).run(read_out(exact, end_steps))
            integer = whole_output(IntegerEngine(self.program), steps).double() / self.scales.output
            value = whole_output(ExactEngine(exact), exact_steps)
            head_ends = _after_output(exact.head, self.ledger.head, head_ends)
            yield _rounding(
                self.graph.output, "final output", integer[None, None], value[None, None], head_ends
            )


def _arguments(node: ir.Stateful) -> list[str]:
    """The names that its inputs have in a program."""
    return [f"{node.name}:{argument}" for argument in node.cell.formula.arguments]


def _held_as(x: Tensor, held: Held) -> Tensor:
    slack = 0.0 if held.whole else 0.5 / held.single_scale
    return widened(x, Grain(slack, held.magnitude / held.single_scale - slack * 2))


def _after_output(program: Program, ledger: Ledger, steps: Tensor) -> Tensor:
    return widened(steps.movedim(1, 0), ledger.results[program.output.name]).movedim(0, 1)


def _watched(
    engine: Engine, samples: Tensor, forced: Mapping[str, Tensor], names: set[str]
) -> tuple[dict[str, Tensor], Tensor]:
    """The steps of some values inside neurons, and those of the output."""
    seen = defaultdict(list)

    def observe(node: ir.Node, step: int, values: Mapping[str, Tensor]) -> None:
        if isinstance(node, Pointwise) and node.cell and step - node.lag < engine.program.steps:
            for name in names & values.keys():
                seen[name].append(values[name].expand_as(values[node.name]))

    steps, _ = engine.run(samples, forced, observe)
    return {name: torch.stack(values) for name, values in seen.items()}, steps


def _rounding(name: str, quantity: str, integer: Tensor, exact: Tensor, ends: Tensor) -> Rounding:
    error = (ends - exact).abs().amax(1)
    return Rounding(name, quantity, integer[:, 0].numpy(), exact[:, 0].numpy(), error.numpy())
