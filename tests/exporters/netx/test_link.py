"""A file's integers were not rounded, so its graph must have the same parameters."""

from dataclasses import replace

import numpy as np
import pytest
from torch import nn

import snn_deploy
from snn_deploy.nn import LIF
from tests.support.models import Classifier, exact, images


def test_a_threshold_that_is_off_by_a_tenth_of_a_step_breaks_the_link(tmp_path):
    model = exact(Classifier(nn.Linear(8, 6), LIF(0.5, 1), nn.Linear(6, 6), LIF(0.5, 1), nn.Linear(6, 3)))
    x = images(8)
    graph = snn_deploy.load(snn_deploy.export(model, x, "netx", tmp_path / "net.net").path)
    assert not snn_deploy.simulate(graph, x, precision="fixed").verification.silent_layers
    last = graph.neurons[-1]
    moved = replace(last, threshold=last.threshold + np.float32(0.1))
    faulty = graph.with_nodes(moved if node is last else node for node in graph.nodes)
    with pytest.raises(snn_deploy.VerificationError, match="has a threshold of"):
        snn_deploy.simulate(faulty, x, precision="fixed")
