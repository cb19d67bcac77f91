"""The training loop and its methods."""

import copy
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from snn_deploy.messages.errors import DeployError
from snn_deploy.nn import zoo
from snn_deploy.training import loop, methods
from snn_deploy.training.adversary import attack_objective
from snn_deploy.training.loop import fit
from snn_deploy.training.methods import retract
from snn_deploy.training.recipe import Recipe


def network(**options):
    torch.manual_seed(0)
    return zoo.build("demo", input_shape=(1, 12, 12), classes=3, width=0.25, **options)


def stripes(count=48):
    """Noisy images whose bright band tells the class."""
    labels = torch.arange(count) % 3
    x = torch.rand(count, 1, 12, 12, generator=torch.Generator().manual_seed(0)) * 0.4
    return TensorDataset(x + 0.6 * (torch.arange(12) // 4 == labels.view(-1, 1, 1, 1)), labels)


@pytest.mark.parametrize("sr", [0, 0.01])
@pytest.mark.parametrize("method", ["ce", "tet", "at", "rat", "mppd", "trades", "rte"])
def test_every_method_learns(method, sr):
    model, data = network(), stripes()
    recipe = Recipe(
        method=method, sr=sr, epochs=8, batch_size=16, learning_rate=0.03, attack_steps=1, gamma=1
    )
    losses = fit(model, data, recipe)
    x, labels = data.tensors
    assert losses[-1] < losses[0]
    assert (model(x).argmax(1) == labels).float().mean() > 0.9


@pytest.mark.parametrize("method", ["at", "rat", "mppd", "trades", "rte"])
def test_only_the_loss_pass_updates_batch_norm_and_its_inputs_stay_in_the_ball(method):
    model, (x, labels) = network(threshold=0.25), stripes(6).tensors
    fit(model, stripes(), Recipe(epochs=2, batch_size=8))  # so that it fires in eval mode
    updates = model.stem.norm.num_batches_tracked.item()
    twin, passes = copy.deepcopy(model), []
    model.normalise.register_forward_hook(lambda module, _, seen: passes.append((module.training, seen)))
    methods.batch_loss(model, x, labels, Recipe(method=method, eps=0.1, attack_steps=3, sr=0.1))
    (trained_on,) = (seen for training, seen in passes if training)
    twin.train()(trained_on)
    assert len(passes) > 4
    assert model.stem.norm.num_batches_tracked == updates + 1
    assert torch.equal(model.stem.norm.running_mean, twin.stem.norm.running_mean)
    attacked = trained_on.split(6)[-2]
    assert (attacked - x).abs().max() == pytest.approx(0.1, abs=1e-6)
    assert 0 <= attacked.min() <= attacked.max() <= 1


def test_rte_attacks_one_random_step():
    model, (x, labels) = network().eval(), stripes(2).tensors
    outputs, attacked_steps = [], Counter()
    model.head.register_forward_hook(lambda *call: outputs.append(call[2]))
    for _ in range(24):
        objective = attack_objective(model.per_step, x, labels, "rte")
        loss = objective(x * 50).sum()
        (gradient,) = torch.autograd.grad(loss, outputs[-1])
        attacked_steps[tuple(gradient.flatten(1).any(1).nonzero().flatten().tolist())] += 1
    assert set(attacked_steps) == {(0,), (1,), (2,), (3,)}


def test_mppd_mixes_both_losses_and_penalises_the_last_neurons():
    model, (x, labels), seen = network(threshold=0.25, decay=0.75), stripes(6).tensors, {}
    fit(model, stripes(), Recipe(epochs=2, batch_size=8))
    model.body.block.neuron.register_forward_hook(lambda _, given, __: seen.update(currents=given[0]))
    model.head.register_forward_hook(lambda *call: seen.update(logits=call[2]))
    loss = methods.batch_loss(model, x, labels, Recipe(method="mppd", eps=0.2, mppd_rho=3, mppd_chi=0.25))
    clean, attacked = (
        sum(torch.nn.functional.cross_entropy(step, labels) for step in half) / 4
        for half in seen["logits"].split(6, 1)
    )
    gap, steps = seen["currents"][:, 6:] - seen["currents"][:, :6], torch.arange(4)
    penalty = torch.tensordot((0.75 ** (steps[:, None] - steps)).tril(), gap, 1).square().mean()
    assert penalty > 0.01
    torch.testing.assert_close(loss, 0.25 * clean + 0.75 * attacked + 3 * penalty)


def test_rat_is_at_and_then_a_step_of_each_singular_value_towards_one():
    plain, regularised = network(), network()
    options = {"epochs": 1, "batch_size": 48, "attack_steps": 1, "rat_beta": 0.1}
    losses = fit(plain, stripes(), Recipe(method="at", **options))
    assert fit(regularised, stripes(), Recipe(method="rat", **options)) == losses
    for before, after in zip(plain.parameters(), regularised.parameters(), strict=True):
        if before.dim() > 1:
            left, values, right = torch.linalg.svd(before.flatten(1), full_matrices=False)
            expected = left @ torch.diag(1.1 * values - 0.1 * values**3) @ right
            torch.testing.assert_close(after.flatten(1), expected)
        else:
            assert torch.equal(before, after)


@pytest.mark.parametrize(("rows", "moved"), [(199, 199), (200, 60)])
def test_rat_moves_a_share_of_a_tall_linear_layer(rows, moved):
    layer = torch.nn.Linear(8, rows)
    before = layer.weight.clone()
    retract(layer, 0.01)
    assert (layer.weight != before).any(1).sum() == moved


class Interrupted(TensorDataset):
    def __init__(self, data, batches):
        super().__init__(*data.tensors)
        self.left = batches

    def __getitem__(self, indices):
        self.left -= 1
        if self.left < 0:
            raise KeyboardInterrupt
        return super().__getitem__(indices)


@pytest.mark.parametrize(("optimiser", "seconds_between_saves"), [("adamw", 0), ("sgd", 1000)])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, optimiser, seconds_between_saves):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", seconds_between_saves)
    recipe = Recipe(
        method="rte", epochs=3, batch_size=16, attack_steps=1, optimiser=optimiser, augment=("crop",)
    )
    unbroken, resumed, state = network(), network(), tmp_path / "state"
    losses = fit(unbroken, stripes(), recipe)
    with pytest.raises(KeyboardInterrupt):
        fit(network(), Interrupted(stripes(), 4), recipe, state_file=state)
    assert fit(resumed, Interrupted(stripes(), 6), recipe, state_file=state, resume=True) == losses
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_resuming_refuses_other_settings_and_damaged_files(tmp_path):
    state = tmp_path / "state"
    fit(network(), stripes(), Recipe(epochs=1), state_file=state)
    with pytest.raises(DeployError, match="seed was 0"):
        fit(network(), stripes(), Recipe(epochs=1, seed=1), state_file=state, resume=True)
    state.write_bytes(state.read_bytes()[:500])
    with pytest.raises(DeployError, match="damaged"):
        fit(network(), stripes(), Recipe(epochs=1), state_file=state, resume=True)


def test_the_seed_decides_the_run_and_the_callers_random_state_is_kept():
    def run(seed):
        model = network()
        before = torch.get_rng_state()
        losses = fit(model, stripes(), Recipe(epochs=1, batch_size=16, seed=seed))
        assert torch.equal(torch.get_rng_state(), before)
        return losses

    assert run(1) == run(1) != run(2)


def test_divergence_is_an_error():
    with pytest.raises(DeployError, match="diverged"):
        fit(network(), stripes(), Recipe(optimiser="sgd", learning_rate=1e30))


@pytest.mark.parametrize(("version", "detached"), [(1, True), (2, False)])
def test_a_stored_run_of_each_version_resumes(tmp_path, version, detached):
    state = Path(shutil.copy(Path(__file__).parents[1] / "fixtures" / f"run_v{version}.resume", tmp_path))
    recipe = Recipe(epochs=2, batch_size=16, optimiser="sgd")
    with pytest.raises(DeployError, match=f"detach_reset was {detached}"):
        fit(network(detach_reset=not detached), stripes(), recipe, state_file=state, resume=True)
    model = network(detach_reset=detached)
    assert len(fit(model, Interrupted(stripes(), 3), recipe, state_file=state, resume=True)) == 2
