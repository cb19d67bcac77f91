"""Telling an earlier export, unedited, from a folder that holds someone's work."""

import hashlib
import json
from fnmatch import fnmatchcase
from pathlib import Path

from snn_deploy.files.reads import unnoted
from snn_deploy.messages.errors import DeployError

RECORD = ".snn-deploy.json"
VERSION = 1

_CACHES = {"__pycache__", ".DS_Store", "Thumbs.db"}

# Version 0.1 wrote its loihi2 folder with no record. The scripts and the start of the README never varied.
_OLD_SCRIPTS = {
    "run.py": "48d103a73e505fa1a5cfb0120e375722537c33e3ed7c5aabce353a7445847349",
    "compat.py": "887f547d35ec2eb1718e2d658851f3313167a812f5037a5069b116c03b415a27",
}
_OLD_README_BYTES = 1333
_OLD_README_DIGEST = "146056fe68139f6a3e4abe9e2d64b41d51e28060b18cd6e50271a637b06cec53"
_OLD_DATA = ("manifest.json", "parameters.npz", "vectors.npz")
_OLD_CLOCK_SLACK = 2  # seconds


def write_record(folder: Path) -> None:
    digests = {path.relative_to(folder).as_posix(): _digest(path) for path in files_in(folder)}
    digests.pop(RECORD, None)
    text = json.dumps({"version": VERSION, "sha256": digests}, indent=1)
    (folder / RECORD).write_text(text + "\n", encoding="utf-8")


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if _is_file(path, folder))


def check_replaceable(folder: Path) -> None:
    """Each file must be as we wrote it, or a build product that our own `.gitignore` there lists."""
    with unnoted():
        ours = _recorded(folder) or _of_old_export(folder)
        products = _build_products(folder / ".gitignore", ours)
        for path in folder.rglob("*"):
            name = path.relative_to(folder).as_posix()
            if not _is_file(path, folder) or (name == RECORD and ours):
                continue
            if name not in ours and not any(fnmatchcase(name.split("/")[0], each) for each in products):
                raise DeployError(f"{folder} holds other files, such as {name}; choose an empty folder")
            if name in ours and (path.is_symlink() or not path.is_file() or _digest(path) != ours[name]):
                raise DeployError(f"{path} was edited after its export; move it, or choose an empty folder")


def _build_products(gitignore: Path, digests: dict[str, str]) -> list[str]:
    if not gitignore.is_file() or digests.get(gitignore.name) != _digest(gitignore):
        return []
    return [line.strip("/") for line in gitignore.read_text("utf-8").split()]


def _is_file(path: Path, folder: Path) -> bool:
    if _CACHES.intersection(path.relative_to(folder).parts):
        return False
    return path.is_symlink() or not path.is_dir()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _recorded(folder: Path) -> dict[str, str]:
    try:
        record = json.loads((folder / RECORD).read_bytes()) if (folder / RECORD).is_file() else {}
        return dict(record["sha256"]) if record["version"] == VERSION else {}
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}


def _of_old_export(folder: Path) -> dict[str, str]:
    """The record that a folder of version 0.1 would have had. A file newer than its scripts was edited."""
    if not all((folder / name).is_file() for name in (*_OLD_SCRIPTS, *_OLD_DATA, "README.md")):
        return {}
    readme = (folder / "README.md").read_bytes()
    if hashlib.sha256(readme[:_OLD_README_BYTES]).hexdigest() != _OLD_README_DIGEST:
        return {}
    if not readme.splitlines()[-1].startswith(b"- Neurons reset"):
        return {}
    latest = (folder / "compat.py").stat().st_mtime + _OLD_CLOCK_SLACK
    varying = {
        name: _digest(folder / name) if (folder / name).stat().st_mtime <= latest else ""
        for name in (*_OLD_DATA, "README.md")
    }
    return _OLD_SCRIPTS | varying
