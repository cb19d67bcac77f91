"""Find a LIF neuron with a hard reset in a cell, such as one that starts at a potential other than zero.

Once it is known whether the neuron fires, its step is linear. So the formula is worked out twice, on
linear forms, and the two results are compared with what a LIF would give.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from snn_deploy import ir

LinearForm = dict[str | None, np.ndarray]
"""The weight on each argument and state. The constant term stands under None."""


class HardReset(NamedTuple):
    """The formula's name `spike` is what a `Neuron` with these `parameters` gives.

    It gets the weighted `inputs` plus `bias`. `first_input` comes at the first step only, and stands for the
    initial potential.
    """

    spike: str
    parameters: dict[str, np.ndarray]
    inclusive: bool
    inputs: dict[str, np.ndarray]
    bias: np.ndarray
    first_input: np.ndarray


def find_hard_reset(cell: ir.Cell, constants: Mapping[str, np.ndarray]) -> HardReset | None:
    for rule in cell.formula.instructions:
        if rule.function in ("gt", "ge") and rule.result not in constants:
            silent, fired = (_forms(cell, constants, rule.result, spike) for spike in (0, 1))
            for state, update in cell.updates.items():
                if {*rule.operands, update} <= silent.keys() & fired.keys():
                    excess = _combined(silent[rule.operands[0]], silent[rule.operands[1]], -1)
                    if found := _fitted(cell, rule, state, excess, silent[update], fired[update]):
                        return found
    return None


def _fitted(
    cell: ir.Cell, rule: ir.Instruction, state: str, excess: LinearForm, silent: LinearForm, fired: LinearForm
) -> HardReset | None:
    """The LIF whose potential `state` carries, if there is one.

    `excess` is the potential less the threshold. `silent` and `fired` are the next value of `state` without
    a spike and with one. In a LIF, `fired` is a constant, and `silent` is the potential times a decay.
    """
    if not _is_constant(fired) or state not in excess or state not in silent:
        return None
    weight, decay = excess[state], silent[state]
    residual = _combined(_scaled(silent, weight), excess, -decay)
    if not (decay.all() and all(np.allclose(v, 0, atol=1e-7) for key, v in residual.items() if key)):
        return None
    bias = weight * silent[None]
    reset_value = (weight * fired[None] - bias) / decay
    lif = {"gain": 1, "decay": decay[0], "threshold": -excess[None][0], "reset_value": reset_value[0]}
    return HardReset(
        spike=rule.result,
        parameters={name: ir.per_element(values, cell.shape) for name, values in lif.items()},
        inclusive=rule.function == "ge",
        inputs={name: value for name, value in excess.items() if name and name != state},
        bias=bias,
        first_input=(weight * cell.initial[state] - bias)[0],
    )


def _forms(
    cell: ir.Cell, constants: Mapping[str, np.ndarray], spike: str, value: int
) -> dict[str, LinearForm]:
    """Every name that is linear in the arguments and states, given the value of `spike`."""
    one = np.ones((1,) * (1 + len(cell.shape)))
    forms: dict[str, LinearForm] = {
        name: {None: 0 * one, name: one} for name in (*cell.formula.arguments, *cell.initial)
    }
    forms |= {name: {None: values * one} for name, values in constants.items() if len(values) == 1}
    for result, function, operands in cell.formula.instructions:
        if result == spike:
            forms[result] = {None: value * one}
        elif forms.keys() >= set(operands) and (form := _applied(function, [forms[n] for n in operands])):
            forms[result] = form
    return forms


def _applied(function: str, operands: list[LinearForm]) -> LinearForm | None:
    first, last = operands[0], operands[-1]
    match function:
        case "add" | "sub":
            return _combined(first, last, 1 if function == "add" else -1)
        case "neg":
            return _scaled(first, -1)
        case "mul" | "div" if _is_constant(last):
            return _scaled(first, last[None] if function == "mul" else 1 / last[None])
        case "mul" if _is_constant(first):
            return _scaled(last, first[None])
        case "where" if _is_constant(first):
            return _combined(_scaled(operands[1], first[None]), last, 1 - first[None])
    return None


def _scaled(form: LinearForm, factor: np.ndarray | float) -> LinearForm:
    return {key: weight * factor for key, weight in form.items()}


def _combined(first: LinearForm, second: LinearForm, factor: np.ndarray | float) -> LinearForm:
    return first | {key: first.get(key, 0) + weight * factor for key, weight in second.items()}


def _is_constant(form: LinearForm) -> bool:
    return not any(weight.any() for key, weight in form.items() if key)
