"""The design against the integer program that it was printed from."""

import numpy as np
import pytest

from snn_deploy import ir
from snn_exporters.verilog import VerilogTarget, limits
from tests.exporters import networks
from tests.exporters.c.building import catalogue, off_the_grid
from tests.exporters.verilog.simulating import assert_equals_the_program, needs_simulators, written
from tests.support import cells
from tests.support.graphs import Builder, batch_for
from tests.support.tiers import partly_slow

pytestmark = needs_simulators


def small(*blocks, events=False, seed=0, steps=3, **fields):
    net = networks.Balanced((2, 3, 4), steps=steps, events=events, seed=seed)
    x = net.neuron(net.norm(net.conv(net.input, 4)), threshold=0.25)
    for block in blocks:
        x = block(net, x)
    return off_the_grid(net.graph(x, **{"readout": ir.Readout.STEPS} | fields))


def fires(run):
    return any(0 < np.count_nonzero(spikes) < spikes.size for spikes in run.spikes.values())


def is_taken(graph):
    has_its_operations = all(type(node) in VerilogTarget.operations for node in graph.nodes)
    return has_its_operations and not VerilogTarget().blockers(graph)


BLOCKS = networks.MAPS | networks.CONSTRUCTIONS | networks.FORMULAS
BLOCKS |= {name: block for name, (block, _) in networks.BEYOND_NIR.items()}
ENDS = networks.ENDS | networks.OTHER_ENDS
NETWORKS = {name: lambda block=block: small(block) for name, block in (BLOCKS | ENDS).items()}
NETWORKS |= {name: make for name, make in catalogue().items() if name.startswith(("cell", "head max"))}
TAKEN = [name for name, make in NETWORKS.items() if is_taken(make())]


@pytest.mark.parametrize("name", partly_slow(TAKEN, 9))
def test_each_construct(name, tmp_path):
    graph = off_the_grid(NETWORKS[name]())
    job, design = written(graph, tmp_path, lanes=3)
    assert fires(assert_equals_the_program(job, design, tmp_path, batch_for(graph, 1, seed=1)))


@pytest.mark.parametrize("seed", partly_slow(range(24), 6))
def test_drawn_networks_lanes_and_stalls(seed, tmp_path):
    rng = np.random.default_rng(seed)
    blocks = [BLOCKS[name] for name in rng.choice([*sorted(BLOCKS.keys() & TAKEN), *["shift"] * 20], 2)]
    end = ENDS[rng.choice(["pooled", "recurrent", "joined", "flat shift", "tokens", "unflattened"])]
    readout = rng.choice(list(ir.Readout))
    steps, events = int(rng.integers(1, 5)), bool(rng.integers(2))
    graph = small(*blocks, end, events=events, seed=seed, steps=steps, readout=ir.Readout(readout))
    job, design = written(
        graph, tmp_path, lanes=int(rng.choice([1, 2, 5, 8, 64])), bits=int(rng.integers(2, 9))
    )
    assert fires(assert_equals_the_program(job, design, tmp_path, stalls=int(rng.integers(2**31))))


def test_every_function_that_is_not_refused_has_a_circuit(tmp_path):
    unary = " + ".join(f"{name}(x)" for name in ("abs", "floor", "ceil", "trunc", "round", "sign"))
    others = "min(x, 1) * max(-x, 0) + where(x > 0, x / 3, x >= -1) - (round(x) == 1)"
    net = Builder((9,), steps=1)
    cell = cells.cell(net, [net.input], f"y = {unary} + {others} + v; v = x", {"v": 0})
    assert {each.function for each in cell.formula.instructions} >= limits.PIECEWISE_LINEAR
    x = np.float32([[-2.5, -1.5, -1, -0.25, 0, 0.25, 0.5, 1, 2.75]])
    job, design = written(net.graph(cell), tmp_path, x)
    assert np.unique(assert_equals_the_program(job, design, tmp_path).results).size > 5


def wide(net, x):
    """More channels than a word holds, and a last word that is not full."""
    x = net.neuron(net.conv(x, 70, kernel=1, padding=0), threshold=0.25)
    x = net.neuron(
        net.conv(networks.gather(net, [x], lambda i: i[29:69, :2, :2]), 40, groups=40), threshold=0.25
    )
    return net.linear(net.flatten(net.shift(x)), 3)


def test_words_of_spikes_are_sliced_grouped_and_flattened(tmp_path):
    job, design = written(small(wide, steps=2), tmp_path)
    assert fires(assert_equals_the_program(job, design, tmp_path, job.examples[:1]))


def recurrent_on_events():
    net = Builder((6,), steps=5, events=True)
    return off_the_grid(net.graph(net.linear(net.recurrent(net.linear(net.input, 11)), 3)))


def test_counts_of_events_repeat_their_row_and_need_no_multiplier(tmp_path):
    graph = recurrent_on_events()
    counts = np.random.default_rng(0).integers(-4, 9, (3, 5, 6)).astype(np.float32)
    job, design = written(graph, tmp_path, counts, lanes=4)
    run = assert_equals_the_program(job, design, tmp_path)
    assert fires(run)
    assert not any(layer.scan.multiplies for layer in design.plan.layers if layer.scan)
    [(name, spikes)] = run.spikes.items()
    place = 1 + [layer.node.name for layer in design.plan.layers].index(name)
    assert run.rows_added[place] * 3 == pytest.approx(
        (np.abs(counts).sum() + spikes[:-1].sum()) * 3
    )  # passes


def test_the_extremes_of_an_analog_input_overflow_nothing(tmp_path):
    graph = small(BLOCKS["growing"], lambda net, x: cells.graded(net, net.conv(x, 2)))
    job, design = written(graph, tmp_path)
    signs = np.random.default_rng(0).choice([-1, 1], job.examples.shape)
    signs[0] = -1
    assert fires(assert_equals_the_program(job, design, tmp_path, 1e9 * signs))


def test_only_a_sample_that_saturates_is_marked(tmp_path):
    job, design = written(recurrent_on_events(), tmp_path, lanes=11)
    batch = job.examples[[0, 0, 1]]
    batch[1, 2, 0] = 3000
    assert assert_equals_the_program(job, design, tmp_path, batch).saturated.tolist() == [False, True, False]


@pytest.mark.parametrize("static", [False, True])
def test_a_sample_with_a_clipped_input_is_marked(static, tmp_path):
    net = Builder((3,), steps=2)
    graph = net.graph(net.neuron(net.linear(net.input, 4))).with_input(static=static)
    job, design = written(graph, tmp_path)
    network, batch = job.fixed, job.examples[[0] * 5].copy()
    values = batch.reshape(5, -1)
    values[0, 0], values[2, -1], values[4, 0] = np.array([-40000, 40000, 32766]) / network.scales.input
    assert not network.saturations(batch)
    run = assert_equals_the_program(job, design, tmp_path, batch)
    assert run.saturated.tolist() == [True, False, True, False, False]


def test_a_shift_is_a_line_of_one_bit_a_neuron_and_small_memories_share_blocks(tmp_path):
    _, design = written(
        small(BLOCKS["shift"], BLOCKS["lif"], ENDS["pooled"], readout=ir.Readout.MEAN), tmp_path
    )
    memories = {(each.layer, each.name): each for layer in design.layers for each in layer.memories}
    assert memories["neuron", "frame"].bits == 3 * (4 * 3 * 4)  # the step before, this one, and the next
    assert len(design.banks) < len(memories) / 2
