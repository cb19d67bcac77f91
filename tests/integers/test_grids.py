"""Weights on a grid are exact in integers, and the others are rounded as `rounded` says."""

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy.integers import integer_program, levels_of, rounded
from snn_deploy.nn import LIF, TemporalShift
from snn_deploy.program import Synapses, Widths


def on_grid(bits, shape, seed=0):
    """Whole numbers of so many bits, and a step for each channel that is no power of two."""
    rng = torch.Generator().manual_seed(seed)
    levels = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, generator=rng)
    steps = (0.5 + torch.rand(shape[0], *[1] * (len(shape) - 1), generator=rng)) / 2**bits
    return levels, levels * steps


def fits(integers, bits):
    return -(2 ** (bits - 1)) <= integers.min() and integers.max() < 2 ** (bits - 1)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("size", [1e-9, -1, 3e5])
def test_a_grid_is_found_at_any_scale_and_takes_no_more_bits(bits, size):
    weight = on_grid(bits, (64, 9))[1] * size
    integers, steps, exact = levels_of(weight, 8)
    assert exact.all() and fits(integers, bits)
    torch.testing.assert_close((integers * steps).float(), weight, rtol=2e-6, atol=0)


@pytest.mark.parametrize("bits", range(2, 9))
def test_rounding_keeps_zeros_and_changes_nothing_the_second_time(bits):
    weight = torch.randn(16, 4, 3, 3, generator=torch.Generator().manual_seed(0))
    weight[weight.abs() < 0.5] = weight[3] = 0
    once = rounded(weight, bits)
    integers, _, exact = levels_of(once, 8)
    assert exact.all() and fits(integers, bits) and not once[weight == 0].any()
    torch.testing.assert_close(rounded(once, bits), once)
    step = weight.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-9) / (2 ** (bits - 1) - 1)
    assert (once - weight).norm() <= 1.0001 * ((weight / step).round() * step - weight).norm()


class Net(nn.Module):
    """Batch norms before and after weights, a shift and a pool: none may spoil a grid."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.last = nn.Conv2d(2, 8, 3), nn.Conv2d(8, 8, 3), nn.Linear(32, 5)
        self.before, self.norm, self.neurons = nn.BatchNorm2d(2), nn.BatchNorm2d(8), LIF(threshold=0.2)
        self.shift = TemporalShift(8, alpha=0.37)
        for norm in (self.before, self.norm):
            norm.running_var.uniform_(0.1, 0.9)
        self.layers = (self.first, self.second, self.last)

    def forward(self, x):
        x = self.neurons(self.first(self.before(x)).expand(4, -1, -1, -1, -1))
        x = self.norm(self.second(self.shift(x).flatten(0, 1))).unflatten(0, (4, -1))
        x = nn.functional.avg_pool2d(self.neurons(x).flatten(0, 1), 2)
        return self.last(x.flatten(1)).unflatten(0, (4, -1)).mean(0)


def in_integers(model, bits):
    x = torch.randn(32, 2, 8, 8, generator=torch.Generator().manual_seed(1))
    network = integer_program(snn_deploy.capture(model.eval(), x), x.numpy(), Widths(rounded=bits))
    trace = network.trace(x.numpy(), record=True)
    assert all(0 < spikes.mean() < 0.9 for spikes in trace.spikes.values())
    weights = [node.weight for node in network.program.nodes if isinstance(node, Synapses)]
    return network, weights, trace.output, x


@pytest.mark.parametrize(("grid", "asked"), [(2, None), (4, None), (8, None), (6, 3)])
def test_a_model_on_a_grid_keeps_its_levels(grid, asked):
    model = Net()
    for layer in model.layers:
        layer.weight.data = on_grid(grid, layer.weight.shape)[1]
    network, weights, output, x = in_integers(model, asked)
    assert all(layer.weight_error == 0 for layer in network.layers)
    assert all(fits(weight, grid) for weight in weights)
    assert np.isclose(output, model(x).detach(), atol=1e-4).all(1).mean() >= 0.75  # a spike may flip


def test_bits_give_the_network_that_the_public_rounding_gives():
    model = Net()
    _, weights, output, x = in_integers(model, 4)
    assert all(fits(weight, 4) for weight in weights)
    for layer in model.layers:
        layer.weight.data = rounded(layer.weight, 4)
    assert np.isclose(output, model(x).detach(), atol=1e-4).all(1).mean() >= 0.75


@pytest.mark.parametrize(
    ("options", "words"), [({"bits": 1, "precision": "fixed"}, "2"), ({"bits": 4}, "fixed")]
)
def test_bits_out_of_range_or_in_float_are_an_error(options, words, tmp_path):
    with pytest.raises(snn_deploy.DeployError, match=rf"bits.*{words}"):
        snn_deploy.export(Net().eval(), torch.randn(4, 2, 8, 8), "c", tmp_path / "net", **options)
