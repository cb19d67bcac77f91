"""Try each population's scales on the reference run, and keep the one with the least error."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.integers import CLIP_LEVELS, Peaks, ReferenceRun, least_error
from snn_exporters.loihi.circuit import Circuit, Population, Role, Signals, in_chip_steps
from snn_exporters.loihi.engine import host_payloads, source_shapes
from snn_exporters.loihi.float_engine import FloatCircuit, tapped
from snn_exporters.loihi.kernels.layout import channels_last
from snn_exporters.loihi.quantise.rounding import LayerData, RoundedPopulation, best_rounding
from snn_exporters.loihi.quantise.scales import ScaleChoice, ScaleOptions, with_outliers_apart

WORTH_A_TRY = 1.3  # some step must be this much finer than at the last scale tried


class RoundedGroup(NamedTuple):
    input_scale: float
    layers: dict[str, RoundedPopulation]

    def error(self) -> float:
        return sum(float(layer.errors.sum()) for layer in self.layers.values())


class ScaleSearch:
    """Without an `input_peak` the input is event counts, which are sent as they are."""

    def __init__(
        self,
        graph: ir.Graph,
        circuit: Circuit,
        peaks: Peaks,
        reference: ReferenceRun,
        input_peak: float | None,
    ) -> None:
        self._graph, self._samples, self._input_peak = graph, reference.samples, input_peak
        self._circuit, self._peaks = circuit, peaks
        self._steps, self._shapes = range(circuit.steps), source_shapes(graph, circuit)
        known = in_chip_steps(graph, reference.spikes)
        self._float = FloatCircuit(graph, circuit).signals(reference.samples, known)

    def best(self, group: Sequence[Population], may_split: bool) -> RoundedGroup:
        """The populations that read the input share its scale, and so must come as one `group`."""
        variants = [list(group)]
        if may_split and any(split := [with_outliers_apart(each) for each in group]):
            variants.append([apart or whole for apart, whole in zip(split, group, strict=True)])
        candidates = (self._candidates([self._options(each) for each in variant]) for variant in variants)
        return least_error(chain.from_iterable(candidates), RoundedGroup.error)

    def _options(self, population: Population) -> ScaleOptions:
        peaks = self._peaks
        seen = (peaks.currents | peaks.potentials).get(population.name, np.zeros(1))
        if population.role is Role.READOUT:
            seen = np.maximum(seen, peaks.output)
        return ScaleOptions(self._circuit, population, seen)

    def _candidates(self, group: Sequence[ScaleOptions]) -> Iterator[RoundedGroup]:
        layer_data, tried = [self._layer_data(each.population) for each in group], None
        for level in range(CLIP_LEVELS):
            peak = self._input_peak
            input_scale = min((each.input_scale(level, peak) for each in group), default=1.0) if peak else 1.0
            choices = [each.choice(level, input_scale) for each in group]
            if tried is not None and not any(map(_is_finer, choices, tried)):
                continue
            tried, payloads = choices, host_payloads(self._graph, np.rint(self._samples * input_scale))
            layers = {}
            for options, choice, data in zip(group, choices, layer_data, strict=True):
                data.signals.update(payloads)
                layers[options.population.name] = best_rounding(options, choice, data)
            yield RoundedGroup(input_scale, layers)

    def _layer_data(self, population: Population) -> LayerData:
        sources = {part.source for part in population.projections if isinstance(part.source, str)}
        means = []
        for part in population.projections:
            over_samples = self._float[part.source].mean(axis=1, keepdims=True, dtype=np.float32)
            means.append(tapped(part, over_samples, self._steps).mean(axis=0))
        signals: Signals = {name: self._for_kernels(name) for name in sources}
        return LayerData(self._shapes, signals, means, self._for_kernels(population.name))

    def _for_kernels(self, name: str) -> np.ndarray:
        values = self._float[name]
        return channels_last(values.view(np.uint8) if values.dtype == bool else values, self._shapes[name])


def _is_finer(choice: ScaleChoice, before: ScaleChoice) -> bool:
    return bool((_step_sizes(choice) * WORTH_A_TRY < _step_sizes(before)).any())


def _step_sizes(choice: ScaleChoice) -> np.ndarray:
    """In the model's units: of each projection's weights, and of the bias."""
    return np.append(np.exp2(choice.exponents) * choice.units, 1) / choice.scale
