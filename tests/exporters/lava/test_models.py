"""Whole models, through the public functions."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch

import snn_deploy
from snn_deploy.data import open_samples
from snn_deploy.nn import zoo
from snn_deploy.settling.scores import scoring_of
from snn_deploy.targets import Job
from snn_exporters.lava import Loihi2Target
from snn_exporters.loihi.engine import FixedEngine
from snn_exporters.loihi.quantise import quantise
from tests.exporters.lava.running import assert_lava_agrees
from tests.support.tiers import slow_except

DEMO = files("snn_deploy") / "demo_files"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


@pytest.fixture(scope="module")
def demo():
    return snn_deploy.load(str(DEMO / "demo.safetensors"))


@torch.no_grad()
def untrained(name, side=32, **options):
    """A narrow network whose batch norm is fitted to the images, so that every layer fires."""
    torch.manual_seed(0)
    model, images = (
        zoo.build(name, input_shape=(3, side, side), steps=2, **options),
        torch.rand(4, 3, side, side),
    )
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
    model(images)
    return snn_deploy.capture(model, images), images.numpy()


def test_the_demo_network_in_lava_equals_the_engine(demo, tmp_path):
    images = next(
        open_samples(str(DEMO / "images.npz")).batches(64, temporal=False, shape=demo.sample_shape)
    ).x
    assert assert_lava_agrees(demo, [images[:6]], tmp_path / "net", quantise(demo, images)) > 0.05


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.slow
def test_fixed_point_costs_the_demo_network_at_most_half_a_point(demo):
    data = open_samples(
        FASHION_MNIST / "t10k-images-idx3-ubyte.gz", labels=FASHION_MNIST / "t10k-labels-idx1-ubyte.gz"
    )
    result = snn_deploy.simulate(demo, data, precision="fixed")
    assert len(result.output) == 10_000
    assert result.accuracy >= result.reference_accuracy - 0.005


@pytest.mark.slow
def test_the_sinabs_network_on_n_mnist(test_data, tmp_path):
    with np.load(test_data / "nmnist_test_1ms.npz") as data:
        recordings, labels = data["x"], data["y"]
    graph = snn_deploy.load(
        test_data / "nir-paper" / "cnn_sinabs.nir", recordings, temporal=True, dt=1, nir_reset="hard"
    )
    network = quantise(graph, recordings[:4].astype(np.float32))
    output = FixedEngine(network).trace(recordings.astype(np.float32)).output
    assert (scoring_of(graph, None).scores(output).argmax(1) == labels).sum() >= 97
    assert assert_lava_agrees(graph, [recordings[:2].astype(np.float32)], tmp_path / "net", network) > 0


@pytest.mark.parametrize(
    "name", slow_except([name for name in zoo.NAMES if name != "spikformer"], "resnet18")
)
def test_each_zoo_network_is_written_for_loihi2(name, tmp_path):
    graph, images = untrained(name, side=28, shift="paper", width=1 / 16, mean=(0.5,), std=(0.25,))
    result = quantise(graph, images)
    assert np.median([layer.agreement_alone for layer in result.layers[:-1]]) > 0.95
    written = Loihi2Target().write(Job(graph=graph, examples=images, fixed=result), tmp_path)
    assert written.details["estimated_chips"] == 1


def test_a_vgg_with_its_pooling_folded_in_is_exported_as_netx(tmp_path):
    graph, images = untrained("vgg9", side=28, width=1 / 32, mean=(0.5,), std=(0.25,))
    result = snn_deploy.export(graph, images[:2], "netx", tmp_path / "vgg.net", max_loss=np.inf)
    assert not any("No neuron" in note for note in result.notes)
    assert result.verification.samples == 2
    assert (tmp_path / "vgg.net").exists()
