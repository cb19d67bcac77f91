"""Models whose time axis or spikes are easy to miss. Every way of counting must find the same."""

import pytest
import torch
from torch import nn

from snn_deploy import DeployError, Profiler, capture, profile
from tests.profiler.test_live_equals_graph import figures
from tests.support.models import Apply, Lif, events, exact, images

STEPS = 6
EVENTS = events(STEPS, 8, samples=3)


def counted_every_way(model, x):
    with Profiler(model) as profiler, torch.no_grad():
        model(x)
    result, *others = profile(model, x), profile(model, x, live=True), profiler.result()
    assert all(figures(other) == figures(result) for other in others)
    assert 0 < result.firing_rate < 1 and not result.warnings
    return result


def network(*front, neuron=None):
    return exact(nn.Sequential(*front, neuron or Lif(), nn.Linear(5, 3), Apply(lambda x: x.mean(0))))


def time_first():
    return Apply(lambda x: x.transpose(0, 1))


FRONTS = {
    "time last": (EVENTS.mT.contiguous(), lambda: [Apply(lambda x: x.movedim(-1, 0)), nn.Linear(8, 5)]),
    "rows of an image": (
        images(1, STEPS, 8, samples=3),
        lambda: [Apply(lambda x: x[:, 0].transpose(0, 1)), nn.Linear(8, 5)],
    ),
    "a convolution along time": (
        images(8, STEPS, samples=3),
        lambda: [nn.Conv1d(8, 5, 1), Apply(lambda x: x.movedim(-1, 0))],
    ),
    "an embedding for each step": (
        images(8, samples=3),
        lambda: [Apply(lambda x: x + torch.arange(STEPS).view(-1, 1, 1) / 8), nn.Linear(8, 5)],
    ),
}


@pytest.mark.parametrize("name", FRONTS)
def test_a_first_layer_that_covers_all_steps_in_one_call(name):
    x, front = FRONTS[name]
    result = counted_every_way(network(*front()), x)
    assert (result.timesteps, result.dense_synaptic_operations) == (STEPS, STEPS * (8 * 5 + 5 * 3))


@pytest.mark.parametrize(("options", "later_steps"), [({}, 4), ({"stride": 2, "padding": 1}, 3)])
def test_a_convolution_that_shortens_time(options, later_steps):
    along_time = (
        Apply(lambda x: x.movedim(0, -1)),
        nn.Conv1d(5, 5, 3, **options),
        Apply(lambda x: x.movedim(-1, 0)),
    )
    result = counted_every_way(network(time_first(), nn.Linear(8, 5), Lif(), *along_time), EVENTS)
    assert (result.timesteps, result.input_kind) == (STEPS, "spikes")
    assert result.per_sample.neuron_updates == 5 * (STEPS + later_steps)


class Parallel(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(STEPS) + 0.125)

    def forward(self, x):
        return (self.weight @ x.flatten(1) > 1).float().view(x.shape)


def test_a_parallel_neuron_on_events():
    model = network(time_first(), nn.Linear(8, 5), neuron=Parallel())
    result = counted_every_way(model, EVENTS)
    first = next(layer for layer in result.layers if layer.path == "1")
    assert result.timesteps == STEPS
    assert (first.total["ac"], first.total["mac"]) == ((EVENTS @ (model[1].weight != 0).float().T).sum(), 0)


def test_a_parallel_neuron_on_a_repeated_image():
    model = network(Apply(lambda x: x.repeat(STEPS, 1, 1)), nn.Linear(8, 5), neuron=Parallel())
    result = counted_every_way(model, images(8, samples=3))
    assert (result.timesteps, result.non_spiking.mac) == (
        STEPS,
        pytest.approx(8 * 5 + 5 * STEPS + 15, rel=0.15),
    )


def test_spikes_of_one_row_a_sample_are_one_step():
    model, x = (
        exact(nn.Sequential(nn.Linear(8, 5), Apply(lambda x: (x > 1).float()), nn.Linear(5, 3))),
        images(8),
    )
    assert counted_every_way(model, x).timesteps == 1


SPIKE_FUNCTIONS = {
    "ternary": lambda v: torch.where(v > 1, 1.0, torch.where(v < -0.25, -1.0, 0.0)),
    "two levels": lambda v: (v > 1).float() + (v > 2).float(),
    "rounded division": lambda v: torch.div(v.relu(), 1, rounding_mode="floor"),
    "lifted sign": lambda v: (torch.sign(v - 1.01) + 1) / 2,
    "halved sign": lambda v: 0.5 * torch.sign(v - 1.01) + 0.5,
}


@pytest.mark.parametrize("name", SPIKE_FUNCTIONS)
def test_ways_of_writing_a_spike(name):
    def neuron(currents):
        v, spikes = 0, []
        for current in currents:
            v = 0.5 * v + current
            spikes.append(SPIKE_FUNCTIONS[name](v))
            v = v - spikes[-1]
        return torch.stack(spikes)

    model = network(time_first(), nn.Linear(8, 5), neuron=Apply(neuron))
    result, spikes = counted_every_way(model, EVENTS), model[:3](EVENTS).abs()
    assert (result.total["spikes"], result.total["mac"]) == (spikes.sum(), 0)
    assert result.firing_rate == pytest.approx(spikes.mean().item())


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16])
def test_half_precision_is_counted_as_it_runs(kind):
    neuron = Apply(lambda x: (x.cumsum(0) > 1).to(x.dtype))
    model = network(time_first(), nn.Linear(8, 5), neuron=neuron).to(kind)
    result, spikes = profile(model, EVENTS), model[:3](EVENTS.to(kind)).float()
    assert result.total["spikes"] == spikes.sum() > 0
    assert result.warnings == [] and "half precision" in result.live_because
    with pytest.raises(DeployError, match=r"model\.float\(\)"):
        capture(model, EVENTS)


@pytest.mark.parametrize("steps", [2, 4])
def test_an_integer_neuron_without_state_on_a_repeated_input(steps):
    copies = Apply(lambda x: x.repeat(steps, 1, 1))
    model = network(copies, nn.Linear(8, 5), neuron=Apply(lambda v: v.clamp(0, 4).round()))
    x = torch.rand(6, 8, generator=torch.Generator().manual_seed(0)) * 4 + 0.1
    for result in (profile(model, x), profile(model, x, live=True)):
        assert (result.timesteps, result.per_sample.mac) == (steps, model[1].weight.count_nonzero())
        assert result.total["spikes"] == model[:3](x).sum() > 0
