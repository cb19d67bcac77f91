"""The ways in which capture fails: a way of feeding the model, a guess at a layer, or the model itself."""

from snn_deploy.messages.errors import Blocker, DeployError, Refusal
from snn_deploy.watch.batch_size import FixedBatch
from snn_deploy.watch.feeding import Feeding

WAY_OUT = "`snn-deploy profile` needs no graph: it counts any model as it runs."


class ModelCrash(DeployError):
    """The model raised an exception, after so many traced `operations`."""

    def __init__(self, message: str, operations: int, opens_with_linear: bool) -> None:
        super().__init__(message)
        self.operations, self.opens_with_linear = operations, opens_with_linear


class NotBatched(DeployError):
    """The model ran on one sample, and does not take or give a batch."""


class NoBatchAxis(NotBatched):
    """It runs on several samples, and so it has no fixed batch size either."""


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
    """The model runs when it is fed in this way, but has no graph."""

    def __init__(self, blockers: list[Blocker], feeding: Feeding, fixed_batch: FixedBatch | None) -> None:
        super().__init__("be captured", blockers)
        self.args = (f"{self.args[0]}\n{WAY_OUT}",)
        self.feeding, self.fixed_batch = feeding, fixed_batch
