"""Try each population's scales on the probe, and keep the one with the least error."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from snn_deploy import ir
from snn_deploy.integers.calibration import Peaks, Probe
from snn_deploy.integers.search import RUNGS, least_error
from snn_exporters.loihi.engine import host_payloads, source_shapes
from snn_exporters.loihi.fixed import on_chip
from snn_exporters.loihi.floating import FloatCircuit, tapped
from snn_exporters.loihi.form import Circuit, Population, Role
from snn_exporters.loihi.kernels.layout import channels_last
from snn_exporters.loihi.quantise.rounding import Bench, Rounded, best_rounding
from snn_exporters.loihi.quantise.scales import Grid, Scales, with_outliers_apart

WORTH_A_TRY = 1.3  # a grid must be this much finer than the last

Choice = tuple[float, dict[str, Rounded]]
"""An input scale, and populations by name."""


class Search:
    def __init__(
        self, graph: ir.Graph, circuit: Circuit, peaks: Peaks, probe: Probe, input_peak: float | None
    ) -> None:
        """Without an `input_peak` the input is event counts, which are sent as they are."""
        self._graph, self._probe, self._input_peak = graph, probe, input_peak
        self._circuit, self._peaks = circuit, peaks
        self._steps, self._shapes = range(circuit.steps), source_shapes(graph, circuit)
        known = {name: on_chip(graph, name, spikes) for name, spikes in probe.spikes.items()}
        self._float = FloatCircuit(graph, circuit).signals(probe.samples, known)

    def best(self, group: Sequence[Population], may_split: bool) -> Choice:
        """The populations that read the input share its scale, and so are one group."""
        variants = [list(group)]
        if may_split and any(split := [with_outliers_apart(each) for each in group]):
            variants.append([apart or whole for apart, whole in zip(split, group, strict=True)])
        choices = (self._choices([self._scales(each) for each in variant]) for variant in variants)
        return least_error(chain.from_iterable(choices), lambda choice: sum(map(_error, choice[1].values())))

    def _scales(self, population: Population) -> Scales:
        peaks = self._peaks
        seen = (peaks.currents | peaks.potentials).get(population.name, np.zeros(1))
        seen = np.maximum(seen, peaks.output) if population.role is Role.READOUT else seen
        return Scales(self._circuit, population, seen)

    def _choices(self, group: Sequence[Scales]) -> Iterator[Choice]:
        benches, tried = [self._bench(each.population) for each in group], None
        for rung in range(RUNGS):
            peak = self._input_peak
            input_scale = min((each.input_scale(rung, peak) for each in group), default=1.0) if peak else 1.0
            grids = [each.grid(rung, input_scale) for each in group]
            if tried is not None and not any(map(_is_finer, grids, tried)):
                continue
            tried, payloads = grids, host_payloads(self._graph, np.rint(self._probe.samples * input_scale))
            layers = {}
            for each, grid, bench in zip(group, grids, benches, strict=True):
                bench.signals.update(payloads)
                layers[each.population.name] = best_rounding(each, grid, bench)
            yield input_scale, layers

    def _bench(self, population: Population) -> Bench:
        sources = {part.source for part in population.projections if isinstance(part.source, str)}
        means = []
        for part in population.projections:
            over_samples = self._float[part.source].mean(axis=1, keepdims=True, dtype=np.float32)
            means.append(tapped(part, over_samples, self._steps).mean(axis=0))
        return Bench(
            self._shapes, {name: self._last(name) for name in sources}, means, self._last(population.name)
        )

    def _last(self, name: str) -> np.ndarray:
        values = self._float[name]
        return channels_last(values.view(np.uint8) if values.dtype == bool else values, self._shapes[name])


def _error(layer: Rounded) -> float:
    return float(layer.errors.sum())


def _is_finer(grid: Grid, before: Grid) -> bool:
    steps = [np.append(np.exp2(each.exponents) * each.units, 1) / each.scale for each in (grid, before)]
    return bool((steps[0] * WORTH_A_TRY < steps[1]).any())
