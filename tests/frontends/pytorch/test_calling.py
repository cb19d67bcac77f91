"""How the model is called: its time, its batch size, its outputs and its settings."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import DeployError, ir
from snn_deploy.data import open_samples
from tests.support.models import (
    Apply,
    Classifier,
    Lif,
    captured_exactly,
    conv_block,
    events,
    exact,
    images,
    refusal,
)

BATCH_SIZE = 5


def dense(*front):
    return exact(nn.Sequential(*front, nn.Linear(8, 6), Lif(), nn.Linear(6, 3)))


class Persistent(nn.Module):
    """Over [T, B, ...], and it waits to be reset."""

    v = 0.0

    def forward(self, x):
        spikes = []
        for current in x:
            self.v = self.v / 2 + current
            spikes.append((self.v >= 1).float())
            self.v = self.v * (1 - spikes[-1])
        return torch.stack(spikes)


class Forecaster(nn.Module):
    """Takes a window [B, L, 8], and makes 4 steps of it."""

    def __init__(self, resets):
        super().__init__()
        self.encode, self.lif, self.resets = nn.Conv2d(1, 4, (3, 1), padding=(1, 0)), Persistent(), resets

    def forward(self, x):
        if self.resets:
            self.lif.v = 0.0
        return self.lif(self.encode(x[:, None]).transpose(0, 1)).mean(0)


@pytest.mark.parametrize("resets", [True, False])
@pytest.mark.parametrize("temporal", [None, True])
def test_a_model_that_runs_whole_is_not_cut_into_steps(resets, temporal):
    model, x = exact(Forecaster(resets)), images(12, 8)
    try:
        graph = snn_deploy.capture(model, x, temporal=temporal)
    except DeployError as error:
        assert not temporal or "runs 4 time steps by itself, not 12" in str(error)
    else:
        assert graph.steps == 4
        np.testing.assert_array_equal(snn_deploy.simulate(graph, x).output, model(x).detach())


def test_a_mean_for_each_channel_need_not_fit_every_reading():
    model, x = exact(Classifier(conv_block(3, 4))), images(3, 6, 6)
    assert snn_deploy.capture(model, open_samples(x, mean=[0.25, 0.5, 0.5])).sample_shape == (3, 6, 6)


def test_a_refused_model_is_not_tried_on_reshaped_data():
    across_time = Apply(lambda x: (x @ x.mT @ x).transpose(0, 1))
    assert refusal(dense(across_time), events(4, 8), temporal=True)


def test_steps_do_not_multiply_a_model_of_one_step():
    model, x = Classifier(dense(), steps=1), images(8)
    with pytest.raises(DeployError, match=r"runs 1 time step by itself, not 4.*settings"):
        snn_deploy.capture(model, x, 4)
    graph = captured_exactly(model, x, Classifier(*model.layers)(x), settings={"steps": 4})
    assert (graph.steps, model.steps) == (4, 1)


def test_an_attribute_that_no_later_call_reads_is_no_state():
    def keep(spikes):
        model.last = spikes
        return spikes

    model = Classifier(dense(), Apply(keep), steps=1)
    assert snn_deploy.capture(model, images(8)).steps == 1


def test_steps_do_not_turn_events_into_a_static_sample():
    model, x = dense(), events(6, 8)
    graph = captured_exactly(model, x, model(x.transpose(0, 1)).transpose(0, 1), steps=6)
    assert graph.temporal
    assert (graph.reading.time_axis.source, graph.warnings) == ("model", ())
    assert snn_deploy.capture(model, x / 3, 6).temporal
    assert not snn_deploy.capture(model, x, 6, temporal=False).temporal


@pytest.mark.parametrize("given", ["bt", "batch_merged"])
def test_an_output_with_time_folded_into_the_batch(given):
    to_time_first = Apply(lambda x: x.reshape(-1, 4, 8).transpose(0, 1))
    model, x = (
        nn.Sequential(dense(to_time_first), Apply(lambda y: y.transpose(0, 1).flatten(0, 1))),
        events(4, 8),
    )
    graph = captured_exactly(model, x, model(x).view(-1, 4, 3), temporal=True, layout=given)
    assert graph.output_layout is ir.Layout.BATCH_MERGED


class Sized(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size, self.fc, self.batch_size = size, nn.Linear(8, 5), 4

    def forward(self, x):
        v = total = torch.zeros(self.size(self), 5)
        for _ in range(4):
            v = v / 2 + self.fc(x.view(self.size(self), -1))
            spikes = (v > 1).float()
            v, total = v * (1 - spikes), total + spikes
        return total


@pytest.mark.parametrize(
    "size", [lambda m: m.batch_size, lambda m: BATCH_SIZE, lambda m: 3, lambda m: 8, lambda m: 1]
)
def test_a_fixed_batch_size(size):
    model = exact(Sized(size))
    x = images(2, 4, samples=2 * size(model) + 1)
    expected = torch.cat([model(sample.repeat(size(model), 1, 1))[:1] for sample in x])
    graph = captured_exactly(model, x, expected)
    assert f"batches of {size(model)} sample" in graph.notes[0]
    assert (BATCH_SIZE, model.batch_size) == (5, 4)


@pytest.mark.parametrize("unfold", [lambda x: x, lambda x: x.view(4, -1, 8)])
@pytest.mark.parametrize("readout", [lambda y: y.mean(0), lambda y: y.sum()])
def test_a_time_axis_is_not_taken_for_a_fixed_batch(unfold, readout):
    with pytest.raises(DeployError, match="give `steps` and `layout`"):
        snn_deploy.capture(nn.Sequential(dense(Apply(unfold)), Apply(readout)), images(8))


@pytest.mark.parametrize(
    ("result", "words"),
    [(lambda y: None, "NoneType"), (lambda y: y.numpy(), "ndarray"), (lambda y: y[:, :0], "empty")],
)
def test_an_output_that_is_no_tensor(result, words):
    with pytest.raises(DeployError, match=words):
        snn_deploy.capture(nn.Sequential(Classifier(dense()), Apply(result)), images(8))


def test_a_squeeze_that_would_drop_a_single_sample():
    squeeze = Apply(lambda x: x[..., None].squeeze().permute(0, 1, 2))
    captured_exactly(Classifier(dense(squeeze)), images(8))


Pair = namedtuple("Pair", "spikes currents")


class Heads(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack, self.fc, self.lif = pack, nn.Linear(8, 6), Lif()

    def forward(self, x):
        spikes = self.lif(self.fc(x.expand(4, -1, -1)))
        return self.pack(spikes.sum(0), spikes.mean(0) + 1)


@pytest.mark.parametrize(
    ("pack", "second"),
    [
        (lambda a, b: [a, b], 1),
        (lambda a, b: (a, b), "-1"),
        (lambda a, b: {"loss": None, "a": a, "b": b}, "b"),
        (lambda a, b: (a, {"more": [b, b]}), "1.more.0"),
        (Pair, "currents"),
    ],
)
def test_output_picks_a_head(pack, second):
    model, x = exact(Heads(pack)), images(8)
    first, other = exact(Heads(Pair))(x)
    assert "`output` picks another" in captured_exactly(model, x, first).notes[0]
    captured_exactly(model, x, other, output=second)
    with pytest.raises(DeployError, match="output=7 picks nothing"):
        snn_deploy.capture(model, x, output=7)


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 6)

    def forward(self, x, init=False):
        return self.step(x, init)

    def step(self, x, first):
        self.v = self.fc(x) if first else self.v / 2 + self.fc(x)
        spikes = (self.v > 1).float()
        self.v = self.v * (1 - spikes)
        return spikes


class Keywords(Flagged):
    def forward(self, x, **options):
        return self.step(x, options.get("init", False))


class Counted(Flagged):
    def forward(self, x, t):
        return self.step(x, t == 0)


@pytest.mark.parametrize("kind", [Flagged, Keywords, Counted])
def test_a_model_that_is_told_of_its_first_step(kind):
    judge, x = exact(kind()), images(8)
    expected = torch.stack([judge.step(x, step == 0) for step in range(4)], 1)
    captured_exactly(exact(kind()), x, expected, steps=4)


class Odd(Classifier):
    def modules(self):
        return dict(self.named_children())

    def train(self, loader, epochs):
        raise NotImplementedError

    def parameters(self):
        return {}

    def forward(self, x):
        zero = (
            torch.zeros(1, device="cuda:0") + torch.zeros(1).cuda() + torch.zeros(1).to(torch.device("cuda"))
        )
        return super().forward(x.type(torch.cuda.FloatTensor) + zero)


def test_overridden_methods_and_a_gpu_that_is_not_there():
    body, x = dense(), images(8)
    captured_exactly(Odd(body), x, Classifier(body)(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.lif = nn.LSTM(8, 5), Lif()

    def forward(self, x):
        return self.lif(self.rnn(x)[0])


def test_a_refusal_is_in_the_users_words_and_has_a_way_out():
    reason = refusal(Recurrent(), images(8), steps=4)["rnn"]
    assert "LSTM" in reason and "test_calling.py:" in reason and "mkldnn" not in reason
    with pytest.raises(snn_deploy.Refusal, match="profile") as refused:
        snn_deploy.capture(nn.Sequential(nn.FractionalMaxPool2d(2, 2), Lif()), images(6, 6), 4)
    assert "FractionalMaxPool2d" in str(refused.value) and ".py" not in str(refused.value)


class Step(nn.Module):
    def forward(self, excess):
        return (excess >= 0).float()


class Firing(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.fc = step, nn.Linear(8, 8)

    def forward(self, x):
        v, spikes = 0, []
        for current in x:
            v = v / 2 + current
            spikes.append(self.step(v - 0.5))
            v = v * (1 - spikes[-1])
        return x + self.fc(torch.stack(spikes)) / 4


@pytest.mark.parametrize("steps", [1, 4])
def test_a_shared_spike_function_changes_nothing(steps):
    def layers(make):
        model = exact(Classifier(nn.Linear(8, 8), *(Firing(make()) for _ in range(4)), steps=steps))
        return [(node.name, node.describe()) for node in captured_exactly(model, images(8)).nodes]

    one = Step()
    assert layers(lambda: one) == layers(Step)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("Steps=2", "did you mean steps"),
        ("decay=1", r"'\*.decay' sets it"),
        ("steps=four", "holds a number"),
        ("steps", "takes path"),
    ],
)
def test_a_wrong_setting_is_named(setting, message):
    with pytest.raises(DeployError, match=message):
        snn_deploy.capture(Classifier(dense()), images(8), settings=[setting])


def test_settings_reach_modules_and_tensors():
    graph = snn_deploy.capture(
        Classifier(dense()), images(8), settings=["*.decay=0.25", "layers.0[2].bias=3"]
    )
    assert graph.neurons[0].decay == 0.25
    assert graph[graph.output].bias.tolist() == [3, 3, 3]
