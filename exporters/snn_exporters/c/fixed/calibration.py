"""How large the float program's values get on the user's data."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.errors import DeployError
from snn_exporters.c.engine import Engine, read_out
from snn_exporters.c.program import Pointwise, Program, Synapses

OUTLIER = 2**10  # an element this many times the median's size saturates, so that the others keep their bits


class Calibration:
    """`activity` is, for each layer of synapses, the sum of squares of each input channel."""

    def __init__(self, program: Program, batches: Iterable[np.ndarray]) -> None:
        self._program = program
        self._peaks = {program.input.name: 0.0}
        self._inside: dict[str, Tensor] = {}
        self.activity: dict[str, np.ndarray] = {}
        engine, readouts = Engine(program), []
        for chunk in batches:
            self._peaks[program.input.name] = max(self.peak(program.input.name), float(np.abs(chunk).max()))
            steps, _ = engine.run(torch.tensor(chunk, dtype=torch.float32)[None], observe=self._observe)
            readouts.append(read_out(program, steps)[0].numpy())
        self.head = Calibration(program.head, readouts) if program.head else None

    def peak(self, name: str) -> float:
        """The largest magnitude that a node gave."""
        node, seen = self._program[name], set()
        while isinstance(node, ir.Delay) and node.name not in seen:
            seen.add(node.name)
            node = self._program[node.inputs[0]]
        return self._peaks.get(node.name, 0.0)

    def working_peak(self, node: Pointwise) -> float:
        """The magnitude that a formula's scale must suit."""
        seen = self._inside.get(node.name, torch.zeros(1))
        seen = seen[seen > 0]
        peak = float(min(seen.max(), OUTLIER * seen.median())) if len(seen) else 0.0
        # A threshold that the data never reached must fit too, but not a bound that stands for infinity.
        sizes = (float(np.abs(node.formula.constants[name]).max()) for name in _compared_constants(node))
        return max([peak, *(size for size in sizes if not peak or size <= OUTLIER * peak)])

    def _observe(self, node: ir.Node, step: int, values: Mapping[str, Tensor]) -> None:
        peak = float(values[node.name].abs().max())
        self._peaks[node.name] = max(self._peaks.get(node.name, 0.0), peak)
        if isinstance(node, Pointwise):
            inside = self._inside.get(node.name, torch.zeros(node.shape))
            jumps = {each.result for each in node.formula.instructions if each.function in ("gt", "ge", "eq")}
            for name in values.keys() - node.formula.constants.keys() - jumps - {node.name}:
                inside = torch.maximum(inside, values[name].abs().amax((0, 1)))
            self._inside[node.name], peak = inside, float(inside.max())
        elif isinstance(node, Synapses):
            given = values[node.inputs[0]].movedim(2 if isinstance(node, ir.Conv) else -1, 0)
            squares = given.flatten(1).square().sum(1).double().numpy()
            self.activity[node.name] = self.activity.get(node.name, 0) + squares
        if not np.isfinite(peak):
            raise DeployError(f"layer {node.path} gets NaN or infinite values from the calibration data")


def _compared_constants(node: Pointwise) -> Iterator[str]:
    for _, function, operands in node.formula.instructions:
        if function not in ("mul", "div"):
            yield from (name for name in operands if name in node.formula.constants)
