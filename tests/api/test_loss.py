"""What integers and approximations cost is told, and blamed on the right layer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import ir
from snn_deploy.data import open_samples
from snn_deploy.deployment.loss import loss_between
from snn_deploy.nn import LIF
from snn_deploy.report.deployment import export_report
from snn_deploy.settling.scores import scoring_of
from tests.api.plug_ins import install
from tests.api.toy_chip import ToyChip, ToyIntegers
from tests.frontends.pytorch.test_neurons import Written, at_once
from tests.support.graphs import Builder
from tests.support.models import Classifier, EachStep, images


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    install(monkeypatch, toy=ToyChip)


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
def test_a_collapse_stops_an_export_unless_it_is_allowed(outlier, labelled, tmp_path):
    model, x, scores = network(outlier)
    data, neurons = (x, scores.argmax(1)) if labelled else x, f"layers.{outlier + 1}"
    result = snn_deploy.export(model, data, "toy", tmp_path / "net.json", max_loss=np.inf)
    assert result.loss.points > 10
    assert (result.loss.at_fault[0].path, round(result.loss.at_fault[0].share)) == (neurons, 1)
    assert any(f"by their share of the error: {neurons} (" in warning for warning in result.warnings)
    lines = [str(part) for part in export_report(result).renderables]
    assert lines[0].startswith("Cost against the model, on 256 calibration samples")
    assert "erified" not in " ".join(lines)
    with pytest.raises(snn_deploy.VerificationError, match="past max_loss=5"):
        snn_deploy.export(model, data, "toy", tmp_path / "other.json")
    with pytest.raises(snn_deploy.VerificationError, match="past max_loss=5"):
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


def loss_of(expected, found, y=None):
    net = Builder(expected.shape[1:])
    graph = net.graph(net.input)
    samples = None if y is None else open_samples((expected, y))
    return loss_between(graph, scoring_of(graph, samples), expected, found, y)


def test_the_loss_by_hand():
    expected = np.array([[1.0, 0], [0, 1], [1, 0], [0, 1]])
    found = expected.copy()
    found[0] = 0, 1
    labelled = loss_of(expected, found, np.array([0, 1, 0, 0]))
    assert (labelled.before.accuracy, labelled.after.accuracy, labelled.points) == (0.75, 0.5, 25)
    assert (labelled.agreement, labelled.output_error) == (0.75, 1)
    assert loss_of(expected, found).points == 25
    assert loss_of(expected[:, :1], expected[:, :1] + 0.05).points == pytest.approx(1)


def test_scores_that_keep_every_prediction_cost_nothing():
    rng = np.random.default_rng(0)
    expected = 10 * np.eye(4)[rng.integers(0, 4, 200)]
    noisy = loss_of(expected, expected + rng.uniform(-4, 4, expected.shape))
    assert (noisy.agreement, noisy.points, noisy.may_be_worse) == (1, 0, True)
    steady = np.arange(4.0) + rng.normal(0, 0.01, expected.shape)  # a staircase leaves an untrained net so
    assert loss_of(steady, steady + 0.015).output_error > 1 > loss_of(steady, steady + 0.015).points
    assert loss_of(steady, 2 * steady).points == 100


def test_a_tie_that_falls_the_other_way_costs_nothing():
    expected = np.array([[3.0, 3], [0, 5], [5, 0], [3, 3]])
    assert loss_of(expected, expected + np.array([0, 1e-3])).points == 0


def test_a_bad_fit_does_not_magnify_the_loss():
    y = np.random.default_rng(0).normal(0, 0.1, (100, 1))
    assert loss_of(y + 10, y + 10.05, y).points == pytest.approx(1, abs=0.01)


def test_one_prediction_of_few_does_not_stop_an_export_by_default(tmp_path):
    model, x, scores = network()
    wrong = snn_deploy.simulate(model, x, "toy").predictions != scores.argmax(1).numpy()
    few = [*np.flatnonzero(wrong)[:1], *np.flatnonzero(~wrong)[:7]]
    data, path = (x[few], scores.argmax(1)[few]), tmp_path / "net.json"
    assert any(
        "12.5 points" in text for text in snn_deploy.export(model, data, "toy", path, calibration=x).warnings
    )
    with pytest.raises(snn_deploy.VerificationError, match=r"12\.5 points"):
        snn_deploy.export(model, data, "toy", path, calibration=x, max_loss=5)


def test_a_large_output_hides_no_error_in_a_small_one():
    expected = np.array([[1000.0, 1], [3000, -1]])
    assert loss_of(expected, expected * [1, 0]).points == 50


def test_copies_of_a_sample_have_no_spread_but_for_rounding():
    expected = np.array([[2.0, 0], [2 + 2e-7, 0]])
    assert loss_of(expected, expected * 1.01).output_error == pytest.approx(0.01)


def test_a_loss_that_the_calibration_data_hides_is_told_and_blamed(tmp_path):
    model, x, _ = network()
    graph = snn_deploy.capture(Classifier(model.layers[0], LIF(0.5, 0.5), model.layers[4]), x)
    options = {"precision": "fixed", "calibration": x}
    blamed = r"points on \d+ (data )?samples.* share of the error: layers.1 \(.* past max_loss=9"
    assert snn_deploy.simulate(graph, x, max_loss=9, **options).loss.points < 2
    with pytest.raises(snn_deploy.VerificationError, match=blamed):
        snn_deploy.simulate(graph, 20 * x, max_loss=9, **options)
    with pytest.raises(snn_deploy.VerificationError, match=blamed):
        snn_deploy.export(graph, 20 * x, "loihi2", tmp_path / "net", max_loss=9, **options)


def test_a_limited_run_is_held_to_the_most_that_was_allowed():
    model, x, scores = network()
    wrong = snn_deploy.simulate(model, x, "toy").predictions != scores.argmax(1).numpy()
    order = np.argsort(~wrong, kind="stable")
    data = x[order], scores.argmax(1)[order]
    assert snn_deploy.simulate(model, data, "toy", max_loss=2).accuracy < 1
    with pytest.raises(snn_deploy.VerificationError, match="on 4 samples"):
        snn_deploy.simulate(model, open_samples(data, limit=4), "toy", max_loss=2)


def test_layers_that_share_a_module_are_blamed_apart():
    class Inline(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.first, self.second, self.last = layers[::2]

        def forward(self, x):
            potentials, total = [0, 0], 0
            for _ in range(4):
                z = x
                for i, layer in enumerate((self.first, self.second)):
                    v = potentials[i] / 2 + layer(z)
                    z = (v > 1).float()
                    potentials[i] = v - z
                total = total + self.last(z)
            return total

    for outlier in (0, 1):
        model, x, _ = network(2 * outlier)
        graph = snn_deploy.capture(Inline(model.layers), x)
        assert graph.neurons[0].path == graph.neurons[1].path
        assert snn_deploy.simulate(graph, x, "toy").loss.at_fault[0].path == graph.neurons[outlier].name


def test_a_regression_has_no_predictions_to_export(tmp_path):
    model, x, values = network()
    result = snn_deploy.export(model, (x, values), "toy", tmp_path / "net.json")
    assert result.verification.prediction_agreement is result.loss.agreement is None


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
