from dataclasses import replace

import numpy as np
import pytest

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.passes.lower_shifts import buffer_bits, lower_shifts
from snn_deploy.program import FloatProgram, lower
from tests.support.graphs import Builder, batch_for, shift_network


def streams_like_reference(graph, lowered=None):
    batch = batch_for(graph, 32)
    expected = SequenceEngine(graph).trace(batch, record=True)
    assert all(0.02 < spikes.mean() < 0.98 for spikes in expected.spikes.values())
    found = FloatProgram(graph, lower(lowered or graph)).trace(batch, record=True)
    same_spikes = all(np.array_equal(found.spikes[name], spikes) for name, spikes in expected.spikes.items())
    return same_spikes and np.array_equal(found.output, expected.output)


@pytest.mark.parametrize("steps", [1, 2, 4, 16])
@pytest.mark.parametrize("shifts", [1, 4])
def test_each_look_ahead_shift_costs_one_step_and_changes_nothing(steps, shifts):
    graph = shift_network(steps, shifts)
    assert lower_shifts(graph).latency == shifts
    assert streams_like_reference(graph)


def test_without_the_gate_before_the_window_spikes_differ():
    graph = shift_network()
    program = lower(graph)
    # Only the state is ungated: spikes are still read at the layer's lag.
    ungated = (replace(n, origin=0) if n.name in program.recorded else n for n in program.nodes)
    engine = FloatProgram(graph, program.with_nodes(ungated))
    batch = batch_for(graph, 32)
    assert not np.array_equal(engine.trace(batch).output, SequenceEngine(graph).trace(batch).output)


def test_without_the_gate_after_the_window_spikes_differ():
    net = Builder()
    x = net.neuron(net.conv(net.input, 4))
    x = net.neuron(net.conv(net.shift(x), 4), threshold=0.25)  # low enough to fire on after the last step
    graph = net.graph(net.neuron(net.conv(net.shift(x, splits=(3, 4)), 4)))
    assert streams_like_reference(graph)
    lowered = lower_shifts(graph)
    opened = (replace(node, stop=99) if isinstance(node, ir.Window) else node for node in lowered.nodes)
    assert not streams_like_reference(graph, lowered.with_nodes(opened))


def test_shifts_with_no_neuron_between_them_keep_each_zero_pad():
    net = Builder()
    x = net.neuron(net.conv(net.input, 4))
    x = net.shift(net.shift(net.pool(x)), splits=(2, 3))
    x = net.shift(net.shift(x, splits=(0, 2)))
    graph = net.graph(net.neuron(net.conv(x, 4)))
    lowered = lower_shifts(graph)
    assert streams_like_reference(graph)
    assert all(lowered.signals[n.name] is ir.Signal.SPIKES for n in lowered.nodes if isinstance(n, ir.Delay))


def test_analog_values_and_recurrent_loops_follow_a_shift():
    net = Builder((4,))
    x = net.recurrent(net.shift(net.linear(net.input, 8)))
    assert streams_like_reference(net.graph(net.recurrent(net.linear(net.shift(x), 8), threshold=-0.25)))


def test_buffer_holds_every_channel_once_and_the_past_channels_twice():
    net = Builder()
    x = net.shift(net.neuron(net.conv(net.input, 8)), splits=(2, 5))
    assert buffer_bits(lower_shifts(net.graph(x))) == {"shift": (8 + 3) * 6 * 6}


@pytest.mark.parametrize("pooled", [False, True])
def test_a_projection_shortcut_reads_the_shifts_own_line(pooled):
    net = Builder()
    x, stride = net.neuron(net.conv(net.input, 8)), 1 + pooled
    shortcut = net.norm(net.conv(net.pool(x) if pooled else x, 4, kernel=1, padding=0))
    graph = net.graph(net.neuron(net.add(net.conv(net.shift(x, splits=(2, 5)), 4, stride=stride), shortcut)))
    assert buffer_bits(lower_shifts(graph)) == {"shift": (8 + 3) * 6 * 6}
    assert streams_like_reference(graph)


def test_a_narrow_branch_from_other_spikes_is_delayed_behind_its_weights():
    net = Builder((80,), events=True)
    side = net.linear(net.neuron(net.input), 2)
    graph = net.graph(net.add(net.shift(net.neuron(net.linear(net.input, 2))), side))
    assert sum(buffer_bits(lower_shifts(graph)).values()) == 2 + 1 + 2 * 32


def test_a_delay_moves_up_through_a_change_of_rank():
    net = Builder((8,), events=True)
    square = net.node(ir.Reshape, [net.neuron(net.input)], (2, 4))
    graph = net.graph(net.node(ir.Shift, [square], offsets=(-1,), weights=np.ones((1, 1, 1), np.float32)))
    x = batch_for(graph)
    expected = SequenceEngine(graph).trace(x).output
    assert expected.any()
    np.testing.assert_array_equal(SequenceEngine(lower_shifts(graph)).trace(x).output, expected)
