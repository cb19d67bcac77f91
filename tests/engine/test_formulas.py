"""Cells, per-element functions and the other operations, on the kernels."""

import numpy as np
import pytest
import torch

from snn_deploy import ir
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.engine.kernels import native, whole_loop
from snn_deploy.engine.kernels.census import compiled_census, torch_census
from snn_deploy.engine.kernels.engine import KernelEngine
from snn_deploy.engine.kernels.extremes import extremes_of
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.engine.verify import find_mismatch
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.passes.lower_shifts import lower_shifts
from tests.exporters.networks import ENDS, MAPS, stack
from tests.support import cells
from tests.support.cells import CELLS, LAYERS, ROUNDED, cell_network
from tests.support.graphs import Builder, batch_for

BLOCKS = CELLS | LAYERS


def assert_equals_the_reference(graph, exact=True, samples=3):
    x = batch_for(graph, samples)
    found = fastest_engine(graph).trace(x, record=True)
    assert all(0 < np.count_nonzero(spikes) < spikes.size for spikes in found.spikes.values())
    assert find_mismatch(SequenceEngine(graph), x, found) is None
    if exact:
        expected = SequenceEngine(graph).trace(x, record=True)
        np.testing.assert_equal((found.output, found.spikes), (expected.output, expected.spikes))


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("late", [False, True])
def test_each_operation(name, late):
    graph = lower_shifts(cell_network(BLOCKS[name], late=late, events=late))
    assert_equals_the_reference(graph, name not in ROUNDED)


@pytest.mark.parametrize("name", ["refractory", "started", "per_step", "two_inputs", "integer"])
def test_cells_in_a_late_loop_and_on_a_static_input(name):
    def block(net, x):
        return cells.recurrent(net, x, CELLS[name])

    assert_equals_the_reference(lower_shifts(cell_network(block, late=True)))
    net = Builder((3, 41, 37), steps=5)  # several runs of elements, and a rest
    assert_equals_the_reference(net.graph(CELLS[name](net, net.input), readout=ir.Readout.STEPS), samples=7)


def tangled_loop(events):
    """Two layers of tokens in one loop, with every kind of node that its kernel takes, and odd sizes."""
    net = Builder((2, 67), steps=7, events=events)
    first, second = (net.node(ir.Delay, [name], (2, 131), steps=n) for name, n in (("a", 1), ("b", 2)))
    index = np.hstack([np.arange(134).reshape(2, 67), 134 + np.arange(262).reshape(2, 131), [[-1], [5]]])
    joined = net.node(ir.Gather, [net.input, first], index.shape, index=index.astype(np.int32))
    window = net.node(ir.Window, [second], start=3, stop=6)
    per_step = net.node(ir.Affine, [window], scale=net.eighths(7, 1, 131), offset=net.eighths(1, 2, 1))
    a = cells.adaptive(net, net.add(net.linear(joined, 131), per_step), name="a")
    flat = net.node(ir.Reshape, [net.node(ir.Product, [net.linear(a, 131), first])], (262,))
    mixed = net.node(ir.Gather, [flat, a], (2, 131), index=np.arange(0, 524, 2, np.int32).reshape(2, 131))
    return net.graph(net.neuron(mixed, name="b", threshold=0.5), readout=ir.Readout.STEPS)


@pytest.mark.parametrize("events", [False, True])
@pytest.mark.parametrize("one_kernel", [False, True])
def test_a_loop_in_one_kernel_or_in_many_calls(monkeypatch, events, one_kernel):
    graph = tangled_loop(events)
    assert whole_loop.fits_one_kernel(graph, graph.stages[-1]) and len(graph.stages) == 2
    if not one_kernel:
        monkeypatch.setattr(whole_loop, "MOST_WEIGHTS", 0)
    assert_equals_the_reference(graph, samples=5)
    engine, x = KernelEngine(graph), batch_for(graph, 5)
    expected = SequenceEngine(graph).trace(x, record=True)
    np.testing.assert_array_equal(engine.trace(x).output, expected.output)
    assert engine.spike_counts.keys() == ({"a", "b"} if one_kernel else set())
    for name, counts in engine.spike_counts.items():
        np.testing.assert_array_equal(counts.by_frame, expected.spikes[name].sum((2, 3)))
        np.testing.assert_array_equal(counts.by_neuron, expected.spikes[name].sum((0, 1)).T.ravel())


