"""Models that have no graph, against a count that shares nothing with the profiler."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn_deploy
from tests.support.models import Apply, Classifier, EachStep, Lif, conv_block, events, exact, images

STEPS = 4


def brute_force(model, x, spiking):
    """[AC, MAC] and spikes. Each layer runs again on ones for all that is not zero, and is summed.

    `spiking` are the paths of the layers that take spikes.
    """
    counts, spikes, hooks = [0, 0], [0], []

    def weigh(path, layer, given):
        twin = copy.copy(layer)
        twin._parameters = {"weight": (layer.weight != 0).double(), "bias": None}
        counts[path not in spiking] += int(twin.forward((given != 0).double()).sum())

    for path, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
            hooks.append(module.register_forward_pre_hook(lambda m, args, path=path: weigh(path, m, args[0])))
        elif isinstance(module, Lif | Parallel):
            hooks.append(module.register_forward_hook(lambda m, _, y: spikes.append(int(y.sum()))))
    with torch.no_grad():
        model(x)
    for hook in hooks:
        hook.remove()
    return counts, sum(spikes)


def totals(result):
    return [result.total["ac"], result.total["mac"]], result.total["spikes"]


class Parallel(nn.Module):
    """A neuron with no state: a matrix across time, then a threshold."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(STEPS, STEPS)

    def forward(self, x):
        return (self.mix(x.movedim(0, -1)) > 0.5).float().movedim(-1, 0)


class Events(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).mean(0)


def test_a_matrix_across_time():
    model = exact(Events(EachStep(nn.Conv2d(2, 4, 3, 2, 1), nn.Flatten()), Parallel(), nn.Linear(36, 3)))
    x = events(STEPS, 2, 6, 6)
    result = snn_deploy.profile(model, x, temporal=True)
    assert (result.counted_on, result.timesteps, result.unpriced) == ("model", STEPS, [])
    assert "1.mix" in result.live_because and any(result.live_because in line for line in result.assumptions)
    assert totals(result) == brute_force(model, x, {"0.0", "2"}) and 0.05 < result.firing_rate < 0.95
    each = [brute_force(model, sample[None], {"0.0", "2"})[0] for sample in x]
    assert result.sample_energy_j * 1e12 == pytest.approx([0.9 * ac + 4.6 * mac for ac, mac in each])


def test_a_matrix_from_the_left_with_samples_in_its_columns():
    weight = torch.ones(STEPS, STEPS).triu()
    across = Apply(lambda x: torch.addmm(torch.zeros(STEPS, 1), weight, x.flatten(1)).view(x.shape))
    x = events(STEPS, 5)
    result = snn_deploy.profile(Events(across, Lif()), x, temporal=True)
    reached = (x.sum(2) * torch.arange(1, STEPS + 1)).sum(1)
    assert result.sample_energy_j * 1e12 == pytest.approx(0.9 * reached.numpy())


def test_attention_across_time():
    def attend(spikes):
        own = spikes.transpose(0, 1)
        return ((own @ own.mT) @ own).transpose(0, 1)

    x = events(STEPS, 5)
    result = snn_deploy.profile(Events(Apply(attend), Lif()), x, temporal=True)
    scores = x @ x.mT
    assert result.counted_on == "model"
    assert totals(result)[0] == [scores.sum() + ((scores != 0).float() @ x).sum(), 0]


def test_a_poisson_encoder_is_seeded():
    encode = Apply(lambda x: (torch.rand_like(x) <= x.abs()).float() * x.sign())
    model, x = exact(Classifier(encode, nn.Linear(8, 6), Lif(), nn.Linear(6, 3))), images(8) - 0.25
    first, again, other = (snn_deploy.profile(model, x, seed=seed) for seed in (5, 5, 6))
    torch.manual_seed(5)
    assert totals(first) == brute_force(model, x, {"layers.1", "layers.3"}) == totals(again) != totals(other)
    assert first.counted_on == "model" and any("seed 5" in line for line in first.assumptions)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.more = nn.Linear(8, 6), nn.Linear(6, 6)

    def forward(self, x):
        y = self.first(x).relu()
        return self.more(y) if x.mean() > 0.5 else y


def test_a_branch_on_the_data_is_taken_for_each_sample():
    model, x = exact(Branching()), images(8, samples=8)
    each = [brute_force(model, sample[None], ())[0][1] for sample in x]
    result = snn_deploy.profile(model, x)
    assert result.counted_on == "model" and 0 < (x.mean(1) > 0.5).sum() < len(x)
    assert result.sample_energy_j * 1e12 == pytest.approx([4.6 * mac for mac in each])


