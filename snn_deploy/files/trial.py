"""A damaged HDF5 or MATLAB file can hang or crash its parser, so another process tries it first."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from snn_deploy.files import trial_reader
from snn_deploy.messages.errors import DeployError

_HDF5_SIGNATURE = b"\x89HDF"
_passed: set[tuple[str, int, int]] = set()


def try_reading(paths: Iterable[Path], form: str, *, is_hdf5: bool = True) -> None:
    """Refuses the first file that its reader does not survive. `form` is what a message calls such a file."""
    versions = {path: _version(path) for path in paths}
    if not (new := [path for path, version in versions.items() if version not in _passed]):
        return
    run = subprocess.run(
        [sys.executable, "-P", trial_reader.__file__],
        input=json.dumps(
            [trial_reader.HDF5 if is_hdf5 else trial_reader.MATLAB, list(map(str, new))]
        ).encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        check=False,
    )
    if run.returncode == 0:
        _passed.update(versions.values())
        return
    said = run.stderr.decode(errors="replace").strip()
    if not (started := run.stdout.count(b"\n")):
        raise DeployError(f"cannot start the reader of {form} files: {said.rpartition(os.linesep)[2]}")
    cause = f"it is truncated or damaged, or is no {form} file"
    if "Timeout (" in said:
        cause = f"it is damaged, or its disk gave no answer in {trial_reader.SECONDS_A_STEP} s"
    elif "MemoryError" in said:
        cause = "it is damaged, or too large to be read whole"
    raise DeployError(f"cannot read {new[min(started, len(new)) - 1]}: {cause}")


def try_if_hdf5(path: Path) -> None:
    """For a network's file. Its reader words every other fault."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        if file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
            try_reading([path], "HDF5")


def _version(path: Path) -> tuple[str, int, int]:
    with path.open("rb") as file:  # so that a lack of rights is not called damage
        status = os.fstat(file.fileno())
    return str(path.resolve()), status.st_size, status.st_mtime_ns
