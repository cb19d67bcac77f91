"""The functions of the header, called as firmware calls them."""

import ctypes
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import ir
from snn_deploy.messages.diagnostics import collecting
from snn_exporters.c import cortex_m4
from tests.exporters import networks
from tests.exporters.c.building import STRICT, job_for, needs, off_the_grid, reference, shell, write_sources
from tests.support import cells
from tests.support.graphs import Builder, batch_for, shift_network

pytestmark = needs("gcc")
PAST_STEPS, SATURATED, BAD_EVENTS = 1, 2, 3
TRAPPING = "-fsanitize=undefined -fsanitize-undefined-trap-on-error"  # which needs no library
PRECISIONS = ["float", "fixed"]


class Firmware:
    """It takes and gives values in the model's units."""

    def __init__(self, job, folder):
        self.code, self._fixed = write_sources(job, folder), job.fixed
        shell(
            f"gcc {STRICT} {TRAPPING} -shared -fPIC snn.c -o snn.so",
            folder,
        )
        self.library, self.header = ctypes.CDLL(str(folder / "snn.so")), (folder / "snn.h").read_text()
        self._state = np.full(self.code.state_bytes, 0x7F, np.uint8)
        self.reset()

    def defined(self, name):
        return float(re.search(rf"#define SNN_{name} ([\d.e+-]+)", self.header)[1])

    def reset(self):
        self.library.snn_reset(self._state.ctypes)

    def step(self, frame):
        given = self._fixed.encode(frame) if self._fixed else frame
        return self._step(self.library.snn_step, given.astype(self.code.input_type).ctypes)

    def step_events(self, active, count=None):
        given = np.array(active, self.code.index_type)
        return self._step(self.library.snn_step_events, given.ctypes, len(given) if count is None else count)

    def readout(self):
        output = np.zeros(self.code.output_size, self.code.dtype)
        self.library.snn_readout(self._state.ctypes, output.ctypes)
        return output / (self.defined("OUTPUT_SCALE") if self._fixed else 1)

    def _step(self, function, *given):
        output = np.ones(self.code.step_output_size, self.code.dtype)
        status = function(self._state.ctypes, *given, output.ctypes)
        return status, output / (self.defined("STEP_OUTPUT_SCALE") if self._fixed else 1)


def recurrent(steps=4, **fields):
    net = Builder((6,), steps=steps, events=True)
    return net.graph(net.linear(net.recurrent(net.linear(net.input, 8), decay=1), 3), **fields)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("readout", [ir.Readout.MEAN, ir.Readout.SUM, ir.Readout.LAST])
def test_the_readout_is_that_of_a_network_with_the_steps_so_far(readout, precision, tmp_path):
    firmware = Firmware(job_for(recurrent(readout=readout), precision), tmp_path)
    [frames] = batch_for(recurrent(40), 1)
    for steps, frame in enumerate(frames, 1):
        assert firmware.step(frame)[0] == 0
        if steps in (1, 3, 4, 40):
            [expected] = reference(job_for(recurrent(steps, readout=readout)), frames[None, :steps]).output
            np.testing.assert_allclose(firmware.readout(), expected, atol=1e-3)
    assert expected.std() > 0


@pytest.mark.parametrize("make", [cells.with_maximum_over_time, cells.with_final_softmax])
def test_a_readout_through_a_head_leaves_the_stream_alone(make, tmp_path):
    job = job_for(make())
    firmware = Firmware(job, tmp_path)
    for _ in range(job.graph.steps + firmware.code.program.latency):
        firmware.step(job.examples[0])
        found = firmware.readout()
    np.testing.assert_allclose(found, reference(job).output[0].ravel(), atol=1e-6)


@pytest.mark.parametrize("readout", [ir.Readout.MEAN, ir.Readout.SUM])
def test_a_long_stream_keeps_the_order_of_its_scores(readout, tmp_path):
    net = Builder((16,), steps=4)
    job = job_for(off_the_grid(net.graph(net.linear(net.input, 5), readout=readout)), "fixed")
    firmware, one_step = Firmware(job, tmp_path), reference(job).output[0]
    statuses = {firmware.step(job.examples[0])[0] for _ in range(2000)}
    found = firmware.readout()
    np.testing.assert_allclose(found / np.abs(found).max(), one_step / np.abs(one_step).max(), atol=0.01)
    assert statuses == ({0} if readout is ir.Readout.MEAN else {0, SATURATED})


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_step_past_a_network_that_does_not_stream_fails_and_changes_nothing(precision, tmp_path):
    net = Builder((6,), events=True)
    job = job_for(net.graph(net.linear(cells.per_step(net, net.linear(net.input, 8)), 3)), precision)
    firmware = Firmware(job, tmp_path)
    assert firmware.defined("STREAMS") == 0 and "layer cell differs from step to step" in firmware.header
    assert [firmware.step(frame)[0] for frame in job.examples[0]] == [0] * 4
    for status, output in (firmware.step(job.examples[0, 0]), firmware.step_events([1])):
        assert status == firmware.defined("ERROR_PAST_STEPS") == PAST_STEPS and not output.any()
    np.testing.assert_allclose(firmware.readout(), reference(job).output[0], atol=1e-3)
    firmware.reset()
    assert firmware.step_events([1])[0] == 0


