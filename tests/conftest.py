import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.in_process import run_in_process


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("SNN_DEPLOY_TEST_DATA")
    if not folder:
        pytest.skip("set SNN_DEPLOY_TEST_DATA to the folder of reference data")
    return Path(folder)


@pytest.fixture(scope="session")
def cli():
    """Runs the command in this process, which saves the seconds that importing torch takes."""
    return run_in_process


@pytest.fixture(scope="session")
def cli_process():
    """Runs the command in a process of its own: for signals, limits, plug-in sites and start-up."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "snn_deploy", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    return run


@pytest.fixture
def torchrun():
    """Runs the command as two ranks on loopback."""

    def run(*arguments):
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
        command = [*launch, "--local-addr=127.0.0.1", "-m", "snn_deploy", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)

    return run
