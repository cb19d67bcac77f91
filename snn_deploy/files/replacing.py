"""What an output may replace: an empty file or an earlier output of ours, and never an input."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from glob import iglob
from pathlib import Path

from snn_deploy.files.authorship import holds_weights, is_ours
from snn_deploy.messages.errors import DeployError

FORCE = "add --force (in Python, force=True)"


def check_output(
    destination: str | Path, inputs: Iterable[object] = (), *, force: bool = False, weights: bool = False
) -> None:
    """Refuse, before the work is done, a name that cannot or may not be written.

    `inputs` are the call's arguments that may name a file, a folder, a pattern or code, with any
    `:key=value` behind it; any other object is passed over. Trained weights are replaced only by an output
    that holds `weights` too. What a folder holds is judged when the new one is there to compare it with.
    """
    with write_errors(destination):
        path = Path(os.path.realpath(destination))
        try:
            status = path.stat()  # fails for a name that is too long, a loop of links, a file as a folder
        except FileNotFoundError:
            return
        is_file = stat.S_ISREG(status.st_mode)
        if not is_file and not stat.S_ISDIR(status.st_mode):
            raise DeployError(f"cannot write {destination}: it is not a regular file")
        for given in _named(inputs):
            if what := _overlap(path, given):
                raise DeployError(
                    f"cannot write {destination}: this command also reads {what}; choose another name"
                )
        if is_file and not force and (reason := _why_kept(path, weights)):
            raise DeployError(f"cannot write {destination}: {reason}; choose another name, or {FORCE}")


@contextmanager
def write_errors(destination: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DeployError(f"cannot write {destination}: {error.strerror or error}") from error


def _why_kept(file: Path, weights: bool) -> str | None:
    if not is_ours(file):
        return "it exists, and is not known as an output of snn-deploy"
    return "it holds trained weights" if holds_weights(file) and not weights else None


def _named(inputs: Iterable[object]) -> Iterator[Path]:
    for name in (os.fspath(each) for each in inputs if isinstance(each, str | os.PathLike)):
        bare = re.sub(r"(:\w+=[^:]*)+$", "", name)
        code = bare.rpartition(":")[0]
        module = code.replace(".", "/")
        spellings = (name, bare, code, f"{module}.py", f"{module}/__init__.py") if code else (name, bare)
        literal = [each for each in spellings if os.path.exists(each)]  # noqa: PTH110 (never raises)
        yield from map(Path, literal or iglob(bare, recursive=True))  # noqa: PTH207


def _overlap(output: Path, given: Path) -> str | None:
    """The words for the input `given`, if writing `output` would touch it."""
    if not given.exists():  # a pattern matches dangling links too
        return None
    if output.samefile(given):
        return "it"
    if given.resolve().is_relative_to(output):
        return str(given)
    if output.is_relative_to(given.resolve()) and output.is_file() and not is_ours(output):
        return f"the folder {given}, which holds it"
    return None
