"""Ways of writing a model or a loop that hide its steps, its samples or its weights. Counts are by hand."""

import pytest
import torch
from torch import nn

from snn_deploy import DeployError, Profiler, profile
from tests.support.models import events, images


class Neuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.v = 0.0

    def forward(self, current):
        self.v = 0.5 * self.v + 4 * current
        spikes = (self.v > 0.5).float()
        self.v = self.v * (1 - spikes)
        return spikes


class Net(nn.Module):
    """8 inputs, 6 neurons and 3 outputs, wired by `run`."""

    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.other, self.middle = nn.Linear(8, 6), nn.Linear(8, 6), nn.Linear(6, 6)
        self.neuron, self.last, self.run = Neuron(), nn.Linear(6, 3), run

    def forward(self, *inputs):
        return self.run(self, *inputs)

    def step(self, x):
        return self.last(self.neuron(self.first(x)))

    def fire(self, currents):
        self.neuron.v = 0.0
        return torch.stack([self.neuron(each) for each in currents])


def static(net, x):
    return net.last(net.fire([net.first(x) for _ in range(4)])).mean(0)


def counted(model, *calls, **result):
    with Profiler(model) as profiler, torch.no_grad():
        for inputs in calls:
            model(*inputs) if isinstance(inputs, tuple) else model(inputs)
    return profiler.result(**result)


def holds(result, steps, samples, mac, input_ac=0):
    assert (result.timesteps, result.samples, result.total["mac"]) == (steps, samples, mac)
    assert result.total["ac"] == input_ac + 3 * result.total["spikes"] > input_ac and not result.warnings


PICTURES, EVENTS = images(8) + 0.25, events(5, 8)


def test_a_reset_in_place():
    model = Net(Net.step)
    with Profiler(model) as profiler, torch.no_grad():
        for batch in PICTURES.split(3):
            for _ in range(4):
                model(batch)
            model.neuron.v.zero_()
    holds(profiler.result(), 4, 6, 6 * 48)


def test_calls_of_several_steps_each_while_python_warms_up():
    model = Net(lambda net, x: sum(net.step(frame) for frame in x.unbind(1)))
    with Profiler(model) as profiler:
        for batch in EVENTS.split(1):
            model.neuron.v = 0.0
            model(batch[:, :3]), model(batch[:, 3:])
    holds(profiler.result(), 5, 6, 0, 6 * EVENTS.sum())


def test_grey_to_colour_is_not_time():
    holds(counted(Net(lambda net, x: static(net, x.repeat(1, 2))), PICTURES[:, :4]), 4, 6, 6 * 48)


def test_a_small_batch_expanded_from_a_large_tensor():
    model = Net(lambda net, x: net.last(net.fire(net.first(x.expand(4, -1, -1)))))
    holds(counted(model, *PICTURES.split(5)), 4, 6, 6 * 48)


@pytest.mark.parametrize("events_first", [False, True])
def test_events_beside_a_static_input(events_first):
    def run(net, *inputs):
        spikes, picture = inputs if events_first else reversed(inputs)
        return net.last(net.fire([net.first(frame) + net.other(picture) for frame in spikes.unbind(1)]))

    inputs = (EVENTS, PICTURES) if events_first else (PICTURES, EVENTS)
    holds(counted(Net(run), inputs), 5, 6, 6 * 48, 6 * EVENTS.sum())


def test_lengths_in_front_of_the_data():
    model = Net(lambda net, lengths, x: net.last(net.fire(net.first(x).unbind(1))))
    holds(counted(model, (torch.full((6,), 5), EVENTS)), 5, 6, 0, 6 * EVENTS.sum())


def test_one_neuron_module_for_two_layers():
    def run(net, x):
        for layer in (net.first, net.middle):
            x = net.fire(layer(x).unbind(1)).transpose(0, 1)
        return x

    result = counted(Net(run), EVENTS)
    assert (result.timesteps, result.input_kind, result.total["mac"]) == (5, "spikes", 0)


def test_attention_has_no_steps():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 4, activation="gelu", batch_first=True)).eval()
    result = counted(model, images(3, 8, samples=3) + 0.1)
    assert (result.timesteps, result.per_sample.mac) == (1, 3 * 8 * (4 * 8 + 2 * 3 + 2 * 4))


def test_recurrence_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert counted(nn.GRU(8, 6, batch_first=True), EVENTS + 0.5).timesteps == 5


def test_weights_by_broadcasting():
    def run(net, x):
        return (net.fire([net.first(x)] * 4)[:, :, None] * net.last.weight).sum(-1).mean(0)

    holds(counted(Net(run), PICTURES), 4, 6, 6 * 48)
    holds(profile(Net(run), PICTURES), 4, 6, 6 * 48)


def test_weights_behind_numpy_are_refused():
    model = Net(lambda net, x: net.last(torch.tensor(net.first(x).numpy().tolist())))
    with pytest.raises(DeployError, match="to NumPy, so the work of last"):
        counted(model, PICTURES)


def test_weights_without_a_rule_are_refused():
    model = Net(lambda net, x: torch.cdist(x, net.first.weight, p=1))
    with pytest.raises(DeployError, match="applies weights with cdist"):
        counted(model, PICTURES)


@pytest.mark.parametrize("samples", [3, 8])
def test_samples_that_the_calls_contradict(samples):
    with pytest.raises(DeployError, match=f"showed 6 samples, not {samples}"):
        counted(Net(static), PICTURES, samples=samples)


def test_whole_numbers_taken_as_analog():
    assert "input_kind" in counted(Net(static), EVENTS[:, 0]).warnings[0]
