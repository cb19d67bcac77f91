"""However a run ends, it ends with a clear error and leaves no process or shared memory."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

from snn_deploy.messages.errors import DeployError
from snn_deploy.targets import Job
from snn_exporters.lava import LavaTarget, supervisor
from snn_exporters.lava.install import LAVA_NC, lava_python
from tests.support.graphs import Builder, batch_for
from tests.support.tiers import slow_except

SAMPLES = np.ones((2, 1, 4), np.float32)
ENDLESS_RUN = """
import sys, numpy, pathlib
from snn_exporters.lava.supervisor import lava_worker
try:
    with lava_worker(pathlib.Path(sys.argv[1])) as worker:
        print("built", flush=True)
        worker.run(numpy.ones((100_000, 1, 4)))
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.fixture
def network(tmp_path):
    net = Builder((4,))
    graph = net.graph(net.neuron(net.linear(net.input, 3)))
    LavaTarget().write(Job(graph=graph, examples=batch_for(graph)), tmp_path)
    return tmp_path


def lava_processes(parent=None):
    """The worker, then Lava's own processes. None of them may hold shared memory that could outlive it."""
    [worker] = [
        child for child in psutil.Process(parent).children() if "serve.py" in " ".join(child.cmdline())
    ]
    processes = [worker, *worker.children(recursive=True)]
    assert len(processes) > 3
    if sys.platform == "linux":
        shared = [
            part.path for each in processes for part in each.memory_maps() if part.path.startswith("/dev/shm")
        ]
        assert not any(map(os.path.exists, shared))
    return processes


def assert_gone(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(alive, processes))


@pytest.mark.parametrize(
    ("victim", "blow", "message"),
    [
        (1, signal.SIGKILL, "process was ended by SIGKILL"),
        (0, signal.SIGKILL, "worker was ended by SIGKILL"),
        (1, signal.SIGSTOP, "stalled while running 2 samples"),
    ],
)
def test_a_dead_or_stalled_process(victim, blow, message, network):
    with pytest.raises(DeployError, match=message), supervisor.lava_worker(network) as worker:
        processes = lava_processes()
        processes[victim].send_signal(blow)
        if blow == signal.SIGSTOP:
            worker.patience = 1
        worker.run(SAMPLES)
    assert_gone(processes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias_mant": [1, 2]}, "building the network.*broadcast"),
        ({"vth": [1, 2]}, "LIFReset process raised.*broadcast"),
    ],
)
def test_an_error_inside_lava_is_passed_on(change, message, network):
    before = psutil.Process().children()
    manifest = json.loads((network / "manifest.json").read_text())
    manifest["neurons"]["layer0"]["lif"] |= change
    (network / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DeployError, match=message), supervisor.lava_worker(network) as worker:
        worker.run(SAMPLES)
    assert psutil.Process().children() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blow", "code"),
    slow_except([(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)], (signal.SIGKILL, -signal.SIGKILL)),
)
def test_ending_the_caller_ends_lava(blow, code, network):
    settings = os.environ | {"TMPDIR": str(network)}
    # A job in the background inherits an ignored SIGINT.
    heeding = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with subprocess.Popen(
        [sys.executable, "-c", heeding + ENDLESS_RUN, network], stdout=subprocess.PIPE, env=settings
    ) as caller:
        try:
            assert caller.stdout.readline() == b"built\n"
            processes = lava_processes(caller.pid)
        finally:
            caller.send_signal(blow)
    assert caller.returncode == code
    assert_gone(processes)


def test_a_finished_run_leaves_not_even_zombies(network):
    with supervisor.lava_worker(network) as worker:
        worker.run(SAMPLES)
        processes = lava_processes()
    assert not any(process.is_running() for process in processes)


def test_an_existing_interpreter_needs_no_cache(network, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, lava_python([LAVA_NC])[1])))
    monkeypatch.setenv("SNN_DEPLOY_LAVA_PYTHON", os.environ.get("SNN_DEPLOY_LAVA_PYTHON", sys.executable))
    monkeypatch.setenv("SNN_DEPLOY_CACHE", str(network / "cache"))
    with supervisor.lava_worker(network) as worker:
        assert worker.run(SAMPLES)["layer0"].shape == (4, 2, 3)
    assert not (network / "cache").exists()


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("SNN_DEPLOY_LAVA_PYTHON", sys.executable, "No module named 'lava'.*SNN_DEPLOY_LAVA_PYTHON"),
        ("SNN_DEPLOY_LAVA_PYTHON", "/no/python", "not a program"),
        ("SNN_DEPLOY_LAVA_PYTHON", "false", "worker ended"),
        ("SNN_DEPLOY_LAVA_TIMEOUT", "soon", "number of seconds"),
    ],
)
def test_wrong_settings(setting, value, message, network, monkeypatch):
    monkeypatch.setenv(setting, value)
    with pytest.raises(DeployError, match=message), supervisor.lava_worker(network):
        pass
