"""The widths of a program's integers."""

from dataclasses import dataclass

from snn_deploy.messages.errors import DeployError

WORD = 32  # bits, which no value passes


def largest_in(bits: int) -> int:
    """The greatest signed integer of that width."""
    return (1 << bits - 1) - 1


@dataclass(frozen=True, kw_only=True)
class Widths:
    """In bits, with the sign.

    `input` holds the network's input, and any analog value that goes into weights. States saturate at `state`
    bits, which leaves room in a word to add a few of them.
    """

    weight: int = 8
    input: int = 16
    state: int = WORD - 2

    def __post_init__(self) -> None:
        for name, most in (("weight", 16), ("input", 16), ("state", WORD - 2)):
            if not 2 <= (bits := getattr(self, name)) <= most:
                raise DeployError(f"the width of each {name} must be from 2 to {most} bits, not {bits}")

    @property
    def input_range(self) -> tuple[int, int]:
        return -largest_in(self.input) - 1, largest_in(self.input)

    @property
    def state_range(self) -> tuple[int, int]:
        return -largest_in(self.state) - 1, largest_in(self.state)
