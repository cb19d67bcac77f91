"""Small networks, and what their synapses do by a brute-force count."""

import numpy as np
import torch
from torch import nn

import snn_deploy
from tests.support.models import events, exact

STEPS, SAMPLES = 6, 5


def frames():
    """[B, T, 8]"""
    return events(STEPS, 8, samples=SAMPLES)


class Neurons(nn.Module):
    """Over [B, T, N], and scriptable."""

    def forward(self, x):
        v, spikes = torch.zeros_like(x[:, 0]), []
        for current in x.unbind(1):
            v = 0.5 * v + current
            fired = (v > 1).float()
            v = v * (1 - fired)
            spikes.append(fired)
        return torch.stack(spikes, 1)


def chain(neurons=Neurons, linear=nn.Linear):
    """Two layers of one size, so that only their place tells them apart."""
    torch.manual_seed(0)
    return exact(nn.Sequential(linear(8, 10), neurons(), linear(10, 10), neurons(), linear(10, 3)))


def brute_force(model, x, weights_of=lambda layer: layer.weight):
    """The ACs of a sample and the spikes of each layer, for a `chain` on events."""
    additions, spikes = 0, []
    with torch.no_grad():
        for layer in model:
            if isinstance(layer, nn.Linear):
                additions += sum(int(weights_of(layer)[:, at[-1]].count_nonzero()) for at in x.nonzero())
            x = layer(x)
            if not isinstance(layer, nn.Linear) and layer is not model[0]:
                assert 0 < x.count_nonzero() < x.numel()
                spikes.append(int(x.count_nonzero()))
    return additions / len(x), spikes


def counted(result):
    """As `brute_force` gives it."""
    assert result.per_sample.mac == 0
    assert result.timesteps == STEPS
    return result.per_sample.ac, [layer.total["spikes"] for layer in result.layers if layer.neurons]


def in_own_loop(model, x, **options):
    with torch.no_grad(), snn_deploy.Profiler(model, **options) as profiler:
        model(x)
    return profiler.result()


def assert_taken_everywhere(model, x, expected):
    """By capture, and by all three ways to count."""
    with torch.no_grad():
        output = model(x).numpy()
    graph = snn_deploy.capture(model, x, temporal=True)
    np.testing.assert_allclose(snn_deploy.simulate(graph, x).output, output, atol=1e-5)
    assert counted(in_own_loop(model, x)) == expected
    assert counted(snn_deploy.profile(model, x, temporal=True, live=True)) == expected
    assert counted(snn_deploy.profile(graph, x)) == expected
