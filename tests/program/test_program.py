"""The lowered program: its schedule, its validity check, and the interpreter against the reference engine."""

from dataclasses import replace

import numpy as np
import pytest

from snn_deploy import VerificationError, ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.integers import integer_program
from snn_deploy.program import FOREVER, FloatProgram, Phase, Pointwise, fused, lower
from tests.exporters import networks
from tests.exporters.c.building import catalogue, is_smooth
from tests.exporters.networks import assert_same
from tests.support import cells
from tests.support.graphs import Builder, batch_for, shift_network


def assert_equals_the_reference(graph, exact=True):
    x = batch_for(graph, 3)
    expected = SequenceEngine(graph).trace(x, record=True)
    for program in (lower(graph), fused(lower(graph))):
        found = FloatProgram(graph, program).trace(x)
        if exact:
            assert_same(found, expected)
        else:
            np.testing.assert_allclose(found.output, expected.output, atol=1e-5)
    return expected


@pytest.mark.parametrize("name", catalogue())
def test_each_construct(name):
    expected = assert_equals_the_reference(catalogue()[name](), not is_smooth(name))
    assert any(spikes.any() for spikes in expected.spikes.values())


@pytest.mark.parametrize("seed", range(20))
def test_drawn_networks(seed):
    assert_equals_the_reference(networks.random_network(seed))


def test_a_lag_is_a_range_of_steps_and_the_head_is_the_end():
    net = Builder((6,))
    first = net.neuron(net.linear(net.input, 4))
    second = net.neuron(net.linear(net.shift(first), 5))
    graph = replace(net.graph(second), head=cells.head_of((5,), "max"))
    program = fused(lower(graph))
    schedule = {name: (phase, steps) for name, (_, phase, steps) in program.statements.items()}
    assert schedule["linear"][0] is Phase.ONCE
    assert schedule[first.name] == (Phase.STEP, range(0, 4))
    assert schedule[second.name] == schedule[program.output.name] == (Phase.STEP, range(1, 5))
    assert program.recorded == {first.name: range(0, 4), second.name: range(1, 5)}
    assert program.delay_lines == {first.name: 2}
    end = [each.node for each in program.during(Phase.END)]
    assert (end[0], end[-1]) == (program.collect, program.result)
    assert any(isinstance(node, ir.Reduce) for node in end)
    assert not any(node.lag for node in program.nodes)


def test_without_latency_a_stream_may_go_on():
    net = Builder((6,), events=True)
    program = lower(net.graph(net.recurrent(net.linear(net.input, 4))))
    assert {steps for _, _, steps in program.during(Phase.STEP)} == {range(FOREVER)}


def test_a_neuron_that_is_read_before_its_lag_gives_zero_there():
    net = Builder((6,), events=True)
    late = net.neuron(net.node(ir.Delay, [net.input], steps=2), threshold=-1, lag=2)
    graph = net.graph(net.node(ir.Delay, [late], steps=1, lag=2), readout=ir.Readout.STEPS)
    output = assert_equals_the_reference(graph).output
    assert not output[:, 0].any() and output[:, 1:].all()


def changed(program, name, **changes):
    return program.with_nodes(replace(n, **changes) if n.name == name else n for n in program.nodes)


def with_function(program, function):
    formula = program["neuron"].formula
    first, *rest = formula.instructions
    return changed(
        program, "neuron", formula=replace(formula, instructions=(first._replace(function=function), *rest))
    )


FAULTS = {
    "does not come before it": lambda p: changed(p, "conv", inputs=("neuron",)),
    "in its phase": lambda p: p.with_nodes([*p.nodes, replace(p.output, name="late")], {"late": ir.Bounds()}),
    "shares its name": lambda p: p.with_nodes([p.input, replace(p["conv"]), *p.nodes[1:]]),
    "one Collect": lambda p: p.with_nodes(p.nodes[:-1]),
    "stands just before": lambda p: changed(p, p.collect.name, inputs=("linear",)),
    "cannot make shape": lambda p: with_function(p, "no such function"),
    "was not lowered": lambda p: changed(p, "conv", lag=1),
    "has no bounds": lambda p: replace(p, bounds={k: v for k, v in p.bounds.items() if k != "conv"}),
    "but starts at step 2": lambda p: changed(p, "neuron#2", origin=2),
}


@pytest.mark.parametrize("words", FAULTS)
def test_an_invalid_program_cannot_be_made(words):
    with pytest.raises(VerificationError, match=f"not valid: layer .*{words}"):
        FAULTS[words](lower(shift_network(shifts=1)))


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        ("no integers", lambda p: changed(p, "conv.sum", weight=p["conv.sum"].weight / 2)),
        ("32 bits cannot hold", lambda p: p.with_nodes(p.nodes, {"conv.sum": ir.Bounds(0, 2**31, True)})),
        ("takes a mean", lambda p: changed(p, p.collect.name, how=ir.Readout.MEAN)),
    ],
)
def test_an_integer_program_holds_only_integers(words, fault):
    graph = shift_network(shifts=1)
    with pytest.raises(VerificationError, match=words):
        fault(integer_program(graph, batch_for(graph)).program)


def test_fusing_leaves_one_loop_for_a_neuron_with_its_bias():
    net = Builder((6,), events=True)
    program = fused(lower(net.graph(net.neuron(net.linear(net.input, 4)))))
    assert [node.name for node in program.nodes if isinstance(node, Pointwise)] == ["neuron", "output"]
    assert program["linear.sum"].bias is None
