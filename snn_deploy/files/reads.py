"""Which files this process took as input.

Python's audit hook reports each file that is opened, so no reader has to list its inputs, and those that a
user's model or Dataset opens count too. Only a library that opens files from C needs `note_read`.
"""

import os
import stat
import sys
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import FrameType, ModuleType
from typing import IO, Any

_PACKAGES = ("snn_deploy.", "snn_exporters.", "snn_energy.")

_read: set[int] = set()
_written: set[int] = set()
_first_process = os.getpid()
_unnoted: ContextVar[bool] = ContextVar("unnoted", default=False)


def note_read(*paths: str | Path) -> None:
    new = set(filter(None, map(_identity, paths))) - _read
    _read.update(new)
    if new and os.getpid() != _first_process:
        _read_by_children().write(array("q", new).tobytes())


def note_written(*paths: Path) -> None:
    """A program may export, load what it exported, and export to that name again."""
    _written.update(filter(None, map(_identity, paths)))


def inputs_among(paths: list[Path]) -> list[Path]:
    """Those that were read or imported, under any name, and that this process did not write."""
    if not (present := {_identity(path): path for path in paths if path.is_file()}):
        return []
    if _read_by_children.cache_info().currsize:  # this process has forked
        shared = _read_by_children().fileno()
        _read.update(array("q", os.pread(shared, os.fstat(shared).st_size, 0)))
    # An import may open only the cached bytecode. The dict is used because a lazy module answers getattr.
    modules = [vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType]
    imported = {_identity(module["__file__"]) for module in modules if module.get("__file__")}
    return [
        path for key, path in present.items() if (key in _read or key in imported) and key not in _written
    ]


@contextmanager
def unnoted() -> Iterator[None]:
    """What the block opens is no input."""
    token = _unnoted.set(True)
    try:
        yield
    finally:
        _unnoted.reset(token)


@cache
def _read_by_children() -> IO[bytes]:
    """Where forked processes, such as a DataLoader's workers, report what they read. All share one offset."""
    with unnoted():
        return tempfile.TemporaryFile(buffering=0)


def _identity(path: str | Path) -> int | None:
    """The same through any link, and another once the file has changed."""
    with suppress(OSError, ValueError, TypeError):
        status = os.stat(path)  # noqa: PTH116
        if stat.S_ISREG(status.st_mode):
            return hash((status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size))
    return None


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or _unnoted.get():
        return
    path, _, flags = arguments
    if flags & (os.O_WRONLY | os.O_CREAT):
        return
    frame: FrameType | None = sys._getframe().f_back
    while frame and not str(frame.f_globals.get("__name__")).startswith(_PACKAGES):
        frame = frame.f_back
    if frame:  # what a program opens by itself, outside our functions, is its own affair
        note_read(path)


sys.addaudithook(_on_event)
if hasattr(os, "fork"):
    os.register_at_fork(before=_read_by_children)
