"""Putting a folder in place: over an earlier export, or on request among someone's work."""

import json
from fnmatch import fnmatchcase
from pathlib import Path

from snn_deploy.files.authorship import digest
from snn_deploy.files.replacing import FORCE
from snn_deploy.messages.errors import DeployError

RECORD = ".snn-deploy.json"
VERSION = 1

_CACHES = {"__pycache__", ".DS_Store", "Thumbs.db"}


def place_folder(draft: Path, destination: Path, aside: Path, force: bool) -> None:
    """What is replaced goes to `aside`, and comes back if the move fails."""
    _write_record(draft)
    if destination.is_dir() and (reason := _someones_work(destination)):
        if not force:
            raise DeployError(f"{reason}; choose an empty folder, or {FORCE}")
        _merge(draft, destination)
        return
    try:
        if destination.exists():
            destination.replace(aside)
        draft.replace(destination)
    except BaseException:
        if aside.exists() and not destination.exists():
            aside.replace(destination)
        raise


def _someones_work(folder: Path) -> str | None:
    """None if each file is as we wrote it, or is a build product that our own `.gitignore` there lists."""
    ours = _recorded(folder)
    products = _build_products(folder, ours)
    for name in _names_in(folder):
        if name in ours and not _is_unedited(folder, name, ours):
            return f"{folder / name} was edited after its export"
        is_product = any(fnmatchcase(name.split("/")[0], each) for each in products)
        if not (name in ours or is_product or (name == RECORD and ours)):
            return f"{folder} holds other files, such as {name}"
    return None


def _merge(draft: Path, folder: Path) -> None:
    """Replace the files that have our names, and drop what an earlier export left. All others stay."""
    new, ours = _names_in(draft), _recorded(folder)
    for name in new:
        parents = [folder / parent for parent in Path(name).parents[:-1]]
        in_the_way = [path for path in parents if path.is_symlink() or path.is_file()]
        if in_the_way or (folder / name).is_dir():
            raise DeployError(
                f"cannot write {folder}: {[*in_the_way, folder / name][0]} is in the way; move it"
            )
    stale = [name for name in _names_in(folder) if name not in new and _is_unedited(folder, name, ours)]
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)
    for name in stale:
        (folder / name).unlink()


def _write_record(folder: Path) -> None:
    digests = {name: digest(folder / name) for name in _names_in(folder) if name != RECORD}
    text = json.dumps({"version": VERSION, "sha256": digests}, indent=1)
    (folder / RECORD).write_text(text + "\n", encoding="utf-8")


def _recorded(folder: Path) -> dict[str, str]:
    try:
        record = json.loads((folder / RECORD).read_bytes()) if (folder / RECORD).is_file() else {}
        return dict(record["sha256"]) if record["version"] == VERSION else {}
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}


def _is_unedited(folder: Path, name: str, ours: dict[str, str]) -> bool:
    path = folder / name
    return name in ours and path.is_file() and not path.is_symlink() and digest(path) == ours[name]


def _build_products(folder: Path, ours: dict[str, str]) -> list[str]:
    if not _is_unedited(folder, ".gitignore", ours):
        return []
    return [line.strip("/") for line in (folder / ".gitignore").read_text("utf-8").split()]


def _names_in(folder: Path) -> list[str]:
    """Of files and links, at any depth."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    names = (path.relative_to(folder) for path in files)
    return [name.as_posix() for name in names if not _CACHES.intersection(name.parts)]
