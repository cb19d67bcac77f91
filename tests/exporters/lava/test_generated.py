"""Processes generated from formulas, in real Lava and in the float circuit, against the reference engine."""

import ast
import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import snn_deploy
from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.engine.verify import find_mismatch
from snn_deploy.passes.lower_shifts import lower_shifts
from snn_deploy.targets import Job
from snn_exporters.lava import LavaTarget
from snn_exporters.lava.processes import EXPRESSIONS, MODULE
from snn_exporters.loihi.float_engine import FloatCircuit
from snn_exporters.loihi.lowering import to_circuit
from tests.exporters.lava.running import assert_lava_agrees
from tests.support import cells
from tests.support.graphs import Builder, batch_for, shift_network
from tests.support.tiers import slow_except

BLOCKS = cells.CELLS | {
    name: block for name, block in cells.LAYERS.items() if "softmax" not in name and name != "normalise"
}


def shifted_graded(net, x):
    return net.shift(cells.graded(net, x))


def graded_loop_behind_a_delay(net, x):
    back = net.conv(net.node(ir.Delay, ["loop"], x.shape, steps=2), x.shape[0], kernel=1, padding=0)
    return cells.ternary(net, net.add(x, back), "loop")


def graded_shortcut(net, x):
    """The early spikes wait in a relay before their convolution."""
    early = cells.integer(net, x)
    late = net.neuron(net.conv(net.neuron(net.conv(early, 4)), 4))
    return net.conv(net.add(early, late), 4)


def pooled_graded(net, x):
    window = {"kernel": (3, 3), "stride": (1, 1), "padding": ((1, 1), (1, 1))}
    negative = cells.elementwise(net, [cells.graded(net, x)], "x - 2")
    return cells.elementwise(net, [net.node(ir.MaxPool, [negative], **window)], "x + 2")


def gate_in_a_loop(net, x):
    """Three per-element layers, and one step of delay."""
    back = net.linear(net.node(ir.Delay, ["loop"], x.shape, steps=1), x.shape[-1])
    memory = net.neuron(net.add(x, back), threshold=0.5)
    gated = net.node(ir.Product, [net.norm(memory), x])
    return cells.adaptive(net, net.add(gated, back), "loop")


def dendrites(net, x):
    """Two leaky branches for each neuron, which both read the layer's last spikes."""
    back = net.node(ir.Delay, ["loop"], x.shape, steps=1)
    branches = net.node(ir.Reshape, [net.linear(net.add(x, back), 2 * x.shape[-1])], (*x.shape, 2))
    decay = ir.per_element(np.array([0.5, 0.25]), branches.shape)
    branches = net.node(ir.Integrator, [branches], decay=decay, gain=1 - decay)
    total = net.node(ir.Reduce, [branches], (*x.shape, 1), reduction=ir.Reduction.SUM)
    return net.neuron(net.node(ir.Reshape, [total], x.shape), name="loop")


def loop_of_convolutions(net, x):
    """Stock neurons all through, one of them a max pool's, and a shortcut."""
    first = net.neuron(net.add(x, net.conv(net.node(ir.Delay, ["loop"], x.shape, steps=1), 4)))
    second = net.neuron(net.conv(first, 4), reset=ir.Reset.SUBTRACT, reset_value=1)
    third = net.neuron(net.add(net.conv(second, 4), first), threshold=3)
    window = {"kernel": (2, 2), "stride": (1, 1), "padding": ((1, 0), (1, 0))}
    return net.node(ir.MaxPool, [third], name="loop", **window)


def loop_scaled_by_step(net, x):
    back = net.linear(net.node(ir.Delay, ["loop"], x.shape, steps=1), x.shape[-1])
    scale = net.eighths(net.steps, 1, 1, 1, low=4, high=12)
    return net.neuron(net.node(ir.Affine, [net.add(x, back)], scale=scale, offset=0 * scale), name="loop")


def loop_without_a_neuron(net, x):
    back = net.linear(net.node(ir.Delay, ["loop"], x.shape, steps=1), x.shape[-1])
    return net.neuron(net.node(ir.Add, [x, back], name="loop"))


def integrator_and_subtracting_synapse(net, x):
    half = ir.per_element(0.5, x.shape)
    x = net.node(ir.Integrator, [cells.adaptive(net, x)], decay=half, gain=2 * half)
    return net.neuron(x, reset=ir.Reset.SUBTRACT, reset_value=1, synapse_decay=0.5)


