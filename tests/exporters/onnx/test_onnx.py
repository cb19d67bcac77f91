import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_exporters.onnx import OnnxTarget
from tests.exporters import networks
from tests.exporters.networks import BEYOND_NIR, ENDS, MAPS, assert_fires, assert_same, exported, stack
from tests.support.graphs import Builder, batch_for, shift_network

TARGET = OnnxTarget()
FIXTURES = Path(__file__).parents[2] / "fixtures"
BLOCKS = MAPS | ENDS | networks.CONSTRUCTIONS | networks.OTHER_ENDS | networks.FORMULAS
BLOCKS |= {name: block for name, (block, _) in BEYOND_NIR.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def check(graph, path, streaming):
    assert TARGET.blockers(graph) == []
    job, expected = exported(OnnxTarget(streaming=streaming), graph, path)
    onnx.checker.check_model(path, full_check=True)
    [found] = TARGET.run(job, path, [job.examples], record=True)
    assert_same(found, expected)
    return expected


def bare(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"input": np.ascontiguousarray(x)})[0]


def bare_stream(path, x):
    """Ports pair up by position. A static sample is held, then the input is zero."""
    session = onnxruntime.InferenceSession(path)
    facts = json.loads(session.get_modelmeta().custom_metadata_map["snn_deploy"])
    ports = session.get_inputs()[1:]
    state, outputs = [np.zeros((len(x), *port.shape[1:]), np.float32) for port in ports], []
    for step in range(facts["steps"] + facts["latency"]):
        feed = {port.name: value for port, value in zip(ports, state, strict=True)}
        output, *state = session.run(None, {"input": x * (step < facts["steps"]), **feed})
        outputs.append(output)
    return np.mean(outputs[facts["latency"] :], axis=0)


@pytest.mark.parametrize(
    ("steps", "shifts", "inclusive"), [(1, 2, True), (2, 4, False), (4, 2, True), (16, 1, False)]
)
@pytest.mark.parametrize("streaming", [False, True])
def test_shifts_in_bare_onnxruntime_at_any_batch_size(path, steps, shifts, inclusive, streaming):
    graph = shift_network(steps, shifts, inclusive)
    assert_fires(check(graph, path, streaming))
    for samples in (1, 7):
        x = batch_for(graph, samples, seed=1)
        found = (bare_stream if streaming else bare)(path, x)
        np.testing.assert_array_equal(found, SequenceEngine(graph).trace(x).output)


@pytest.mark.parametrize("name", BLOCKS)
def test_each_construct_running_late(path, name):
    assert_fires(check(stack(MAPS["shift"], BLOCKS[name]), path, streaming=False))


@pytest.mark.parametrize("seed", range(10))
def test_random_networks(path, seed):
    check(networks.random_network(seed), path, streaming=seed % 2 == 0)


LAID_OUT = {
    ir.Layout.BATCH_TIME: lambda x: x,
    ir.Layout.TIME_BATCH: lambda x: x.swapaxes(0, 1),
    ir.Layout.MERGED: lambda x: np.concatenate(x.swapaxes(0, 1)),
    ir.Layout.BATCH_MERGED: np.concatenate,
    ir.Layout.TIME_LAST: lambda x: np.moveaxis(x, 1, -1),
}


@pytest.mark.parametrize("layout", LAID_OUT)
@pytest.mark.parametrize("events", [False, True])
def test_the_file_has_the_layouts_of_the_model(path, layout, events):
    blocks = MAPS["shift"], ENDS["pooled"]
    graph = stack(*blocks, events=events, layout=layout, output_layout=layout)
    check(graph, path, streaming=False)
    x = batch_for(graph, 3)
    steps = SequenceEngine(stack(*blocks, events=events)).trace(x).output
    x = x if events else np.stack([x] * graph.steps, axis=1)
    np.testing.assert_array_equal(bare(path, LAID_OUT[layout](x)), LAID_OUT[layout](steps))


@pytest.mark.parametrize("readout", ir.Readout)
@pytest.mark.parametrize("events", [False, True])
def test_readouts_of_a_single_step_model(path, readout, events):
    graph = stack(MAPS["shift"], events=events, readout=readout, layout=ir.Layout.STEP)
    check(graph, path, streaming=False)


def test_a_network_without_state(path):
    net = Builder()
    check(net.graph(net.conv(net.input, 2)), path, streaming=False)


def test_size_does_not_depend_on_the_steps(path):
    def size(steps):
        exported(TARGET, shift_network(steps), path, samples=1)
        return path.stat().st_size

    assert size(300) - size(4) < 8


def test_layer_names_stay_text(path):
    net = Builder()
    x = net.input
    for name in ["a/b", "output", "step", '=x"<b>', "слой"]:
        x = net.neuron(net.conv(net.shift(x), 3), name=name, threshold=0.25)
    check(net.graph(x), path, streaming=True)


@pytest.mark.parametrize(("name", "run"), [("export_v1.onnx", bare), ("streaming_v1.onnx", bare_stream)])
def test_the_stored_version_1_files_open(name, run):
    graph = shift_network(shifts=1)
    job = networks.Job(graph=graph, examples=batch_for(graph))
    expected = SequenceEngine(graph).trace(job.examples, record=True)
    assert_same(next(TARGET.run(job, FIXTURES / name, [job.examples], record=True)), expected)
    np.testing.assert_array_equal(run(FIXTURES / name, job.examples), expected.output)


def test_no_convolution_feeds_the_scan_directly(path):
    """onnxruntime before 1.23 aborts on such a file."""
    exported(TARGET, shift_network(shifts=1), path)
    outer = onnx.load(path).graph.node
    [body] = (onnx.helper.get_node_attr_value(node, "body") for node in outer if node.op_type == "Scan")
    stems = {node.output[0] for node in outer if node.op_type == "Conv"}
    assert stems and stems.isdisjoint(name for node in body.node for name in node.input)
