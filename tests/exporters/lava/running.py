"""Run graphs in the real Lava."""

import numpy as np

from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.targets import Job
from snn_exporters.lava import LavaTarget
from snn_exporters.loihi.engine import FixedEngine


def assert_lava_agrees(graph, batches, path, network=None, target=None, stock=False):
    """Against the fixed-point engine if there is a `network`, else the reference. Gives the firing rate."""
    target = type(target or LavaTarget())(stock=stock)
    job = Job(graph=graph, examples=batches[0], fixed=network)
    target.write(job, path)
    engine = FixedEngine(network) if network else SequenceEngine(graph)
    rates = []
    for batch, found in zip(batches, target.run(job, path, batches, True), strict=True):
        expected = engine.trace(batch, record=True)
        assert found.spikes.keys() == expected.spikes.keys()
        for name, spikes in expected.spikes.items():
            np.testing.assert_array_equal(found.spikes[name], spikes, name)
            rates.append(spikes.mean())
        np.testing.assert_array_equal(found.output, expected.output, strict=True)
    return np.mean(rates)
