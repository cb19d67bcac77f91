"""Whether an artefact that is stepped on past the model's T steps is still the model."""

from collections.abc import Iterator
from dataclasses import dataclass

from snn_deploy import ir
from snn_deploy.messages.errors import Blocker
from snn_deploy.messages.words import counted
from snn_deploy.program import FOREVER, Pointwise, lower


@dataclass(frozen=True)
class Stream:
    """`limit` is the layer that holds for the graph's `steps` only, if there is one.

    `checked_steps` is the length of the streams that were compared with the model, or 0 if there is no model
    that runs for longer. It `differs` if the model does run on, and is then another network.
    """

    steps: int
    limit: Blocker | None = None
    checked_steps: int = 0
    differs: bool = False

    @property
    def endless(self) -> bool:
        return self.limit is None

    @property
    def words(self) -> str:
        steps = counted(self.steps, "step")
        if self.limit:
            return f"The network does not stream past {steps}: layer {self.limit.path} {self.limit.reason}"
        if self.checked_steps:
            return (
                f"A stream may go on past {steps}; it was checked against the model on {self.checked_steps}."
            )
        return f"A stream may go on past {steps}, as every step is alike. There was no longer run to check."


def stream_of(graph: ir.Graph) -> Stream:
    """By the graph alone. It cannot show what never acted in its steps, such as a longer delay."""
    return Stream(graph.steps, next(_limits(graph), None))


def looking_ahead(graph: ir.Graph) -> ir.Node | None:
    """The first layer that reads a later step."""
    ahead = (n for n in graph.nodes if n.lag or (isinstance(n, ir.Shift) and max(n.offsets) > 0))
    return next(ahead, None)


def _limits(graph: ir.Graph) -> Iterator[Blocker]:
    if ahead := looking_ahead(graph):
        yield Blocker(ahead.path, "looks ahead, so it must know where a sample ends.")
    for node in lower(graph).nodes:
        if isinstance(node, Pointwise):
            closes = any(window.stop < FOREVER for window in node.windows.values())
            if closes or node.formula.per_step:
                yield Blocker(node.path, "differs from step to step, and only those steps were captured.")
