"""Tables and products of analog values against double precision, within the bounds that the manual states."""

import numpy as np
import pytest
import torch

from snn_deploy import Refusal, ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.integers import integer_program
from snn_deploy.integers.programs.domains import Integers
from snn_deploy.messages.diagnostics import collecting
from snn_deploy.program import Interpreter, Pointwise
from tests.support import cells
from tests.support.graphs import Builder, batch_for

EVERY_INPUT = np.arange(-(2**15), 2**15)


def of_each(text, reach, size=256):
    """The integers of a formula, with every input that they take, as far as `reach`."""
    net = Builder((size,), steps=1)
    graph = net.graph(cells.elementwise(net, [net.input], text))
    network = integer_program(graph, np.linspace(-reach, reach, size, dtype=np.float32)[None])
    return network, (EVERY_INPUT / network.scales.input).reshape(-1, size)


@pytest.mark.parametrize("reach", [0.01, 1, 12])
@pytest.mark.parametrize(
    ("text", "exact", "absolute", "relative"),
    [
        ("tanh(x)", np.tanh, 1e-4, 0),
        ("sigmoid(x)", lambda x: 1 / (1 + np.exp(-x)), 5e-5, 0),
        ("exp(x)", np.exp, 0, 2e-5),
        ("log(abs(x) + 0.5)", lambda x: np.log(abs(x) + 0.5), 4e-5, 0),
        ("x * (x - 0.5)", lambda x: x * (x - 0.5), 0, 0),
    ],
)
def test_each_function_is_within_its_bound(text, exact, absolute, relative, reach):
    network, x = of_each(text, reach)
    x = x[np.abs(x).max(1) <= reach]
    scale = network.record.formats["elementwise"].single_scale
    wanted, found = exact(x), network.integers(x)[0] / network.scales.output
    # An input that is finer than the formula's scale is rounded first.
    slope = np.abs(np.gradient(wanted, axis=1)) * network.scales.input if scale < network.scales.input else 0
    assert (np.abs(found - wanted) <= absolute + relative * wanted + (2 + slope) / scale).all()


@pytest.mark.parametrize("reach", [1e-6, 1, 40])
@pytest.mark.parametrize("text", ["tanh(9 * x)", "sigmoid(x) * x", "exp(x)", "exp(-exp(x))", "x * x * x"])
def test_no_input_takes_any_value_past_its_proved_range(text, reach):
    network, x = of_each(text, min(reach, 4) if "exp(x))" in text else reach)
    program, seen = network.program, set()

    def observe(node, step, values):
        for name in values.keys() & program.bounds.keys() if isinstance(node, Pointwise) else ():
            low, high, _ = program.bounds[name]
            assert -(2**31) < low <= values[name].min() and values[name].max() <= high < 2**31, name
            seen.add(name)

    Interpreter(program, Integers(program, network.record)).run(x, observe=observe)
    assert len(seen) > 4


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(("classes", "spread"), [(2, 0.1), (10, 5), (1000, 3), (10, 300)])
def test_softmax(log, classes, spread):
    net = Builder((classes,), steps=1)
    x = np.random.default_rng(0).normal(0, spread, (64, classes)).astype(np.float32)
    network = integer_program(net.graph(net.node(ir.Softmax, [net.input], log=log)), x)
    given = torch.tensor(network.encode(x) / network.scales.input)
    wanted = (given.log_softmax(1) if log else given.softmax(1)).numpy()
    with collecting() as warnings:
        np.testing.assert_allclose(network.trace(x).output, wanted, atol=2e-4 + 1e-6 * spread)
    assert not warnings


NEURONS = {
    "adaptive exponential": (
        "u = v + (-65 - v + 2 * exp((v + 50) / 2) + 40 * x - w) / 5; w = w + (0.2 * (v + 65) - w) / 30;"
        "y = u > 0; v = where(y, -60, u); w = w + 3 * y",
        {"v": -65, "w": 0},
    ),
    "Izhikevich": (
        "u = v + (0.04 * v * v + 5 * v + 140 - w + 20 * x) / 2; w = w + (0.2 * v - w) / 100;"
        "y = u > 30; v = where(y, -65, u); w = w + 8 * y",
        {"v": -65, "w": -13},
    ),
    "gated": ("v = v + (tanh(x) - v) * sigmoid(x + v); y = v > 0.5; v = v * (1 - y)", {"v": 0}),
}


@pytest.mark.parametrize("name", NEURONS)
def test_smooth_neurons_keep_their_spikes(name):
    net = Builder((16,), steps=30, events=True)
    graph = net.graph(cells.cell(net, [net.linear(net.input, 32)], *NEURONS[name]))
    x = batch_for(graph, 32)
    wanted = SequenceEngine(graph).trace(x, record=True).spikes["cell"]
    with collecting():  # the upswing of an exponential saturates
        [layer] = integer_program(graph, x).layers
    assert wanted.mean() > 0.02
    assert layer.agreement > 0.98


def test_a_division_by_a_signal_is_refused_by_name():
    with pytest.raises(Refusal, match=r"elementwise +divides by a signal.*--precision float"):
        of_each("1 / (1 + abs(x))", 1)
