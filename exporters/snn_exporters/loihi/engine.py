"""The fixed-point engine: what Lava's bit-accurate models give, a batch and a layer at a time."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.progress import log
from snn_exporters.loihi.arithmetic import Neurons, Wires, channels_first, channels_last
from snn_exporters.loihi.fixed import FixedNetwork, trace_of
from snn_exporters.loihi.form import Host, Population, Role

CHUNK_VALUES = 2**20  # of the largest layer over all steps, so that its sums stay in the cache


@dataclass
class Activity:
    """What one population did with a batch. `wraps` and `saturations` count neuron updates."""

    spikes_last: np.ndarray
    voltages_last: np.ndarray
    wraps: int = 0
    saturations: int = 0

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
        shapes: dict[str | Host, ir.Shape] = {each.name: each.shape for each in circuit.populations}
        shapes |= {Host.INPUT: network.graph.input.shape, Host.CLOCK: (1,)}
        self._neurons = {p.name: Neurons(network.neurons[p.name], p.shape) for p in circuit.populations}
        self._wires = {
            p.name: [Wires(part, shapes[part.source], p.shape, circuit.steps) for part in p.projections]
            for p in circuit.populations
        }
        widest = max(map(prod, shapes.values()))
        self._chunk = max(
            CHUNK_VALUES // (widest * circuit.steps), 8 if widest * circuit.steps < 2**23 else 1
        )
        if any(map(_is_loop, circuit.stages)):  # there the cost is in the number of calls
            self._chunk *= 32
        self._warned: set[str] = set()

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
                self._warn(population)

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
        payloads = (
            self.network.encode(batch).astype(np.int32).reshape(len(batch), -1, prod(graph.input.shape))
        )
        signals: Signals = {
            Host.INPUT: channels_last(payloads.swapaxes(0, 1), graph.input.shape),
            Host.CLOCK: np.ones((1, len(batch), 1, 1), np.uint8),
        }
        reads_left = Counter(part.source for each in circuit.populations for part in each.projections)
        for stage in circuit.stages:
            activities = {each.name: self._blank(each, len(batch), voltages) for each in stage}
            for each in stage:
                given = (forced or {}).get(each.name)
                own = activities[each.name].spikes_last
                signals[each.name] = own if given is None else channels_last(given.view(np.uint8), each.shape)
            self._run_stage(stage, signals, activities, len(batch))
            for each in stage:
                observe(each, activities[each.name])
                for part in each.projections:
                    reads_left[part.source] -= 1
                    if not reads_left[part.source]:
                        del signals[part.source]

    def _blank(self, population: Population, samples: int, voltages: bool) -> Activity:
        channels = population.shape[0] if len(population.shape) == 3 else population.size
        steps, shape = self.network.circuit.steps, (samples, population.size // channels, channels)
        kept = steps if voltages or population.role is Role.READOUT else 0
        return Activity(np.empty((steps, *shape), np.uint8), np.empty((kept, *shape), np.int32))

    def _run_stage(
        self, stage: tuple[Population, ...], signals: Signals, activities: dict[str, Activity], samples: int
    ) -> None:
        steps = range(self.network.circuit.steps)
        spans = [steps[step : step + 1] for step in steps] if _is_loop(stage) else [steps]
        ordered = sorted(stage, key=lambda population: population.start)
        states = {each.name: self._neurons[each.name].at_rest(samples) for each in stage}
        for span in spans:
            for each in ordered:
                parts = [wires(signals[wires.projection.source], span) for wires in self._wires[each.name]]
                inputs = sum(parts[1:], parts[0]) if parts else np.zeros((1, samples, each.size), np.int32)
                activity, part = activities[each.name], slice(span.start, span.stop)
                wraps, saturations = self._neurons[each.name].run(
                    inputs, states[each.name], activity.spikes_last[part], activity.voltages_last[part]
                )
                activity.wraps += int(wraps)
                activity.saturations += int(saturations)

    def _warn(self, population: Population) -> None:
        if population.name not in self._warned:
            self._warned.add(population.name)
            log.warning(
                "layer %s overflows its 24 bits on data that its scales were not calibrated on; "
                "the results are those of Loihi's arithmetic, overflow included",
                population.path,
            )


def _is_loop(stage: tuple[Population, ...]) -> bool:
    return len(stage) > 1 or any(part.source == stage[0].name for part in stage[0].projections)
