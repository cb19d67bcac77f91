"""A plug-in that prints the shared integer program, at a width that the user gives."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import snn_deploy
from tests.api import printed_chip
from tests.api.plug_ins import install
from tests.exporters.c.building import off_the_grid
from tests.support.graphs import Builder, batch_for


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    install(monkeypatch, printed=printed_chip.PrintedChip)


def network(events):
    net = Builder((8,), events=events)
    first = net.neuron(net.linear(net.input, 6))
    second = net.recurrent(net.linear(net.shift(first), 6), threshold=0.5)
    return off_the_grid(net.graph(net.linear(second, 3)))


def largest_weight(path):
    tables = re.findall(r"@ np\.array\((.*)\)", path.read_text("utf-8"))
    return max(np.abs(json.loads(table)).max() for table in tables)


def test_it_is_under_100_lines():
    assert len(Path(printed_chip.__file__).read_text("utf-8").splitlines()) < 100


@pytest.mark.parametrize("events", [False, True])
def test_its_option_sets_the_width_of_the_shared_integers(events, tmp_path):
    graph = network(events)
    x, errors = batch_for(graph, 32), {}
    for bits in (4, 12):
        path = tmp_path / f"{bits}.py"
        result = snn_deploy.export(graph, x, "printed", path, bits=bits, max_loss=100)
        assert largest_weight(path) == 2 ** (bits - 1) - 1
        assert result.verification.links[-1] == "integers -> printed artefact"
        errors[bits] = max(layer.weight_error for layer in result.quantisation)
    assert errors[12] < errors[4] / 50


def test_the_option_is_a_flag(cli, tmp_path):
    graph = network(events=True)
    np.savez(tmp_path / "x.npz", x=(x := batch_for(graph, 32)))
    snn_deploy.export(graph, x, "nir", tmp_path / "net.nir")
    arguments = ["net.nir", "--data", "x.npz", "--target", "printed", "-o", "net.py", "--max-loss", "100"]
    done = cli("export", *arguments, "--bits", "6", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert largest_weight(tmp_path / "net.py") == 31
