"""Models as users write them. Each is judged by PyTorch itself, and by `profile`."""

import numpy as np
import pytest
import snntorch
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import snn_deploy
from snn_deploy import Refusal
from tests.tuning.networks import (
    CLASSES,
    FEATURES,
    HIDDEN,
    Net,
    accuracy,
    blobs,
    events,
    fire,
    taught,
    trained,
)

TRAIN, TEST = blobs(), blobs(300, seed=1)
pytestmark = pytest.mark.slow


class Recurrent(nn.Module):
    """Adaptive neurons, with bare matrices that lie inputs first, and einsum."""

    def __init__(self):
        super().__init__()
        self.w_in = nn.Parameter(0.3 * torch.randn(FEATURES, HIDDEN))
        self.w_rec = nn.Parameter(0.1 * torch.randn(HIDDEN, HIDDEN))
        self.w_out = nn.Parameter(0.3 * torch.randn(HIDDEN, CLASSES))
        self.decay = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        currents, total = torch.einsum("bti,ih->bth", x, self.w_in), 0
        potential = spikes = tired = x.new_zeros(len(x), HIDDEN)
        for current in currents.unbind(1):
            potential = self.decay * potential * (1 - spikes) + current + spikes @ self.w_rec
            tired = 0.8 * tired + spikes
            spikes = fire(potential - 0.5 - 0.2 * tired)
            total = total + torch.mm(spikes, self.w_out)
        return total


class Shared(Net):
    """One matrix serves as the first layer and, turned round, as the way back."""

    def __init__(self):
        super().__init__()
        self.back = nn.Linear(FEATURES, HIDDEN)
        self.back.weight = self.first.weight
        del self.second

    def second(self, spikes):
        return self.back(F.linear(spikes, self.first.weight.t()))


class Normed(Net):
    """It also gives probabilities."""

    def __init__(self):
        super().__init__()
        parametrizations.weight_norm(self.first)
        parametrizations.spectral_norm(self.second)

    def read_out(self, scores):
        return scores.mean(0).softmax(1)


class Stateful(nn.Sequential):
    """snnTorch's neurons keep their potentials on the modules, and one call is one step."""

    def __init__(self):
        first, last = (snntorch.Leaky(0.8, threshold=0.5, init_hidden=True) for _ in range(2))
        super().__init__(nn.Linear(FEATURES, HIDDEN), first, nn.Linear(HIDDEN, CLASSES), last)

    def counts(self, x, steps=4):
        self[1].reset_mem(), self[3].reset_mem()
        return sum(self(x) for _ in range(steps))


def stateful():
    torch.manual_seed(0)
    model = Stateful()
    learner = nn.Module()
    learner.inner, learner.forward = model, model.counts
    taught(learner, *TRAIN)
    return model


@pytest.mark.parametrize("kind", [Recurrent, Shared, Normed])
def test_half_the_energy_in_four_bits(kind, tmp_path):
    torch.manual_seed(0)
    train, test = (events(), events(300, seed=1)) if kind is Recurrent else (TRAIN, TEST)
    model = taught(kind(), *train)
    result = snn_deploy.tune(
        model, train, tmp_path / "w.safetensors", energy="0.5x", bits=4, epochs=8, max_loss=6
    )
    small = kind().eval()
    small.load_state_dict(load_file(tmp_path / "w.safetensors"), strict=True)
    before, after = (snn_deploy.profile(each, test) for each in (model, small))
    assert before.firing_rate > 0.02 and after.per_sample.energy_j <= 0.51 * before.per_sample.energy_j
    assert accuracy(small, *test) >= accuracy(model, *test) - 0.03 > 0.85
    assert result.after.bits == 4 and not result.notes
    if kind is Recurrent:
        assert small.decay == model.decay


def test_state_on_the_modules_and_fewer_steps_of_our_loop():
    model = stateful()
    result = snn_deploy.tune(model, TRAIN, settings={"T": 2}, steps=4, epochs=8)
    assert (result.before.timesteps, result.after.timesteps) == (4, 2)
    assert "--steps 2" in result.notes[0]
    assert accuracy(lambda x: result.model.counts(x, 2), *TEST) >= 0.97


def test_spikingjelly_keeps_its_own_surrogate():
    from spikingjelly.activation_based import functional, layer, neuron

    torch.manual_seed(0)
    body = nn.Sequential(
        *(layer.Linear(FEATURES, HIDDEN), layer.Dropout(0.1), neuron.LIFNode(v_threshold=0.3)),
        layer.Linear(HIDDEN, CLASSES),
    )
    functional.set_step_mode(body, "m")

    def scores(network, x):
        functional.reset_net(network)
        return network(x.expand(4, *x.shape)).mean(0)

    learner = nn.Module()
    learner.body, learner.forward = body, lambda x: scores(body, x)
    taught(learner, *TRAIN)
    result = snn_deploy.tune(body, TRAIN, energy="0.5x", steps=4, epochs=6)
    assert not result.notes and result.after.energy_j <= result.before.energy_j / 2
    assert accuracy(lambda x: scores(result.model, x), *TEST) >= 0.97


