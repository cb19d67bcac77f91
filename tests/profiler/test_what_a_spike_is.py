"""Quantisers, joins of spikes with analog values, and graphs that would count otherwise than their model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from snn_deploy import Profiler, profile
from tests.support.models import Apply, Classifier, Lif, conv_block, events, exact, images

STEPS = 4


def every_way(model, x, **options):
    with Profiler(model) as profiler, torch.no_grad():
        model(x)
    first, *others = profile(model, x, **options), profile(model, x, live=True, **options), profiler.result()
    for other in others:
        assert (other.conventions, other.total["spikes"]) == (first.conventions, first.total["spikes"])
    assert first.total["spikes"] and not first.warnings
    return first


QUANTISERS = {
    "straight through": lambda x: x + ((x * 128).round().clamp(-255, 255) / 128 - x).detach(),
    "two bits": lambda x: (x.clamp(0, 1) * 2).round() / 2,
    "cast": lambda x: (x * 64).to(torch.int32).float() / 64,
    "floor division": lambda x: torch.div(x, 0.25, rounding_mode="floor") * 0.25,
    "torch's": lambda x: torch.fake_quantize_per_tensor_affine(x, 1 / 64, 0, -128, 127),
}


@pytest.mark.parametrize("name", QUANTISERS)
def test_a_quantiser_is_no_neuron(name):
    front, currents = Apply(QUANTISERS[name]), Apply(QUANTISERS[name])
    model, x = exact(Classifier(front, nn.Linear(8, 6), currents, Lif(), nn.Linear(6, 3))), images(8)
    spikes, result = model.layers[:4](x.expand(STEPS, -1, -1)), every_way(model, x)
    used = [(model.layers[index].weight != 0).sum(0) for index in (1, 4)]
    assert result.firing_rate == pytest.approx(spikes.mean().item())
    assert (result.total["mac"], result.total["ac"]) == (
        ((front(x) != 0) * used[0]).sum(),
        (spikes * used[1]).sum(),
    )


def test_an_integer_neuron_is_no_quantiser():
    model = exact(Classifier(nn.Linear(8, 6), Apply(lambda v: v.clamp(0, 4).round()), nn.Linear(6, 3)))
    spikes = model.layers[:2](images(8))
    for live in (False, True):
        result = profile(model, images(8), convention="sop", live=live)
        assert result.firing_rate == pytest.approx(spikes.mean().item()) and spikes.max() > 1
        assert result.per_sample.ac == pytest.approx(STEPS * 18 * result.firing_rate)


class Recurrent(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.weights = style, nn.Linear(3 + 6, 6, bias=False)

    def forward(self, x):
        v = s = torch.zeros(len(x), 6)
        weight, total = self.weights.weight, 0
        for frame in x.unbind(1):
            if self.style == "cat":
                current = self.weights(torch.cat([frame, s], 1))
            else:
                v, s = torch.stack([v, s]) if self.style == "stacked state" else (v, s)
                current = F.linear(frame, weight[:, :3]) + F.linear(s, weight[:, 3:])
            v = 0.5 * v * (1 - s) + current
            s = (v > 0.5).float()
            total = total + s
        return total


@pytest.mark.parametrize("style", ["cat", "stacked state"])
def test_spikes_stay_spikes_beside_analog_values(style):
    x = images(5, 3)
    apart, joined = (every_way(exact(Recurrent(each)), x, temporal=True) for each in ("apart", style))
    for convention in ("events", "sop"):
        assert joined.conventions[convention] == apart.conventions[convention]
    assert joined.per_sample.ac > 0 and joined.per_sample.mac > 0


class Unusual(nn.Module):
    """Capture computes each of these by other operations."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.first = kind, nn.Linear(8, 6 * STEPS if kind == "sliced encoder" else 6)
        self.norms, self.last = nn.ModuleList(nn.BatchNorm1d(6) for _ in range(STEPS)), nn.Linear(6, 3)

    def forward(self, x):
        currents, v, trace, total = self.first(x), 0, 0, 0
        for step in range(2 if self.kind == "a trace of two steps" else STEPS):
            current = currents.view(len(x), STEPS, 6)[:, step] if self.kind == "sliced encoder" else currents
            v = 0.5 * v + (self.norms[step](current) if self.kind == "a norm for each step" else current)
            s = (v > 1).float()
            v, trace = v * (1 - s), 0.5 * trace + s
            if self.kind != "a norm on the last step":
                total = total + self.last(trace if self.kind == "a trace of two steps" else s)
        return self.last(self.norms[0](s)) if self.kind == "a norm on the last step" else total


@pytest.mark.parametrize(
    "kind", ["sliced encoder", "a norm for each step", "a norm on the last step", "a trace of two steps"]
)
def test_the_counts_are_the_models_whichever_way_is_taken(kind):
    every_way(exact(Unusual(kind)), images(8))


@pytest.mark.parametrize("convention", ["events", "sop", "paper", "neurobench"])
@pytest.mark.parametrize("live", [False, True])
def test_without_spikes_compares_like_with_like(convention, live):
    x = images(2, 4, 4) * events(2, 4, 4, seed=1)
    relu = exact(nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)))
    result = profile(relu, x, convention=convention, live=live)
    assert result.non_spiking.energy_j == pytest.approx(result.per_sample.energy_j)
    spiking = exact(Classifier(conv_block(2, 4), conv_block(4, 4)))
    result = profile(spiking, x, convention=convention, static_layers="once", live=live)
    first = next(layer for layer in result.layers if layer.kind == "conv")
    passes = STEPS if convention == "neurobench" else 1
    assert passes * first.non_spiking_energy_j == pytest.approx(first.energy_j) and result.firing_rate > 0
