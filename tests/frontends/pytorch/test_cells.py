"""Any neuron whose update is per-element becomes one cell."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn_deploy
from snn_deploy import ir
from tests.support.models import Apply, Classifier, Lif, captured_exactly, events, exact, images, kinds


class Stepped(nn.Module):
    """`step(t, x, *states)` gives the output and the states."""

    def __init__(self, step, start=(0.0, 0.0)):
        super().__init__()
        self.step, self.start = step, start

    def forward(self, x):
        states, outputs = [torch.zeros_like(x[0]) + value for value in self.start], []
        for t, current in enumerate(x):
            y, *states = self.step(t, current, *states)
            outputs.append(y)
        return torch.stack(outputs)


def adaptive(t, x, v, adaptation):
    v = 0.5 * v + x
    s = (v > 1 + adaptation).float()
    return s, v * (1 - s), 0.75 * adaptation + s


def floored(t, x, v, extra):
    v = (0.5 * v + x).clamp(min=-100)  # so far down that no data reaches it
    s = (v > 1).float()
    return s, v * (1 - s), extra


def refractory(t, x, v, left):
    v = torch.where(left > 0, v, 0.5 * v + x)
    s = v > 1
    return s.float(), v.masked_fill(s, 0), torch.where(s, 2, (left - 1).relu())


def other_comparison(t, x, v, extra):
    v = 0.5 * v + x
    return (v > 1).float(), v * (v < 1), extra


def two_compartments(t, x, dendrite, soma):
    dendrite = dendrite - 0.25 * soma + x
    soma = soma + 0.5 * dendrite
    s = (soma >= 1).float()
    return s, dendrite - 0.5 * s, soma - s


def gated(t, x, v, last):
    v = 0.75 * v * (1 - 0.5 * last) + x * (t % 3 + 1) / 2 - 0.25 * last
    s = (v > torch.arange(1, 7) / 4).float()
    return s, v, s


def fires_first(t, x, v, current):
    s = (v > 0.25).float()
    return s, (0.5 * v + current + x) * (1 - s), 0.25 * current + x


def ternary(t, x, v, extra):
    v = 0.5 * v + x - 1
    s = (v > 0.5).float() - (v < -1).float()
    return s, v * (1 - s.abs()), extra


def signed(t, x, v, extra):
    v = 0.5 * v + x - 1
    return (v > 0.5).float() - (v < -1).float(), v * (v <= 0.5) * (v >= -1), extra


def integer(t, x, v, last):
    v = (v - last) * 0.25 + x if t else x
    s = v.clamp(0, 4).round()
    return s, v, s


def opens_differently(t, x, v, extra):
    v = (0.5 * v).tanh() + x if t else x * x
    s = (v > 1).float()
    return s, v * (1 - s), extra


def interrupted(t, x, v, extra):
    v = 0.5 * v + x
    s = (v > 1).float()
    return s, v.abs() if t == 5 else v * (1 - s), extra


def fixed_point(t, x, v, extra):
    v = ((v.long() * 3687) >> 12) + (x * 65537).long()  # the product needs more bits than float32 has
    s = (v >= 100_000) & (v % 2 == 0)
    return s.float(), v * ~s, extra


def membrane(t, x, v, extra):
    v = 0.5 * v + x
    return v, v * (v <= 1), extra


CELLS = [
    adaptive, floored, refractory, other_comparison, two_compartments, gated, fires_first, ternary, integer,
    signed, opens_differently, interrupted, fixed_point, membrane,
]  # fmt: skip


def captured(model, x, **options):
    """Captures on quiet samples, and requires the model's own output and spikes on loud ones."""
    graph = snn_deploy.capture(model, x[:2] * 0, **options)
    result = snn_deploy.simulate(graph, x, spikes=len(x))
    with torch.no_grad():
        np.testing.assert_array_equal(result.output, model(x))
    own = graph.source.trace(x.numpy()).spikes
    for node in graph.spiking:
        assert len(np.unique(own[node.name])) > 1, "every layer must fire"
    return graph


@pytest.mark.parametrize("steps", [2, 8])
@pytest.mark.parametrize("step", CELLS)
def test_a_neuron_is_one_cell(step, steps):
    graph = captured(exact(Classifier(nn.Linear(8, 6), Stepped(step), steps=steps)), images(8))
    assert graph.steps == steps
    assert [node.path for node in graph.spiking] == ["layers.1"]
    if steps > 2:  # two steps of many a neuron are those of some LIF neuron
        assert isinstance(graph.spiking[0], ir.Cell)


