"""A recurrent loop that does not fit one kernel, a step at a time. All that can be is prepared beforehand."""

from collections.abc import Callable, Sequence

import numpy as np

from snn_deploy import ir
from snn_deploy.engine.kernels.formulas import CompiledFormula
from snn_deploy.engine.kernels.synapses import PackedWeights

Step = Callable[[int], object]
"""Fills one step of a node's output. Its inputs and that output are [steps, batch, *shape]."""


def delay_step(node: ir.Delay, x: np.ndarray, out: np.ndarray) -> Step:
    return lambda step: np.copyto(out[step], x[step - node.steps] if step >= node.steps else 0)


def sum_step(inputs: Sequence[np.ndarray], out: np.ndarray) -> Step:
    def add(step: int) -> None:
        total = inputs[0][step]
        for term in inputs[1:]:
            total = np.add(total, term[step], out=out[step])

    return add


def linear_step(synapses: PackedWeights, x: np.ndarray, out: np.ndarray) -> Step:
    rows, results = (each.reshape(len(each), -1, 1, each.shape[-1]) for each in (x, out))
    return lambda step: synapses(rows[step], out=results[step])


def cell_step(formula: CompiledFormula, lag: int, inputs: Sequence[np.ndarray], out: np.ndarray) -> Step:
    out[:lag] = 0
    *given, own = (each.reshape(*each.shape[:2], -1)[lag:] for each in (*inputs, out))
    advance = formula.stepper(given, own)
    return lambda step: advance(step - lag) if step >= lag else None
