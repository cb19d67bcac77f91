"""Turns a tally into a profile."""

from typing import Any

import numpy as np

from snn_deploy.profiler import wording
from snn_deploy.profiler.actions import actions, break_even, energy, with_memory
from snn_deploy.profiler.result import Arithmetic, Figures, Layer, NonSpiking, Profile, Spread, Step, Stop
from snn_deploy.profiler.shifts import shift_costs
from snn_deploy.profiler.structure import Structure
from snn_deploy.profiler.tally import COLUMNS, CONVENTIONS, LayerOutline, Outline, Tally
from snn_energy import CostTable

_SPIKES = COLUMNS.index("spikes")


class Summary:
    """`network` is a graph's structure, or the outline of a model that was counted live."""

    def __init__(self, network: Structure | Outline, tally: Tally, convention: str, table: CostTable) -> None:
        self._structure = network if isinstance(network, Structure) else None
        self._outline = network.outline if isinstance(network, Structure) else network
        self._tally, self._convention, self._table = tally, convention, table
        self._samples, self._duration = tally.samples, tally.by_step.shape[2]

    def profile(self) -> Profile:
        outline, tally, table = self._outline, self._tally, self._table
        by_layer, score = tally.by_step.sum(2), tally.scorer.score()
        totals = by_layer.sum(1)
        firing_rate = _rate(totals[_SPIKES], tally.chances.sum())
        layers = [self._layer(layer, row) for row, layer in enumerate(outline.layers)]
        rival_j = sum(layer.non_spiking_energy_j for layer in layers)
        takes_events, each = [layer.takes_events for layer in outline.layers], self._each_sample()
        return Profile(
            samples=self._samples,
            timesteps=outline.steps,
            convention=self._convention,
            input_kind="spikes" if outline.spiking_input else "analog",
            firing_rate=firing_rate,
            accuracy=score.accuracy,
            latency_steps=outline.latency,
            buffer_bits=outline.buffer_bits,
            per_sample=Figures(**self._means(totals)),
            total=self._totals(totals),
            spread={name: _spread(values) for name, values in each.items() if len(values)},
            conventions={name: self._arithmetic(totals, name) for name in CONVENTIONS},
            difference=wording.difference(outline, by_layer, table),
            dense_operations=sum(layer.dense for layer in outline.layers),
            non_spiking=NonSpiking(
                mac=sum(layer.non_spiking_mac for layer in layers),
                energy_j=rival_j,
                break_even_firing_rate=break_even(
                    by_layer / self._samples, takes_events, firing_rate, rival_j, table
                ),
            ),
            layers=layers,
            steps=self._steps(tally.by_step.sum(1), tally.chances.sum()),
            curve=self._curve(score.accuracy),
            shifts=shift_costs(self._structure, tally, table) if self._structure else [],
            tech=table,
            assumptions=wording.assumptions(outline, self._convention, table),
            sample_energy_j=each["energy_j"],
            raster=tally.raster,
            counted_on=outline.counted_on,
            unpriced=outline.unpriced,
            mse=score.mse,
            r2=score.r2,
            activation_sparsity=_rate(tally.activations - tally.active, tally.activations),
            dense_synaptic_operations=sum(layer.connections for layer in outline.layers),
        )

    def _layer(self, layer: LayerOutline, row: int) -> Layer:
        by_step, chances = self._tally.by_step[:, row], self._tally.chances[row]
        totals, fired = by_step.sum(1), self._tally.by_neuron.get(layer.name, np.zeros(0))
        known = len(fired) == layer.neurons
        return Layer(
            **self._means(totals),
            name=layer.name,
            path=layer.path,
            kind=layer.kind,
            total=self._totals(totals),
            conventions={name: self._arithmetic(totals, name) for name in CONVENTIONS},
            steps=self._steps(by_step, chances),
            non_spiking_mac=round(layer.without_spikes.get("mac", 0)),
            non_spiking_energy_j=float(self._table.price(with_memory(layer.without_spikes))),
            firing_rate=_rate(totals[_SPIKES], chances),
            neurons=layer.neurons,
            silent=int((fired == 0).sum()) if known else None,
            saturated=int((fired >= self._samples * self._duration).sum()) if known else None,
        )

    def _totals(self, columns: np.ndarray) -> dict[str, int]:
        return {action: int(count) for action, count in actions(columns, self._convention).items()}

    def _means(self, columns: np.ndarray) -> dict[str, Any]:
        means = {action: count / self._samples for action, count in self._totals(columns).items()}
        return means | {"energy_j": float(energy(columns, self._convention, self._table)) / self._samples}

    def _arithmetic(self, columns: np.ndarray, convention: str) -> Arithmetic:
        counts, joules = actions(columns, convention), energy(columns, convention, self._table)
        ac, mac, energy_j = (float(total / self._samples) for total in (counts["ac"], counts["mac"], joules))
        return Arithmetic(ac=ac, mac=mac, energy_j=energy_j)

    def _steps(self, by_step: np.ndarray, chances: int) -> list[Step]:
        if self._structure is None:
            return []
        counts, joules = actions(by_step, self._convention), energy(by_step, self._convention, self._table)
        means = (np.stack([counts["ac"], counts["mac"], joules], axis=1) / self._samples).tolist()
        return [
            Step(ac=ac, mac=mac, energy_j=energy_j, firing_rate=_rate(spikes, chances // self._duration))
            for (ac, mac, energy_j), spikes in zip(means, by_step[_SPIKES].tolist(), strict=True)
        ]

    def _each_sample(self) -> dict[str, np.ndarray]:
        columns = np.concatenate([np.zeros((len(COLUMNS), 0), np.int64), *self._tally.by_sample], axis=1)
        counts, joules = actions(columns, self._convention), energy(columns, self._convention, self._table)
        return {"ac": counts["ac"], "mac": counts["mac"], "energy_j": joules}

    def _curve(self, accuracy: float | None) -> list[Stop]:
        """To give output step t, each layer must have run as far ahead as the shifts after it look."""
        outline, tally, stops = self._outline, self._tally, []
        so_far, rows = tally.by_step.cumsum(2), np.arange(len(outline.layers))
        ahead = np.array([layer.steps_ahead for layer in outline.layers], int)
        shares = (tally.correct / self._samples).tolist() if accuracy is not None else []
        accuracies = dict(enumerate(shares)) | {outline.steps - 1: accuracy}
        for step in range(0 if self._structure else outline.steps - 1, outline.steps):
            spent = so_far[:, rows, np.clip(step + ahead, 0, self._duration - 1)].sum(1)
            stops.append(
                Stop(
                    steps=step + 1,
                    elapsed_steps=step + 1 + outline.latency,
                    energy_j=self._arithmetic(spent, self._convention).energy_j,
                    accuracy=accuracies.get(step),
                )
            )
        return stops


def _rate(count: int, chances: int) -> float | None:
    return int(count) / int(chances) if chances else None


def _spread(values: np.ndarray) -> Spread:
    return Spread(
        std=float((values - values[0]).std()),  # so that equal values give exactly 0
        min=values.min().item(),
        max=values.max().item(),
        worst_sample=int(values.argmax()),
    )
