"""Addressing and memory traffic after Lemaire et al. (2022), for a cost table that has an `sram`.

Each layer has memories of its own for its parameters, its potentials and its input, and an access costs more
the larger they are. A spike reaches a whole kernel, whatever the stride and the border.
"""

from dataclasses import replace

import numpy as np

from snn_deploy.profiler.tally import COLUMNS, LayerOutline, Tally, Words
from snn_energy import CostTable, Sram

_FIXED, _DRIVEN, _SPIKES, _UPDATES, _SOP_AC, _SOP_MAC = map(
    COLUMNS.index, ("memory_j", "spike_memory_j", "spikes", "neuron_updates", "sop_ac", "sop_mac")
)


class MemoryCosts:
    def __init__(self, table: CostTable, sram: Sram) -> None:
        self._access, self._queue = sram.joules, sram.joules(sram.queue_words)
        self._add, self._multiply = table.costs["ac"].joules, table.costs["mac"].joules

    def filled_in(self, layers: list[LayerOutline], tally: Tally) -> Tally:
        """The tally with its columns of joules. They follow the counts of `sop`."""
        by_step, each_ac = tally.by_step.astype(float), np.zeros(len(layers))
        fires = any(layer.neurons for layer in layers)
        for row, layer in enumerate(layers):
            counts = by_step[:, row]
            if layer.neurons:  # a potential is read and written at each step
                counts[_FIXED] = counts[_UPDATES] * 2 * self._access(layer.neurons)
            elif layer.words and layer.operations:
                each_ac[row] = self._spike(layer.words) * layer.words.inputs / layer.operations
                analog_steps = counts[_SOP_MAC] / layer.operations
                steps = layer.steps * tally.samples / counts.shape[1]
                counts[_FIXED] = analog_steps * self._dense_step(layer.words, layer.operations)
                counts[_FIXED] += (steps if layer.operands else analog_steps) * self._biases(layer.words)
                if not fires:
                    counts[_FIXED] += analog_steps * self._stored_output(layer.words)
            counts[_DRIVEN] = counts[_SOP_AC] * each_ac[row] + counts[_SPIKES] * self._queue
        by_sample = [columns.astype(float) for columns in tally.by_sample]
        for columns, rates in zip(by_sample, tally.input_rates, strict=False):
            columns[_FIXED] = by_step[_FIXED].sum() / tally.samples
            columns[_DRIVEN] = columns[_SPIKES] * self._queue
            for row, rate in rates.items():
                columns[_DRIVEN] += np.rint(rate * layers[row].spiking_operations) * each_ac[row]
        return replace(tally, by_step=by_step, by_sample=by_sample)

    def without_spikes(self, layer: LayerOutline) -> float:
        if not (words := layer.words):
            return 0
        one_step = (
            self._dense_step(words, layer.operations) + self._biases(words) + self._stored_output(words)
        )
        return one_step * layer.steps / layer.passes

    def _spike(self, words: Words) -> float:
        """It leaves the queue. For each target: an address, a weight, and a potential to read and write."""
        target = self._add + self._access(words.parameters) + 2 * self._access(words.outputs)
        first_address = 2 * self._multiply if words.convolves else 0
        return self._queue + first_address + words.fan_out * target

    def _dense_step(self, words: Words, operations: float) -> float:
        """A linear layer reads each input once, and a convolution at each use."""
        reads = operations if words.convolves else words.inputs
        addresses = words.inputs + words.outputs + (words.fan_out if words.convolves else 0)
        weights = operations * self._access(words.parameters)
        return reads * self._access(words.inputs) + weights + addresses * self._add

    def _biases(self, words: Words) -> float:
        return words.outputs * self._access(words.parameters) if words.biased else 0

    def _stored_output(self, words: Words) -> float:
        """In a spiking network the potentials take its place."""
        return words.outputs * self._access(words.outputs)
