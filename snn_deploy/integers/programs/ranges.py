"""How large the float program's values get on the user's data."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.integers.calibration import keep_largest, require_finite
from snn_deploy.integers.programs.units import in_users_units, only_scaled
from snn_deploy.program import Interpreter, Pointwise, Program, Synapses

OUTLIER = 2**10  # a neuron this many times the median's size saturates, so that the rest stay precise


class InputRanges(NamedTuple):
    """For each input channel of a layer of synapses, its sum of squares and its largest magnitude."""

    activity: np.ndarray
    peaks: np.ndarray


class Ranges:
    """Runs the program on `batches`. `inputs`, `state_peaks` and `own_units` are by node."""

    def __init__(self, program: Program, batches: Iterable[np.ndarray]) -> None:
        self._program = program
        self._peaks = {program.input.name: 0.0}
        self._element_peaks: dict[str, Tensor] = {}
        self.inputs: dict[str, InputRanges] = {}
        self.state_peaks: dict[str, float] = {}
        self.in_users_units = in_users_units(program)  # none of their elements is an outlier
        formulas = [node for node in program.nodes if isinstance(node, Pointwise)]
        self.own_units = {n.name: only_scaled(n, n.name in self.in_users_units) for n in formulas}
        self._off_scale = {n.name: _off_scale(n) | self.own_units[n.name] for n in formulas}
        self._upswings = {n.name: _upswing(n) for n in formulas if n.cell and program.bounds[n.name].whole}
        self._upswing_peaks: dict[str, float] = {}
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
        peak = float(seen.max()) if len(seen) else 0.0
        if peak and node.name not in self.in_users_units:
            peak = min(peak, OUTLIER * float(seen.median()))
        peak = max(peak, min(self._upswing_peaks.get(node.name, 0.0), OUTLIER * peak))
        # A threshold that the data never reached must fit too, but not a constant that stands for infinity.
        constants = _constants_at_scale(node, self.own_units[node.name])
        sizes = (float(np.abs(node.formula.constants[name]).max()) for name in constants)
        return max([peak, *(size for size in sizes if not peak or size <= OUTLIER * peak)])

    def _observe(self, node: ir.Node, step: int, values: Mapping[str, Tensor]) -> None:
        peak = float(values[node.name].abs().max())
        self._peaks[node.name] = max(self._peaks.get(node.name, 0.0), peak)
        if isinstance(node, Pointwise):
            peak = self._observe_formula(node, values)
        elif isinstance(node, Synapses):
            given = values[node.inputs[0]].movedim(2 if isinstance(node, ir.Conv) else -1, 0)
            sizes = given.flatten(1).abs()
            activity, peaks = sizes.square().sum(1).double().numpy(), sizes.amax(1).double().numpy()
            before = self.inputs.get(node.name, InputRanges(0 * activity, peaks))
            self.inputs[node.name] = InputRanges(before.activity + activity, np.maximum(before.peaks, peaks))
        require_finite(node, peak)

    def _observe_formula(self, node: Pointwise, values: Mapping[str, Tensor]) -> float:
        """Update each element's peak, and give the largest."""
        peaks = self._element_peaks
        peaks.setdefault(node.name, torch.zeros(node.shape))
        if node.updates:
            self.state_peaks[node.name] = max(self.state_peaks.get(node.name, 0.0), _state_peak(node, values))
        for name in values.keys() - self._off_scale[node.name]:
            sizes = values[name].abs().amax((0, 1))
            if name in self._upswings.get(node.name, ()):
                self._upswing_peaks[node.name] = max(
                    self._upswing_peaks.get(node.name, 0.0), float(sizes.max())
                )
            else:
                keep_largest(peaks, node.name, sizes)
        return float(peaks[node.name].max())


def _state_peak(node: Pointwise, values: Mapping[str, Tensor]) -> float:
    return max(float(values[name].abs().max()) for pair in node.updates.items() for name in pair)


def _off_scale(node: Pointwise) -> set[str]:
    """The names whose values are not held at the formula's scale, or do not set it. Spikes are counts."""
    spikes = {each.result for each in node.formula.instructions if each.function in ir.COMPARISONS}
    return {node.name, *node.formula.constants, *spikes}


def _upswing(node: Pointwise) -> set[str]:
    """What a neuron makes of an exponential, up to its new states. In a spike it may pass any size."""
    names: set[str] = set()
    for result, function, operands in node.formula.instructions:
        if function == "exp" or (function not in ir.COMPARISONS and names.intersection(operands)):
            names.add(result)
    return names - set(node.updates.values())


def _constants_at_scale(node: Pointwise, own_units: set[str]) -> Iterator[str]:
    """Biases, thresholds and the like. A factor gets a scale of its own."""
    for result, function, operands in node.formula.instructions:
        if function not in ("mul", "div") and result not in own_units:
            yield from (name for name in operands if name in node.formula.constants)