WIRINGS = (shifted_graded, graded_loop_behind_a_delay, graded_shortcut, pooled_graded, gate_in_a_loop)
WIRINGS += (
    dendrites,
    loop_of_convolutions,
    loop_scaled_by_step,
    loop_without_a_neuron,
    integrator_and_subtracting_synapse,
)
BLOCKS |= {block.__name__: block for block in WIRINGS}


@pytest.mark.parametrize(
    ("name", "form"), [*product(BLOCKS, ["plain", "late"]), *product(cells.CELLS, ["lowered"])]
)
def test_the_circuit_is_the_graph(name, form):
    graph = cells.cell_network(BLOCKS[name], late=form != "plain", events=form == "late")
    graph = lower_shifts(graph) if form == "lowered" else graph
    batch, engine = batch_for(graph), SequenceEngine(graph)
    found = FloatCircuit(graph, to_circuit(graph, generate=True)).trace(batch)
    assert found.spikes.keys() == {node.name for node in graph.spiking}
    assert all(spikes.any() and not spikes.all() for spikes in found.spikes.values())
    if name in cells.ROUNDED:
        assert find_mismatch(engine, batch, found) is None
    else:
        expected = engine.trace(batch, record=True)
        np.testing.assert_equal(dict(found.spikes), dict(expected.spikes))
        np.testing.assert_array_equal(found.output, expected.output)


@pytest.mark.parametrize(
    "name", slow_except(sorted(BLOCKS.keys() - cells.ROUNDED), "shifted_graded", "dendrites")
)
def test_lava_gives_every_spike_of_samples_back_to_back(name, tmp_path):
    graph = cells.cell_network(BLOCKS[name], events=True)
    batch = batch_for(graph, 4)
    assert assert_lava_agrees(graph, [batch[:3], batch[3:]], tmp_path, stock=name == "graded") > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", ["started", "per_step", "shifted_graded"])
def test_cells_that_start_late(name, tmp_path):
    graph = lower_shifts(cells.cell_network(BLOCKS[name], late=True))
    assert assert_lava_agrees(graph, [batch_for(graph, 3)], tmp_path) > 0.05


@pytest.mark.slow
def test_graded_spikes_wait_longer_than_a_synapse_can(tmp_path):
    net = Builder((3,), steps=70, events=True)
    x = cells.integer(net, net.linear(net.input, 5))
    graph = net.graph(cells.integer(net, net.add(x, net.node(ir.Delay, [x], steps=66))))
    assert assert_lava_agrees(graph, [batch_for(graph, 2)], tmp_path) > 0.05


def test_each_function_is_torchs(tmp_path):
    assert EXPRESSIONS.keys() == ir.FUNCTIONS.keys()
    net = Builder((16,), events=True)
    x, z = (net.linear(net.input, 16) for _ in range(2))
    operands = {"pow": "abs(x) + 1, z", "log": "abs(x) + 1", "sqrt": "abs(x)", "div": "x, abs(z) + 1"}
    operands["where"] = "x > 0, z, sqrt(0 - x)"  # NaN where not taken
    lines = ["y = 0"] + [
        f"y = where(pick == {index}, {name}({operands.get(name) or ', '.join('xz'[: each.operands])}), y)"
        for index, (name, each) in enumerate(ir.FUNCTIONS.items())
    ]
    shape = (len(ir.FUNCTIONS), 16)
    inputs = [cells.spread(net, each, shape) for each in (x, z)]
    output = cells.cell(net, inputs, "; ".join(lines), {}, pick=np.arange(shape[0])[:, None])
    graph = net.graph(output, readout=ir.Readout.STEPS)
    batch = batch_for(graph)
    job = Job(graph=graph, examples=batch)
    LavaTarget().write(job, tmp_path)
    [found] = LavaTarget().run(job, tmp_path, [batch], False)
    assert (found.output.std(axis=(0, 1, 3)) > 0).all()
    np.testing.assert_allclose(found.output, SequenceEngine(graph).trace(batch).output, rtol=1e-6, atol=1e-7)


