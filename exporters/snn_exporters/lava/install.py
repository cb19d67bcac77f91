"""Find Lava for the worker, installing the pinned wheels into the user's cache on first use.

Lava demands Python 3.10, NumPy 1 and an old torch, so it cannot be an ordinary dependency. Its own code
runs on newer ones.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from snn_deploy.targets import DeployError, log

PIP_OPTIONS = ("--no-deps", "--ignore-requires-python")


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    sha256: str
    megabytes: int

    @property
    def folder(self) -> Path:
        cache = os.environ.get("SNN_DEPLOY_CACHE") or user_cache_path("snn-deploy")
        return Path(cache).expanduser().absolute() / f"{self.name}-{self.version}"

    @property
    def present(self) -> bool:
        return os.path.isdir(self.folder / "lava")  # noqa: PTH112 (Path.is_dir raises if it may not look)


LAVA_NC = Wheel("lava-nc", "0.10.0", "d646723e888a72868dac77d31beee3eef1f540366a8c1a8578a2dc3302470926", 8)
LAVA_DL = Wheel("lava-dl", "0.6.0", "bcb448f2bb85dc0da4b4dbbbae16543d2a978c1da7279acc522ad621fc68c437", 68)


def lava_python(wheels: Sequence[Wheel]) -> tuple[str, list[Path]]:
    """An interpreter, and the folders that it needs on its path to import these wheels."""
    if chosen := os.environ.get("SNN_DEPLOY_LAVA_PYTHON"):
        if not (python := shutil.which(Path(chosen).expanduser())):
            raise DeployError(
                f"SNN_DEPLOY_LAVA_PYTHON is {chosen}, which is not a program; give a Python that has Lava"
            )
        return python, []
    for wheel in wheels:
        if not wheel.present:
            _install(wheel)
    return sys.executable, [wheel.folder for wheel in wheels]


def _install(wheel: Wheel) -> None:
    cache = wheel.folder.parent
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{wheel.name}.lock"):
            if wheel.present:
                return
            log.warning(
                "installing %s %s (%d MB) into %s, once",
                wheel.name,
                wheel.version,
                wheel.megabytes,
                wheel.folder,
            )
            with tempfile.TemporaryDirectory(dir=cache, prefix=".installing-") as scratch:
                installed = _pip_install(wheel, Path(scratch))
                shutil.rmtree(wheel.folder, ignore_errors=True)  # what a cache cleaner left
                installed.replace(wheel.folder)
    except OSError as error:
        raise _by_hand(wheel, f"cannot write to {cache}: {error.strerror or error}") from error


def _pip_install(wheel: Wheel, scratch: Path) -> Path:
    requirements, target = scratch / "requirements.txt", scratch / "files"
    requirements.write_text(f"{wheel.name}=={wheel.version} --hash=sha256:{wheel.sha256}\n")
    command = [sys.executable, "-m", "pip", "install", "--target", str(target), *PIP_OPTIONS, "--no-user"]
    command += ["--require-hashes", "--only-binary=:all:", "--no-input", "--disable-pip-version-check"]
    command += ["--retries=1", "--requirement", str(requirements)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        lines = result.stderr.strip().splitlines() or ["no message"]
        cause = next((line for line in reversed(lines) if line.startswith("ERROR")), lines[-1])
        raise _by_hand(wheel, f"pip says: {cause.removeprefix('ERROR: ')}")
    return target


def _by_hand(wheel: Wheel, cause: str) -> DeployError:
    command = [
        "pip",
        "install",
        *PIP_OPTIONS,
        "--target",
        f"DIR/{wheel.folder.name}",
        f"{wheel.name}=={wheel.version}",
    ]
    return DeployError(
        f"cannot install {wheel.name}; {cause}\n"
        "To install it by hand, run this where there is a network, and set SNN_DEPLOY_CACHE to DIR:\n"
        f"  {shlex.join(command)}\n"
        "Or set SNN_DEPLOY_LAVA_PYTHON to a Python that has Lava."
    )
