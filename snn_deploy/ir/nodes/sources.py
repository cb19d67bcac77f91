"""Nodes without inputs."""

from collections.abc import Sequence
from math import inf

from snn_deploy.ir.bounds import ANY, BINARY, ZERO, Bounds
from snn_deploy.ir.nodes.base import Node, Signal, operation


@operation
class Input(Node):
    """The data: the same at every step if `static`. It is zero after the sample's last step.

    `levels` are the least and the most events in a bin, for a target whose construction needs a limit.
    The model itself appends the last `empty_steps` steps, as zeros. So the data lacks them until it is read.
    """

    signal: Signal = Signal.ANALOG
    static: bool = True
    levels: tuple[int, int] | None = None
    empty_steps: int = 0

    arity = range(1)

    @property
    def varies_in_time(self) -> bool:
        return not self.static

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        low, high = self.levels or (-inf, inf)
        return Bounds(low, high, True).either(ZERO) if self.signal is Signal.SPIKES else ANY

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        return self.signal


@operation
class Valid(Node):
    """1 during the steps of a sample, then 0. Only graphs read from a lowered NIR file have one."""

    arity = range(1)
    varies_in_time = True

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        return BINARY

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        return Signal.SPIKES
