"""Float C against PyTorch and the reference engine."""

from math import ceil

import numpy as np
import pytest
import torch

import snn_deploy
from snn_deploy import ir
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.passes.pipeline import TO_STREAM, run_passes
from snn_exporters.c import host
from tests.exporters import networks
from tests.exporters.c.building import (
    catalogue,
    is_smooth,
    job_for,
    needs,
    reference,
    run_in_c,
    write_sources,
)
from tests.exporters.networks import assert_same
from tests.frontends.pytorch.styles import RandomNetwork
from tests.support import cells
from tests.support.graphs import Builder, batch_for, shift_network
from tests.support.models import events, images
from tests.support.tiers import partly_slow

pytestmark = pytest.mark.usefixtures("strict_compiler")


@pytest.mark.parametrize("name", partly_slow(catalogue(), 4))
def test_each_construct(name, tmp_path):
    job = job_for(catalogue()[name]())
    found, expected = run_in_c(job, tmp_path), reference(job)
    assert any(spikes.any() for spikes in expected.spikes.values())
    if is_smooth(name):
        np.testing.assert_allclose(found.output, expected.output, atol=1e-5)
    else:
        assert_same(found, expected)


@pytest.mark.parametrize("seed", partly_slow(range(10), 3))
def test_random_models_give_pytorchs_spikes(seed, tmp_path):
    model = RandomNetwork(seed)
    x = events(model.steps, 2, 4, 4) if model.temporal else images(2, 4, 4)
    graph = snn_deploy.capture(model, x[:2], 1 if model.steps == 1 else None, temporal=model.temporal)
    found = run_in_c(job_for(graph, batch=x.numpy()), tmp_path)
    with torch.no_grad():
        np.testing.assert_array_equal(found.output, model(x).numpy())
    expected = graph.source.trace(x.numpy())
    assert any(spikes.any() for spikes in expected.spikes.values())
    assert_same(found, expected)


def test_every_function_of_the_table(tmp_path):
    net = Builder((8,), steps=1)
    other = networks.gather(net, [net.input], lambda i: i[::-1])
    results = []
    for name, function in FUNCTIONS.items():
        operands = (("x",), ("x", "z"), ("c", "x", "z"))[function.operands - 1]
        steps = (ir.Instruction("c", "gt", ("x", "z")), ir.Instruction("y", name, operands))
        formula = ir.Formula(arguments=("x", "z"), constants={}, instructions=steps, result="y")
        results.append(net.node(ir.Elementwise, [net.input, other], formula=formula))
    graph = net.graph(networks.gather(net, results, lambda *parts: np.stack(parts)))
    job = job_for(graph, batch=np.float32([[-2.5, -0.5, 0, 0.5, 0.5, 1.5, 2.5, 3]]))
    np.testing.assert_allclose(run_in_c(job, tmp_path).output, reference(job).output, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("compiler", [pytest.param(name, marks=needs(name)) for name in ("gcc", "clang")])
def test_leave_to_reorder_sums_changes_nothing(compiler, tmp_path, monkeypatch):
    """This flag, unlike -ffast-math, does not stop the build."""
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(host, "FLAGS", ("-O2", "-funsafe-math-optimizations"))
    x = np.float32([[-8388609, -3.5, -2.5, -0.75, -0.5, 0.49999997, 0.5, 1.5, 2.5, 2.5000002, 8388607.5]])
    net = Builder(x.shape[1:], steps=1)
    parts = [cells.elementwise(net, [net.input], text) for text in ("round(x)", "x + 4096 - 4096")]
    job = job_for(net.graph(networks.gather(net, parts, lambda *both: np.stack(both))), batch=x)
    np.testing.assert_array_equal(run_in_c(job, tmp_path).output[0], [np.rint(x[0]), x[0] + 4096 - 4096])


@pytest.mark.parametrize("readout", ir.Readout)
def test_readouts_of_a_network_without_state(readout, tmp_path):
    net = Builder((3,))
    job = job_for(net.graph(net.linear(net.linear(net.input, 4), 2), readout=readout))
    assert_same(run_in_c(job, tmp_path), reference(job))


def test_event_counts_are_not_packed_into_bits_whatever_the_data_held(tmp_path):
    net = Builder(events=True)
    graph = net.graph(net.neuron(net.conv(net.shift(net.input), 4))).with_input(levels=(0, 1))
    job = job_for(graph, batch=batch_for(graph) * np.float32([3, -1, 1, 2, 1, 1]))
    assert_same(run_in_c(job, tmp_path), reference(job))


def test_nan_outside_a_layers_own_steps_stays_there(tmp_path):
    net = Builder((3, 2, 2))
    ratio = cells.elementwise(net, [net.shift(net.neuron(net.input, threshold=-1))], "x / x")
    job = job_for(net.graph(net.shift(ratio)))
    assert_same(run_in_c(job, tmp_path), reference(job))


def test_a_graph_that_is_already_lowered(tmp_path):
    job = job_for(run_passes(shift_network(events=True), TO_STREAM))
    assert_same(run_in_c(job, tmp_path), reference(job))


def test_a_late_output_sees_zeros_after_the_last_step(tmp_path):
    net = Builder((9,), events=True)
    late = net.node(ir.Delay, [net.node(ir.Delay, [net.neuron(net.input, threshold=0.5)], steps=1)], steps=2)
    total = net.node(ir.Add, [net.input, late, net.node(ir.Valid, [], (9,))], lag=2)
    job = job_for(net.graph(total, readout=ir.Readout.STEPS))
    assert_same(run_in_c(job, tmp_path), reference(job))


def test_spikes_wait_as_bits_and_buffers_are_shared(tmp_path):
    few, many = (write_sources(job_for(shift_network(shifts=n)), tmp_path) for n in (1, 3))
    lines = [member for member in few.members if member.name == "past_neuron"]
    assert [member.bytes for member in lines] == [2 * 4 * ceil(4 * 6 * 6 / 32)]
    assert many.union[0].bytes < 1.5 * few.union[0].bytes
