"""Faults seen in other counters. Each right answer is worked out by hand."""

import torch
import torch.nn.functional as F
from torch import nn

import snn_deploy
from snn_deploy.nn import LIF
from tests.support.models import Apply

STEPS = 2
# On a 3x3 map with padding 1, a 3x3 kernel has 49 real connections, not 81.
CONNECTIONS = 49


class Model(nn.Module):
    """Spikes wherever the image is 1, at every step, then `body`, then a mean over time."""

    def __init__(self, body, **modules):
        super().__init__()
        self.body, self.first, self.second = body, LIF(0.0, 0.5), LIF(0.0, 0.5)
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        spikes = self.first(x.expand(STEPS, *x.shape))
        return self.body(self, spikes.flatten(0, 1)).unflatten(0, (STEPS, -1)).mean(0).flatten(1)

    def fire(self, x):
        return self.second(x.unflatten(0, (STEPS, -1))).flatten(0, 1)


def ones(kind=nn.Conv2d):
    conv = kind(1, 1, 3, padding=1, bias=False)
    nn.init.ones_(conv.weight)
    return conv


def run(model, x=None):
    x = torch.ones(2, 1, 3, 3) if x is None else x
    result, live = (snn_deploy.profile(model.eval(), x, steps=STEPS, live=live) for live in (False, True))
    assert result.counted_on == "graph" and operations(live) == operations(result)
    return result


def operations(result):
    """AC and MAC at each step under events, paper and neurobench."""
    return [
        (found.ac / STEPS, found.mac / STEPS) for name, found in result.conventions.items() if name != "sop"
    ]


ONE_CONV = [(CONNECTIONS, 0), (81 + 9, 0), (CONNECTIONS, 0)]


def plain(model, x):
    return model.conv(x)


def test_padding_is_not_counted():
    assert operations(run(Model(plain, conv=ones()))) == ONE_CONV


def test_under_inference_mode():
    model = Model(plain, conv=ones())
    with torch.inference_mode():
        assert operations(run(model)) == ONE_CONV


def test_a_functional_convolution():
    assert operations(run(Model(lambda m, x: F.conv2d(x, m.conv.weight, padding=1), conv=ones()))) == ONE_CONV


def test_a_subclass_of_conv2d():
    class Mine(nn.Conv2d):
        pass

    assert operations(run(Model(plain, conv=ones(Mine)))) == ONE_CONV


def test_a_later_add_in_place():
    def body(model, x):
        x += model.conv(x)
        return x

    assert operations(run(Model(body, conv=ones()))) == ONE_CONV


def test_a_layer_called_twice():
    result = run(Model(lambda m, x: m.conv(m.fire(m.conv(x))), conv=ones()))
    assert operations(result) == [(2 * ac, 0) for ac, _ in ONE_CONV]


def test_pruned_weights_are_not_counted():
    conv = ones()
    conv.weight.data[0, 0, 1, 1] = 0
    events, _, neurobench = operations(run(Model(plain, conv=conv)))
    assert events == neurobench == (CONNECTIONS - 9, 0)


def test_attention():
    result = run(Model(lambda m, x: (x @ x.transpose(-1, -2)) @ x))
    assert operations(result) == [(2 * 27, 0), (2 * 27 + 9, 0), (2 * 27, 0)]


def test_a_black_and_white_image_is_not_spikes():
    model = nn.Sequential(ones(), Model(lambda m, x: x))
    result = run(model)
    assert result.input_kind == "analog"
    assert operations(result) == [(0, CONNECTIONS / STEPS), (9, 81), (0, CONNECTIONS)]


def test_the_firing_rate_covers_every_step():
    model = Model(plain, conv=ones())
    model.first = LIF(1.0, 1.5)
    result = run(model)
    assert [step.firing_rate for step in result.steps] == [0, 1] and result.firing_rate == 0.5


def test_an_unknown_layer_is_named():
    model = Model(
        lambda m, x: m.mystery(m.conv(x)), conv=ones(), mystery=Apply(lambda x: torch.fft.fft2(x).real)
    )
    result = snn_deploy.profile(model, torch.ones(2, 1, 3, 3))
    assert (
        operations(result) == ONE_CONV and result.counted_on == "model" and "mystery" in result.live_because
    )
    assert [(each.path, each.operation, each.elements) for each in result.unpriced] == [
        ("mystery", "fft_c2c", 18)
    ]
    assert any("mystery calls fft_c2c" in warning for warning in result.warnings)
