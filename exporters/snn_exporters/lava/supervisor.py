"""Run Lava in a process group of its own, and end all of it whatever happens."""

import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from snn_deploy.targets import DeployError, log
from snn_exporters.lava.install import LAVA_DL, LAVA_NC, lava_python

SCRIPTS = Path(__file__).with_name("worker")
STALL_SECONDS = 300.0
SECONDS_BETWEEN_CHECKS = 0.5
SECONDS_BETWEEN_LINES = 10  # of progress
SECONDS_TO_END = 5.0


class Worker:
    """One network, built and waiting for samples."""

    def __init__(self, process: subprocess.Popen[bytes], scratch: Path, patience: float) -> None:
        assert process.stdin and process.stdout
        self._requests, self._replies = process.stdin, process.stdout
        self._process, self._scratch = process, scratch
        self.patience = patience
        self._unread = b""

    def run(self, samples: np.ndarray) -> dict[str, np.ndarray]:
        """From [samples, 1 or T, elements] to [steps, samples, elements], by the manifest's keys."""
        inputs, outputs = self._scratch / "inputs.npy", self._scratch / "outputs.npz"
        np.save(inputs, samples)
        self.ask(f"running {len(samples)} samples", "steps", inputs=str(inputs), outputs=str(outputs))
        with np.load(outputs) as results:
            return dict(results)

    def ask(self, task: str, unit: str, **request: Any) -> None:
        with suppress(BrokenPipeError):  # the replies say why
            self._requests.write(json.dumps(request).encode() + b"\n")
        reported, done = time.monotonic(), 0
        while not (reply := self._reply(task)).get("done"):
            if "error" in reply:
                raise DeployError(f"Lava failed while {task}: {reply['error']}")
            done += 1
            if time.monotonic() - reported > SECONDS_BETWEEN_LINES:
                log.info("Lava is %s: %d %s so far", task, done, unit)
                reported = time.monotonic()

    def _reply(self, task: str) -> dict[str, Any]:
        waited = 0.0
        while b"\n" not in self._unread:
            data = _read(self._replies.fileno(), SECONDS_BETWEEN_CHECKS)
            waited += SECONDS_BETWEEN_CHECKS * (data is None)  # not the clock, which runs on in a suspend
            # Lava's processes keep the pipe open even if the worker dies.
            died_silently = data is None and self._process.poll() is not None
            if data == b"" or died_silently:
                raise DeployError(self._last_words(task))
            if waited >= self.patience:
                raise DeployError(
                    f"Lava stalled while {task}: nothing happened for {self.patience:g} seconds. "
                    "If the machine is only slow, raise SNN_DEPLOY_LAVA_TIMEOUT."
                )
            self._unread += data or b""
        line, self._unread = self._unread.split(b"\n", 1)
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError):  # what the interpreter printed as it started
            return {}

    def _last_words(self, task: str) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(SECONDS_TO_END)
        if (code := self._process.returncode or 0) < 0:
            return f"Lava's worker was ended by {signal.Signals(-code).name} while {task}"
        said = (self._scratch / "log").read_text(errors="replace").strip().splitlines()
        return ": ".join([f"Lava's worker ended while {task}", *said[-1:]])


def why_not_here() -> str | None:
    if sys.platform == "win32":
        return "on Windows, Lava needs WSL, since it forks its processes"
    return None


@contextmanager
def lava_worker(
    path: Path, *, netx: bool = False, record: bool = False, stock: bool = False
) -> Iterator[Worker]:
    """Build the network at `path`. Ctrl-C reaches only this process, which then ends the group."""
    if reason := why_not_here():
        raise DeployError(reason)
    patience = _patience()
    python, folders = lava_python([LAVA_NC, LAVA_DL] if netx else [LAVA_NC])
    # Lava has a process for each layer; more threads in each would only compete.
    settings = os.environ | dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    search = [SCRIPTS, *folders, settings.get("PYTHONPATH")]
    settings["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in search if folder)
    try:
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="snn-deploy-lava-")))
            process = subprocess.Popen(
                [python, str(SCRIPTS / "serve.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context((scratch / "log").open("wb")),
                bufsize=0,
                env=settings,
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(_end, process)
            worker = Worker(process, scratch, patience)
            worker.ask(
                "building the network", "processes", path=str(path), netx=netx, record=record, stock=stock
            )
            yield worker
    except OSError as error:
        raise DeployError(f"cannot run Lava: {error}") from error


def _patience() -> float:
    text = os.environ.get("SNN_DEPLOY_LAVA_TIMEOUT") or STALL_SECONDS
    with suppress(ValueError):
        if 0 < float(text) <= 1e6:
            return float(text)
    raise DeployError(f"SNN_DEPLOY_LAVA_TIMEOUT must be a number of seconds, up to a million; it is {text!r}")


def _read(descriptor: int, seconds: float) -> bytes | None:
    with selectors.DefaultSelector() as selector:
        selector.register(descriptor, selectors.EVENT_READ)
        return os.read(descriptor, 2**16) if selector.select(seconds) else None


def _end(process: subprocess.Popen[bytes]) -> None:
    """The worker holds nothing that outlives it, so it can be killed if it does not end when asked."""
    assert process.stdin and process.stdout
    try:
        with suppress(BrokenPipeError, subprocess.TimeoutExpired):
            process.stdin.write(b"\n")
            process.wait(SECONDS_TO_END)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    # Each of Lava's processes holds this pipe, so it closes when the last has gone.
    while _read(process.stdout.fileno(), SECONDS_TO_END):
        pass