@pytest.mark.parametrize("size", [1, 16, 53])
def test_the_extremes_of_each_sample(size):
    x = np.random.default_rng(0).integers(-9, 9, (4, size)).astype(np.float32)
    x[1, -1], x[2, 0] = 20.25, -30.5
    expected = x.min(1), x.max(1), abs(x).sum(1), [0, 0.25, 0.5, 0]
    np.testing.assert_array_equal(extremes_of(x), expected)


@pytest.mark.parametrize("name", [*MAPS, *ENDS])
def test_each_construct_of_the_lif_family(name):
    graph = stack(MAPS["shift"], (MAPS | ENDS)[name], events=True)
    assert_equals_the_reference(graph, exact=False)
    assert_equals_the_reference(lower_shifts(graph), exact=False)


def test_heads():
    assert_equals_the_reference(cells.with_maximum_over_time())
    assert_equals_the_reference(cells.with_final_softmax())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_against_torch(name):
    rng = np.random.default_rng(0)
    special = [0, -0.0, 0.5, 1.5, 2.5, -2.5, 2, 1e-30, 88.5, 89, -87, -110, 3e38, np.inf, -np.inf, np.nan]
    values = np.float32(
        [*special, *rng.standard_normal(500) * 10.0 ** rng.integers(-6, 2, 500), *special[3:]]
    )
    net = Builder(values.shape, steps=1)
    other = net.node(ir.Gather, [net.input], index=np.roll(np.arange(len(values)), 1))
    operands = ", ".join(["x > z", "x", "z"] if name == "where" else "xz"[: FUNCTIONS[name].operands])
    graph = net.graph(cells.elementwise(net, [net.input, other], f"{name}({operands})"))
    found, expected = (engine(graph).trace(values[None]).output for engine in (KernelEngine, SequenceEngine))
    rounded = name in ("pow", "sqrt", "exp", "log", "sigmoid", "tanh", "erf", "sin", "cos", "atan")
    np.testing.assert_allclose(found, expected, rtol=4e-7 if rounded else 0, atol=1e-37 if rounded else 0)


def test_no_name_reaches_the_code(monkeypatch):
    written, module, name = [], native._module, 'x"\n; ret void'
    monkeypatch.setattr(native, "_module", lambda *given: written.append(module(*given)) or written[-1])
    native._compiled.cache_clear()
    net, square = Builder((4,)), ir.Instruction(name * 2, "mul", (name, name))
    formula = ir.Formula(arguments=(name,), constants={}, instructions=(square,), result=name * 2)
    graph = net.graph(net.node(ir.Elementwise, [net.input], name=name, formula=formula))
    assert np.array_equal(KernelEngine(graph).trace(x := batch_for(graph)).output, x * x)
    assert written and not any("; ret" in str(each) for each in written)


@pytest.mark.parametrize("openmp", [True, False])
def test_a_samples_result_depends_on_neither_batch_nor_threads(monkeypatch, openmp):
    monkeypatch.setattr(native, "WORK_FOR_A_THREAD", 1)
    if not openmp:
        monkeypatch.setattr(native, "_torch_openmp", lambda: None)
    net = Builder((3, 7, 21))
    x = cells.elementwise(net, [net.conv(net.input, 5)], "tanh(x * 0.37)")
    graph = net.graph(net.add(*(BLOCKS[name](net, x) for name in [*sorted(ROUNDED), "sum", "recurrent"])))
    engine, batch, threads = KernelEngine(graph), batch_for(graph, 19), torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        together = engine.trace(batch).output
        torch.set_num_threads(1)
        assert np.array_equal(together[-3:], [engine.trace(one[None]).output[0] for one in batch[-3:]])
    finally:
        torch.set_num_threads(threads)


def test_the_census_equals_torchs():
    rng = np.random.default_rng(0)
    x = torch.tensor(rng.choice([0, 0, 1, -1, 3, 0.5, -7e7], (2, 3, 37)), dtype=torch.float32)
    fan_out = torch.tensor(rng.integers(0, 2**20, 37), dtype=torch.int32)
    assert np.array_equal(compiled_census(x, fan_out), torch_census(x, fan_out))