def test_names_stay_text(tmp_path):
    text = '\'"""\nraise SystemExit\r# {0} \\ é\u2028'
    net = Builder((4,), events=True)
    formula = ir.Formula(
        arguments=("self",),
        constants={"np": np.full((1, 1), 0.5, np.float32)},
        instructions=(ir.Instruction("x", "add", (text, "self")), ir.Instruction("c", "gt", ("x", "np"))),
        result="c",
    )
    states = {"initial": {text: np.zeros(1, np.float32)}, "updates": {text: "x"}}
    graph = net.graph(net.node(ir.Cell, [net.linear(net.input, 4)], name=text, formula=formula, **states))
    assert assert_lava_agrees(graph, [batch_for(graph, 2)], tmp_path) > 0.05
    tree = ast.parse((tmp_path / MODULE).read_text("ascii"))
    assert text in {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    assert "SystemExit" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def test_only_what_lava_lacks_is_generated(tmp_path):
    def written(graph, folder):
        LavaTarget().write(Job(graph=graph, examples=batch_for(graph)), folder)
        neurons = json.loads((folder / "manifest.json").read_text())["neurons"].values()
        return {each["path"]: each["generated"]["class"] for each in neurons if "generated" in each}

    assert not written(shift_network(), tmp_path / "stock")
    assert not (tmp_path / "stock" / MODULE).exists()
    twice = cells.cell_network(
        lambda net, x: cells.adaptive(net, net.conv(cells.adaptive(net, x, "a"), 4), "b")
    )
    assert written(twice, tmp_path / "mixed") == {"a": "Neurons0", "b": "Neurons0"}


def test_the_chip_would_need_microcode():
    graph = cells.cell_network(lambda net, x: cells.adaptive(net, x, "alif"))
    result = snn_deploy.check(graph)
    assert not result.blockers["lava"]
    [caveat] = result.caveats["lava"]
    assert "alif" in caveat and "microcode" in caveat
    assert "microcode" in result._repr_html_()
    for target in ("loihi2", "netx"):
        [blocker] = result.blockers[target]
        assert blocker.path == "alif" and "microcode" in blocker.reason
    for backend in ("reference", "lava"):
        with pytest.raises(snn_deploy.Refusal, match=r"alif.*microcode"):
            snn_deploy.simulate(graph, batch_for(graph), backend, precision="fixed")
    assert not snn_deploy.check(shift_network()).caveats["lava"]


@pytest.mark.parametrize(("precision", "moved"), slow_except([("float", False), ("fixed", True)]))
def test_a_pool_of_currents_is_moved_only_in_fixed_point(precision, moved):
    net = Builder()
    graph = net.graph(net.neuron(net.pool(net.conv(net.input, 4), kind=ir.MaxPool)))
    options = {"precision": precision, "approximate": True, "max_loss": 100}
    result = snn_deploy.simulate(graph, batch_for(graph), "lava", **options)
    assert 0.05 < result.output.mean() < 0.95
    assert (bool(result.approximation), bool(result.notes)) == (moved, not moved)


def test_synapses_take_no_time_only_in_a_loop_that_has_none():
    assert len(snn_deploy.check(cells.cell_network(cells.recurrent), "lava").caveats["lava"]) == 1
    result = snn_deploy.check(cells.cell_network(loop_of_convolutions))
    [caveat] = result.caveats["lava"]
    assert "take no time" in caveat and result.blockers["loihi2"]


def test_a_function_without_a_rule_is_refused_by_name(monkeypatch):
    monkeypatch.delitem(EXPRESSIONS, "sigmoid")
    [blocker] = snn_deploy.check(cells.cell_network(cells.gated), "lava").blockers["lava"]
    assert "sigmoid" in blocker.reason


def test_a_fault_in_a_generated_process_is_pinned_on_its_layer(monkeypatch):
    monkeypatch.setitem(EXPRESSIONS, "div", "{0} * {1}")
    graph = cells.cell_network(lambda net, x: cells.adaptive(net, x, "alif"))
    with pytest.raises(snn_deploy.VerificationError, match="alif"):
        snn_deploy.simulate(graph, batch_for(graph, 2), "lava")


def test_a_subtracting_neuron_with_a_slow_synapse_needs_no_copies_of_its_weights():
    net = Builder((4,), steps=600, events=True)
    settings = {"reset": ir.Reset.SUBTRACT, "reset_value": 1, "synapse_decay": 0.99, "gain": 0.1}
    graph = net.graph(net.neuron(net.linear(net.input, 4), **settings))
    blockers = snn_deploy.check(graph).blockers
    assert blockers["loihi2"] and not blockers["lava"]
    [population] = to_circuit(graph, generate=True).populations
    assert [part.weights.size for part in population.projections] <= [16]
    assert not to_circuit(replace(graph, steps=8), generate=True).populations[0].cell
