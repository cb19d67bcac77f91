"""A stream past T is the model, or the export says which layer is not."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import Refusal
from snn_deploy.deployment.streaming import checked_stream
from snn_deploy.frontends.pytorch.longer import longer_run
from snn_deploy.integers import integer_program
from snn_deploy.integers.programs.domains import Integers
from snn_deploy.program import Interpreter
from snn_deploy.program.streams import streamed
from snn_deploy.targets import Job
from tests.exporters.c.building import needs

STEPS = 8

READOUTS = {
    "steps": lambda y: torch.stack(y, 1),
    "mean": lambda y: torch.stack(y).mean(0),
    "sum over its length": lambda y: sum(y) / len(y),
    "sum over a stored T": lambda y: sum(y) / STEPS,
    "last": lambda y: y[-1],
    "softmax": lambda y: sum(y).softmax(1),
    "maximum": lambda y: torch.stack(y).amax(0),
    "running total": lambda y: torch.stack(y, 1).cumsum(1),
}


def fire(v):
    return (v > 0.5).float()


class Net(nn.Module):
    """Two layers that share a line of code, each in its own loop. Its numbers are exact in float32."""

    def __init__(self, quirk=None, readout="steps"):
        super().__init__()
        torch.manual_seed(0)
        self.quirk, self.readout = quirk, READOUTS[readout]
        self.taps = nn.Conv1d(5, 12, 3, dilation=6 if quirk == "long tap" else 1)
        self.hidden, self.out = nn.Linear(12, 12), nn.Linear(12, 3)
        for parameter in self.parameters():
            parameter.data = (parameter.data * 16).round() / 8

    def neurons(self, currents, quirk=None):
        v, spikes = 0, []
        for t, current in enumerate(currents):
            if (quirk == "late reset" and t % 37 == 36) or (quirk == "periodic reset" and t % 3 == 0):
                v = v * 0
            gain = {"running mean": 1 / (t + 1), "loud start": 1 + (t < 2)}.get(quirk, 1)
            v = v / 2 + current * gain
            spikes.append(fire(v))
            v = v * (1 - spikes[-1])
        return spikes

    def forward(self, x):
        x = x[:, :STEPS] if self.quirk == "fixed T" else x
        if self.quirk == "fails" and x.shape[1] > STEPS:
            raise ValueError("too long")
        currents = self.taps(nn.functional.pad(x.transpose(1, 2), (2 * self.taps.dilation[0], 0)))
        first = self.neurons(currents.unbind(2))
        return self.readout([self.out(z) for z in self.neurons(map(self.hidden, first), self.quirk)])


def events(samples=8, steps=STEPS):
    return (np.random.default_rng(steps).random((samples, steps, 5)) < 0.4).astype(np.float32)


def captured(model):
    return snn_deploy.capture(model, events(), temporal=True, layout="bt")


def stream_of(model):
    graph = captured(model)
    return checked_stream(graph, Job(graph=graph, examples=events()))


@pytest.mark.parametrize("readout", READOUTS)
def test_a_plain_network_streams_whatever_its_readout(readout):
    stream = stream_of(Net(readout=readout))
    assert stream.endless
    assert stream.checked_steps >= 10 * STEPS


@pytest.mark.parametrize(
    ("quirk", "readout", "layer"),
    [
        ("long tap", "mean", "taps"),
        ("periodic reset", "steps", "hidden"),
        ("running mean", "steps", "Net"),
        # These two readouts hide it, so that only the spikes tell.
        ("late reset", "last", "hidden"),
        ("late reset", "maximum", "hidden"),
    ],
)
def test_what_the_graph_cannot_hold_is_found_and_named(quirk, readout, layer):
    stream = stream_of(Net(quirk, readout))
    assert stream.differs and not stream.endless
    assert layer in stream.words


@pytest.mark.parametrize("quirk", ["fixed T", "fails"])
@pytest.mark.parametrize("readout", ["steps", "mean"])
def test_a_model_that_keeps_its_own_steps_is_no_judge(quirk, readout):
    stream = stream_of(Net(quirk, readout))
    assert stream.endless and not stream.checked_steps


class OfFour(Net):
    def forward(self, x):
        return super().forward(x + torch.zeros(4, 1, 1)).view(4, -1)


def test_a_model_that_takes_only_whole_batches_is_checked_too():
    assert stream_of(OfFour(readout="mean")).checked_steps
    assert stream_of(OfFour("long tap", "mean")).differs


def test_the_spikes_of_each_layer_are_found_again_in_a_longer_run():
    model, [x] = Net(), events(1, 30)
    run = longer_run(captured(model), x, 30)
    long = snn_deploy.capture(model, events(4, 30), temporal=True, layout="bt").source.trace(x[None])
    assert len(run.spikes) == 2
    for name, spikes in long.spikes.items():
        assert spikes[STEPS:].any() and np.array_equal(run.spikes[name], spikes)


@pytest.mark.parametrize("quirk", [None, "loud start"])
def test_one_step_in_onnx_follows_the_model_far_past_its_steps(quirk, tmp_path):
    model, x = Net(quirk), events(2, 200)
    done = snn_deploy.export(captured(model), events(), "onnx", tmp_path / "net.onnx", streaming=True)
    assert done.details["streams"] and not done.warnings
    session = onnxruntime.InferenceSession(done.path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["snn_deploy"])["streams"] is True
    ports = session.get_inputs()[1:]
    state, found = [np.zeros((2, *port.shape[1:]), np.float32) for port in ports], []
    for frame in x.swapaxes(0, 1):
        feed = {port.name: value for port, value in zip(ports, state, strict=True)}
        output, *state = session.run(None, {"input": frame.copy(), **feed})
        found.append(output)
    wanted = model(torch.tensor(x)).detach().numpy()
    assert wanted[:, STEPS:].std(1).all()
    np.testing.assert_allclose(np.stack(found, 1), wanted, atol=1e-5)


def test_onnx_refuses_one_step_of_another_network_but_takes_whole_samples(tmp_path):
    graph, path = captured(Net("long tap")), tmp_path / "net.onnx"
    with pytest.raises(Refusal, match=r"(?s)taps.*leave out"):
        snn_deploy.export(graph, events(), "onnx", path, streaming=True)
    assert not path.exists()
    assert not snn_deploy.export(graph, events(), "onnx", path).warnings


@needs("cc")
def test_c_is_exported_with_a_warning_that_names_the_layer(tmp_path):
    done = snn_deploy.export(captured(Net("long tap")), events(), "c", tmp_path / "net")
    assert done.details["streams"] is False
    assert any("does not stream past 8 steps" in text and "taps" in text for text in done.warnings)


def test_a_total_without_a_leak_has_room_for_a_long_stream_and_its_end_is_told():
    model, x = Net(readout="running total"), events(1, 2000)
    network = integer_program(captured(model), events(32))
    assert 2**15 < network.filling.steps < 2**19
    integers = Integers(network.program, network.record)
    found = Interpreter(streamed(network.program, 2000), integers).run(x).result[0].numpy()
    assert not integers.saturations
    assert np.array_equal(found / network.scales.step_output, model(torch.tensor(x)).detach().numpy())
    assert integer_program(captured(Net()), events(32)).filling is None
