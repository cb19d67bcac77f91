"""How large the float program's values get on the user's data."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.integers.calibration import keep_largest, require_finite
from snn_deploy.program import Interpreter, Pointwise, Program, Synapses

OUTLIER = 2**10  # a neuron this many times the median's size saturates, so that the rest stay precise


class Ranges:
    """Runs the program on `batches`. `activity` is, by layer of synapses, each input's sum of squares."""

    def __init__(self, program: Program, batches: Iterable[np.ndarray]) -> None:
        self._program = program
        self._peaks = {program.input.name: 0.0}
        self._element_peaks: dict[str, Tensor] = {}
        self.activity: dict[str, np.ndarray] = {}
        interpreter = Interpreter(program)
        for batch in batches:
            self._peaks[program.input.name] = max(self.peak(program.input.name), float(np.abs(batch).max()))
            interpreter.run(batch, observe=self._observe)

    def peak(self, name: str) -> float:
        """The largest magnitude that a node gave."""
        node, seen = self._program[name], set()
        while isinstance(node, ir.Delay) and node.name not in seen:
            seen.add(node.name)
            node = self._program[node.inputs[0]]
        return self._peaks.get(node.name, 0.0)

    def formula_peak(self, node: Pointwise) -> float:
        """The largest magnitude inside a formula, outliers aside. It sets the formula's scale."""
        seen = self._element_peaks.get(node.name, torch.zeros(1))
        seen = seen[seen > 0]
        peak = float(min(seen.max(), OUTLIER * seen.median())) if len(seen) else 0.0
        # A threshold that the data never reached must fit too, but not a constant that stands for infinity.
        sizes = (float(np.abs(node.formula.constants[name]).max()) for name in _constants_at_scale(node))
        return max([peak, *(size for size in sizes if not peak or size <= OUTLIER * peak)])

    def _observe(self, node: ir.Node, step: int, values: Mapping[str, Tensor]) -> None:
        peak = float(values[node.name].abs().max())
        self._peaks[node.name] = max(self._peaks.get(node.name, 0.0), peak)
        if isinstance(node, Pointwise):
            peak = self._observe_formula(node, values)
        elif isinstance(node, Synapses):
            given = values[node.inputs[0]].movedim(2 if isinstance(node, ir.Conv) else -1, 0)
            squares = given.flatten(1).square().sum(1).double().numpy()
            self.activity[node.name] = self.activity.get(node.name, 0) + squares
        require_finite(node, peak)

    def _observe_formula(self, node: Pointwise, values: Mapping[str, Tensor]) -> float:
        """Update each element's peak, and give the largest. Spikes are counts, and take no part in it."""
        peaks = self._element_peaks
        peaks.setdefault(node.name, torch.zeros(node.shape))
        spikes = {each.result for each in node.formula.instructions if each.function in ir.COMPARISONS}
        for name in values.keys() - node.formula.constants.keys() - spikes - {node.name}:
            keep_largest(peaks, node.name, values[name].abs().amax((0, 1)))
        return float(peaks[node.name].max())


def _constants_at_scale(node: Pointwise) -> Iterator[str]:
    """Biases, thresholds and the like. A factor gets a scale of its own."""
    for _, function, operands in node.formula.instructions:
        if function not in ("mul", "div"):
            yield from (name for name in operands if name in node.formula.constants)
