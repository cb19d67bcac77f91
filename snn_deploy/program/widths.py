"""The widths of a program's integers."""

from dataclasses import dataclass

from snn_deploy.messages.errors import DeployError

WORD = 32  # bits, which no value passes
SHORT = 16  # bits of a stored state, where that is harmless


def largest_in(bits: int) -> int:
    """The greatest signed integer of that width."""
    return (1 << bits - 1) - 1


def range_of(bits: int) -> tuple[int, int]:
    return -largest_in(bits) - 1, largest_in(bits)


@dataclass(frozen=True, kw_only=True)
class Widths:
    """In bits, with the sign.

    `input` holds the network's input, and any analog value that goes into weights. States saturate at `state`
    bits, which leaves room in a word to add a few of them. Weights that lie on no grid within `weight` bits
    are rounded to `rounded` bits, if that is given.
    """

    weight: int = 8
    input: int = 16
    state: int = WORD - 2
    rounded: int | None = None

    def __post_init__(self) -> None:
        for name, most in (("weight", 16), ("input", 16), ("state", WORD - 2), ("rounded", self.weight)):
            if (bits := getattr(self, name)) is not None and not 2 <= bits <= most:
                raise DeployError(f"the width of each {name} must be from 2 to {most} bits, not {bits}")

    @property
    def off_grid(self) -> int:
        return self.rounded or self.weight

    @property
    def input_range(self) -> tuple[int, int]:
        return range_of(self.input)

    @property
    def state_range(self) -> tuple[int, int]:
        return range_of(self.state)