def test_saturation_is_reported_from_the_step_that_leaves_the_model(tmp_path):
    net = Builder((2,), steps=10)
    graph = net.graph(networks.integrator(net, net.input, decay=1, gain=1), readout=ir.Readout.LAST)
    frame = np.float32([1, 0.5])
    firmware = Firmware(job_for(graph, "fixed", frame[None]), tmp_path)
    assert firmware.defined("STREAMS") == 1
    for steps in range(1, 100_000):
        status, output = firmware.step(frame)
        if status or output[0] != steps:
            break
    assert steps > 100 and status == SATURATED


@pytest.mark.parametrize("sign", [1, -1])
def test_an_input_that_was_clipped_is_reported(sign, tmp_path):
    net = Builder((5,))
    job = job_for(net.graph(net.linear(net.neuron(net.linear(net.input, 8)), 3)), "fixed")
    firmware, frame = Firmware(job, tmp_path), job.examples[0].copy()
    for steps_of_input, status in ((32766, 0), (40000, SATURATED), (1, 0)):
        frame[-1] = sign * steps_of_input / firmware.defined("INPUT_SCALE")
        with collecting():
            assert firmware.step(frame)[0] == status


class Votes(nn.Module):
    """Its neurons fire at nearly every step, so a step's output is about all that it can be."""

    def __init__(self, out, head):
        super().__init__()
        self.hidden, self.out, self.head = nn.Linear(4, 3), out, head
        self.hidden.weight.data = torch.tensor([[2.0], [1.0], [0.5]]).repeat(1, 4)

    def forward(self, x):
        v, steps = 0, []
        for frame in x.unbind(1):
            v = 0.5 * v + self.hidden(frame)
            spikes = (v > 1).float()
            v = v * (1 - spikes)
            steps.append(self.out(spikes))
        return self.head(torch.stack(steps).sum(0))


def votes(weighted, head, folder):
    torch.manual_seed(0)
    model, x = Votes(nn.Linear(3, 3) if weighted else nn.Identity(), head), torch.rand(8, 4, 4)
    return model, Firmware(job_for(snn_deploy.capture(model, x, temporal=True), "fixed", x.numpy()), folder)


@pytest.mark.parametrize(("weighted", "head"), [(True, nn.Identity()), (False, nn.LogSoftmax(1))])
def test_a_sum_has_room_for_many_samples(weighted, head, tmp_path):
    (model, firmware), stream = votes(weighted, head, tmp_path), torch.rand(1, 200, 4)
    assert {firmware.step(frame)[0] for frame in stream[0].numpy()} == {0}
    [expected] = model(stream).detach().numpy()
    np.testing.assert_allclose(firmware.readout(), expected, atol=0.02 * abs(expected).max())


def test_what_a_readout_clips_is_reported_by_the_next_step(tmp_path):
    _, firmware = votes(False, torch.exp, tmp_path)
    frame = np.ones(4, np.float32)
    assert {firmware.step(frame)[0] for _ in range(200)} == {0}
    assert firmware.readout().max() < 1e9
    assert [firmware.step(frame)[0] for _ in range(2)] == [SATURATED, 0]


def perceptron(inputs):
    net = Builder(inputs, events=True)
    return off_the_grid(net.graph(net.linear(net.neuron(net.linear(net.flatten(net.input), 20)), 3)))


def pooled_first():
    net = Builder((2, 6, 6), events=True)
    return net.graph(net.linear(net.flatten(net.neuron(net.conv(net.pool(net.input), 4))), 3))


