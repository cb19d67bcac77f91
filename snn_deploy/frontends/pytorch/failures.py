"""The ways in which capture fails: a guess at a layer, or the model itself."""

from snn_deploy.messages.errors import Blocker, Refusal

WAY_OUT = "`snn-deploy profile` needs no graph: it counts any model as it runs."


class Blocked(Exception):
    """A part of the model that no graph can hold. Without a `reason`, whoever catches it supplies one."""

    def __init__(self, path: str, reason: str, line: str = "") -> None:
        self.blocker = Blocker(path, f"{reason} ({line})" if line else reason)


class NotRepeated(Blocked):
    """A guess was wrong: these operations are not the T steps of one layer. Another guess may hold.

    If none does, the user is told the first `reason` that was given.
    """

    def __init__(self, path: str = "", reason: str = "") -> None:
        super().__init__(path, reason)


class Uncaptured(Refusal):
    """The model runs, but has no graph."""

    def __init__(self, blockers: list[Blocker]) -> None:
        super().__init__("be captured", blockers)
        self.args = (f"{self.args[0]}\n{WAY_OUT}",)
