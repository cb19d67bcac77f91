"""The fixed-point engine: what Lava's bit-accurate models give, a batch and a layer at a time."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import warn
from snn_exporters.loihi.circuit import Circuit, Host, Population, Projection, Role, Signals, trace_of
from snn_exporters.loihi.fixed import FixedNetwork
from snn_exporters.loihi.kernels.layout import channels_first, channels_last, positions_and_channels
from snn_exporters.loihi.kernels.neurons import IntegerNeurons
from snn_exporters.loihi.kernels.projections import IntegerProjection

CHUNK_VALUES = 2**20  # of the largest layer over all steps, so that its sums stay in the cache
LEAST_CHUNK = 8  # samples, to share the cost of fetching the weights
HUGE_LAYER = 2**23  # values in one sample, from which memory matters more


@dataclass
class Activity:
    """What one population did with a batch.

    The two arrays are in the kernels' layout. `wraps` and `saturations` count neuron updates, and `leaks`
    the spikes that would reach the next sample.
    """

    kernel_spikes: np.ndarray
    kernel_voltages: np.ndarray
    wraps: int = 0
    saturations: int = 0
    leaks: int = 0

    @classmethod
    def blank(cls, population: Population, steps: int, samples: int, voltages: bool = False) -> "Activity":
        shape = (samples, *positions_and_channels(population.shape))
        kept = steps if voltages or population.role is Role.READOUT else 0
        return cls(np.empty((steps, *shape), np.uint8), np.empty((kept, *shape), np.int32))

    def advance(self, neurons: IntegerNeurons, inputs: np.ndarray, state: np.ndarray, span: range) -> None:
        wraps, saturations = neurons.run(inputs, state, span, self.kernel_spikes, self.kernel_voltages)
        self.wraps += wraps
        self.saturations += saturations

    @property
    def spikes(self) -> np.ndarray:
        """[steps, batch, elements]."""
        return channels_first(self.kernel_spikes).view(bool)

    @property
    def voltages(self) -> np.ndarray:
        """[steps, batch, elements], after the reset."""
        return channels_first(self.kernel_voltages)


Observe = Callable[[Population, Activity], None]


class FixedEngine:
    def __init__(self, network: FixedNetwork) -> None:
        self.network, circuit = network, network.circuit
        shapes = source_shapes(network.graph, circuit)
        self._steps = circuit.steps if network.always_silent else circuit.hardware_period
        self._neurons, self._projections = {}, {}
        for each in circuit.populations:
            lif = network.neurons[each.name]
            self._neurons[each.name] = IntegerNeurons(lif, each.shape, circuit.steps, self._inhibited(each))
            parts = map(self._through_idle_steps, each.projections)
            self._projections[each.name] = [IntegerProjection(p, shapes[p.source], each.shape) for p in parts]
        widest = max(map(prod, shapes.values())) * self._steps
        self._chunk = max(CHUNK_VALUES // widest, LEAST_CHUNK if widest < HUGE_LAYER else 1)
        if any(len(circuit.spans(stage, self._steps)) > 1 for stage in circuit.stages):
            self._chunk *= 32  # in a loop the cost is in the number of calls

    def _inhibited(self, population: Population) -> range:
        if self.network.always_silent:  # the idle steps are not run
            return range(0)
        return range(self._steps - population.inhibited_steps, self._steps)

    def _through_idle_steps(self, part: Projection) -> Projection:
        """Only the host and the relays stop when a sample ends."""
        if self.network.always_silent or part.relayed or isinstance(part.source, Host):
            return part
        [tap] = part.taps
        return replace(part, taps=(replace(tap, steps=range(tap.steps.start, self._steps)),))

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
            if population.name == network.circuit.output:
                outputs.append(activity.voltages if population.role is Role.READOUT else activity.spikes)
            if record and population.role is Role.NEURON:
                spikes.setdefault(population.name, []).append(activity.spikes)
            _warn_past_calibration(population, activity, bool(forced))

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
                signals[each.name] = activities[each.name].kernel_spikes
                if (given := (forced or {}).get(each.name)) is not None:
                    given = np.pad(given.view(np.uint8), ((0, self._steps - len(given)), (0, 0), (0, 0)))
                    signals[each.name] = channels_last(given, each.shape)
            self._run_stage(stage, signals, activities, len(batch))
            for each in stage:
                activity = activities[each.name]
                activity.leaks = int(activity.kernel_spikes[self._inhibited(each)].sum())
                activity.kernel_spikes = activity.kernel_spikes[: circuit.steps]
                activity.kernel_voltages = activity.kernel_voltages[: circuit.steps]
                observe(each, activity)
                for part in each.projections:
                    reads_left[part.source] -= 1
                    if not reads_left[part.source]:
                        del signals[part.source]

    def _run_stage(
        self, stage: tuple[Population, ...], signals: Signals, activities: dict[str, Activity], samples: int
    ) -> None:
        def currents(population: Population, span: range, from_stage: bool) -> list[np.ndarray]:
            return [
                each(signals[each.projection.source], span)
                for each in self._projections[population.name]
                if (each.projection.source in activities) == from_stage
            ]

        # Earlier stages are known for all steps, so only a loop's own synapses go step by step.
        outside = {
            each.name: summed(currents(each, range(self._steps), from_stage=False), samples, each.size)
            for each in stage
        }
        states = {each.name: self._neurons[each.name].at_rest(samples) for each in stage}
        for span in self.network.circuit.spans(stage, self._steps):
            for each in sorted(stage, key=lambda population: population.start):
                given = outside[each.name]
                if len(given) > 1:
                    given = given[span.start : span.stop]
                inputs = sum(currents(each, span, from_stage=True), given)
                activities[each.name].advance(self._neurons[each.name], inputs, states[each.name], span)


def _warn_past_calibration(population: Population, activity: Activity, forced: bool) -> None:
    """A spiking neuron's potential saturates only far below its threshold, which does little harm."""
    output_saturates = population.role is Role.READOUT and activity.saturations
    if activity.wraps or output_saturates:
        warn(
            f"Layer {population.path} overflows its 24 bits on data that its scales were not "
            "calibrated on; the results are those of Loihi's arithmetic, overflow included."
        )
    if activity.leaks and not forced:
        warn(
            f"Layer {population.path} fires between samples on data that its scales were not "
            "calibrated on; in Lava those spikes reach the next sample, and here they do not."
        )


def summed(currents: list[np.ndarray], samples: int, size: int) -> np.ndarray:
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
