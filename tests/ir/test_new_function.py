"""The architecture page's recipe for a new per-element function, followed row by row."""

import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import snn_deploy
from tests.support import cells
from tests.support.graphs import Builder, batch_for

PAGE = Path(__file__).parents[2] / "docs/architecture.md"


@pytest.fixture
def graph(monkeypatch):
    rows = re.findall(
        r"^\| `(snn_[\w.]+)` \| `([A-Z]+)` \| `(.+)` \|$", PAGE.read_text("utf-8"), re.MULTILINE
    )
    assert rows
    for module, table, row in rows:
        names = vars(import_module(module))
        [(name, entry)] = eval(f"{{{row}}}", names).items()
        monkeypatch.setitem(names[table], name, entry)
    net = Builder((6,), events=True)
    bent = cells.elementwise(net, [net.input], "sinh(x)")
    text = "v = v + sinh(x); y = v > 2; v = where(y, 0, v)"
    return net.graph(cells.cell(net, [bent], text, {"v": 0}))


def by_hand(x):
    potential, spikes = 0, []
    for frame in x.swapaxes(0, 1):
        potential = potential + np.sinh(np.sinh(frame))
        spikes.append(potential > 2)
        potential = np.where(spikes[-1], 0, potential)
    return np.mean(spikes, axis=0)


@pytest.mark.parametrize("backend", ["reference", "stream", "onnx", "c", "lava"])
def test_it_runs_on_every_engine(graph, backend):
    x = batch_for(graph)
    assert 0.05 < by_hand(x).mean() < 0.5
    found = snn_deploy.simulate(graph, x, backend, precision="float", verify="all")
    np.testing.assert_array_equal(found.output, by_hand(x))


def test_targets_without_a_rule_refuse_it_by_name(graph):
    blockers = snn_deploy.check(graph).blockers
    assert blockers["nir"] and blockers["loihi2"]
    with pytest.raises(snn_deploy.Refusal, match="sinh"):
        snn_deploy.simulate(graph, batch_for(graph), "c", precision="fixed")
