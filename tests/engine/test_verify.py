"""Each tolerance passes a third of itself and stops three times itself, so none can be loosened unseen."""

from dataclasses import replace

import numpy as np
import pytest

from snn_deploy import ir
from snn_deploy.deployment.chain import _excess
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.engine.verify import find_mismatch, forcing
from snn_deploy.integers import Rounding
from snn_deploy.messages.diagnostics import collecting
from snn_deploy.passes.lower_shifts import lower_shifts
from tests.exporters.networks import ENDS, MAPS, stack
from tests.support.graphs import Builder, batch_for


def judge(potentials, spikes, as_cell):
    """One step of neurons with a threshold of 1."""
    net = Builder((len(potentials),), steps=1)
    neuron = net.neuron(net.input)
    net.nodes[-1] = neuron.cell if as_cell else neuron
    spikes = np.array([[spikes]], bool)
    recorded = ir.Trace(spikes[0].astype(np.float32), {neuron.name: spikes})
    return find_mismatch(SequenceEngine(net.graph(neuron)), np.array([potentials], np.float32), recorded)


@pytest.mark.parametrize("as_cell", [False, True])
class TestSpikes:
    def test_one_may_flip_only_within_rounding(self, as_cell):
        assert judge([1 - 1e-5, 0.5, 2], [1, 0, 1], as_cell) is None
        assert "differs first at step 0, in 1 spike" in str(judge([1 - 1.2e-4, 0.5, 2], [1, 0, 1], as_cell))

    @pytest.mark.parametrize(("others", "warned"), [(30_000, True), (240_000, False)])
    def test_flips_that_are_not_rare_are_warned_of(self, others, warned, as_cell):
        with collecting() as warnings:
            assert judge([1 - 1e-6] * 8 + [0.5] * others, [1] * 8 + [0] * others, as_cell) is None
        assert bool(warnings) == warned

    def test_an_outsized_channel_hides_nothing_in_the_others(self, as_cell):
        assert judge([0.99, 0.5, 2, 1e6], [1, 0, 1, 1], as_cell)

    def test_many_ties_that_all_fall_the_other_way(self, as_cell):
        assert judge([1] * 7, [1] * 7, as_cell) is None
        assert judge([1] * 9, [1] * 8 + [0], as_cell) is None
        assert judge([1] * 8, [1] * 8, as_cell)

    def test_ties_of_one_rounded_input_are_one_piece_of_evidence(self, as_cell):
        def with_pixels(pixels):
            """Each is exactly at its own threshold, and was recorded as passing it."""
            x = np.float32([pixels]) / 255
            net = Builder((len(pixels),), steps=1)
            neuron = replace(net.neuron(net.input), threshold=x[0])
            net.nodes[-1] = neuron.cell if as_cell else neuron
            recorded = ir.Trace(np.ones_like(x), {neuron.name: np.ones((1, *x.shape), bool)})
            return find_mismatch(SequenceEngine(net.graph(neuron)), x, recorded)

        with collecting() as warnings:
            assert with_pixels([51] * 30 + [85] * 30) is None
        assert "lie at its threshold" in warnings[0]
        assert with_pixels(range(51, 59))


def test_a_cell_goes_on_from_the_decision_that_was_recorded():
    net = Builder((1,), steps=2)
    net.nodes[-1] = cell = net.neuron(net.input).cell
    x, engine = np.float32([[1 - 1e-6]]), SequenceEngine(net.graph(cell))

    def with_spikes(*spikes):
        recorded = ir.Trace(np.float32([[np.mean(spikes)]]), {cell.name: np.reshape(spikes, (2, 1, 1)) > 0})
        return find_mismatch(engine, x, recorded)

    assert with_spikes(0, 1) is with_spikes(1, 0) is None
    assert "step 1" in str(with_spikes(0, 0))