@pytest.mark.parametrize("live", [False, True])
def test_a_network_without_spikes(live):
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(4, 2, 3, 2, 1, groups=2)
    model, x = exact(nn.Sequential(*layers, nn.Flatten(), nn.Linear(98, 3))), images(2, 4, 4)
    result = snn_deploy.profile(model, (x, model(x).argmax(1)), live=live)
    assert totals(result) == brute_force(model, x, ())
    assert (result.timesteps, result.firing_rate, result.accuracy) == (1, None, 1)
    assert result.activation_sparsity == pytest.approx(float((model[:2](x) == 0).float().mean()))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_recurrent_layers(kind, gates, batch_first):
    torch.manual_seed(0)
    model, x = kind(5, 7, num_layers=2, bidirectional=True, batch_first=batch_first), events(STEPS, 5)
    result = snn_deploy.profile(model, x, temporal=True, live=True)
    outputs = 2 * gates * 7  # of both directions
    hidden = 2 * (STEPS - 1) * 7 + STEPS * 14
    assert totals(result)[0] == [x.sum() * outputs, len(x) * hidden * outputs]
    assert result.dense_synaptic_operations == STEPS * (5 + 2 * 7 + 14) * outputs and not result.warnings


@pytest.mark.parametrize("training", [False, True])
def test_fused_attention_kernels(training):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(8, 2, 16, 0.0, F.gelu, batch_first=True).train(training)
    x = torch.randn(3, 5, 8)
    with torch.no_grad():
        expected = model(x)
        with snn_deploy.Profiler(model) as profiler:
            assert torch.equal(model(x), expected)
    result = profiler.result()
    assert (result.per_sample.mac, result.unpriced) == (5 * (4 * 8 * 8 + 2 * 5 * 8 + 2 * 8 * 16), [])


def test_spikes_written_over_their_currents():
    def in_place(x):
        v = 0
        for step in range(len(x)):
            v = v / 2 + x[step]
            x[step] = v > 1
            v = v * (1 - x[step])
        return x

    plain, overwriting = (
        exact(Classifier(nn.Linear(8, 6), neuron, nn.Linear(6, 3))) for neuron in (Lif(), Apply(in_place))
    )
    found, expected = (snn_deploy.profile(model, images(8), live=True) for model in (overwriting, plain))
    assert found.conventions == expected.conventions and totals(found) == totals(expected)


def test_a_trace_of_spikes_is_analog():
    def trace(spikes):
        kept, steps = 0, []
        for each in spikes:
            steps.append(kept := 0.5 * kept + each)
        return torch.stack(steps)

    model, x = exact(Events(Apply(trace), nn.Linear(5, 6), Lif())), events(STEPS, 5)
    assert totals(snn_deploy.profile(model, x, temporal=True, live=True)) == brute_force(model, x, ())


def test_layers_that_never_or_always_fire_are_named():
    model = exact(Classifier(conv_block(2, 4, threshold=99), conv_block(4, 4, threshold=-99)))
    silent, saturated = snn_deploy.profile(model, images(2, 4, 4), live=True).warnings
    assert "No neuron of layers.0.1" in silent and "Every neuron of layers.1.1" in saturated


def test_float_targets_are_scored():
    model, x = exact(Events(nn.Linear(5, 6), Lif(), nn.Linear(6, 2))), events(STEPS, 5)
    data = x, model(x).detach() + 0.3
    graph, live = (snn_deploy.profile(model, data, temporal=True, live=live) for live in (False, True))
    assert graph.mse == live.mse == pytest.approx(0.09) and graph.r2 == live.r2 < 1 and live.accuracy is None


def test_a_graph_that_differs_from_the_model_is_not_reported():
    model, x = exact(Classifier(nn.Linear(8, 6), Lif(), nn.Linear(6, 3))), images(8, samples=40)
    x[:, 0], x[33, 0] = 0, 9
    graph = snn_deploy.capture(model, x)
    right = snn_deploy.profile(graph, x, verify="all")
    first = graph["layers.0"]
    graph = graph.with_nodes(
        replace(node, weight=first.weight * np.float32([-1, *[1] * 7])) if node is first else node
        for node in graph.nodes
    )
    result = snn_deploy.profile(graph, x)
    assert (right.counted_on, right.checked_samples, result.counted_on) == ("graph", 40, "model")
    assert result.conventions == right.conventions and "The graph is not the model" in result.warnings[0]


@pytest.mark.parametrize(("outputs", "order"), [(3, "bkt"), (3, "btk"), (STEPS, "bk")])
def test_targets_of_a_model_with_time_last(outputs, order):
    ends = Apply(lambda x: x.movedim(-1, 0)), Apply(lambda y: y.movedim(0, -1))
    model = exact(nn.Sequential(ends[0], nn.Linear(5, 6), Lif(), nn.Linear(6, outputs), ends[1]))
    x = events(STEPS, 5)
    y = torch.einsum(f"bkt->{order}", model(x.mT).detach()) * 0.7
    graph, live = (
        snn_deploy.profile(model, (x, y), temporal=True, layout="last", live=live) for live in (False, True)
    )
    assert (live.mse, live.r2) == pytest.approx((graph.mse, graph.r2)) and graph.counted_on == "graph"
