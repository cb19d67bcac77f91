"""Nothing rests on the recorded sample: each model is captured on silence, and judged on noise."""

import logging
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from tests.support.models import Apply, Lif, events, exact, refusal

STEPS = 6
LOUD = events(STEPS, 8, samples=12) * torch.arange(12).view(-1, 1, 1) / 2
SILENT = torch.zeros(1, STEPS, 8)


class Hooked(nn.Module):
    """Over [T, B, 8]. `hook` may change the potential before each threshold."""

    def __init__(self, hook=lambda v: v):
        super().__init__()
        self.hook, self.fc, self.out, self.log = hook, nn.Linear(8, 8), nn.Linear(8, 5), []
        exact(self)

    def forward(self, x):
        v = total = 0
        for frame in x:
            v = self.hook(0.5 * v + self.fc(frame))
            spikes = (v > 1).float()
            v, total = v * (1 - spikes), total + self.out(spikes)
        return total


def same_when_loud(model, expected=None, **options):
    graph = snn_deploy.capture(model, SILENT, temporal=True, **options)
    if expected is None:
        with torch.no_grad():
            expected = model(LOUD.transpose(0, 1))
    result = snn_deploy.simulate(graph, LOUD, spikes=len(LOUD))
    assert any(spikes.any() for spikes in result.spikes.values())
    np.testing.assert_array_equal(result.output, expected.detach().numpy())
    return graph


def in_front(function):
    return exact(nn.Sequential(Apply(function), nn.Linear(8, 8), Lif(), Apply(lambda s: s.sum(0))))


CASTS = {
    "bool": lambda x: x.bool().float() * 2,
    "long": lambda x: x.long().float(),
    "int8 wraps": lambda x: (x * 100).to(torch.int8).float() / 64,
    "assigned to integers": lambda x: torch.zeros(x.shape, dtype=torch.int32).copy_(x) * 1.0,
    "summed as integers": lambda x: x[..., None].sum(-1, dtype=torch.int64) * 1.0,
    "double": lambda x: x.double().float(),
}


@pytest.mark.parametrize("name", CASTS)
def test_a_cast_is_an_operation(name):
    same_when_loud(in_front(CASTS[name]))


@pytest.mark.parametrize("kind", [torch.bool, torch.uint8, torch.int64, torch.float16])
def test_a_cast_of_spikes_is_none(kind):
    model = exact(nn.Sequential(nn.Linear(8, 8), Lif(), Apply(lambda s: s.to(kind).float().sum(0))))
    assert len(same_when_loud(model).nodes) == 3


def by_where(v):
    v[torch.where(v < -1)] = -1.0
    return v


def by_nonzero(v):
    rows = (v < -1).nonzero()
    v[rows.unbind(1)] = -1.0
    return v


def by_mask_in_place(v):
    v[v < -1] *= 0.25
    return v


def by_two_masks(v):
    v[v < -1] = v[v < -1] / 2 + 0.25
    return v


@pytest.mark.parametrize("assign", [by_where, by_nonzero, by_mask_in_place, by_two_masks])
def test_an_assignment_to_no_element_is_still_an_assignment(assign):
    same_when_loud(Hooked(assign))
    same_when_loud(in_front(lambda x: assign(1 - x)))


def by_other_masks(v):
    v[v > 900] = v[v < -900]
    return v


def rarely(v):
    if v.max().item() == 777:
        return v * 2
    return v


def stored_and_read(v, store={}):  # noqa: B006
    store["peak"] = v.max().item()
    return v * 2 if store["peak"] > 777 else v


def guarded_assignment(v):
    if len(torch.nonzero(v > 777)):
        v = v * 0
    return v


