import os
import shutil

import pytest

from snn_exporters.c import host
from tests.exporters.c.building import STRICT


@pytest.fixture
def quick_compiler(monkeypatch):
    """gcc with every warning an error, and the optimiser only among the slow tests."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    monkeypatch.setenv("CC", f"gcc {STRICT}")
    if not os.environ.get("SNN_DEPLOY_EXHAUSTIVE"):
        monkeypatch.setattr(host, "FLAGS", ("-O0",))
