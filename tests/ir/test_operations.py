"""The table of operations."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import snn_deploy
from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.ir.windows import window_sources, windowed_shape
from snn_deploy.passes.pipeline import LOWER_SHIFTS, run_passes
from tests.exporters.loihi.networks import random_graph
from tests.support.graphs import Builder, batch_for, shift_network


@dataclass(frozen=True, kw_only=True, eq=False)
class Novel(ir.Node):
    pass


@dataclass(frozen=True, kw_only=True, eq=False)
class OddLinear(ir.Linear):
    pass


@pytest.mark.parametrize("fields", [{"kind": Novel}, {"kind": OddLinear, "weight": np.eye(5, dtype="f")}])
def test_an_unknown_node_is_a_blocker_on_every_target(fields):
    net = Builder((5,))
    graph = net.graph(net.neuron(net.node(inputs=[net.neuron(net.input)], name="novel", **fields)))
    for blockers in snn_deploy.check(graph).blockers.values():
        assert [each.path for each in blockers if "does not know" in each.reason] == ["novel"]


def test_an_unknown_node_cannot_be_run():
    net = Builder((5,))
    with pytest.raises(snn_deploy.Refusal, match="novel  is a Novel node"):
        snn_deploy.simulate(graph := net.graph(net.node(Novel, [net.input])), batch_for(graph))


def test_other_blockers_are_listed_beside_an_operation_that_a_target_lacks():
    net = Builder((1, 4, 4))
    soft = net.node(ir.Softmax, [net.input])
    graph = net.graph(net.node(ir.MatMul, [soft, soft]))
    first, second = snn_deploy.check(graph, "nir").blockers["nir"]
    assert (first.path, second.path) == ("softmax", "matmul")
    assert "onnx" in first.reason


@pytest.mark.parametrize("seed", range(20))
def test_bounds_hold_for_loud_inputs(seed):
    graph = random_graph(seed)

    def observe(node, inputs, output):
        low, high, whole = graph.bounds[node.name]
        assert low - 1e-5 <= output.min() <= output.max() <= high + 1e-5
        assert not whole or torch.equal(output, output.round())

    SequenceEngine(graph).run(torch.tensor(batch_for(graph) * 9), observe=observe)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_bounds_of_each_function(name):
    function, rng = FUNCTIONS[name], np.random.default_rng(0)
    for step in (1, 0.25) * 10:
        operands = [
            rng.integers(low := rng.integers(-9, 6), low + 6, 200) * step for _ in range(function.operands)
        ]
        values = function.evaluate(*(torch.tensor(each, dtype=torch.float32) for each in operands))
        values, (low, high, whole) = values[~values.isnan()], function.bounds(*map(ir.Bounds.of, operands))
        assert ((low <= values) & (values <= high)).all()
        assert not whole or torch.equal(values, values.round())


def test_a_sum_of_spikes_stays_spikes_through_a_max_pool():
    net = Builder(events=True)
    spikes = net.neuron(net.input)
    graph = net.graph(net.pool(net.add(spikes, net.neuron(spikes)), kind=ir.MaxPool))
    assert (graph.signals["maxpool"], graph.bounds["maxpool"]) == (ir.Signal.SPIKES, (0, 2, True))


@pytest.mark.parametrize("reset", ir.Reset)
def test_a_neuron_as_a_cell_follows_its_equations(reset):
    net = Builder((20,), steps=12, events=True)
    neuron = net.neuron(net.input, 0.5, 1, 0.75, 0.25, synapse_decay=0.5, reset=reset)
    x = batch_for(net.graph(neuron))
    current, carried, expected = 0, 0, []
    for frame in x.swapaxes(0, 1):
        current = 0.5 * current + 0.75 * frame
        v = carried + current
        expected.append(s := v > 1)
        kept = {"to value": np.where(s, 0.25, v), "subtract": v - 0.25 * s, "subtract next step": v - 0.5 * s}
        carried = 0.5 * kept.get(reset, v)
    assert 0.1 < np.mean(expected) < 0.9
    for net.nodes[-1] in (neuron, neuron.cell):
        np.testing.assert_array_equal(
            SequenceEngine(net.graph(neuron)).trace(x, True).spikes["neuron"], expected
        )


def test_a_cell_prints_its_equations():
    net = Builder((2,))
    assert net.neuron(net.input).cell.describe() == (
        "v = potential + x; s = v > 1; y = s; potential' = where(s, 0, v) * 0.5"
    )


def test_a_formula_that_reads_an_unknown_name_is_refused():
    net = Builder((2,))
    cell = net.neuron(net.input).cell
    net.nodes[-1] = replace(cell, formula=replace(cell.formula, arguments=("z",)))
    with pytest.raises(snn_deploy.DeployError, match="layer neuron cannot make"):
        net.graph(cell)


def test_window_sources_equal_unfold():
    size, kernel, stride, padding, dilation = (7, 6), (3, 2), (2, 1), (1, 2), (1, 2)
    outputs = windowed_shape(size, kernel, stride, tuple((p, p) for p in padding), dilation)
    unfolded = F.unfold(torch.arange(1.0, 43).view(1, 1, *size), kernel, dilation, padding, stride)[0] - 1
    np.testing.assert_array_equal(window_sources(size, outputs, kernel, stride, padding, dilation), unfolded)


def test_a_pass_that_breaks_its_promise_is_named():
    with pytest.raises(snn_deploy.VerificationError, match=r'"lower shifts" must ensure .* layer shift '):
        run_passes(shift_network(), [replace(LOWER_SHIFTS, run=lambda graph: graph)])
