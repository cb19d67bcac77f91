"""`sop` against a count by hooks, and `lemaire` against SpikingJelly's."""

from collections import Counter

import pytest
import torch
from torch import nn

from snn_deploy import Profiler, profile
from snn_deploy.nn import LIF, TemporalShift, zoo
from snn_deploy.nn.zoo.spikformer import Attention
from tests.support.models import Classifier, Lif, events, exact, images

STEPS = 2


def hooked(model, x, hook):
    handles = [module.register_forward_hook(hook) for module in model.modules()]
    with torch.no_grad():
        model(x)
    for handle in handles:
        handle.remove()


def by_hooks(model, sample, temporal):
    """A second run gives each layer of neurons its mean rate everywhere, and has no shifts."""
    rates, counts = {}, Counter()

    def measure(module, _, output):
        rates[module] = output.mean().item()
        counts["spikes"] += output.sum().item() if isinstance(module, LIF) else 0

    def count(module, given, output):
        if isinstance(module, nn.Conv2d | nn.Linear):
            dense = output.numel() * module.weight[0].numel()
            if module is model.stem.conv and not temporal:
                counts["mac"] += dense
            else:
                counts["ac"] += dense * given[0].double().mean().item()
        elif isinstance(module, Attention):
            query, key, value = (rates[each] for each in (module.query, module.key, module.value))
            counts["ac"] += output.numel() * output[0, 0, 0].numel() * (min(query, key) + value)
        if isinstance(module, nn.AvgPool2d | TemporalShift):
            return torch.full_like(output, given[0].double().mean())
        return torch.full_like(output, rates[module]) if isinstance(module, LIF | nn.MaxPool2d) else None

    hooked(model, sample[None], measure)
    hooked(model, sample[None], count)
    return counts


QUICK = ("demo", "resnet20", "sew-resnet19", "spikformer")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in zoo.NAMES]
)
def test_the_zoo_with_shifts(name):
    side, temporal = 36 if name.endswith(("18", "34", "20-rte")) else 18, "19" in name
    width = {"demo": 1 / 4, "spikformer": 1 / 48}.get(name, 1 / 32)
    options = {"shift": "paper", "shift_random": False, "temporal": temporal}
    model = exact(zoo.build(name, input_shape=(3, side, side), steps=STEPS, width=width, **options))
    x = events(STEPS, 3, side, side, samples=3) if temporal else images(3, side, side, samples=3)
    expected = sum((by_hooks(model, sample, temporal) for sample in x), Counter())
    for live in (False, True):
        result = profile(model, x, convention="sop", temporal=temporal, live=live)
        assert result.counted_on == ("model" if live else "graph") and 0.02 < result.firing_rate < 0.95
        # A pool of nine is inexact, so the graph's order of summation may flip a spike at the threshold.
        flips = 0 if live or result.total["spikes"] == round(expected["spikes"]) else 0.01 * expected["ac"]
        assert result.total["ac"] == pytest.approx(expected["ac"], abs=len(result.layers) + flips)
        assert result.total["mac"] == expected["mac"]
        by_layer = (STEPS * each.dense_operations * (each.input_firing_rate or 0) for each in result.layers)
        assert sum(by_layer) == pytest.approx(result.per_sample.ac, abs=len(result.layers))


@pytest.mark.slow
def test_the_macs_that_syops_gives_for_sew_resnet18():
    torch.manual_seed(0)
    model = zoo.build("sew-resnet18", input_shape=(3, 224, 224), classes=1000, steps=4)
    x = torch.rand(2, 3, 224, 224)
    with torch.no_grad():  # fit batch norm to the input, so that every layer fires
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
        model(x)
    result = profile(model.eval(), x, convention="paper", static_layers="once", live=True)
    assert result.per_sample.mac == pytest.approx(2.75e9, rel=0.003)


@pytest.mark.parametrize("live", [False, True])
def test_static_layers_count_once_or_at_each_step(live):
    model, x = exact(Classifier(nn.Linear(8, 6, bias=False), Lif(), nn.Linear(6, 3))), images(8)
    for choice, times in {None: (1, 4), "once": (1, 1), "each-step": (4, 4)}.items():
        found = profile(model, x, static_layers=choice, live=live).conventions
        assert (found["sop"].mac, found["paper"].mac) == (48 * times[0], 48 * times[1])
        assert 0 < found["events"].mac <= 48


