"""T and the time axis, for ways of writing time that the survey does not draw."""

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import Ambiguous, DeployError, Profiler, profile
from tests.support.models import Apply, Classifier, Lif, events, exact, images


class Calls(nn.Module):
    """Three layers of 8 inputs and outputs, wired by `run`."""

    def __init__(self, run):
        super().__init__()
        self.layers, self.run = nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), run

    def forward(self, x, **keywords):
        return self.run(self.layers, x, **keywords)


def in_own_loop(model, *inputs, **options):
    with Profiler(model, **options) as profiler, torch.no_grad():
        for x in inputs:
            model(x)
    return profiler.result()


def one_line_for_all_layers(layers, x, steps=5):
    v, total = [torch.zeros_like(x) for _ in layers], 0
    for _ in range(steps):
        s = x
        for k, layer in enumerate(layers):
            fired = (v[k] > 0.25).float()
            v[k], s = v[k] + layer(s) - 0.25 * fired, fired
            total = total + s
    return total


def shortcuts_of_potentials(layers, x):
    v, total = [0] * 3, 0
    for _ in range(5):
        stream = x
        for k, layer in enumerate(layers):
            v[k] = 0.5 * v[k] + stream
            spikes = (v[k] > 0.5).float()
            v[k], stream = v[k] * (1 - spikes), stream + layer(spikes)
        total = total + stream
    return total


def depth_is_no_time(layers, x):
    for layer in layers:
        x = x + layer((x > 0.5).float())
    return x


def levels_in_a_loop(layers, x):
    v, total = 0, 0
    for _ in range(5):
        v = 0.5 * v + layers[0](x)
        spikes = sum((v > level).float() for level in (0.5, 1, 2))
        v, total = v - 0.5 * spikes, total + layers[1](spikes)
    return total


def cast_to_fire(layers, x):
    v, total = 0, 0
    for current in layers[0](x).repeat(5, 1, 1):
        v = v + current
        spikes = v.relu().int().float()
        v, total = v - spikes, total + spikes
    return total


@pytest.mark.parametrize(
    ("run", "steps"),
    [
        (one_line_for_all_layers, 5),
        (shortcuts_of_potentials, 5),
        (depth_is_no_time, 1),
        (levels_in_a_loop, 5),
        (cast_to_fire, 5),
    ],
)
def test_steps_are_those_of_one_state(run, steps):
    model, x = exact(Calls(run)), images(8)
    results = profile(model, x), profile(model, x, live=True), in_own_loop(model, x)
    assert [each.timesteps for each in results] == [steps] * 3
    assert results[0].reading.steps.source == "model" and model(x).std(0).max() > 0


def test_a_linear_filter_carries_state_too():
    def run(layers, x):
        v = 0
        for current in layers[0](x).unbind(1):
            v = 0.5 * v + current
        return v

    graph = snn_deploy.capture(exact(Calls(run)), events(6, 8))
    assert (graph.steps, graph.temporal) == (6, True)


def test_time_between_channels_and_space():
    front = Apply(lambda x: x.movedim(2, 0).flatten(2))
    model, x = exact(nn.Sequential(front, nn.Linear(8, 5), Lif(), Apply(sum))), events(2, 5, 4)
    graph = snn_deploy.capture(model, x)
    assert (graph.reading.time_axis.value, graph.sample_shape) == (2, (5, 2, 4))
    np.testing.assert_array_equal(snn_deploy.simulate(graph, x).output, model(x).detach())
    with pytest.raises(DeployError, match="steps along axis 2"):
        snn_deploy.capture(model, x, temporal=True)


def test_further_arguments_of_forward():
    model, x = exact(Calls(one_line_for_all_layers)), images(8)
    result = snn_deploy.simulate(snn_deploy.capture(model, x, call={"steps": 7}), x)
    np.testing.assert_array_equal(result.output, model(x, steps=7).detach())
    assert profile(model, x, call=["steps=7"], live=True).timesteps == result.timesteps == 7
    with pytest.raises(DeployError, match="give the rest with"):
        snn_deploy.capture(Calls(lambda layers, x, gain: x * gain), x)


@pytest.mark.parametrize("live", [False, True])
def test_steps_never_change_a_model_of_one_step(live):
    model, x = exact(Classifier(nn.Linear(8, 6), Lif(), steps=1)), images(8)
    with pytest.raises(DeployError, match="runs 1 time step by itself, not 4"):
        profile(model, x, steps=4, live=live)
    with pytest.raises(DeployError, match="runs 1 time step by itself, not 4"):
        in_own_loop(model, x, steps=4)


def test_rows_without_state_are_asked_about():
    model = exact(nn.Sequential(nn.Linear(8, 5), Apply(lambda v: (v > 1).float()), nn.Linear(5, 3)))
    x = events(6, 8)
    with pytest.raises(Ambiguous) as asked:
        profile(model, x)
    assert [profile(model, x, **each.keywords).timesteps for each in asked.value.choices] == [1, 6]
    with pytest.raises(Ambiguous) as asked:
        in_own_loop(model, x)
    assert [in_own_loop(model, x, **each.keywords).timesteps for each in asked.value.choices] == [1, 6]


def test_a_series_or_tokens_is_asked_unless_the_axis_is_only_passed_through():
    pooled = Apply(lambda s: s.mean(0).reshape(s.shape[1], -1, 5).mean(1))
    model, x = exact(nn.Sequential(nn.Linear(8, 5), Lif(), pooled)), images(4, 8)
    with pytest.raises(Ambiguous) as asked:
        snn_deploy.capture(model, x, 4)
    graphs = [snn_deploy.capture(model, x, 4, **each.keywords) for each in asked.value.choices]
    assert [graph.temporal for graph in graphs] == [True, False]


