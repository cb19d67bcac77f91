"""Outputs are written as drafts, and take their place whole or not at all."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from snn_deploy.files.authorship import claim, holds_weights
from snn_deploy.files.folders import place_folder
from snn_deploy.files.replacing import check_output, write_errors
from snn_deploy.messages.diagnostics import warn


@contextmanager
def atomic_output(destination: str | Path, force: bool = False, *, scratch: bool = False) -> Iterator[Path]:
    """Yield a path to write a file or folder at; it replaces `destination` if the block succeeds.

    Without `force` it replaces only what is empty or ours. A call that names inputs runs `check_output`
    first. A `scratch` file, such as the state of a run, is rewritten often, and is not remembered as ours.
    """
    check_output(destination, force=force, weights=True)  # whether it holds weights shows later
    path = Path(os.path.realpath(destination))
    with (
        write_errors(destination),
        _parents(path),
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".snn-deploy-") as room,
    ):
        draft, found = Path(room, "new", path.name), _identity(path)
        draft.parent.mkdir()
        yield draft
        with _taking_turns(path.parent):
            check_output(destination, force=force, weights=draft.is_file() and holds_weights(draft))
            overtaken = _identity(path) not in (None, found)
            if draft.is_dir():
                place_folder(draft, path, Path(room, "old"), force)
            else:
                if not scratch:
                    claim(draft)
                draft.replace(path)
        if overtaken:
            warn(f"Another run wrote {destination} while this one was writing it. It now holds this one's.")


def write_text(destination: str | Path, text: str, force: bool = False) -> None:
    with atomic_output(destination, force) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def _identity(path: Path) -> tuple[int, int] | None:
    """It changes when an output takes the place of what is there. Inode numbers alone are reused."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns if stat.S_ISREG(status.st_mode) else 0
    return None


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """One writer at a time looks at what is in `folder` and replaces it. This needs no lock file."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):  # Windows and NFS cannot lock a folder
            import fcntl

            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield


@contextmanager
def _parents(path: Path) -> Iterator[None]:
    """The folders above `path`, of which a failure leaves no new one."""
    missing = [parent for parent in path.parents if not parent.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for parent in missing:
            with suppress(OSError):
                parent.rmdir()
        raise
