import numpy as np
import pytest

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.integers import integer_program
from snn_deploy.passes.zero_terms import drop_zero_terms
from tests.support import cells
from tests.support.graphs import batch_for

LIF = "v = v / 2 + x; u = v - 0.5; w = w / 2 + erf(u); y = (u > 0) + {}; v = v * (1 - y)"


def with_term(term):
    return cells.cell_network(lambda net, x: cells.cell(net, [x], LIF.format(term), {"v": 0, "w": 0}))


@pytest.mark.parametrize("term", ["(u - u) * erf(u)", "0 * w", "-(w * 0) / 3", "(0 * u + u * 0) * w"])
def test_a_term_times_zero_goes_with_the_states_that_only_it_needs(term):
    graph = with_term(term)
    [cell] = (node for node in drop_zero_terms(graph).nodes if isinstance(node, ir.Cell))
    assert list(cell.initial) == ["v"]
    x = batch_for(graph)
    wanted = SequenceEngine(graph).trace(x, record=True)
    assert wanted.spikes["cell"].any()
    assert np.array_equal(integer_program(graph, x).trace(x).output, wanted.output)  # erf would be refused


def test_a_small_factor_is_no_zero():
    graph = with_term("1e-9 * w")
    assert drop_zero_terms(graph) is graph