def test_chunks_with_kept_state_in_the_users_loop():
    class Kept(nn.Linear):
        v = 0

        def forward(self, x):
            trains = []
            for current in super().forward(x):
                self.v = 0.5 * self.v + current
                trains.append((self.v > 1).float())
                self.v = self.v * (1 - trains[-1])
            return torch.stack(trains)

    result = in_own_loop(exact(Kept(8, 5)), *events(8, 8).transpose(0, 1).split(3))
    assert (result.timesteps, result.samples, result.input_kind) == (
        8,
        6,
        "spikes",
    ) and result.firing_rate > 0


def over_frames(layers, frames):
    return layers[1](Lif(threshold=0.25)(layers[0](frames).transpose(0, 1))).mean(0)


@pytest.mark.parametrize(
    "prepared",
    [
        lambda x: x.flip(1),
        lambda x: x[:, :4],
        lambda x: x[:, -4:],
        lambda x: nn.functional.pad(x, (0, 0, 0, 3)),
    ],
    ids=["backwards", "cut", "last", "padded"],
)
def test_events_stay_events_however_their_frames_are_read(prepared):
    model, x = exact(Calls(lambda layers, x: over_frames(layers, prepared(x)))), events(10, 8)
    wanted = (prepared(x) @ (model.layers[0].weight != 0).float().T).sum()
    for result in (profile(model, x), in_own_loop(model, x)):
        [first] = [each for each in result.layers if each.path == "layers.0"]
        assert (result.timesteps, result.total["mac"]) == (prepared(x).shape[1], 0)
        assert first.total["ac"] == wanted and result.firing_rate > 0


def test_profiler_asks_of_events_whose_frames_the_model_repeats():
    model = exact(Calls(lambda layers, x: over_frames(layers, x.repeat_interleave(2, 1))))
    with pytest.raises(Ambiguous, match="none of its axes has the 10 steps"):
        in_own_loop(model, events(5, 8))
    assert in_own_loop(model, events(5, 8), input_kind="spikes").total == profile(model, events(5, 8)).total


def test_a_first_batch_of_equal_frames_does_not_make_a_series_static():
    model, x = exact(Calls(over_frames)), events(5, 8)
    x[0] = x[0, 0]
    assert in_own_loop(model, *x.split(1)).total == in_own_loop(model, x).total
    assert in_own_loop(model, x[:1]).input_kind == "analog"


def test_samples_that_are_not_told_apart_are_not_judged_together():
    def sums_of_spikes(layers, x):
        spikes = Lif(threshold=0.25)(layers[0](x.unflatten(0, (-1, 5)).transpose(0, 1)))
        return layers[2](spikes + Lif(threshold=0.25)(layers[1](spikes))).mean(0)

    model, x = exact(Calls(sums_of_spikes)), events(5, 8)
    with Profiler(model) as profiler:
        model(x.flatten(0, 1))
    assert profiler.result().conventions.keys() == {"events", "sop"}
    with pytest.raises(DeployError, match="no count under paper, since the samples"):
        profiler.result(convention="paper")
    told = in_own_loop(model, x.flatten(0, 1), layout="batch_merged", steps=5)
    assert told.conventions == profile(model, x).conventions


class Remembers(nn.Module):
    """It has no method that resets it."""

    def __init__(self, overwrites):
        super().__init__()
        self.layer, self.overwrites, self.v = exact(nn.Linear(8, 8)), overwrites, 0

    def forward(self, x):
        self.v, total = 0 if self.overwrites else self.v, 0
        for frame in x.unbind(1):
            self.v = 0.5 * self.v + self.layer(frame)
            total = total + (self.v > 0.25).float()
        return total


@pytest.mark.parametrize("live", [False, True])
@torch.no_grad()
def test_state_that_one_sample_left_is_refused_only_where_it_is_read(live):
    x, reads, overwrites = events(4, 8), Remembers(overwrites=False), Remembers(overwrites=True)
    spikes = overwrites(x).sum()
    reads(x[:1]), overwrites(x[:1])
    result = profile(overwrites, x, live=live)
    assert result.total["spikes"] == spikes > 0 and result.warnings == []
    with pytest.raises(DeployError, match="starts from the values in v"):
        profile(reads, x, live=live)


class LooksAhead(nn.Module):
    """A filter over [B, T, 8] whose first step reads the later half of the frames."""

    def __init__(self, steps):
        super().__init__()
        self.filter, self.lif, self.steps = nn.Conv1d(8, 10, 7, padding=3), Lif(), steps

    def forward(self, x):
        currents = self.filter(x.transpose(1, 2)).permute(2, 0, 1)
        return self.lif([currents[step] for step in range(self.steps or len(currents))]).sum(0)


@pytest.mark.parametrize("steps", [None, 6], ids=["any length", "fixed length"])
def test_events_stay_a_series_behind_a_filter_that_looks_ahead(steps):
    model, x = exact(LooksAhead(steps)), events(6, 8)
    weights = (model.filter.weight != 0).float()
    additions = nn.functional.conv1d(x.transpose(1, 2), weights, padding=3).sum()
    result = profile(model, x)
    assert result.total["spikes"] and result.reading.time_axis.value == 1
    assert (result.total["ac"], result.total["mac"]) == (additions, 0)


def test_the_given_steps_of_a_batch_of_one_with_several_a_frame():
    def run(layers, x):
        frames = layers[0](x).view(1, -1, 8).transpose(0, 1)
        return layers[1](Lif()(frames.repeat_interleave(3, 0))).mean(0)

    model, x = exact(Calls(run)), events(5, 8)
    result = profile(model, x, steps=15, temporal=True)
    assert (result.timesteps, result.total) == (15, in_own_loop(model, *x).total) and result.total["spikes"]
