"""Straight-line per-element arithmetic: the body of a `Cell` or an `Elementwise` node."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import numpy as np

from snn_deploy.ir.bounds import Bounds
from snn_deploy.ir.functions import FUNCTIONS, Function

Value = TypeVar("Value")


class Instruction(NamedTuple):
    """result = function(*operands). The function is a key of `FUNCTIONS`; each name is assigned once."""

    result: str
    function: str
    operands: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class Formula:
    """`arguments` name the node's inputs. Constants are per-element, behind a step axis of length 1 or T."""

    arguments: tuple[str, ...]
    constants: Mapping[str, np.ndarray]
    instructions: tuple[Instruction, ...]
    result: str

    @classmethod
    def combining(cls, function: str, count: int) -> Self:
        """Such as the sum of `count` arguments, taken from the left."""
        arguments = tuple(f"x{index}" for index in range(count))
        result, instructions = arguments[0], []
        for index, argument in enumerate(arguments[1:], start=1):
            instructions.append(Instruction(f"y{index}", function, (result, argument)))
            result = f"y{index}"
        return cls(arguments=arguments, constants={}, instructions=tuple(instructions), result=result)

    @classmethod
    def in_turn(cls, *operations: tuple[str, str, np.ndarray]) -> Self:
        """Of one argument. Each operation is a function, with the name and the values of a constant."""
        result, instructions = "x", []
        for function, name, _ in operations:
            instructions.append(Instruction(f"with_{name}", function, (result, name)))
            result = f"with_{name}"
        constants = {name: values for _, name, values in operations}
        return cls(arguments=("x",), constants=constants, instructions=tuple(instructions), result=result)

    @property
    def per_step(self) -> bool:
        return any(len(values) > 1 for values in self.constants.values())

    def run(self, known: Mapping[str, Value], apply: Callable[[str, list[Value]], Value]) -> dict[str, Value]:
        """Every name's value, in any domain: tensors, bounds, or the names of a target's variables."""
        values = dict(known)
        for result, function, operands in self.instructions:
            values[result] = apply(function, [values[name] for name in operands])
        return values

    def bounds(self, given: Sequence[Bounds], states: Mapping[str, Bounds]) -> dict[str, Bounds]:
        known = {name: Bounds.of(values) for name, values in self.constants.items()}
        known |= dict(zip(self.arguments, given, strict=True)) | dict(states)
        return self.run(known, lambda function, operands: FUNCTIONS[function].bounds(*operands))

    def is_sound(
        self,
        states: Collection[str],
        wanted: Iterable[str],
        find: Callable[[str], Function | None] = FUNCTIONS.get,
    ) -> bool:
        """Whether each name is assigned once and before its use, and each call has its operands."""
        names = [*self.arguments, *self.constants, *states]
        known = set(names)
        for result, function, operands in self.instructions:
            if not (found := find(function)) or found.operands != len(operands):
                return False
            if not known.issuperset(operands):
                return False
            known.add(result)
        return len(known) == len(names) + len(self.instructions) and known >= {self.result, *wanted}

    def equations(self, shown: Mapping[str, str]) -> list[str]:
        """`shown` maps each left-hand side to its name here. What is used twice gets a line of its own."""
        uses = Counter([*shown.values(), *(name for each in self.instructions for name in each.operands)])
        texts = {name: span(c) if c.size == 1 else name for name, c in self.constants.items()}
        lines = []
        for result, function, operands in self.instructions:
            texts[result] = FUNCTIONS[function].text.format(*(texts.get(name, name) for name in operands))
            if uses[result] > 1:
                lines.append(f"{result} = {_bare(texts.pop(result))}")
        lines += [
            f"{side} = {text}"
            for side, name in shown.items()
            if (text := _bare(texts.get(name, name))) != side
        ]
        return lines + [
            f"{name}: {span(values)}" for name, values in self.constants.items() if values.size > 1
        ]


def span(values: np.ndarray) -> str:
    low, high = values.min(), values.max()
    return f"{low:.4g} to {high:.4g}" if high > low else f"{low:.4g}"


def _bare(text: str) -> str:
    return text[1:-1] if text.startswith("(") else text
