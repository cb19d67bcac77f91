"""What a user may get wrong in a call is a plain error, or a warning."""

from functools import partial
from pathlib import PurePath

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import DeployError, ir
from snn_deploy.data import open_samples
from snn_deploy.nn import LIF, TemporalShift, zoo
from snn_deploy.reading import Evidence, Part
from snn_deploy.training import tet_loss
from tests.support.models import Classifier, Lif, exact, images

X = images(8)
MODEL = exact(Classifier(nn.Linear(8, 5), Lif(), nn.Linear(5, 3)))
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 1, 12, 12), np.uint8), np.arange(6) % 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: snn_deploy.load(None), "model must be a string or a path, not None"),
        (lambda: snn_deploy.capture(MODEL, X, "3"), "steps must be a whole number or None, not '3'"),
        (lambda: snn_deploy.capture(MODEL, X, settings=3), "settings must be a mapping"),
        (lambda: snn_deploy.profile(Classifier, X), "the class Classifier; make an instance"),
        (lambda: snn_deploy.profile(MODEL, X, tech=None), "tech must be"),
        (lambda: snn_deploy.profile(MODEL, X, device=3.5), "device 3.5"),
        (lambda: snn_deploy.simulate(MODEL, X, batch_size=2.5), "batch_size must be a whole number"),
        (lambda: snn_deploy.export(MODEL, X, "onnx", "a", streaming="false"), "must be True or False"),
        (lambda: snn_deploy.attack(MODEL, X, mean="a"), "`mean` must be"),
        (lambda: snn_deploy.Profiler(MODEL, steps="a"), "steps must be"),
        (lambda: LIF(detach_reset="false"), "must be True or False"),
        (lambda: TemporalShift(order=None), "order must be a string"),
        (lambda: tet_loss(None, X), "logits must be a tensor"),
    ],
)
def test_a_wrong_type(call, message):
    with pytest.raises(DeployError, match=message):
        call()


def test_a_missing_or_unknown_argument_is_pythons_own_error():
    with pytest.raises(TypeError, match="example_batch"):
        snn_deploy.capture(MODEL)
    with pytest.raises(TypeError, match="treshold"):
        LIF(treshold=1)


def test_enums_and_paths_of_any_class_are_taken(tmp_path):
    graph = snn_deploy.capture(MODEL, X, input_kind=ir.Signal.ANALOG)
    assert (
        "Wrote" in snn_deploy.export(graph, X, "onnx", PurePath(tmp_path, "a"), approximate=0)._repr_html_()
    )


def test_scalars_of_numpy_and_torch_are_taken():
    assert snn_deploy.profile(MODEL, X, batch_size=np.int64(2), live=np.False_).samples == len(X)
    assert LIF(np.float32(0.5), torch.ones(3))(torch.ones(2, 1, 3)).all()


@pytest.mark.parametrize(("target", "name"), [("nir", "a.nir"), ("netx", "a.net")])
def test_an_export_is_read_back_with_its_own_statistics(tmp_path, target, name):
    normalised = open_samples(X, mean=[0.25], std=[0.5])
    snn_deploy.export(MODEL, normalised, target, tmp_path / name)
    graph = snn_deploy.load(tmp_path / name)
    plain, flagged = (snn_deploy.simulate(graph, data) for data in (X, normalised))
    np.testing.assert_array_equal(plain.output, flagged.output)
    assert plain.reading.mean == Part((0.25,), Evidence.FILE) and np.ptp(plain.output, axis=0).any()
    assert snn_deploy.profile(graph, X).total == snn_deploy.profile(graph, normalised).total
    with pytest.raises(snn_deploy.DeployError, match=r"exported with mean=0\.25"):
        snn_deploy.simulate(graph, open_samples(X, mean=0.5, std=0.5))


def test_a_checkpoint_is_normalised_once(tmp_path):
    path = snn_deploy.train(
        "demo", PIXELS, tmp_path / "a.safetensors", width=0.25, epochs=1, mean=[0.5]
    ).checkpoint
    graph, twice = snn_deploy.load(path), open_samples(PIXELS, mean=[0.5])
    attack = partial(snn_deploy.attack, graph, PIXELS, attacks=["fgsm"], transfer=False)
    np.testing.assert_array_equal(*(snn_deploy.simulate(graph, data).output for data in (PIXELS, twice)))
    assert attack(mean=[0.5]).attacks == attack().attacks
    with pytest.raises(snn_deploy.DeployError, match="normalises its own input"):
        attack(mean=[0.25])


def small(name="demo"):
    return zoo.build(name, input_shape=(1, 12, 12), classes=3, width=1 / 16)


@pytest.mark.parametrize(
    "edit",
    [
        lambda net: setattr(net.body.neuron, "threshold", 0.3),
        lambda net: setattr(net.head, "linear", nn.Sequential(net.head.linear)),
    ],
)
def test_an_edited_zoo_network_is_not_trained(tmp_path, edit):
    edit(network := small())
    with pytest.raises(DeployError, match="was changed after"):
        snn_deploy.train(network, PIXELS, tmp_path / "a.safetensors", epochs=1)


def test_options_that_repeat_a_networks_own_values(tmp_path):
    path = tmp_path / "a.safetensors"
    result = snn_deploy.train(small(), PIXELS, path, epochs=1, decay=0.5, rat_beta=0.1)
    assert "rat_beta has no effect, since the method is tet." in result.warnings
    with pytest.raises(DeployError, match="decay"):
        snn_deploy.train(small(), PIXELS, path, epochs=1, decay=0.75)


def test_equal_samples_have_no_spread():
    assert snn_deploy.profile(MODEL, X[:1].repeat(7, 1)).spread["energy_j"].std == 0