@pytest.mark.parametrize("step", [adaptive, refractory, two_compartments, ternary, membrane])
def test_initial_states_need_no_special_step(step):
    start = (torch.arange(6) / 8, 0.5)
    graph = captured(exact(Classifier(nn.Linear(8, 6), Stepped(step, start), steps=8)), images(8))
    [cell] = graph.spiking
    assert any(values.any() for values in cell.initial.values())
    assert not cell.formula.per_step


def test_equations_are_those_written():
    [cell] = captured(exact(Classifier(nn.Linear(8, 6), Stepped(floored))), images(8)).spiking
    assert cell.describe() == "t2 = max((v + x), -100); y = t2 > 1; v' = (t2 * (1 - y)) * 0.5"


@pytest.mark.parametrize("step", [adaptive, integer, ternary])
def test_one_module_for_two_layers(step):
    cell = Stepped(step)
    graph = captured(exact(Classifier(nn.Linear(8, 6), cell, nn.Linear(6, 6), cell)), images(8))
    assert (graph.steps, len(kinds(graph, ir.Cell))) == (4, 2)


class Recurrent(nn.Module):
    def __init__(self, step, start):
        super().__init__()
        self.step, self.start, self.forth, self.back = step, start, nn.Linear(8, 6), nn.Linear(6, 6)

    def forward(self, x):
        y, states, outputs = torch.full((len(x), 6), self.start), [torch.zeros(len(x), 6)] * 2, []
        for t, frame in enumerate(x.unbind(1)):
            y, *states = self.step(t, self.forth(frame) + self.back(y), *states)
            outputs.append(y)
        return torch.stack(outputs, 1)


def rectified(t, x, *states):
    return x.clamp(0, 1), *states


@pytest.mark.parametrize("start", [0.0, 0.5])
@pytest.mark.parametrize("step", [adaptive, fires_first, integer, rectified])
def test_recurrence_through_weights(step, start):
    graph = captured(exact(Recurrent(step, start)), events(6, 8), temporal=True, layout="bt")
    assert len(kinds(graph, ir.Linear)) == 2
    assert kinds(graph, ir.Delay)


def test_a_neuron_with_an_infinite_threshold_is_an_integrator():
    def step(t, x, v, extra):
        v = 0.5 * v + x
        return v, v * (1 - (v - torch.inf >= 0).float()), extra

    graph = captured(exact(Classifier(Lif(), nn.Linear(8, 6), Stepped(step))), images(8))
    assert isinstance(graph[graph.output], ir.Integrator)


def test_a_loop_with_no_neuron_in_it():
    model = exact(Recurrent(lambda t, x, *states: (x / 4, *states), 0.0))
    assert kinds(captured(model, events(3, 8), temporal=True, layout="bt"), ir.Delay)


def test_membrane_and_spikes_are_both_read():
    def both(t, x, v, extra):
        v = 0.5 * v + x
        s = (v > 1).float()
        return torch.cat([s, v], 1), v * (1 - s), extra

    graph = captured(exact(Classifier(nn.Linear(8, 6), Stepped(both), nn.Linear(12, 3))), images(8))
    assert {type(node) for node in graph.spiking} == {ir.Neuron, ir.Cell}


ODD_SPIKES = {
    "straight through": lambda v: ((v > 1).float() - torch.sigmoid(v - 1)).detach() + torch.sigmoid(v - 1),
    "plus nothing": lambda v: (v > 1).float() + (v.tanh() - v.tanh().detach()),
    "rounded": lambda v: (v / 2).clamp(0, 1).round(),
    "sign": lambda v: (v - 1).sign().clamp(0, 1),
    "sign of relu": lambda v: (v - 1).relu().sign(),
    "cast": lambda v: (v > 1).int().bool().float().relu(),
    "chosen": lambda v: torch.where(v > 1, torch.ones_like(v), torch.zeros_like(v)),
}


@pytest.mark.parametrize("name", ODD_SPIKES)
def test_a_lif_neuron_written_oddly_is_a_neuron(name):
    def step(t, x, v, extra):
        v = 0.5 * v + x
        s = ODD_SPIKES[name](v)
        return 0.5 * s, v - s, extra

    model, x = exact(Classifier(nn.Linear(8, 6), Stepped(step))), images(8)
    graph = snn_deploy.capture(model, x)
    np.testing.assert_allclose(snn_deploy.simulate(graph, x).output, model(x).detach(), atol=1e-6)
    assert [type(node) for node in graph.nodes] == [ir.Input, ir.Linear, ir.Neuron, ir.Affine]
    assert graph.neurons[0].decay.item() == 0.5


