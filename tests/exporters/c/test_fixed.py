"""The integer network against the float one, and integer C against its engine."""

from dataclasses import replace

import numpy as np
import pytest

from snn_deploy import Refusal, VerificationError, export, ir
from snn_deploy.integers import integer_program
from snn_deploy.messages.diagnostics import collecting
from snn_deploy.program import Widths
from snn_deploy.targets import Job
from snn_exporters.c import CTarget
from tests.exporters import networks
from tests.exporters.c.building import (
    SANITISED,
    STRICT,
    catalogue,
    is_smooth,
    job_for,
    off_the_grid,
    reference,
    run_in_c,
)
from tests.exporters.networks import assert_same
from tests.support import cells
from tests.support.graphs import Builder, batch_for, shift_network
from tests.support.tiers import partly_slow

PIECEWISE_LINEAR = [name for name in catalogue() if not is_smooth(name)]


def broken(job, network=None, batch=None):
    batch = job.examples if batch is None else batch
    spikes = reference(job, batch).spikes
    roundings = list((network or job.fixed).roundings(batch, spikes))
    assert {each.name for each in roundings if each.quantity == "current"} >= {*spikes, job.graph.output}
    return {(r.name, r.quantity) for r in roundings if not (abs(r.integer - r.exact) <= r.error + 1e-9).all()}


@pytest.mark.parametrize("name", PIECEWISE_LINEAR)
def test_a_network_of_eighths_loses_nothing(name):
    job = job_for(catalogue()[name](), "fixed")
    assert_same(job.fixed.trace(job.examples, record=True), reference(job))


@pytest.mark.usefixtures("strict_compiler")
@pytest.mark.parametrize("name", partly_slow(PIECEWISE_LINEAR[-21:], 3))
def test_c_equals_the_engine_and_keeps_within_its_bounds(name, tmp_path):
    job = job_for(off_the_grid(catalogue()[name]()), "fixed")
    unseen = batch_for(job.graph, 2, seed=1) * (3 if job.graph.temporal else 3.1)
    assert_same(run_in_c(job, tmp_path, unseen), job.fixed.trace(unseen, record=True))
    assert not broken(job, batch=unseen)


def growing(net, x):
    """Everything here can pass 32 bits, given the steps."""
    x = net.neuron(net.conv(x, 4), decay=3, synapse_decay=1, reset=ir.Reset.SUBTRACT, reset_value=1)
    return networks.integrator(net, net.conv(networks.attention(net, x), 2), decay=2, gain=1.7)


def analog_chain(events):
    net = Builder((2, 16, 16), steps=24, events=events)
    tokens = net.node(ir.Reshape, [net.input], (2, 16, 16))
    wide = net.linear(net.flatten(net.node(ir.MatMul, [tokens, net.shift(tokens)])), 6)
    return net.graph(cells.integer(net, cells.graded(net, wide)), readout=ir.Readout.SUM)


