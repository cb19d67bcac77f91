"""`Profiler` round the user's own code."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import snn_deploy
from snn_deploy import DeployError, Profiler
from snn_deploy.nn import zoo
from tests.support.models import Apply, EachStep, Lif, conv_block, events, exact, images, shift_classifier


def same(found, expected):
    assert found.conventions == expected.conventions and found.total["spikes"] == expected.total["spikes"] > 0
    assert (found.samples, found.timesteps, found.input_kind) == (
        expected.samples,
        expected.timesteps,
        expected.input_kind,
    )
    assert found.sample_energy_j.tolist() == expected.sample_energy_j.tolist() and not found.warnings


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_evaluation_loop(mode):
    model, x = shift_classifier(), images(2, 6, 6, samples=9)
    with Profiler(model) as profiler, mode():
        for batch in x.split(4):
            model(batch)
    same(profiler.result(samples=9), snn_deploy.profile(model, x))


@pytest.mark.parametrize("static", [False, True])
def test_time_first(static):
    model = exact(nn.Sequential(conv_block(2, 4), EachStep(nn.AvgPool2d(2), nn.Conv2d(4, 2, 1)), Lif()))
    x = images(2, 4, 4) if static else events(4, 2, 4, 4)
    with Profiler(model) as profiler:
        model(x.repeat(4, 1, 1, 1, 1) if static else x.transpose(0, 1))
    same(profiler.result(), snn_deploy.profile(model, x, steps=4, temporal=not static))


def test_equal_frames_that_are_said_to_be_a_series():
    model, x = exact(nn.Sequential(conv_block(2, 4))), events(1, 2, 4, 4).repeat(1, 4, 1, 1, 1)
    with Profiler(model, temporal=True) as profiler:
        model(x.transpose(0, 1))
    same(profiler.result(), snn_deploy.profile(model, x, temporal=True))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("static", [False, True])
def test_one_call_for_each_step(static, size):
    snn, utils = pytest.importorskip("snntorch"), pytest.importorskip("snntorch.utils")
    model = exact(nn.Sequential(nn.Linear(8, 6), snn.Leaky(0.5, init_hidden=True), nn.Linear(6, 3)))
    x = images(8) if static else events(5, 8)
    expected = snn_deploy.profile(model, x, steps=5, temporal=not static)
    with Profiler(model) as profiler:
        for batch in x.split(size):
            utils.reset(model)
            for step in range(5):
                model(batch if static else batch[:, step])
    same(profiler.result(samples=6), expected)


def test_training_is_not_changed():
    def train(model):
        torch.manual_seed(1)
        optimiser, seen = torch.optim.SGD(model.parameters(), 0.1), []
        for batch in images(1, 12, 12).split(3):
            optimiser.zero_grad()
            seen.append(model(batch))
            seen[-1].square().sum().backward()
            seen += [weight.grad.clone() for weight in model.parameters()]
            optimiser.step()
        return [*seen, torch.get_rng_state(), *model.state_dict().values()]

    model = nn.Sequential(nn.Dropout(0.1), zoo.build("demo", input_shape=(1, 12, 12), width=0.5))
    expected, attributes = train(copy.deepcopy(model)), [set(vars(module)) for module in model.modules()]
    with Profiler(model) as profiler:
        found = train(model)
        pickle.dumps(model)
    assert all(map(torch.equal, found, expected))
    assert attributes == [set(vars(module)) for module in model.modules()] and not model._forward_pre_hooks
    result = profiler.result()
    assert (result.samples, result.timesteps, result.unpriced) == (6, 4, []) and result.per_sample.ac > 0


class TwoSenses(nn.Module):
    def __init__(self):
        super().__init__()
        self.eye, self.ear = nn.Linear(4, 3), nn.Linear(5, 3)

    def forward(self, picture, sound):
        return checkpoint(self.eye, picture, use_reentrant=False) + self.ear(sound)


def test_several_inputs_and_a_checkpoint():
    model, picture, sound = TwoSenses(), torch.rand(6, 4) + 1, events(5)
    with Profiler(model, input_kind="spikes") as profiler:
        model(picture, sound=sound).sum().backward()
    assert [profiler.result().total[kind] for kind in ("ac", "mac")] == [3 * sound.sum(), 6 * 4 * 3]


def test_pruning_between_calls():
    model = nn.Linear(4, 3)
    with Profiler(model) as profiler:
        model(torch.rand(2, 4) + 1)
        model.weight.data[0] = 0
        model(torch.rand(2, 4) + 1)
    assert profiler.result().total["mac"] == 2 * (12 + 8)


def test_samples_that_cannot_be_told_apart():
    model, x = shift_classifier().layers, images(2, 6, 6)
    merged = nn.Sequential(nn.Unflatten(0, (4, -1)), model)
    expected = snn_deploy.profile(merged, x, steps=4)
    for options in ({}, {"layout": "merged", "steps": 4}):
        with Profiler(merged, **options) as profiler:
            merged(x.repeat(4, 1, 1, 1))
        result = profiler.result(samples=6)
        assert result.conventions["events"] == expected.conventions["events"] and result.timesteps == 4
        assert bool(result.spread) == bool(options) != bool(result.warnings)


def test_a_failure_leaves_nothing_behind():
    model = nn.Linear(4, 3)
    with pytest.raises(RuntimeError), Profiler(model) as profiler:
        model(torch.ones(2, 5))
    assert not torch._C._len_torch_dispatch_stack()
    with pytest.raises(DeployError, match="never called"):
        profiler.result()


def test_calling_around_the_model_is_refused():
    model = shift_classifier()
    with Profiler(model) as profiler:
        model.forward(images(2, 6, 6))
    with pytest.raises(DeployError, match=r"not model\.forward"):
        profiler.result(samples=6)


def test_a_comparison_that_goes_nowhere_is_freed():
    storages = []

    def compare(x):
        storages.append(weakref.ref((x > 0).untyped_storage()))
        return x

    with Profiler(model := Apply(compare)):
        model(torch.ones(2, 3))
        assert storages[0]() is None