@pytest.mark.parametrize(
    ("outputs", "error", "passes"),
    [([1, 1, 1], 3e-5, True), ([1, 1, 1], 3e-4, False), ([1, 1, 1e6], 1e-2, False), ([0, 0, 0], 5e-7, False)],
)
def test_the_output(outputs, error, passes):
    net, x = Builder((3,), steps=1), np.float32([outputs])
    found = ir.Trace(x + np.float32([error, 0, 0]))
    assert (find_mismatch(SequenceEngine(net.graph(net.input)), x, found) is None) == passes


def test_a_real_valued_cell():
    net, x = Builder((3,), steps=1), np.ones((1, 3), np.float32)
    one = ir.per_element(1, (3,))
    net.nodes[-1] = cell = net.node(ir.Integrator, [net.input], decay=one, gain=one).cell
    for error, passes in ((3e-5, True), (3e-4, False)):
        found = ir.Trace(x + error, {cell.name: x[None] + error})
        assert (find_mismatch(SequenceEngine(net.graph(cell)), x, found) is None) == passes


@pytest.mark.parametrize("events", [False, True])
@pytest.mark.parametrize("end", ["recurrent", "joined"])
def test_large_layers_are_checked_a_step_at_a_time(monkeypatch, events, end):
    monkeypatch.setattr(forcing, "VALUES_AT_ONCE", 0)
    for graph in (g := stack(MAPS["shift"], ENDS[end], events=events), lower_shifts(g)):
        engine, x = SequenceEngine(graph), batch_for(graph)
        assert len(forcing.CheckingEngine(engine, {})._stages_for(len(x))) < len(graph.stages) - 2
        recorded, last = engine.trace(x, record=True), graph.spiking[-1]
        assert recorded.spikes[last.name].any() and find_mismatch(engine, x, recorded) is None
        recorded.spikes[last.name][2, 0] ^= True
        assert "step 2" in str(find_mismatch(engine, x, recorded))


def test_the_integer_link():
    exact = np.ones((3, 1, 2))
    assert _excess(Rounding("n", "current", exact + 0.5 + 3e-6, exact, 0.5)) is None
    late = exact + np.reshape([0, 0, 0.5 + 3e-5], (3, 1, 1))
    assert "first at step 2, in 2 places" in _excess(Rounding("n", "current", late, exact, 0.5))
    assert _excess(Rounding("n", "current", exact * np.nan, exact, 0.5))


def test_rounding_that_the_network_magnifies_is_allowed_for_and_warned_of():
    """The input is scaled by 1024, so its last bit moves the potential by 1.2e-4."""
    scale, offset = np.float32([[1024]]), np.float32([[-1023.5]])

    def fires_though_short_by(distance):
        net = Builder((1,), steps=1)
        norm = net.node(ir.Affine, [net.input], scale=scale, offset=offset)
        graph = net.graph(net.neuron(norm, threshold=0.5 + distance))
        recorded = ir.Trace(np.float32([[1]]), {graph.output: np.ones((1, 1, 1), bool)})
        return find_mismatch(SequenceEngine(graph), np.float32([[1]]), recorded) is None

    with collecting() as warnings:
        assert not fires_though_short_by(3e-3)
        assert not warnings
        assert fires_though_short_by(3e-4)
    assert "magnify rounding" in warnings[0]


def test_a_long_run_gets_no_more_allowance_than_its_neurons_remember():
    """At every step the potential is 0.5, and is short of the threshold by 5e-4 of it."""
    net = Builder((1,), steps=2000)
    norm = net.node(ir.Affine, [net.input], scale=np.float32([[0.5]]), offset=np.float32([[0]]))
    graph = net.graph(net.neuron(norm, decay=0, threshold=0.50025))
    recorded = ir.Trace(np.float32([[1]]), {graph.output: np.ones((2000, 1, 1), bool)})
    assert "differs first at step 0" in str(find_mismatch(SequenceEngine(graph), np.float32([[1]]), recorded))
