from dataclasses import replace

import numpy as np
import pytest

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.messages.errors import Refusal
from snn_deploy.passes.pipeline import LOWER_SHIFTS, run_passes
from snn_deploy.passes.spikes_only import LogicNeuron, SpikesOnly, rewriting
from tests.exporters import networks
from tests.exporters.networks import CONSTRUCTIONS, FORMULAS, MAPS, around_shifts, assert_same, stack
from tests.support.graphs import Builder, batch_for

APART = SpikesOnly(most_neurons=64)
STACKED = replace(APART, stacked=True)
WHOLE = replace(STACKED, whole_numbers=True)


def pooled_averages(net, x):
    averages = networks.pool(net, x, ir.AvgPool, (2, 2), (1, 1), ((0, 1), (0, 1)))
    return MAPS["max pool"](net, averages)


def on_a_vector(net, x):
    sums = [net.flatten(networks.spike_sum(net, x, sign)) for sign in (1, -1)]
    product = net.node(ir.Product, sums)
    least = net.node(ir.Reduce, [product], (1,), reduction=ir.Reduction.MIN)
    joined = networks.gather(net, [least, product], lambda *parts: np.concatenate(parts)[:-1])
    return net.node(ir.Reshape, [joined], x.shape)


OF_WHOLE_NUMBERS = {
    **{name: MAPS[name] for name in ("max pool", "and")},
    **{name: CONSTRUCTIONS[name] for name in ("max of signed sums", "product of signed sums")},
    "function of sums": FORMULAS["function of sums"],
    "rounding of a sum": networks.of_spike_sums("d sub x y; h div d 2; s floor h"),
    "on a vector": on_a_vector,
}
OTHERS = {name: block for name, block in FORMULAS.items() if name not in OF_WHOLE_NUMBERS}
OTHERS["pooled averages"] = pooled_averages


def assert_kept(graph, passes):
    batch = batch_for(graph, 4)
    expected = SequenceEngine(graph).trace(batch, record=True)
    assert expected.output.std() > 0
    assert_same(SequenceEngine(run_passes(graph, passes)).trace(batch, record=True), expected)


@pytest.mark.parametrize("limits", [APART, STACKED, WHOLE], ids=["apart", "stacked", "whole"])
@pytest.mark.parametrize("name", OF_WHOLE_NUMBERS)
def test_layers_on_whole_numbers_keep_every_value(name, limits):
    assert_kept(stack(OF_WHOLE_NUMBERS[name]), [limits.as_pass])


@pytest.mark.parametrize("name", OTHERS)
def test_cells_and_fractions_keep_every_value_before_and_after_shifts_are_lowered(name):
    graph = around_shifts(OTHERS[name])
    assert_kept(graph, [STACKED.as_pass, LOWER_SHIFTS])
    assert_kept(graph, [LOWER_SHIFTS, APART.as_pass])


@pytest.mark.parametrize(
    ("name", "limits", "sizes"),
    [
        ("max pool", STACKED, [1]),
        ("and", STACKED, [1]),
        ("max of signed sums", STACKED, [2, 2]),
        ("max of signed sums", APART, [1] * 4),
        ("product of signed sums", STACKED, [2, 4]),
    ],
)
def test_the_neurons_for_each_element(name, limits, sizes):
    graph = limits.rewrite(stack(OF_WHOLE_NUMBERS[name])).graph
    assert [node.shape[0] // 4 for node in graph.nodes if isinstance(node, LogicNeuron)] == sizes


def test_what_cannot_be_built_stays_and_is_refused_all_at_once():
    graph = stack(pooled_averages, MAPS["and"], FORMULAS["threshold"])
    rewritten = WHOLE.rewrite(graph)
    assert [type(rewritten.graph[name]) for name in rewritten.refused] == [ir.MaxPool, ir.Cell]
    assert "not whole numbers" in rewritten.refused["maxpool"]
    with pytest.raises(Refusal) as refusal:
        run_passes(graph, [WHOLE.as_pass])
    assert list(refusal.value.blockers) == rewritten.blockers


def test_a_layer_that_takes_too_many_neurons_or_nodes_is_refused(monkeypatch):
    graph = stack(CONSTRUCTIONS["product of sums"])
    assert "needs 4 neurons" in replace(APART, most_neurons=3).rewrite(graph).refused["product"]
    monkeypatch.setattr(rewriting, "MAX_NODES", len(graph.nodes) + 4)
    assert "nodes" in APART.rewrite(graph).refused["product"]


@pytest.mark.parametrize(("text", "relies"), [("s gt x 5", True), ("m min y 0; s add x m", False)])
def test_it_says_whether_it_holds_only_for_the_counts_in_the_data(text, relies):
    net = Builder((4,), events=True)
    layer = networks.formula(net, [net.input, net.neuron(net.input)], text, kind=ir.Elementwise)
    assert APART.rewrite(net.graph(layer).with_input(levels=(0, 3))).levels.relies_on_input == relies
