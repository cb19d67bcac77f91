"""Turns a tally into a profile."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from snn_deploy.profiler import wording
from snn_deploy.profiler.actions import actions, break_even, energy, priced, with_memory
from snn_deploy.profiler.memory import MemoryCosts
from snn_deploy.profiler.result import Arithmetic, Figures, Layer, NonSpiking, Profile, Spread, Step, Stop
from snn_deploy.profiler.shifts import shift_costs
from snn_deploy.profiler.structure import Structure
from snn_deploy.profiler.tally import COLUMNS, LayerOutline, Outline, Tally
from snn_energy import CostTable

_SPIKES = COLUMNS.index("spikes")


class Summary:
    """A count on a graph has a `structure`, and a live one has none."""

    def __init__(
        self,
        outline: Outline,
        structure: Structure | None,
        tally: Tally,
        convention: str,
        table: CostTable,
        static_layers: Mapping[str, str],
    ) -> None:
        self._outline, self._structure, self._static_layers = outline, structure, dict(static_layers)
        for name, choice in static_layers.items():
            tally = tally.without_repeats(name) if choice == "once" else tally
        self._memory = table.sram and MemoryCosts(table, table.sram)
        if self._memory:
            tally = self._memory.filled_in(outline.layers, tally)
        self._tally, self._convention, self._table = tally, convention, table
        self._samples, self._duration = tally.samples, tally.by_step.shape[2]

    def profile(self) -> Profile:
        outline, tally, table = self._outline, self._tally, self._table
        by_layer, score = tally.by_step.sum(2), tally.scorer.score()
        totals = by_layer.sum(1)
        firing_rate = _rate(by_layer[_SPIKES, tally.chances > 0].sum(), tally.chances.sum())
        layers = [self._layer(layer, row) for row, layer in enumerate(outline.layers)]
        rival_j = sum(layer.non_spiking_energy_j for layer in layers)
        each = self._each_sample()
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
            conventions={name: self._arithmetic(totals, name) for name in outline.conventions},
            difference=wording.difference(outline, by_layer, table, self._static_layers),
            dense_operations=sum(layer.dense for layer in outline.layers),
            static_layers=self._static_layers,
            spikes_per_synapse=self._spikes_per_synapse(),
            non_spiking=NonSpiking(
                mac=sum(layer.non_spiking_mac for layer in layers),
                energy_j=rival_j,
                break_even_firing_rate=break_even(
                    by_layer / self._samples, outline.layers, firing_rate, rival_j, self._convention, table
                ),
            ),
            layers=layers,
            steps=self._steps(np.ones(len(layers), bool)),
            curve=self._curve(score.accuracy),
            shifts=shift_costs(self._structure, tally, table) if self._structure and tally.into_shift else [],
            tech=table,
            assumptions=wording.assumptions(outline, self._convention, table, self._static_layers),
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
        rival = with_memory({**layer.without_spikes, "mac": self._macs_without_spikes(layer, totals)})
        rival_memory_j = self._memory.without_spikes(layer) if self._memory else 0
        return Layer(
            **self._means(totals),
            name=layer.name,
            path=layer.path,
            kind=layer.kind,
            total=self._totals(totals),
            conventions={name: self._arithmetic(totals, name) for name in self._outline.conventions},
            steps=self._steps([row]),
            non_spiking_mac=rival["mac"],
            non_spiking_energy_j=float(priced(rival, self._convention, self._table) + rival_memory_j),
            dense_operations=round(layer.operations),
            input_firing_rate=self._tally.input_rate(row),
            firing_rate=_rate(totals[_SPIKES], chances),
            neurons=layer.neurons,
            silent=int((fired == 0).sum()) if known else None,
            saturated=int((fired >= self._samples * self._duration).sum()) if known else None,
        )

    def _macs_without_spikes(self, layer: LayerOutline, totals: np.ndarray) -> float:
        """A layer whose input is analog does the same work in both networks, at each pass."""
        if self._convention == "sop":
            return layer.operations * layer.steps / layer.passes
        if self._convention == "paper":
            return 0.0 if layer.neurons else layer.dense / layer.passes
        if layer.takes_spikes or not layer.weighted:
            return float(layer.without_spikes.get("mac", 0))
        counts, once = actions(totals, self._convention), layer.static and self._convention == "events"
        return float(counts["ac"] + counts["mac"]) / self._samples / (1 if once else layer.passes)

    def _spikes_per_synapse(self) -> float | None:
        """In the layers that take spikes, over a sample. Only `events` skips padding and zero weights."""
        convention, ac, synapses = "events" if self._convention == "events" else "sop", 0.0, 0.0
        for row, layer in enumerate(self._outline.layers):
            if layer.operands and layer.operations:
                real = layer.without_spikes.get("mac", 0) * layer.passes / layer.steps
                synapses += real if convention == "events" else layer.operations
                ac += self._tally.by_step[COLUMNS.index(f"{convention}_ac"), row].sum()
        return float(ac / self._samples / synapses) if synapses else None

    def _totals(self, columns: np.ndarray) -> dict[str, int]:
        return {action: round(count) for action, count in actions(columns, self._convention).items()}

    def _means(self, columns: np.ndarray) -> dict[str, Any]:
        means = {action: count / self._samples for action, count in self._totals(columns).items()}
        return means | {"energy_j": float(energy(columns, self._convention, self._table)) / self._samples}

    def _arithmetic(self, columns: np.ndarray, convention: str) -> Arithmetic:
        counts, joules = actions(columns, convention), energy(columns, convention, self._table)
        ac, mac, energy_j = (float(total / self._samples) for total in (counts["ac"], counts["mac"], joules))
        return Arithmetic(ac=ac, mac=mac, energy_j=energy_j)

    def _steps(self, rows: np.ndarray | list[int]) -> list[Step]:
        if self._structure is None:
            return []
        layers, chances = self._tally.by_step[:, rows], self._tally.chances[rows]
        by_step, fired = layers.sum(1), layers[_SPIKES, chances > 0].sum(0)
        counts, joules = actions(by_step, self._convention), energy(by_step, self._convention, self._table)
        means = (np.stack([counts["ac"], counts["mac"], joules], axis=1) / self._samples).tolist()
        return [
            Step(
                ac=ac, mac=mac, energy_j=energy_j, firing_rate=_rate(spikes, chances.sum() // self._duration)
            )
            for (ac, mac, energy_j), spikes in zip(means, fired.tolist(), strict=True)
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
    return float(count) / int(chances) if chances else None


def _spread(values: np.ndarray) -> Spread:
    return Spread(
        std=float((values - values[0]).std()),  # so that equal values give exactly 0
        min=values.min().item(),
        max=values.max().item(),
        worst_sample=int(values.argmax()),
    )