def test_in_the_callers_loop():
    model, x = exact(Classifier(nn.Linear(8, 6), Lif(), nn.Linear(6, 3))), images(8)
    with Profiler(model) as profiler:
        model(x)
    result = profiler.result(convention="sop")
    assert result.per_sample.ac == pytest.approx(4 * 18 * result.firing_rate) and result.firing_rate > 0
    assert result.spikes_per_synapse == pytest.approx(4 * result.firing_rate)


class Stepped(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return sum(self.layers(frame) for frame in x.unbind(1))


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("kind", ["events", "analog", "no spikes"])
def test_lemaire_equals_spikingjellys(kind, live):
    neuron = pytest.importorskip("spikingjelly.activation_based.neuron")
    oracle = pytest.importorskip("spikingjelly.activation_based.op_counter.analytical_energy")
    fire = nn.Tanh if kind == "no spikes" else neuron.LIFNode
    convolutions = nn.Conv2d(2, 16, 3, padding=1), fire(), nn.Conv2d(16, 24, 3, 2, 1, groups=2), fire()
    model = exact(Stepped(*convolutions, nn.Flatten(), nn.Linear(24 * 36, 20), fire(), nn.Linear(20, 4)))
    x = events(4, 2, 12, 12, samples=1) if kind == "events" else images(4, 2, 12, 12, samples=1)
    result = profile(model, x, tech="lemaire", temporal=True, live=live)
    with pytest.warns(RuntimeWarning, match="do not support"):
        report = oracle.estimate_lemaire_energy(model, x, config=oracle.LemaireEnergyConfig(strict=False))
    assert result.per_sample.energy_j * 1e12 == pytest.approx(report.total_pj, rel=0.002)
    assert result.sample_energy_j == pytest.approx([result.per_sample.energy_j])
    if kind == "no spikes":
        assert result.non_spiking.energy_j == pytest.approx(result.per_sample.energy_j)
    else:
        assert 0.05 < result.firing_rate < 0.95


class Parts(nn.Module):
    """One layer of neurons, of which the first third seldom fires, read in parts."""

    def __init__(self, parts, width):
        super().__init__()
        self.parts, self.first, self.lif, self.last = parts, nn.Linear(8, 12), Lif(), nn.Linear(width, 3)

    def forward(self, x):
        drive = self.first(x) * torch.tensor([0.25] * 4 + [2.0] * 8)
        scores = self.last(self.parts(self.lif(drive.expand(4, -1, -1))))
        return scores.mean(0) if scores.ndim == 3 else scores


PARTS = {
    "slice": (lambda s: s[..., :4], 4),
    "stride": (lambda s: s[..., 1::5], 3),
    "last step": (lambda s: s[-1], 12),
    "joined": (lambda s: torch.cat([s[..., :4], s[..., 10:]], -1), 6),
}


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("name", PARTS)
def test_a_slice_counts_at_its_own_rate(name, live):
    model, x, given = exact(Parts(*PARTS[name])), images(8), {}
    hooked(model, x, lambda module, inputs, _: given.update({module: inputs[0]}))
    result, spikes = profile(model, x, convention="sop", live=live), given[model.last]
    assert result.counted_on == ("model" if live else "graph")
    assert result.total["ac"] == 3 * spikes.sum() > 0
    assert spikes.mean() != pytest.approx(result.firing_rate, rel=0.01)


class OneLine(nn.Module):
    """SEW blocks in a loop, so that one line fires for them all."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 3)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        potentials, scores = [0] * 4, 0
        for _ in range(3):
            total = 0
            for index, layer in enumerate((self.first, *self.blocks)):
                v = 0.5 * potentials[index] + layer(total if index else x)
                spikes = (v > (0.3, 2.1, 0.1, 1.1)[index]).float()
                potentials[index], total = v * (1 - spikes), total + spikes
            scores = scores + self.last(total)
        return scores


def test_layers_that_fire_on_one_line_have_a_rate_each():
    model, x, counts = exact(OneLine()), images(8), []

    def count(module, given, _):
        if isinstance(module, nn.Linear) and module is not model.first:
            counts.append(given[0].sum().item() * module.out_features)

    hooked(model, x, count)
    result = profile(model, x, convention="sop", live=True)
    assert result.total["ac"] == sum(counts) and min(counts) > 0
    assumed = profile(model, x, firing_rate=0.25, live=True)
    assert assumed.per_sample.ac == 3 * 0.25 * (64 * (1 + 2 + 3) + 24 * 4)
