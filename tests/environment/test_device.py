"""Torch cannot forget a device, so the tests in `on_a_device.py` get a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_every_command_on_a_stand_in_device():
    tests = Path(__file__).with_name("on_a_device.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", tests]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
