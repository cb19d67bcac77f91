"""What a neuron may do at a spike. NIR has only the hard reset, and other tools store all of these as it."""

from dataclasses import replace
from typing import NamedTuple

from snn_deploy import ir


class SpikeRule(NamedTuple):
    """From v, it gives the spikes `s` and the potential `carried`. `states` names its own, with updates."""

    instructions: tuple[tuple[str, ...], ...]  # each is a result, a function and its operands
    states: dict[str, str]


class ResetRule(NamedTuple):
    """With a `firing`, the neuron is outside the LIF family, and `reset` only says what `reset_value` is."""

    words: str
    reset: ir.Reset
    firing: SpikeRule | None = None
    inclusive: bool = False  # it fires at the threshold too


_HARD_NEXT = SpikeRule(
    (
        ("held", "where", "fired", "reset_value", "v"),
        ("s", "gt", "held", "threshold"),
        ("carried", "mul", "held", "decay"),
    ),
    {"fired": "s"},
)
_SUBTRACT_AGAIN = SpikeRule(
    (
        ("taken_again", "mul", "still_above", "reset_value"),
        ("lowered", "sub", "v", "taken_again"),
        ("s", "gt", "lowered", "threshold"),
        ("untaken", "sub", "s", "still_above"),
        ("taken", "mul", "untaken", "reset_value"),
        ("after", "sub", "lowered", "taken"),
        ("above", "gt", "after", "threshold"),
        ("carried", "mul", "after", "decay"),
    ),
    {"still_above": "above"},
)
_SUBTRACT_ALL = SpikeRule(
    (
        ("positive", "max", "v", "zero"),
        ("thresholds", "div", "positive", "threshold"),
        ("s", "floor", "thresholds"),
        ("taken", "mul", "s", "reset_value"),
        ("after", "sub", "v", "taken"),
        ("carried", "mul", "after", "decay"),
    ),
    {},
)

RESETS = {
    "hard": ResetRule("a spike sets the potential to v_reset", ir.Reset.TO_VALUE),
    "hard-at": ResetRule(
        "as in SpikingJelly, a neuron fires at its threshold too, and is set to v_reset",
        ir.Reset.TO_VALUE,
        inclusive=True,
    ),
    "subtract": ResetRule("a spike takes the threshold off the potential", ir.Reset.SUBTRACT),
    "subtract-next": ResetRule(
        "the threshold is taken off at the next step, as by default in snnTorch", ir.Reset.SUBTRACT_NEXT
    ),
    "hard-next": ResetRule(
        "snnTorch's reset to zero, with which Synaptic, RLeaky and RSynaptic lose the next step's input",
        ir.Reset.TO_VALUE,
        _HARD_NEXT,
    ),
    "subtract-again": ResetRule("snnTorch's reset_delay=False", ir.Reset.SUBTRACT, _SUBTRACT_AGAIN),
    "subtract-all": ResetRule(
        "a spike for each threshold that the potential holds, as by default in Sinabs",
        ir.Reset.SUBTRACT,
        _SUBTRACT_ALL,
    ),
}


def with_firing(neuron: ir.Neuron, firing: SpikeRule) -> ir.Cell:
    """It integrates as `neuron` does."""
    cell, zero = neuron.cell, ir.per_element(0, neuron.shape)
    names = [each.result for each in cell.formula.instructions]
    steps = cell.formula.instructions[: names.index("v") + 1]
    steps += tuple(
        ir.Instruction(name, function, tuple(rest)) for name, function, *rest in firing.instructions
    )
    read = {name for each in steps for name in each.operands}
    arrays = neuron.arrays() | {"zero": zero}
    constants = {name: values[None] for name, values in arrays.items() if name in read}
    return replace(
        cell,
        formula=replace(cell.formula, constants=constants, instructions=steps),
        initial={**cell.initial, **dict.fromkeys(firing.states, zero)},
        updates={**cell.updates, **firing.states},
    )