def test_a_threshold_over_all_potentials_at_once_is_the_neurons_own():
    model = exact(Classifier(nn.Linear(8, 6), Stepped(membrane), Apply(lambda v: (v > 1).float())))
    assert [type(node) for node in captured(model, images(8)).nodes] == [ir.Input, ir.Linear, ir.Neuron]


class SpikesBeforeUpdating(nn.Module):
    """Fires by assignment, and records its readout from before the first step."""

    def __init__(self):
        super().__init__()
        self.forth, self.back, self.out = nn.Linear(8, 6), nn.Linear(6, 6, bias=False), nn.Linear(6, 3)

    def forward(self, x):
        current = v = spikes = torch.zeros(len(x), 6)
        trains, record = [], [torch.zeros(len(x), 3)]
        for given in self.forth(x).unbind(1):
            given, spikes = given + self.back(spikes), torch.zeros_like(v)
            spikes[v > 1] = 1.0
            current, v = 0.5 * current + given, (0.75 * v + current) * (1 - spikes)
            trains.append(spikes)
        for given in self.out(torch.stack(trains, 1)).unbind(1):
            record.append(0.5 * record[-1] + given)
        return torch.stack(record, 1).max(1).values


def test_steps_that_a_fresh_state_leaves_silent():
    graph = captured(exact(SpikesBeforeUpdating()), events(8, 8), temporal=True)
    assert len(kinds(graph, ir.Cell)) == len(kinds(graph, ir.Integrator)) == 1


FUNCTIONS = [
    F.relu, F.relu6, F.gelu, F.silu, F.mish, F.elu, F.selu, F.celu, F.leaky_relu, F.softplus, F.softsign,
    F.hardswish, F.hardsigmoid, F.hardshrink, F.softshrink, F.tanhshrink, F.logsigmoid, nn.PReLU(),
    nn.GELU("tanh"), nn.Threshold(0.3, -1), nn.Softplus(2, 1), torch.erfc, torch.expm1,
    torch.exp2, torch.sinh, torch.cosh, torch.asinh, torch.frac, torch.square, torch.nan_to_num,
    lambda x: x.sigmoid().logit(1e-3), lambda x: (x.abs() + 1).rsqrt().log1p().log2(), lambda x: 2**x,
    lambda x: (x.tanh() / 2).asin().acos().tan().clamp(-9, 9), lambda x: torch.atan2(x, x.flip(-1)),
    lambda x: torch.maximum(x, x.flip(-1)), lambda x: x % 0.75, lambda x: x.fmod(0.75), lambda x: x // 0.75,
    lambda x: x.round(decimals=1), lambda x: x.logaddexp(-x).hypot(x).copysign(x), lambda x: x / (x * x + 1),
    lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 1, 0, 7), lambda x: (x.int() << 2).float(),
    lambda x: (x[..., None] - x[..., None, :]).abs(),
    lambda x: ((x > 0) ^ (x > 1)).float(), lambda x: x.heaviside(torch.tensor(0.5)),
]  # fmt: skip


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_function_equals_torchs(function):
    model, x = exact(Classifier(Lif(), nn.Linear(8, 6), Apply(function), steps=2)), images(8) * 3
    graph = snn_deploy.capture(model, x)
    assert kinds(graph, ir.Elementwise | ir.Cell)
    np.testing.assert_allclose(snn_deploy.simulate(graph, x).output, model(x).detach(), 1e-5, 1e-5)


def test_a_gate_that_broadcasts_is_a_product():
    excite = Apply(lambda s: s * (s.mean((3, 4), keepdim=True) - 0.25).clamp(0, 1))
    graph = captured_exactly(exact(Classifier(Lif(), excite, Lif(threshold=0.125))), images(2, 4, 4))
    assert len(kinds(graph, ir.Product)) == len(kinds(graph, ir.Elementwise)) == 1


def test_a_norm_with_a_scale_of_zero_keeps_its_branch():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    norm = nn.BatchNorm1d(8)
    branch = Residual(Lif(), nn.Linear(8, 8), Apply(lambda x: norm(x.flatten(0, 1)).view_as(x)))
    branch[-1].norm = norm
    model = exact(Classifier(branch, Lif()))
    nn.init.zeros_(norm.weight)
    assert len(captured_exactly(model, images(8)).neurons) == 2
