"""The two ways in which making a graph from a traced program fails."""

from snn_deploy.messages.errors import Blocker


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
