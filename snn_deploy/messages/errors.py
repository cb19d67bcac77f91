"""The errors that users see. Anything else that escapes is a bug."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from snn_deploy.messages.words import counted


class DeployError(Exception):
    """Bad input or a request that cannot be met. The message gives the cause and the cure."""

    exit_code = 1

    def for_python(self) -> str:
        """The message, of which any flags are then turned into keywords."""
        return str(self)


class VerificationError(DeployError):
    """An artefact ran, and does not compute what the source model does."""

    exit_code = 3


@dataclass(frozen=True)
class Blocker:
    """One layer that stands in the way. `reason` continues the path: "resets by subtraction; ..."."""

    path: str
    reason: str


class Refusal(DeployError):
    """Layers that cannot be captured or deployed, all of them at once."""

    def __init__(self, action: str, blockers: Iterable[Blocker]) -> None:
        self.blockers = tuple(dict.fromkeys(blockers))
        count = len({blocker.path for blocker in self.blockers})
        paths_by_reason = defaultdict(list)
        for blocker in self.blockers:
            paths_by_reason[blocker.reason].append(blocker.path)
        width = max((len(paths[0]) for paths in paths_by_reason.values() if len(paths) == 1), default=0)
        lines = [f"{counted(count, 'layer')} cannot {action}"]
        for reason, paths in paths_by_reason.items():
            if len(paths) == 1:
                lines.append(f"  {paths[0]:<{width}}  {reason}")
            else:
                lines += [f"  {', '.join(paths)}:", f"    each {reason}"]
        super().__init__("\n".join(lines))
