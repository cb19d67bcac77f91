import json
import os
import shutil

import pytest


@pytest.mark.slow
def test_every_float_back_end_gives_pytorchs_predictions(cli, tmp_path):
    done = cli("demo", "-o", tmp_path, "--json")
    assert done.returncode == 0, done.stderr
    rows = {(row["backend"], row["precision"]): row for row in json.loads(done.stdout)["backends"]}
    assert rows["pytorch", "float"]["accuracy"] > 0.85
    # With trained weights, another order of summation may flip a spike, and so a rare prediction.
    for backend in ("reference", "stream", "nir", "onnx", "lava"):
        assert rows[backend, "float"]["agreement"] > 0.96
    assert min(rows[backend, "fixed"]["agreement"] for backend in ("reference", "lava")) > 0.9
    if shutil.which("cc"):
        assert rows["c", "fixed"]["agreement"] > 0.9
    if shutil.which("verilator"):
        assert rows["verilog", "fixed"]["agreement"] > 0.9
    assert {path.name for path in tmp_path.iterdir()} == {"demo.nir", "demo.onnx", "report.html"}


@pytest.mark.slow
def test_without_lava_the_rest_runs_and_the_error_says_how_to_install_it(cli, tmp_path):
    (tmp_path / "file").touch()
    settings = {
        "SNN_DEPLOY_CACHE": str(tmp_path / "file/cache"),
        "SNN_DEPLOY_LAVA_PYTHON": "",
        "CC": "absent",
        "PATH": "",
    }
    done = cli("demo", "-o", tmp_path, env=os.environ | settings)
    assert done.returncode == 1
    assert "onnx" in done.stdout and "Energy per image" in done.stdout
    assert "pip install" in done.stderr and "Traceback" not in done.stderr
    assert "Leaving out C" in done.stderr and "Leaving out Verilog" in done.stderr
    assert (tmp_path / "report.html").exists()
