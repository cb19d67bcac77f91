"""What integers and approximations cost is told, and blamed on the right layer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import ir
from snn_deploy.api import exporting, simulation
from snn_deploy.api.loss import loss_between
from snn_deploy.data import open_samples
from snn_deploy.nn import LIF
from snn_deploy.report.deployment import export_report
from tests.api.toy_chip import ToyChip, ToyIntegers
from tests.frontends.pytorch.test_neurons import Written, at_once
from tests.support.graphs import Builder
from tests.support.models import Classifier, EachStep, images


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    for module in (exporting, simulation):
        monkeypatch.setattr(
            module,
            "load_target",
            lambda name, real=module.load_target: ToyChip() if name == "toy" else real(name),
        )
    monkeypatch.setattr(simulation, "target_names", lambda: ["toy", "nir", "onnx"])


def network(outlier=None, outputs=5):
    """The toy chip has one scale a layer, so one outlying weight leaves the others no bits."""
    torch.manual_seed(0)
    layers = [nn.Linear(8, 24), Written(at_once), nn.Linear(24, 24), Written(at_once), nn.Linear(24, outputs)]
    model, x = Classifier(*layers), images(8, samples=300)
    with torch.no_grad():
        for layer in layers[::2]:
            layer.weight *= 4
        if outlier is not None:
            layers[outlier].weight[0, 0] = -30_000
    return model, x, model(x).detach()


def test_a_toy_chip_with_integers_of_its_own_and_a_subtracting_reset(tmp_path):
    model, x, scores = network()
    result = snn_deploy.export(model, (x, scores.argmax(1)), "toy", tmp_path / "net.json", max_loss=2)
    assert result.verification.links == ("model -> graph", "graph -> integers", "integers -> toy artefact")
    assert (result.precision, result.warnings, result.loss.samples) == ("int12", (), 256)
    assert result.loss.before.accuracy == 1 >= result.loss.after.accuracy == result.loss.agreement > 0.98
    assert 0 < result.loss.output_error < 0.1


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("outlier", [0, 2])
def test_a_collapse_is_warned_of_and_can_be_a_failure(outlier, labelled, tmp_path):
    model, x, scores = network(outlier)
    data, neurons = (x, scores.argmax(1)) if labelled else x, f"layers.{outlier + 1}"
    result = snn_deploy.export(model, data, "toy", tmp_path / "net.json")
    assert result.loss.points > 10
    assert (result.loss.at_fault[0].path, round(result.loss.at_fault[0].share)) == (neurons, 1)
    assert any(f"by their share of the error: {neurons} (" in warning for warning in result.warnings)
    lines = [str(part) for part in export_report(result).renderables]
    assert lines[0].startswith("Cost against the model, on 256 calibration samples")
    assert "erified" not in " ".join(lines)
    with pytest.raises(snn_deploy.VerificationError, match="past --max-loss 5"):
        snn_deploy.export(model, data, "toy", tmp_path / "other.json", max_loss=5)
    with pytest.raises(snn_deploy.VerificationError, match="past --max-loss 5"):
        snn_deploy.simulate(model, data, "toy", max_loss=5)
    assert [file.name for file in tmp_path.iterdir()] == ["net.json"]


def test_one_output_value_has_an_error_and_no_predictions():
    model, x, values = network(2, outputs=1)
    result = snn_deploy.simulate(model, (x, values + 0.01), "toy")
    errors = np.square(result.output - values.numpy() - 0.01).mean()
    assert (result.agreement, result.accuracy, result.loss.agreement, result.predictions.size) == (
        None,
        None,
        None,
        0,
    )
    assert result.mse == pytest.approx(errors, rel=1e-4)
    assert result.r2 == pytest.approx(1 - errors / values.numpy().var(), rel=1e-4)
    assert result.loss.points > 10


def test_a_limit_does_not_change_the_quantisation():
    model, x, _ = network()
    x[-3] *= 5
    graph = snn_deploy.capture(Classifier(model.layers[0], LIF(0.5, 0.5), model.layers[4]), x)
    few, whole = (snn_deploy.simulate(graph, open_samples(x, limit=n), precision="fixed") for n in (4, None))
    assert few.quantisation == whole.quantisation
    np.testing.assert_array_equal(few.output, whole.output[:4])


def test_the_loss_by_hand():
    net = Builder((2,))
    graph, expected = net.graph(net.input), np.array([[1.0, 0], [0, 1], [1, 0], [0, 1]])
    found = expected.copy()
    found[0] = 0, 1
    labelled = loss_between(graph, expected, found, np.array([0, 1, 0, 0]))
    assert (labelled.before.accuracy, labelled.after.accuracy, labelled.points) == (0.75, 0.5, 25)
    assert (labelled.agreement, labelled.output_error) == (0.75, 1)
    assert loss_between(graph, expected, expected + 0.05, None).points == pytest.approx(1)


def test_integers_that_state_no_rounding_are_warned_of(monkeypatch, tmp_path):
    monkeypatch.delattr(ToyIntegers, "roundings")
    model, x, _ = network()
    [warning] = snn_deploy.export(model, x, "toy", tmp_path / "net.json").warnings
    assert "no rounding error for layers.1, layers.3" in warning


def test_a_refused_pool_moves_behind_its_neurons_on_request(tmp_path):
    torch.manual_seed(0)
    conv, pool, last = EachStep(nn.Conv2d(2, 4, 3, padding=1)), EachStep(nn.MaxPool2d(2)), nn.Linear(36, 5)
    model, x = Classifier(conv, pool, LIF(0.5, 0.5), nn.Flatten(2), last), images(2, 6, 6, samples=64)
    moved = Classifier(conv, LIF(0.5, 0.5), pool, nn.Flatten(2), last)
    assert snn_deploy.simulate(model, x, "onnx", approximate=True).approximation is None
    result = snn_deploy.simulate(model, x, "nir", approximate=True)
    assert (result.approximation.pools, result.approximation.layers) == (("layers.1.0",), ())
    np.testing.assert_allclose(result.output, moved(x).detach(), atol=1e-5)
    assert result.loss.output_error > 0
    assert any("not the network you trained" in warning for warning in result.warnings)


def test_the_host_finishes_a_readout_that_a_target_cannot_hold(tmp_path):
    net = Builder((6,))
    steps = net.graph(
        net.linear(net.neuron(net.linear(net.input, 8), threshold=0.25), 3), readout=ir.Readout.STEPS
    )
    top = Builder((4, 3), steps=1)
    turned = top.node(ir.Gather, [top.input], (3, 4), index=np.arange(12).reshape(4, 3).T)
    head = top.graph(top.flatten(top.node(ir.Reduce, [turned], (3, 1), reduction=ir.Reduction.MAX)))
    graph, x = replace(steps, head=head), images(6, samples=8)
    expected = snn_deploy.simulate(steps, x).output.max(1)
    np.testing.assert_array_equal(snn_deploy.simulate(graph, x, "nir").output, expected)
    notes = snn_deploy.export(graph, x, "nir", tmp_path / "net.nir").notes
    assert any("host must finish the readout" in note and "takes the max" in note for note in notes)
