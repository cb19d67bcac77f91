import json
import subprocess
import sys
from importlib.resources import files

import pytest

DEMO = files("snn_deploy") / "demo_files"
ARGUMENTS = [
    "profile",
    str(DEMO / "demo.safetensors"),
    "--data",
    str(DEMO / "images.npz"),
    "--limit",
    "23",
    "--json",
]


@pytest.fixture(scope="module")
def folder(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mes résultats")
    run = cli(*ARGUMENTS, "--csv", folder / "layers.csv", "--html", folder / "report.html")
    assert run.returncode == 0, run.stderr
    (folder / "profile.json").write_text(run.stdout)
    return folder


def test_profile_prints_json_and_writes_its_files(folder):
    result = json.loads((folder / "profile.json").read_text())
    assert (result["samples"], result["timesteps"], result["convention"]) == (23, 4, "events")
    assert result["accuracy"] > 0.7 and 0.01 < result["firing_rate"] < 0.5 and len(result["shifts"]) >= 2
    mean = result["per_sample"]
    assert mean["energy_j"] * 1e12 == pytest.approx(0.9 * mean["ac"] + 4.6 * mean["mac"])
    assert len((folder / "layers.csv").read_text().splitlines()) == 1 + len(result["layers"])
    assert "Spike raster" in (folder / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_two_ranks_count_exactly_what_one_process_does(folder):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    options = ["--batch-size", "5", "--compare", str(folder / "profile.json")]
    command = [*torchrun, "--nproc-per-node", "2", "-m", "snn_deploy", *ARGUMENTS, *options]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert run.returncode == 0, run.stderr
    shared = json.loads(run.stdout)
    assert all(layer["before"] == layer["after"] for layer in shared.pop("comparison")["layers"])
    assert shared == json.loads((folder / "profile.json").read_text())


@pytest.mark.slow
def test_two_ranks_count_live_what_the_graph_does(folder, torchrun):
    run = torchrun(*ARGUMENTS, "--live", "--batch-size", "5")
    assert run.returncode == 0, run.stderr
    live, graph = json.loads(run.stdout), json.loads((folder / "profile.json").read_text())
    assert (live["counted_on"], graph["counted_on"], graph["checked_samples"]) == ("model", "graph", 8)
    assert (live["samples"], live["accuracy"], live["data"]) == (23, graph["accuracy"], ARGUMENTS[3])
    # With trained weights, the order of a sum can flip a spike.
    assert live["spread"]["ac"] == pytest.approx(graph["spread"]["ac"], rel=0.01)