STEERING = {
    "item": (rarely, "branches on the data"),
    "stored": (stored_and_read, "branches on the data"),
    "bool": (lambda v: v * 2 if (v > 777).any() else v, "branches on the data"),
    "equal": (lambda v: v * 2 if torch.equal(v, v * 0 + 777) else v, "branches on the data"),
    "float": (lambda v: v * (float(v.max()) < 777), r"float()"),
    "item as a factor": (lambda v: v * (v.max().item() < 777), ".item()"),
    "numpy": (lambda v: v * float(v.numpy().max() < 777), ".numpy()"),
    "from_numpy": (lambda v: v + torch.from_numpy(v.numpy() // 777).relu(), ".numpy()"),
    "asarray": (lambda v: v * 2 if np.asarray(v).max() > 777 else v, "NumPy"),
    "tolist": (lambda v: v * 2 if max(v[0].tolist()) > 777 else v, "branches on the data"),
    "list of tensors": (lambda v: v + torch.tensor([v.max() // 777]).relu(), "from a list"),
    "slice": (lambda v: v + v[:, : (v.max() > 777).long()].sum(), "Python number"),
    "len": (guarded_assignment, "counts elements"),
    "numel": (lambda v: v + v[v > 777].numel(), "counts elements"),
    "shape": (lambda v: v + torch.unique(v.clamp(min=777)).shape[0], "counts elements"),
    "sum of picked": (lambda v: v + v[v > 777].sum(), "picks elements"),
    "two masks": (by_other_masks, "picks elements"),
    "half": (lambda v: v.half().float(), "float16"),
    "bits": (lambda v: v.view(torch.int32).view(torch.float32), "reads its values as"),
    "complex": (lambda v: (v * (1 + 0j)).real, "complex"),
    "bernoulli": (lambda v: v + torch.bernoulli((v > 777).float()), "random"),
}


@pytest.mark.parametrize("name", STEERING)
def test_what_the_data_steers_is_refused_at_its_line(name):
    hook, words = STEERING[name]
    reasons = " ".join(refusal(Hooked(hook), SILENT, temporal=True).values())
    assert words in reasons
    assert "test_soundness.py:" in reasons


class Logging(Hooked):
    def hook_(self, v):
        rate = (v > 1).float().mean().item()
        self.log.append((round(rate * 100, 1), v.numpy().max(), v.tolist(), v[v > 0].sum(), f"{rate:.2f}"))
        assert v.isfinite().all() and rate >= 0
        if torch.isnan(v).any():
            raise ValueError(f"bad potential {v}")
        logging.debug("%f", float(v.sum()))
        return v

    def __init__(self):
        super().__init__()
        self.hook = self.hook_


def test_logging_and_guards_are_harmless():
    model = Logging()
    assert snn_deploy.capture(model, SILENT, temporal=True).warnings == ()
    assert model.log == []
    same_when_loud(model)


def test_a_stored_float_that_is_only_logged_is_harmless():
    def hook(v, peaks=[], log={}):  # noqa: B006
        peaks.append(float(v.max()))
        log["last"] = peaks[-1]
        return v

    assert same_when_loud(Hooked(hook)).warnings == ()


def test_a_stored_float_that_is_read_again_is_refused():
    def hook(v, peaks=[], log={}):  # noqa: B006
        peaks.append(float(v.max()))
        log["last"] = peaks[-1]
        return v * 0 if log["last"] > 1e30 else v

    with pytest.raises(snn_deploy.DeployError, match=r"stores data as a Python value.* reads it again"):
        same_when_loud(Hooked(hook))


def test_a_closure_over_the_model_sees_the_copy():
    model, seen = in_front(None), []
    model[0].extra, model.lock = nn.Linear(8, 8), threading.Lock()
    exact(model).train()
    model[0].function = partial(lambda x, gain: gain * x if model.training else model[0].extra(x), gain=2)
    model[1].register_forward_hook(lambda *_: seen.append(model.training))
    graph = snn_deploy.capture(model, SILENT, temporal=True)
    assert model.training
    assert seen == []
    assert "0.extra" in [node.path for node in graph.nodes]
    expected = model.eval()(LOUD.transpose(0, 1)).detach().numpy()
    np.testing.assert_array_equal(snn_deploy.simulate(graph, LOUD).output, expected)


class Starting(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.fc = exact(nn.Linear(8, 8))
        self.register_buffer("v", start)

    def forward(self, x):
        self.v = self.v + self.fc(x)
        spikes = (self.v > 1).float()
        self.v = self.v * (1 - spikes)
        return spikes


@pytest.mark.parametrize("start", [torch.full((1, 8), 0.875), torch.arange(8) / 8])
def test_initial_potentials_stay(start):
    judge = Starting(start)
    graph = same_when_loud(Starting(start), torch.stack([judge(frame) for frame in LOUD.unbind(1)], 1))
    assert not graph.warnings


def test_one_samples_potentials_stay_only_if_a_reset_sets_them():
    class Resetting(Starting):
        def reset(self):
            self.v = start

    judge = Starting(start := torch.arange(8)[None] / 8)
    same_when_loud(Resetting(start), torch.stack([judge(frame) for frame in LOUD.unbind(1)], 1))
    with pytest.raises(snn_deploy.DeployError, match="If an earlier call left them"):
        same_when_loud(Starting(start))


def test_stale_state_is_reset_by_the_method_of_a_module_above():
    class Owner(nn.Sequential):
        def reset(self):
            self[0].v = torch.full((1, 8), 0.5)

    model = Owner(Starting(torch.zeros(1, 8)))
    model.reset()
    same_when_loud(model, torch.stack([model(frame) for frame in LOUD.unbind(1)], 1))


class RandomStart(Hooked):
    def forward(self, x):
        v, spikes = torch.randint(8, x.shape[1:]) / 8, []
        for frame in x:
            v = 0.5 * v + self.fc(frame)
            spikes.append((v > 1).float())
            v = v * (1 - spikes[-1])
        return sum(spikes)


def test_a_random_initial_state_is_frozen_with_a_warning():
    def alone(sample):
        torch.manual_seed(5)
        return RandomStart.forward(model, sample[:, None])

    model = RandomStart()
    [warning] = same_when_loud(model, torch.cat([*map(alone, LOUD)]), seed=5).warnings
    assert "seed 5" in warning


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: (torch.rand_like(x) < x).float(), "draws random numbers"),
        (lambda x: x + x.roll(1, 1), "mixes the samples"),
    ],
)
def test_what_one_sample_hides_is_caught_by_the_check(function, words):
    [reason] = refusal(in_front(function), LOUD[-1:], temporal=True).values()
    assert words in reason


def test_a_model_whose_potentials_pass_to_the_next_sample_takes_one_at_a_time():
    model = in_front(lambda x: Lif()(x.flatten(0, 1)).view(x.shape))
    graph = snn_deploy.capture(model, LOUD, temporal=True)
    assert graph.steps == LOUD.shape[1] and "batches of 1 sample" in graph.notes[0]


WHISPER = events(STEPS, 8, samples=4) / 1024


def behind_neurons(function):
    layers = nn.Linear(8, 8), Lif(), Apply(function), nn.Linear(8, 8), Lif(), Apply(lambda s: s.sum(0))
    model = exact(nn.Sequential(*layers))
    model[0].bias.data.zero_()
    return model


@pytest.mark.parametrize(
    "function", [lambda s: s + s.roll(1, 1), lambda s: s - s.mean(1, keepdim=True), lambda s: s * s.shape[1]]
)
def test_the_check_wakes_neurons_that_the_examples_leave_silent(function):
    [reason] = refusal(behind_neurons(function), WHISPER, temporal=True).values()
    assert "mixes the samples" in reason


def test_silent_examples_do_not_decide_how_the_output_merges_time():
    model = behind_neurons(lambda s: s)
    model[-1] = Apply(lambda s: s.transpose(0, 1).flatten(0, 1))
    graph = snn_deploy.capture(model, WHISPER, temporal=True)
    expected = model(LOUD.transpose(0, 1)).view(len(LOUD), STEPS, 8).detach().numpy()
    assert expected.any()
    np.testing.assert_array_equal(snn_deploy.simulate(graph, LOUD).output, expected)


def test_a_reduction_over_the_batch_is_refused_even_if_no_value_shows_it():
    model = behind_neurons(lambda s: s * (s.sum((1, 2), keepdim=True) < 100))
    assert refusal(model, WHISPER, temporal=True)["2"].startswith("mixes the samples of a batch with sum")


def test_a_logged_reduction_over_the_batch_is_harmless():
    rates = []
    assert not same_when_loud(behind_neurons(lambda s: (rates.append(s.mean()), s)[1])).warnings


def scaled_in_place(v):
    values = v.numpy()
    values *= 0.5
    return v


def clipped_in_place(v):
    np.putmask(v.numpy(), v.numpy() > 1e9, 0)
    return v


@pytest.mark.parametrize("hook", [scaled_in_place, clipped_in_place, lambda v: v.apply_(abs)])
def test_a_write_from_outside_pytorch_is_refused(hook):
    [reason] = refusal(Hooked(hook), SILENT, temporal=True).values()
    assert "takes data out of PyTorch" in reason


@pytest.mark.parametrize(
    "function",
    [
        lambda s: (s.byte() - s.roll(1, 2).byte()) / 128,
        lambda s: (s.char() * 100 + s.roll(1, 2).char() * 100) / 64,
        lambda s: torch.round(s * 17, decimals=-1) / 16,
    ],
)
def test_arithmetic_wraps_and_rounds_as_torch_does(function):
    same_when_loud(behind_neurons(function))


def test_arithmetic_in_half_precision_is_refused():
    model = behind_neurons(lambda s: (s.bfloat16() * 257).float())
    assert "rounds its values" in refusal(model, WHISPER, temporal=True)["2"]


class Plastic(Hooked):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        self.change(self.out.weight.data)
        return super().forward(x)


def test_weights_that_change_with_every_call_are_refused():
    [reason] = refusal(Plastic(lambda weight: weight.mul_(0.5)), SILENT, temporal=True).values()
    assert "weights that change" in reason


def test_weights_that_are_masked_at_every_call_are_captured():
    same_when_loud(Plastic(lambda weight: weight.mul_(torch.arange(8) % 2)))
