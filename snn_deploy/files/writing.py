"""Outputs are written as drafts, and take their place whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from snn_deploy.files import folders, reads
from snn_deploy.messages.errors import DeployError


def check_output(destination: str | Path) -> None:
    """Refuse, before the work is done, a name that cannot be written or a file that is an input."""
    with _writing(destination):
        path = Path(os.path.realpath(destination))
        with suppress(FileNotFoundError):
            path.stat()  # a name that is too long, a loop of links, a file in place of a folder
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise DeployError(f"cannot write {destination}: it is not a regular file")
        _refuse_inputs([path], destination)


@contextmanager
def atomic_output(destination: str | Path, updating: bool = False) -> Iterator[Path]:
    """Yield a path to write a file or folder at; it replaces `destination` if the block succeeds.

    It never replaces an input, unless it is `updating` a file of our own such as a cache. A folder replaces
    only an empty one or an earlier export, unedited.
    """
    if not updating:
        check_output(destination)
    path = Path(os.path.realpath(destination))
    with (
        _writing(destination),
        _parents(path),
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".snn-deploy-") as scratch,
    ):
        draft = Path(scratch, "new", path.name)
        draft.parent.mkdir()
        yield draft
        if draft.is_dir():
            _place_folder(draft, path, Path(scratch, "old"))
        else:
            if not updating:
                _refuse_inputs([path], destination)  # data is read lazily, so there may be new ones
                _refuse_unseen_input(path, draft, destination)
            reads.note_written(draft)
            draft.replace(path)


def write_text(destination: str | Path, text: str) -> None:
    with atomic_output(destination) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def _refuse_inputs(paths: list[Path], destination: str | Path) -> None:
    for path in reads.inputs_among(paths):
        what = "it" if path == Path(os.path.realpath(destination)) else path
        raise DeployError(f"cannot write {destination}: this command also reads {what}; choose another name")


def _refuse_unseen_input(path: Path, draft: Path, destination: str | Path) -> None:
    """Libraries open these formats from C, so a model or Dataset may have read the file unnoticed."""
    if path.is_file() and (kind := _format_read_from_c(path)) and kind != _format_read_from_c(draft):
        raise DeployError(f"cannot write {destination}: it holds {kind}; remove it, or choose another name")


def _format_read_from_c(path: Path) -> str | None:
    with reads.unnoted(), suppress(OSError), path.open("rb") as file:
        start = file.read(10)
        if start[4:] == b'\0\0\0\0{"':  # the length of a JSON header, and that header
            return "safetensors weights"
        if start.startswith(b"\x89HDF"):
            import h5py

            with h5py.File(file) as tree:
                return None if {"node", "layer"} & set(tree) else "HDF5 data"  # NIR and NetX are networks
    return None


def _place_folder(draft: Path, destination: Path, aside: Path) -> None:
    folders.write_record(draft)
    reads.note_written(*folders.files_in(draft))
    if not destination.is_dir():
        draft.replace(destination)
        return
    folders.check_replaceable(destination)
    _refuse_inputs(folders.files_in(destination), destination)
    try:
        destination.replace(aside)
        draft.replace(destination)
    except BaseException:
        if not destination.exists():
            aside.replace(destination)
        raise


@contextmanager
def _writing(destination: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DeployError(f"cannot write {destination}: {error.strerror or error}") from error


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