@pytest.mark.parametrize(
    ("graph", "precision", "reads_lists"),
    [
        (perceptron((2, 34, 34)), "fixed", True),
        (perceptron((40,)), "float", True),
        (shift_network(events=True), "fixed", True),
        (pooled_first(), "fixed", False),
    ],
    ids=["wide", "float", "convolution with latency", "pool"],
)
def test_a_list_of_events_is_the_frame_that_counts_them(graph, precision, reads_lists, tmp_path):
    firmware, rng = Firmware(job_for(graph, precision), tmp_path), np.random.default_rng(0)
    assert firmware.code.reads_event_lists == reads_lists
    size = firmware.code.frame_size
    lists = [rng.integers(0, size, count) for count in (30, 0, 600, 1)] + [[]] * firmware.code.program.latency
    frames = [np.bincount(np.int64(each), minlength=size).reshape(graph.input.shape) for each in lists]
    expected = [firmware.step(frame) for frame in frames]
    assert np.ptp([output for _, output in expected], 0).any()
    firmware.reset()
    for active, (status, output) in zip(lists, expected, strict=True):
        for bad in (firmware.step_events([0, size]), firmware.step_events([0], -1)):
            assert bad[0] == BAD_EVENTS and not bad[1].any()
        found = firmware.step_events(active)
        assert found[0] == status == 0
        np.testing.assert_allclose(found[1], output, atol=1e-6)


def test_counts_that_could_overflow_a_wide_layer_are_clipped_and_reported(tmp_path):
    job = job_for(perceptron((2, 34, 34)), "fixed")
    firmware, sample = Firmware(job, tmp_path), job.examples[:1] * 32767
    assert any(weights.limits for weights in firmware.code.weights.values())
    assert {firmware.step(frame)[0] for frame in sample[0]} == {SATURATED}
    with collecting():
        np.testing.assert_allclose(firmware.readout(), job.fixed.trace(sample).output[0], rtol=1e-6)


def test_counts_too_large_to_be_events_get_no_list(tmp_path):
    graph = perceptron((40,))
    write_sources(job_for(graph, "fixed", batch_for(graph) * 1e5), tmp_path)
    assert "snn_step_events" not in (tmp_path / "snn.h").read_text()


def hard_values(scale):
    halves, wide = np.arange(-6, 7) / 2, [32766.5, 32767.4, 32767.5, 32768.4, 32768.6, 1e30, 1e-42]
    drawn = np.random.default_rng(0).normal(0, 1, 200) * np.logspace(-2, 5, 200)
    return np.float32(np.concatenate([halves, wide, np.negative(wide), drawn]) / scale)


@pytest.mark.parametrize("size", [1e-3, 1e7])
def test_to_input_rounds_and_clips_as_the_engine_does(size, tmp_path):
    net = Builder((1,))
    graph = net.graph(net.linear(net.input, 2))
    job = job_for(graph, "fixed", batch_for(graph) * np.float32(size))
    firmware = Firmware(job, tmp_path)
    convert = firmware.library.snn_to_input
    convert.restype, convert.argtypes = ctypes.c_int16, [ctypes.c_float]
    values = hard_values(firmware.defined("INPUT_SCALE"))
    with collecting():
        assert list(map(convert, values)) == job.fixed.encode(values[:, None]).ravel().tolist()
    assert list(map(convert, (np.nan, np.inf, -np.inf))) == [0, 32767, -32768]


def test_inputs_in_mixed_units_have_a_scale_each(tmp_path):
    net, units = Builder((3,)), np.float32([1e-3, 1, 1e4])
    layer = net.linear(net.input, 8)
    layer.weight[:] /= units
    graph = net.graph(net.linear(net.neuron(layer, threshold=0.2), 2))
    job = job_for(graph, "fixed", np.random.default_rng(0).random((64, 3), np.float32) * units)
    firmware = Firmware(job, tmp_path)
    convert = firmware.library.snn_to_input_at
    convert.restype, convert.argtypes = ctypes.c_int16, [ctypes.c_float, ctypes.c_int]
    found = [[convert(value, index) for index, value in enumerate(sample)] for sample in job.examples]
    assert found == job.fixed.encode(job.examples).tolist() and (np.max(found, 0) > 1000).all()
    assert "SNN_INPUT_SCALE" not in firmware.header
    assert [convert(value, 300 + index) for index, value in enumerate(job.examples[0])] == found[0]


@needs(cortex_m4.COMPILER)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_nothing_links_double_arithmetic_and_integers_link_no_float(precision, tmp_path):
    graph = replace(cells.with_final_softmax(), readout=ir.Readout.MEAN)
    write_sources(job_for(graph, precision), tmp_path)
    build = f"{cortex_m4.COMPILER} {STRICT} -Wdouble-promotion -O1 -mcpu=cortex-m0 -ffreestanding -c snn.c"
    needed = shell(f"{build} && {cortex_m4.SYMBOLS} -u snn.o", tmp_path)
    assert not re.search(r"__aeabi_(d|\w+2d)", needed)
    assert bool(re.search(r"__aeabi_(f|\w+2f)", needed)) == (precision == "float")
