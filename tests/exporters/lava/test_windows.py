"""Where Lava cannot run, every command says so before any slow work, and the rest still works."""

import json
from importlib.resources import files
from types import SimpleNamespace

import pytest

import snn_deploy
from snn_deploy.api import demonstration
from snn_exporters.lava import supervisor
from tests.support.graphs import batch_for, shift_network

TARGETS = ("lava", "loihi2", "netx")


@pytest.fixture(autouse=True)
def windows(monkeypatch):
    monkeypatch.setattr(supervisor, "sys", SimpleNamespace(platform="win32"))


def test_check_does_not_call_them_ready_and_still_names_their_layers():
    result = snn_deploy.check(shift_network())
    assert all("WSL" in result.blockers[target][0].reason for target in TARGETS)
    assert [len(result.blockers[target]) > 1 for target in TARGETS] == [False, False, True]
    assert not result.blockers["onnx"]
    assert result._repr_html_().count("WSL") == 1


@pytest.mark.parametrize("target", TARGETS)
def test_a_command_stops_before_it_opens_the_model(cli, target, tmp_path):
    absent = tmp_path / "absent.safetensors", "--data", tmp_path / "absent.npz"
    for done in (
        cli("export", *absent, "--target", target, "-o", tmp_path / "out"),
        cli("simulate", *absent, "--backend", target),
    ):
        assert done.returncode == 1 and "WSL" in done.stderr


def test_check_says_it_before_it_opens_the_model(cli, tmp_path):
    assert "WSL" in cli("check", tmp_path / "absent.safetensors").stderr.splitlines()[0]
    assert "WSL" not in cli("check", tmp_path / "absent.safetensors", "--target", "onnx").stderr
    done = cli("check", files("snn_deploy") / "demo_files/demo.safetensors", "--target", "lava")
    assert done.returncode == 1 and "lava cannot run here" in done.stderr and "Layers" in done.stdout


def test_loihis_integers_need_no_lava():
    graph = shift_network()
    assert snn_deploy.simulate(graph, batch_for(graph), precision="fixed").quantisation


def test_the_demo_says_it_first_and_runs_the_rest(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demonstration, "RUNS", (("lava", "float"), ("reference", "float")))
    done = cli("demo", "-o", tmp_path, "--json")
    assert done.returncode == 0, done.stderr
    assert "WSL" in done.stderr.splitlines()[0]
    assert [row["backend"] for row in json.loads(done.stdout)["backends"]] == ["pytorch", "reference"]