@pytest.mark.usefixtures("strict_compiler")
@pytest.mark.parametrize(
    "make",
    [lambda: networks.stack(growing, steps=24), lambda: analog_chain(False), lambda: analog_chain(True)],
)
def test_the_extremes_of_the_input_overflow_nothing(make, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", f"gcc {STRICT} {SANITISED}")
    job = job_for(off_the_grid(make()), "fixed")
    signs = np.random.default_rng(0).choice([-1, 1], job.examples.shape)
    signs[0], signs[1] = 1, -1
    with collecting() as warnings:
        assert_same(run_in_c(job, tmp_path, 1e9 * signs), job.fixed.trace(1e9 * signs, record=True))
    assert any("were clipped" in text for text in warnings)


@pytest.mark.usefixtures("strict_compiler")
def test_each_kind_of_rounding_at_halves_and_below_zero(tmp_path):
    net = Builder((17,), steps=1)
    kinds = [
        cells.elementwise(net, [net.input], f"{name}(x)")
        for name in ("floor", "ceil", "trunc", "round", "sign")
    ]
    graph = net.graph(networks.gather(net, kinds, lambda *parts: np.stack(parts)))
    job = job_for(graph, "fixed", np.arange(-8, 9, dtype=np.float32)[None] / 4)
    assert_same(run_in_c(job, tmp_path), reference(job))


@pytest.mark.usefixtures("strict_compiler")
@pytest.mark.parametrize(
    "name",
    [*(f"cell or layer {x}" for x in ("gated", "quadratic", "softmax", "log_softmax")), "head softmax"],
)
def test_tables_and_analog_products_keep_their_bounds_and_print_the_same_bits(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", f"gcc {STRICT} {SANITISED}")
    job = job_for(off_the_grid(catalogue()[name]()), "fixed")
    assert all(spikes.any() for spikes in reference(job).spikes.values())
    assert not broken(job)
    batch = np.concatenate([job.examples, 1e9 * np.sign(job.examples), 1e9 * np.abs(job.examples[:1])])
    with collecting():
        assert_same(run_in_c(job, tmp_path, batch), job.fixed.trace(batch, record=True))


@pytest.mark.usefixtures("strict_compiler")
def test_a_factor_made_of_spikes_is_piecewise_linear_and_stateless_products_are_taken(tmp_path):
    def block(net, x):
        text = "v = v * (1 - trace / 2) + x; y = v > 0.5; trace = trace / 2 + y"
        return cells.cell(net, [cells.elementwise(net, [x], "x * x")], text, {"v": 0, "trace": 0})

    job = job_for(cells.cell_network(block), "fixed")
    assert_same(run_in_c(job, tmp_path), reference(job))
    assert not broken(job)


@pytest.mark.usefixtures("strict_compiler")
@pytest.mark.parametrize("link", ["float form -> integers", "integers -> c artefact"])
def test_export_names_the_link_and_the_layer_of_a_fault(link, tmp_path, monkeypatch):
    def damaged(network):
        nodes = (replace(n, weight=-n.weight) if n.name == "conv#2.sum" else n for n in network.program.nodes)
        return replace(network, program=network.program.with_nodes(nodes))

    write = CTarget.write
    if link.endswith("integers"):
        monkeypatch.setattr(
            CTarget, "quantise", lambda _, graph, x, precision: damaged(integer_program(graph, x))
        )
    else:
        monkeypatch.setattr(CTarget, "write", lambda c, j, p: write(c, replace(j, fixed=damaged(j.fixed)), p))
    graph = shift_network(shifts=1)
    with pytest.raises(VerificationError, match=f'"{link}" is broken: layer neuron#2'):
        export(graph, batch_for(graph), "c", tmp_path / "net", precision="fixed")
    assert not list(tmp_path.iterdir())


def with_constant(label, change):
    def fault(node):
        if node.name != "neuron#2":
            return node
        constants = {k: change(v) if k.endswith(label) else v for k, v in node.formula.constants.items()}
        return replace(node, formula=replace(node.formula, constants=constants))

    return fault


@pytest.mark.parametrize(
    ("fault", "quantities"),
    [
        (lambda n: replace(n, weight=-n.weight) if n.name == "conv#2.sum" else n, {"current"}),
        (lambda n: replace(n, steps=1) if isinstance(n, ir.Delay) and n.steps == 2 else n, {"current"}),
        (with_constant(":bias", lambda values: 0 * values), {"bias", "current"}),
        (with_constant(":threshold", lambda values: values + values // 100), {"threshold"}),
        (with_constant(":decay", lambda values: values - values // 1000), {"decay"}),
    ],
)
def test_a_fault_in_the_integers_breaks_its_own_bound(fault, quantities):
    graph = off_the_grid(shift_network(shifts=1))
    graph["neuron#2"].decay[:] = 0.6
    job = job_for(graph, "fixed")
    faulty = replace(job.fixed, program=job.fixed.program.with_nodes(map(fault, job.fixed.program.nodes)))
    assert not broken(job)
    assert broken(job, faulty) == {("neuron#2", quantity) for quantity in quantities}


def perceptron():
    net = Builder((40,))
    hidden = net.neuron(net.linear(net.neuron(net.linear(net.input, 32)), 32))
    return off_the_grid(net.graph(net.linear(hidden, 10)))


def relative_error(graph):
    job = job_for(graph, "fixed", batch_for(graph, 64))
    expected = reference(job)
    forced = job.fixed.run(job.examples, expected.spikes)
    assert all((forced.spikes[name] != spikes).mean() < 0.01 for name, spikes in expected.spikes.items())
    return np.abs(graph.read_out(forced.output) - expected.output).mean() / np.abs(expected.output).mean()


@pytest.mark.parametrize("size", [500, 1e9])
def test_one_extreme_neuron_leaves_the_others_their_precision(size):
    graph = perceptron()
    graph["linear"].weight[0] *= size
    graph["linear"].bias[1] = -size
    assert relative_error(graph) < 0.02


def test_a_large_weight_from_a_dead_neuron_is_clipped_with_a_warning():
    graph = perceptron()
    graph["linear#2"].bias[0], graph["linear#3"].weight[:, 0] = -50, 500
    with collecting() as warnings:
        assert relative_error(graph) < 0.02
    assert [text for text in warnings if "layer linear#3" in text and "outlying weights" in text]


def test_a_hot_pixel_does_not_set_the_inputs_scale():
    graph = perceptron()
    batch = np.random.default_rng(0).random((64, 40), np.float32)
    usual = integer_program(graph, batch).scales.input
    batch[0, 0] = 1e5
    assert integer_program(graph, batch).scales.input >= usual / 2


def test_a_refusal_names_the_layer_and_not_the_neuron_that_it_was_merged_into():
    graph = cells.cell_network(lambda net, x: net.neuron(cells.LAYERS["gelu"](net, x)))
    with pytest.raises(Refusal, match=r"elementwise +computes erf"):
        integer_program(graph, batch_for(graph))


@pytest.mark.usefixtures("strict_compiler")
@pytest.mark.parametrize(
    "widths", [Widths(weight=4), Widths(weight=12), Widths(input=8), Widths(state=16)], ids=str
)
def test_other_widths_keep_their_bounds_and_print_the_same_bits(widths, tmp_path):
    graph = off_the_grid(shift_network())
    x = batch_for(graph, 8)
    job = Job(graph=graph, examples=x, fixed=integer_program(graph, x, widths))
    weights = [node.weight for node in job.fixed.program.nodes if hasattr(node, "weight")]
    assert max(np.abs(each).max() for each in weights) == 2 ** (widths.weight - 1) - 1
    found = job.fixed.trace(x, record=True)
    assert all(spikes.any() for spikes in found.spikes.values())
    assert not broken(job)
    if widths.input == 16 and widths.weight <= 8:  # all that the C target asks for
        assert_same(run_in_c(job, tmp_path), found)
