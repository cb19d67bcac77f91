"""An export is put in place only if it is the model."""

from dataclasses import replace

import numpy as np
import pytest
from torch import nn

import snn_deploy
from snn_deploy import ir
from snn_deploy.data import open_samples
from snn_exporters.onnx import OnnxTarget
from tests.api.plug_ins import install
from tests.frontends.pytorch.test_neurons import Written, at_once
from tests.support.models import Classifier, exact, images, shift_classifier

SECOND = "layers.1.body.1"


def faulty(monkeypatch, damage):
    """The real ONNX target, given a graph with a fault, as a bug in an exporter would."""

    class Faulty(OnnxTarget):
        def write(self, job, path):
            return super().write(replace(job, graph=job.graph.with_nodes(map(damage, job.graph.nodes))), path)

    install(monkeypatch, onnx=Faulty)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (SECOND, lambda n: {"threshold": n.threshold * 1.5}, f"layer {SECOND} differs first at step 0"),
        (SECOND, lambda n: {"decay": n.decay / 2}, f"layer {SECOND} differs first at step 1"),
        (SECOND, lambda n: {"inclusive": True}, f"layer {SECOND} differs first at step 0"),
        ("layers.3.2", lambda n: {"bias": n.bias + 0.125}, "layer layers.3.2 differs in the output"),
    ],
)
def test_a_mismatch_names_the_layer_and_keeps_the_old_file(monkeypatch, tmp_path, name, change, message):
    x = images(2, 6, 6, samples=16)
    graph, path = snn_deploy.capture(shift_classifier(), x), tmp_path / "model.onnx"
    path.write_text("earlier")
    faulty(monkeypatch, lambda node: replace(node, **change(node)) if node.name == name else node)
    with pytest.raises(snn_deploy.VerificationError, match=message) as caught:
        snn_deploy.export(graph, x, "onnx", path, force=True)
    assert caught.value.exit_code == 3
    assert path.read_text() == "earlier"
    assert list(tmp_path.iterdir()) == [path]


def test_a_graph_that_is_no_longer_the_model_is_not_exported(tmp_path):
    x = images(2, 6, 6)
    graph = snn_deploy.capture(shift_classifier(), x)
    edited = graph.with_nodes(replace(n, gain=n.gain * 2) if n.name == SECOND else n for n in graph.nodes)
    with pytest.raises(snn_deploy.VerificationError, match=SECOND):
        snn_deploy.export(edited, x, "nir", tmp_path / "model.nir")


def test_an_exact_export_agrees_end_to_end(tmp_path):
    x = images(2, 6, 6)
    found = snn_deploy.export(
        snn_deploy.capture(shift_classifier(), x), x, "nir", tmp_path / "a.nir"
    ).verification
    assert (found.samples, found.spike_agreement, found.max_output_error) == (6, 1, 0)


def test_an_approximation_needs_asking_and_reports_its_effect(tmp_path):
    model, x = exact(Classifier(nn.Linear(8, 6), Written(at_once), nn.Linear(6, 6))), images(8, samples=256)
    graph, path = snn_deploy.capture(model, x), tmp_path / "model.nir"
    assert snn_deploy.export(graph, x, "nir", path).approximation is None
    labels = model(x).argmax(1)
    effect = snn_deploy.export(graph, (x, labels), "nir", path, approximate=True).approximation
    written = snn_deploy.load(path)
    assert written.neurons[0].reset is ir.Reset.TO_VALUE
    assert (effect.layers, effect.accuracy_before) == (("layers.1",), 1)
    assert effect.agreement == np.mean(snn_deploy.simulate(written, x).predictions == labels.numpy()) < 1


def test_an_option_that_the_target_ignores_is_an_error(tmp_path):
    x = images(2, 6, 6)
    with pytest.raises(snn_deploy.DeployError, match="`streaming` does not apply to nir"):
        snn_deploy.export(snn_deploy.capture(shift_classifier(), x), x, "nir", tmp_path / "a", streaming=True)


def test_an_export_says_what_was_done_to_the_data(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 2, 6, 6), np.uint8)
    data = open_samples(pixels, mean=0.25, std=0.5)
    result = snn_deploy.export(shift_classifier(), data, "onnx", tmp_path / "model.onnx")
    steps = "divide by 255; subtract the mean 0.25; divide by the standard deviation 0.5"
    assert any(steps in note for note in result.notes)


def test_a_target_that_drops_a_batch_is_stopped(monkeypatch, tmp_path):
    class Hasty(OnnxTarget):
        def run(self, job, path, batches, record):
            yield from list(super().run(job, path, batches, record))[:-1]

    install(monkeypatch, onnx=Hasty)
    x = images(2, 6, 6)
    graph = snn_deploy.capture(shift_classifier(), x)
    with pytest.raises(snn_deploy.VerificationError, match="did not run all the samples"):
        snn_deploy.export(graph, x, "onnx", tmp_path / "net.onnx")
    with pytest.raises(snn_deploy.VerificationError, match="did not run all the samples"):
        snn_deploy.simulate(graph, x, "onnx", batch_size=2)


def test_a_target_that_records_no_spikes_is_warned_of(monkeypatch, tmp_path):
    class Unrecorded(OnnxTarget):
        def run(self, job, path, batches, record):
            return super().run(job, path, batches, False)

    install(monkeypatch, onnx=Unrecorded)
    result = snn_deploy.export(shift_classifier(), images(2, 6, 6), "onnx", tmp_path / "net.onnx")
    assert ["only through the output" in each for each in result.warnings] == [True]
