import numpy as np
import pytest

import snn_deploy
from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.passes.identities import drop_identities
from tests.support.graphs import Builder, batch_for


def applying(function, constant, before):
    net = Builder(events=True)
    x = before(net, net.neuron(net.conv(net.input, 4)))
    operands = ("x",) if constant is None else ("x", "c")
    formula = ir.Formula(
        arguments=("x",),
        constants={"c": ir.per_element(constant or 0, (1, *x.shape))},
        instructions=(ir.Instruction("y", function, operands),),
        result="y",
    )
    return net.graph(net.linear(net.flatten(net.node(ir.Elementwise, [x], formula=formula)), 3))


BEFORE = {
    "spikes": lambda net, s: s,
    "pooled": lambda net, s: net.pool(s),
    "two": lambda net, s: net.add(s, net.neuron(s)),
    "currents": lambda net, s: net.conv(s, 4),
    "events": lambda net, s: net.input,
}


@pytest.mark.parametrize(
    ("function", "constant", "before", "stays"),
    [
        ("max", 0, "spikes", False),
        ("max", 0, "pooled", False),
        ("gt", 0, "spikes", False),
        ("tanh", None, "spikes", False),
        ("tanh", None, "two", True),
        ("min", 1, "two", True),
        ("min", 2, "two", False),
        ("max", 0, "currents", True),
        ("gt", 0, "events", True),  # the data's counts may be 0 and 1 by luck
        ("log", None, "spikes", True),
    ],
)
def test_only_what_is_a_straight_line_for_every_input_goes(function, constant, before, stays):
    graph = applying(function, constant, BEFORE[before])
    simpler, x = drop_identities(graph), batch_for(graph)
    assert any(isinstance(node, ir.Elementwise) for node in simpler.nodes) == stays
    expected = SequenceEngine(graph).trace(x, True)
    assert all(spikes.any() for spikes in expected.spikes.values())
    np.testing.assert_allclose(SequenceEngine(simpler).trace(x).output, expected.output, atol=1e-5)


def test_a_relu_of_spikes_blocks_no_target():
    assert snn_deploy.check(applying("max", 0, BEFORE["spikes"])).ready
