"""The figures must be those of the written weights, in a fresh instance of the user's class."""

import pytest
import snntorch
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import snn_deploy
from snn_deploy import DeployError, Refusal
from tests.tuning.networks import CLASSES, FEATURES, HIDDEN, Net, blobs, events, taught

pytestmark = pytest.mark.slow
QUICK = {"bits": 3, "epochs": 1, "max_loss": 100}
LEVELS = 7


class Aliased(Net):
    """Two parameters, in the same memory."""

    def __init__(self):
        super().__init__()
        self.second = nn.Sequential(nn.Linear(HIDDEN, FEATURES), nn.Linear(FEATURES, HIDDEN))
        self.second[0].weight = nn.Parameter(self.first.weight.t())


class Viewed(Net):
    def __init__(self):
        super().__init__()
        self.turned = self.second.weight.data.t()
        self.second.register_forward_hook(lambda _, given, output: output + given[0] @ self.turned)


class Dotted(Net):
    def __init__(self):
        super().__init__()
        del self.out
        self.weight = nn.Parameter(0.2 * torch.randn(CLASSES, HIDDEN))

    def out(self, spikes):
        return torch.tensordot(spikes, self.weight, ([1], [1]))


class Noisy(Net):
    """It has no graph."""

    def forward(self, x):
        return super().forward((torch.rand_like(x) < x).float())


class Derived(Net):
    """It scales a layer by what it finds when its weights are loaded."""

    def __init__(self):
        super().__init__()
        self.first.gain = 1.0
        self.first.register_forward_hook(lambda layer, _, output: layer.gain * output)

    def load_state_dict(self, *args, **kwargs):
        loaded = super().load_state_dict(*args, **kwargs)
        self.first.gain = 0.25 / float(self.first.weight.detach().abs().max())
        return loaded


class Parallel(nn.Module):
    def __init__(self):
        super().__init__()
        self.neurons = snntorch.LeakyParallel(FEATURES, HIDDEN, beta=0.7, threshold=0.5)
        self.out = nn.Linear(HIDDEN, CLASSES)

    def forward(self, x):
        return self.out(self.neurons(x.transpose(0, 1))).sum(0)


class Gated(Net):
    def __init__(self):
        super().__init__()
        self.gates = nn.GRU(FEATURES, FEATURES // 2, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return super().forward(x + self.gates(x[:, None])[0][:, 0])


@pytest.mark.parametrize("kind", [Aliased, Viewed, Derived, Dotted, Noisy, Parallel, Gated])
def test_a_fresh_instance_has_the_reported_energy_and_bits(kind, tmp_path):
    torch.manual_seed(0)
    train, test = (events(300), events(40, seed=1)) if kind is Parallel else (blobs(300), blobs(40, seed=1))
    model, path = taught(kind(), *train, updates=15), tmp_path / "small.safetensors"
    after = snn_deploy.tune(model, train, path, energy="0.8x", test_data=test, **QUICK).after
    fresh = kind().eval()
    fresh.load_state_dict(load_file(path), strict=True)
    counted = snn_deploy.profile(fresh, test)
    assert counted.firing_rate > 0.02
    assert (after.energy_j, after.accuracy) == (counted.per_sample.energy_j, counted.accuracy)
    matrices = [each for each in fresh.parameters() if each.ndim == 2]
    assert after.bits == 3 and max(len(row.unique()) for each in matrices for row in each) <= LEVELS
    if kind is Noisy:
        zeros = torch.cat([each.flatten() == 0 for each in matrices])
        assert after.zeros == pytest.approx(float(zeros.float().mean()))
    if kind is Parallel:
        assert torch.equal(fresh.neurons.rnn.weight_hh_l0, model.neurons.rnn.weight_hh_l0)  # its decays


@pytest.mark.parametrize("kind", [Net, Noisy])
def test_bits_are_refused_for_weights_that_cannot_be_reached(kind):
    class Filtered(kind):
        def __init__(self):
            super().__init__()
            self.register_buffer("filters", torch.eye(FEATURES) + 0.1 * torch.randn(FEATURES, FEATURES))

        def forward(self, x):
            return super().forward(F.linear(x, self.filters))

    torch.manual_seed(0)
    with pytest.raises(Refusal, match="tuning cannot reach"):
        snn_deploy.tune(taught(Filtered(), *blobs(), updates=5), blobs(100), **QUICK)


def test_weights_that_leave_their_grid_miss_the_budget(tmp_path):
    class Clamped(Net):
        def forward(self, x):
            self.out.weight.data.clamp_(-0.1, 0.1)
            return super().forward(x)

    torch.manual_seed(0)
    model, path = taught(Clamped(), *blobs(), updates=15), tmp_path / "small.pt"
    model(blobs(1)[0])
    with pytest.raises(DeployError, match="out did not stay on a grid of 3 bits") as missed:
        snn_deploy.tune(model, blobs(300), path, energy="0.6x", **QUICK | {"epochs": 2})
    assert missed.value.exit_code == 3 and not path.exists()
