"""Networks and coding styles drawn at random are each identical to PyTorch, or refused."""

import numpy as np
import pytest
import torch

import snn_deploy
from tests.frontends.pytorch.styles import RandomNetwork
from tests.support.models import events, images

SEEDS = range(40)


@pytest.mark.parametrize(
    "seeds", [SEEDS[:10], pytest.param(SEEDS, marks=pytest.mark.slow)], ids=["few", "all"]
)
def test_never_different(seeds):
    refused, fired = [], 0
    for seed in seeds:
        model = RandomNetwork(seed)
        x = events(model.steps, 2, 4, 4) if model.temporal else images(2, 4, 4)
        try:
            steps = 1 if model.steps == 1 else None  # one step shows no repetition
            graph = snn_deploy.capture(model, x[:2], steps, temporal=model.temporal)
        except snn_deploy.Refusal:
            refused.append(seed)
            continue
        with torch.no_grad():
            expected = model(x).numpy()
        assert (graph.steps, len(graph.neurons)) == (model.steps, len(model.blocks) + 1), seed
        for backend in ("reference", "stream"):
            result = snn_deploy.simulate(graph, x, backend, spikes=len(x))
            np.testing.assert_array_equal(result.output, expected, f"seed {seed}, {backend}")
        fired += all(0 < spikes.mean() < 1 for spikes in result.spikes.values())
    assert len(refused) <= 2, refused
    assert fired > 0.9 * len(seeds)
