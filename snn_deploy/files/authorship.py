"""Telling a file that we wrote from anyone else's.

Our own formats say so themselves, on any machine. For any other, such as a plug-in's, a receipt is kept in
the user's cache. So a new kind of output needs nothing here.
"""

import hashlib
import mmap
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

PICTURE_METADATA = {"Creator": "snn-deploy"}  # for matplotlib's savefig

_SAFETENSORS = rb'.{4}\x00{4}\{"'  # the length of a JSON header, and that header
# Each is matched from the first byte, since a paper that embeds our chart has its words too.
_SIGNATURES = {
    "checkpoint": _SAFETENSORS + rb'__metadata__":\{"snn_deploy":',
    "ONNX": rb"\x08.\x12\nsnn-deploy",
    "CSV": rb"name,path,kind,[\w,]+,convention,tech,schema_version\r?\n",
    "HTML": rb"<!doctype html>.*<footer>Written by snn-deploy ",
    "PDF": rb"%PDF-1\.4\n%\xac\xdc \xab\xba\n.*/Creator \(snn-deploy\)",  # matplotlib's own header
    "PNG": rb"\x89PNG.{,500}tEXtCreator\x00snn-deploy",
    "SVG": rb"<\?xml [^>]*>\s*<!DOCTYPE svg.{,1000}<dc:title>snn-deploy<",
}
_SIMULATION_ARRAYS = {"schema_version.npy", "output.npy", "predictions.npy"}


def is_ours(file: Path) -> bool:
    """An empty one counts, as it holds no one's work. One that cannot be read does not."""
    with suppress(OSError):
        return not file.stat().st_size or _says_so(file) or _has_receipt(file)
    return False


def holds_weights(file: Path) -> bool:
    with file.open("rb") as opened:
        return re.match(_SAFETENSORS, opened.read(10), re.DOTALL) is not None


def claim(file: Path) -> None:
    """Make `is_ours` true of these bytes. Where the cache is read-only, replacing them will need --force."""
    with suppress(OSError):
        if file.stat().st_size and not _says_so(file):
            _receipts().mkdir(parents=True, exist_ok=True)
            _receipt(file).touch()


def digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _says_so(file: Path) -> bool:
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content[:4] == b"\x89HDF":
            return _is_our_network(file)
        if content[:2] == b"PK":
            return _is_our_simulation(file)
        return any(re.match(signature, content, re.DOTALL) for signature in _SIGNATURES.values())


def _is_our_network(file: Path) -> bool:
    """NetX or NIR."""
    import h5py

    with suppress(RuntimeError, KeyError), file.open("rb") as opened, h5py.File(opened) as tree:
        return "snn_deploy" in tree.attrs or "node/metadata/snn_deploy" in tree
    return False


def _is_our_simulation(file: Path) -> bool:
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(file) as archive:
        return {name for name in archive.namelist() if not name.startswith("spikes/")} == _SIMULATION_ARRAYS
    return False


def _has_receipt(file: Path) -> bool:
    some_of_its_size = any(_receipts().glob(f"{file.stat().st_size}-*"))  # spares reading a large file
    return some_of_its_size and _receipt(file).exists()


def _receipt(file: Path) -> Path:
    return _receipts() / f"{file.stat().st_size}-{digest(file)}"


def _receipts() -> Path:
    cache = os.environ.get("SNN_DEPLOY_CACHE") or user_cache_path("snn-deploy")
    return Path(cache).expanduser() / "written"