def test_regression_in_mixed_units():
    def targets(x):
        return torch.stack([x[:, :8].mean(1), x[:, 8:].mean(1), x[:, 0], x[:, 1]], 1) - 0.5

    torch.manual_seed(0)
    model = taught(Net(), TRAIN[0], targets(TRAIN[0]), F.mse_loss, 150)
    units = torch.tensor([1, 1000, 0.01, 1])
    model.out.weight.data *= units[:, None]
    model.out.bias.data *= units
    data = TRAIN[0], targets(TRAIN[0]) * units
    tests = TEST[0], targets(TEST[0]) * units
    result = snn_deploy.tune(model, data, energy="0.7x", test_data=tests, epochs=12, max_loss=20)
    assert result.after.accuracy is None and result.after.r2 >= result.before.r2 - 0.03 > 0.6


def test_spikes_without_a_gradient_get_ours():
    def in_place(excess):
        spikes = (excess >= 0).to(excess)
        excess.mul_(0)
        return spikes

    model = trained().requires_grad_(False)
    model.fire = in_place
    result = snn_deploy.tune(model, TRAIN, energy="0.9x", convention="sop", epochs=8)
    assert "arctan surrogate" in result.notes[0]
    assert result.after.energy_j <= 0.9 * result.before.energy_j and accuracy(result.model, *TEST) >= 0.97
    assert result.after.zeros == 0  # under sop only spikes save


def test_a_weight_that_loses_zeros_and_grids_is_named():
    class Centred(nn.Module):
        def forward(self, weight):
            return weight - 0.1 * weight.mean(1, keepdim=True)

    model = trained()
    parametrize.register_parametrization(model.second, "weight", Centred())
    with pytest.raises(Refusal, match=r"second +computes its weights"):
        snn_deploy.tune(model, TRAIN, bits=4)
    result = snn_deploy.tune(model, TRAIN, energy="0.8x", epochs=3)
    assert result.notes[0].startswith("second computes its weights")


def test_a_model_with_no_graph_is_counted_live_and_needs_no_labels():
    class Backwards(Net):
        def read_out(self, scores):
            return scores.sort(0).values.mean(0)

    model = trained(Backwards)
    result = snn_deploy.tune(model, TRAIN[0], energy="0.5x", test_data=TEST, epochs=4)
    counted = snn_deploy.profile(result.model, TEST)
    assert counted.counted_on == "model" and counted.per_sample.energy_j == result.after.energy_j
    assert result.after.energy_j <= 0.51 * result.before.energy_j and counted.accuracy >= 0.97


def test_a_zoo_network_with_shifts_stays_a_checkpoint_with_its_divisor(tmp_path):
    torch.manual_seed(0)
    x, y = TRAIN[0].view(-1, 1, 4, 4).repeat_interleave(3, 2).repeat_interleave(3, 3), TRAIN[1]
    data, first, path = (
        ((100 * x).to(torch.int16), y),
        tmp_path / "net.safetensors",
        tmp_path / "small.safetensors",
    )
    stored = snn_deploy.open_samples(data, divide_by=100)
    snn_deploy.train("demo", stored, first, width=0.5, epochs=4, learning_rate=0.01)
    result = snn_deploy.tune(first, data, path, energy="0.5x", settings={"T": 2}, method="rte", epochs=3)
    before, after = (snn_deploy.profile(snn_deploy.load(each, data), data) for each in (first, path))
    assert after.timesteps == 2 and not result.notes and after.accuracy >= 0.97
    assert result.reading.divide_by.value == after.reading.divide_by.value == 100
    assert after.per_sample.energy_j <= 0.51 * before.per_sample.energy_j


def test_rte_leaves_a_network_more_robust():
    def attacked(**options):
        tuned = snn_deploy.tune(trained(), TRAIN, energy="0.4x", epochs=8, **options).model
        return snn_deploy.attack(tuned, TEST, eps=0.16, attacks=["pgd-10"], gradients=["surrogate"])

    robust, plain = attacked(method="rte", eps=0.16), attacked()
    assert robust.worst_case > plain.worst_case
    assert np.mean(robust.transferability) < np.mean(plain.transferability) / 2


def test_loihi_wins_back_what_its_one_scale_a_layer_loses():
    """Every other readout weight is large, and cancels against its twin. The rest then round to nothing."""
    model = trained()
    with torch.no_grad():
        model.second.weight[:16], model.second.bias[:16] = model.second.weight[0], model.second.bias[0]
        model.out.weight[:, :16] = 0
        model.out.weight[:, :16] += 150 * (-1) ** torch.arange(16)
    result = snn_deploy.tune(model, TRAIN, target="loihi2", test_data=TEST, epochs=12)
    before, after = (snn_deploy.simulate(each, TEST, precision="fixed") for each in (model, result.model))
    assert (result.before.in_integers.accuracy, result.after.in_integers.accuracy) == (
        before.accuracy,
        after.accuracy,
    )
    assert before.accuracy < result.before.accuracy - 0.1
    assert after.accuracy >= result.before.accuracy - 0.02


def test_unlabelled_values_are_not_taken_for_class_scores_in_silence():
    model, options = trained(), {"energy": "0.2x", "epochs": 2}
    result = snn_deploy.tune(model, TRAIN[0], max_loss=100, **options)
    with torch.no_grad():
        wanted, found = model(TEST[0]), result.model(TEST[0])
    assert 100 * (found - wanted).square().mean() / wanted.var(0).mean() > result.chosen.points + 5
    assert any("if they are values" in warning for warning in result.warnings)

    model.out.bias.data[0] += 100  # one output is always the largest, so no prediction can change
    with pytest.raises(snn_deploy.DeployError, match="past max_loss=2"):
        snn_deploy.tune(model, TRAIN[0], **options)
