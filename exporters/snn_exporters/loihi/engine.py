"""The fixed-point engine: what Lava's bit-accurate models give, a batch and a layer at a time."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.doubts import warn
from snn_exporters.loihi.fixed import FixedNetwork, trace_of
from snn_exporters.loihi.form import Circuit, Host, Population, Projection, Role
from snn_exporters.loihi.kernels.layout import channels_first, channels_last
from snn_exporters.loihi.kernels.neurons import IntegerNeurons
from snn_exporters.loihi.kernels.projections import IntegerProjection

CHUNK_VALUES = 2**20  # of the largest layer over all steps, so that its sums stay in the cache


@dataclass
class Activity:
    """What one population did with a batch.

    `wraps` and `saturations` count neuron updates, and `leaks` the spikes that would reach the next sample.
    """

    spikes_last: np.ndarray
    voltages_last: np.ndarray
    wraps: int = 0
    saturations: int = 0
    leaks: int = 0

    @classmethod
    def blank(cls, population: Population, steps: int, samples: int, voltages: bool = False) -> "Activity":
        channels = population.shape[0] if len(population.shape) == 3 else population.size
        shape = (samples, population.size // channels, channels)
        kept = steps if voltages or population.role is Role.READOUT else 0
        return cls(np.empty((steps, *shape), np.uint8), np.empty((kept, *shape), np.int32))

    def advance(self, neurons: IntegerNeurons, inputs: np.ndarray, state: np.ndarray, span: range) -> None:
        wraps, saturations = neurons.run(inputs, state, span, self.spikes_last, self.voltages_last)
        self.wraps += int(wraps)
        self.saturations += int(saturations)

    @property
    def spikes(self) -> np.ndarray:
        """[steps, batch, elements]."""
        return channels_first(self.spikes_last).view(bool)

    @property
    def voltages(self) -> np.ndarray:
        """[steps, batch, elements], after the reset."""
        return channels_first(self.voltages_last)


Observe = Callable[[Population, Activity], None]
Signals = dict[str | Host, np.ndarray]


class FixedEngine:
    def __init__(self, network: FixedNetwork) -> None:
        self.network = network
        circuit = network.circuit
        shapes = source_shapes(network.graph, circuit)
        self._steps = steps = circuit.steps if network.always_silent else circuit.hardware_period
        self._neurons, self._wires, self._inhibited = {}, {}, {}
        for each in circuit.populations:
            inhibited = self._inhibited[each.name] = range(0)
            if not network.always_silent:
                inhibited = self._inhibited[each.name] = range(steps - each.inhibited_steps, steps)
            self._neurons[each.name] = IntegerNeurons(
                network.neurons[each.name], each.shape, circuit.steps, inhibited
            )
            parts = (self._through_idle_steps(part) for part in each.projections)
            self._wires[each.name] = [
                IntegerProjection(part, shapes[part.source], each.shape) for part in parts
            ]
        widest = max(map(prod, shapes.values()))
        self._chunk = max(CHUNK_VALUES // (widest * steps), 8 if widest * steps < 2**23 else 1)
        if any(len(circuit.spans(stage, steps)) > 1 for stage in circuit.stages):
            self._chunk *= 32  # in a loop the cost is in the number of calls

    def _through_idle_steps(self, part: Projection) -> Projection:
        """Only the host and the relays stop when a sample ends."""
        if self.network.always_silent or part.relayed or isinstance(part.source, Host):
            return part
        return replace(
            part, taps=(replace(part.taps[0], steps=range(part.taps[0].steps.start, self._steps)),)
        )

    def trace(self, batch: np.ndarray, record: bool = False) -> ir.Trace:
        """Run a batch, keeping every neuron's spikes if asked to `record`."""
        output, spikes = self.collect(batch, record, {})
        return trace_of(self.network.graph, output, self.network.output_scale, spikes)

    def collect(
        self, batch: np.ndarray, record: bool, forced: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The output population's values and the neurons' spikes, all as [steps, batch, elements]."""
        network = self.network
        outputs: list[np.ndarray] = []
        spikes: dict[str, list[np.ndarray]] = {}

        def keep(population: Population, activity: Activity) -> None:
            readout = population.role is Role.READOUT
            if population.name == network.circuit.output:
                outputs.append(activity.voltages if readout else activity.spikes)
            if record and population.role is Role.NEURON:
                spikes.setdefault(population.name, []).append(activity.spikes)
            if activity.wraps or (readout and activity.saturations):
                warn(
                    f"Layer {population.path} overflows its 24 bits on data that its scales were not "
                    "calibrated on; the results are those of Loihi's arithmetic, overflow included."
                )
            if activity.leaks and not forced:
                warn(
                    f"Layer {population.path} fires between samples on data that its scales were not "
                    "calibrated on; in Lava those spikes reach the next sample, and here they do not."
                )

        for first in range(0, len(batch), self._chunk):
            part = slice(first, first + self._chunk)
            self.run(batch[part], keep, {name: given[:, part] for name, given in forced.items()})
        recorded = {name: np.concatenate(parts, axis=1) for name, parts in spikes.items()}
        return np.concatenate(outputs, axis=1), recorded

    def run(
        self,
        batch: np.ndarray,
        observe: Observe,
        forced: Mapping[str, np.ndarray] | None = None,
        voltages: bool = False,
    ) -> None:
        """Show `observe` each population's activity; only the readout's has voltages, unless asked.

        Later layers read the `forced` spikes of a population, [steps, batch, elements], not its own.
        """
        circuit, graph = self.network.circuit, self.network.graph
        signals = host_payloads(graph, self.network.encode(batch))
        reads_left = Counter(part.source for each in circuit.populations for part in each.projections)
        for stage in circuit.stages:
            activities = {
                each.name: Activity.blank(each, self._steps, len(batch), voltages) for each in stage
            }
            for each in stage:
                signals[each.name] = activities[each.name].spikes_last
                if (given := (forced or {}).get(each.name)) is not None:
                    given = np.pad(given.view(np.uint8), ((0, self._steps - len(given)), (0, 0), (0, 0)))
                    signals[each.name] = channels_last(given, each.shape)
            self._run_stage(stage, signals, activities, len(batch))
            for each in stage:
                activity = activities[each.name]
                activity.leaks = int(activity.spikes_last[self._inhibited[each.name]].sum())
                activity.spikes_last = activity.spikes_last[: circuit.steps]
                activity.voltages_last = activity.voltages_last[: circuit.steps]
                observe(each, activity)
                for part in each.projections:
                    reads_left[part.source] -= 1
                    if not reads_left[part.source]:
                        del signals[part.source]

    def _run_stage(
        self, stage: tuple[Population, ...], signals: Signals, activities: dict[str, Activity], samples: int
    ) -> None:
        def currents(population: Population, span: range, in_stage: bool) -> list[np.ndarray]:
            wanted = (
                w for w in self._wires[population.name] if (w.projection.source in activities) == in_stage
            )
            return [wires(signals[wires.projection.source], span) for wires in wanted]

        outside = {
            each.name: total(currents(each, range(self._steps), False), samples, each.size) for each in stage
        }
        states = {each.name: self._neurons[each.name].at_rest(samples) for each in stage}
        for span in self.network.circuit.spans(stage, self._steps):
            for each in sorted(stage, key=lambda population: population.start):
                given = outside[each.name]
                inputs = sum(
                    currents(each, span, True), given[span.start : span.stop] if len(given) > 1 else given
                )
                activities[each.name].advance(self._neurons[each.name], inputs, states[each.name], span)


def total(currents: list[np.ndarray], samples: int, size: int) -> np.ndarray:
    return sum(currents[1:], currents[0]) if currents else np.zeros((1, samples, size), np.int32)


def source_shapes(graph: ir.Graph, circuit: Circuit) -> dict[str | Host, ir.Shape]:
    hosts: dict[str | Host, ir.Shape] = {Host.INPUT: graph.input.shape, Host.CLOCK: (1,)}
    return hosts | {each.name: each.shape for each in circuit.populations}


def host_payloads(graph: ir.Graph, payloads: np.ndarray) -> Signals:
    frames = payloads.astype(np.int32).reshape(len(payloads), -1, prod(graph.input.shape))
    return {
        Host.INPUT: channels_last(frames.swapaxes(0, 1), graph.input.shape),
        Host.CLOCK: np.ones((1, len(payloads), 1, 1), np.uint8),
    }
