"""Cells, stateless layers and heads, in onnxruntime and in OpenVINO."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.targets import Job
from snn_exporters.onnx import OnnxTarget
from tests.exporters.networks import ENDS, MAPS, stack
from tests.support import cells
from tests.support.cells import CELLS, LAYERS, cell_network
from tests.support.graphs import Builder, batch_for, shift_network

BLOCKS = CELLS | LAYERS


def in_onnxruntime(job, path, streaming=False):
    [trace] = OnnxTarget(streaming=streaming).run(job, path, [job.examples], record=True)
    return trace


def in_openvino(job, path, streaming):
    """As the manual says to run it. Gives no spikes."""
    openvino = pytest.importorskip("openvino")
    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    graph, x = job.graph, job.examples
    if not streaming:
        model(x[:1])  # another batch size, which must leave nothing behind
        return ir.Trace(model(x)[0])
    state = [np.zeros((len(x), *port.partial_shape.get_max_shape()[1:]), "f") for port in model.inputs[1:]]
    latency, outputs = sum(isinstance(node, ir.Shift) for node in graph.nodes), []
    for step in range(graph.steps + latency):
        output, *state = model([x[:, step % graph.steps] if graph.temporal else x, *state]).to_tuple()
        outputs.append(output)
    return ir.Trace(graph.read_out(np.stack(outputs[latency:])))


def check(graph, path, streaming=False, run=in_onnxruntime, x=None):
    job = Job(graph=graph, examples=batch_for(graph, 3) if x is None else x)
    written = OnnxTarget(streaming=streaming).write(job, path)
    onnx.checker.check_model(path, full_check=True)
    found, expected = run(job, path, streaming), SequenceEngine(graph).trace(job.examples, record=True)
    np.testing.assert_allclose(found.output, expected.output, rtol=1e-5, atol=1e-6)
    assert run is in_openvino or found.spikes.keys() == expected.spikes.keys()
    for name, spikes in found.spikes.items():
        np.testing.assert_array_equal(spikes, expected.spikes[name], strict=True)
    assert all(0 < np.count_nonzero(spikes) < spikes.size for spikes in expected.spikes.values())
    return written


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize(("streaming", "late"), [(False, False), (False, True), (True, True)])
def test_each_operation(path, name, streaming, late):
    check(cell_network(BLOCKS[name], late=late, events=streaming), path, streaming)


@pytest.mark.parametrize("run", [in_onnxruntime, in_openvino])
@pytest.mark.parametrize("events", [False, True])
def test_behind_many_shifts_no_scan_runs_through_the_whole_latency(path, run, events):
    def block(net, x):
        return net.neuron(net.add(x, net.norm(net.conv(net.shift(x), 4))), threshold=0.5)

    graph = stack(*[block] * 7, ENDS["recurrent"], steps=2, events=events, readout=ir.Readout.SUM)
    check(graph, path, run=run)
    model = onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True)
    lengths = {value.name: value.type.tensor_type.shape.dim for value in model.graph.value_info}
    scans = [lengths[node.output[-1]][0].dim_value for node in model.graph.node if node.op_type == "Scan"]
    assert len(scans) > 2 and 2 <= min(scans) <= max(scans) <= 5


@pytest.mark.parametrize("held_by", ["line", "cell"])
def test_a_state_that_is_just_the_last_input_in_openvino(path, held_by):
    net = Builder(events=True)
    if held_by == "line":
        late = net.node(ir.Delay, [net.input], steps=1)
    else:
        late = cells.cell(net, [net.input], "y = last > 0; last = x", {"last": 0})
    check(net.graph(net.neuron(net.conv(net.add(net.input, late), 4), threshold=0.5)), path, run=in_openvino)


@pytest.mark.parametrize("run", [in_onnxruntime, in_openvino])
def test_each_function(path, run):
    net, results = Builder((24,), steps=1), []
    other = cells.elementwise(net, [net.input], "round(x / 2)")
    for name, function in FUNCTIONS.items():
        operands = {"where": "z > 0, x, z", "sqrt": "abs(x)", "log": "x * x + 1", "div": "z, x + 0.1"}
        operands["pow"] = "x + 0.1, z"
        default = ", ".join("xz"[: function.operands])
        results.append(cells.elementwise(net, [net.input, other], f"{name}({operands.get(name, default)})"))
    results.append(cells.elementwise(net, [net.input, other], "where(min(abs(z), 1), x, 7)"))
    index = np.arange(24 * len(results), dtype=np.int32)
    x = np.arange(-12, 12, dtype=np.float32)[None] / 4
    check(net.graph(net.node(ir.Gather, results, index.shape, index=index)), path, run=run, x=x)


@pytest.mark.parametrize("streaming", [False, True])
def test_nan_outside_a_layers_own_steps_goes_nowhere(path, streaming):
    net = Builder()
    always = net.neuron(net.conv(net.input, 3), threshold=-99)
    always = cells.cell(net, [always], "y = x + n; n = 1 - n", {"n": 0})
    late = net.node(ir.Shift, [always], offsets=(0, 1), weights=np.ones((2, 1, 1, 1), np.float32))
    x = cells.elementwise(net, [late], "sqrt(x - 2) / 2")  # before the first step, x is 1
    graph = net.graph(net.shift(cells.adaptive(net, net.neuron(x, threshold=0.6))))
    job = Job(graph=graph, examples=batch_for(graph, 2))
    OnnxTarget(streaming=streaming).write(job, path)
    expected = SequenceEngine(graph).trace(job.examples).output
    assert expected.any() and np.array_equal(in_onnxruntime(job, path).output, expected)


def test_a_large_mean_does_not_spoil_a_norm(path):
    net = Builder((64,), steps=1)
    graph = net.graph(net.node(ir.Normalise, [net.input], epsilon=1e-5))
    job = Job(graph=graph, examples=batch_for(graph, 3) + 1000)
    OnnxTarget().write(job, path)
    expected = SequenceEngine(graph).trace(job.examples - 1000).output
    np.testing.assert_allclose(in_onnxruntime(job, path).output, expected, atol=1e-4)


def over_steps_and_classes():
    graph = cell_network(cells.adaptive, late=True, readout=ir.Readout.STEPS, output_layout=ir.Layout.MERGED)
    return replace(graph, head=cells.head_of((4, 5), "max"))


@pytest.mark.parametrize(
    "build", [cells.with_maximum_over_time, cells.with_final_softmax, over_steps_and_classes]
)
@pytest.mark.parametrize("streaming", [False, True])
def test_heads(path, build, streaming):
    notes = check(build(), path, streaming).notes
    assert any("The host must take" in note for note in notes) == streaming


def test_state_ports_keep_their_released_names_and_order(path):
    net = Builder()
    graph = net.graph(net.neuron(net.conv(net.shift(net.neuron(net.input)), 3), synapse_decay=0.5))
    assert check(graph, path, streaming=True).details["inputs"] == [
        *("input", "state.neuron.potential", "state.neuron.delay2.line", "state.step"),
        *("state.neuron.delay1.line", "state.neuron#2.current", "state.neuron#2.potential"),
    ]


def everything(net, x):
    return net.neuron(net.add(*(net.neuron(block(net, x), threshold=0.3) for block in BLOCKS.values())), 0, 7)


@pytest.mark.parametrize(
    "build",
    [
        shift_network,
        lambda: shift_network(events=True),
        lambda: cells.with_maximum_over_time(everything, late=True),
        lambda: stack(MAPS["shift"], readout=ir.Readout.LAST),
    ],
)
@pytest.mark.parametrize("streaming", [False, True])
def test_openvino(path, build, streaming):
    check(build(), path, streaming, in_openvino)
