import shutil

import pytest

from tests.exporters.c.building import STRICT


@pytest.fixture
def strict_compiler(monkeypatch):
    """gcc as export runs it, at -O2, with every warning an error."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    monkeypatch.setenv("CC", f"gcc {STRICT}")
