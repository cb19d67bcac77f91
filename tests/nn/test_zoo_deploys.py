"""Every zoo network, at a tiny width, through capture, the profiler and the exporters."""

import os
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.nn import zoo

WITHOUT_ATTENTION = [name for name in zoo.NAMES if name != "spikformer"]
SHIFTS = {"demo": 2, "spikformer": 4, "vgg9": 7, "resnet34": 16, "sew-resnet19-rte": 9, "sew-resnet20-rte": 9}
EXHAUSTIVE = pytest.mark.skipif(
    not os.environ.get("SNN_DEPLOY_EXHAUSTIVE"), reason="takes minutes; set SNN_DEPLOY_EXHAUSTIVE=1"
)
# Between them they have every kind of layer: spike-add and membrane shortcuts, both pools, and attention.
QUICK = ("demo", "resnet18", "sew-resnet18", "spikformer")


def in_its_tier(name, *values):
    return pytest.param(name, *values, marks=() if name in QUICK else pytest.mark.slow)


@cache
def captured(name, shift_on="spikes"):
    """The graph of a network whose batch norm fits its data, so that every layer fires."""
    torch.manual_seed(0)
    side = 36 if name.endswith(("18", "34", "20-rte")) else 18
    width = {"demo": 1 / 4, "spikformer": 1 / 48}.get(name, 1 / 32)
    options = {"shift": "paper", "shift_on": shift_on, "shift_random": False, "mean": [0.5], "std": [0.25]}
    model = zoo.build(name, input_shape=(3, side, side), steps=2, width=width, **options)
    x = torch.rand(4, 3, side, side)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.constant_(module.bias, 1.5 if name == "spikformer" else 0.5)
    with torch.no_grad():
        model(x)
        return snn_deploy.capture(model.eval(), x, steps=2), x.numpy(), model(x).numpy()


@pytest.mark.parametrize("name", [in_its_tier(name) for name in zoo.NAMES])
def test_captured_and_profiled(name):
    graph, x, expected = captured(name)
    np.testing.assert_allclose(SequenceEngine(graph).trace(x).output, expected, atol=1e-4)
    profile = snn_deploy.profile(graph, x)
    assert all(layer.firing_rate > 0 for layer in profile.layers if layer.neurons)
    assert profile.latency_steps == SHIFTS.get(name, 8)


@pytest.mark.parametrize("name", [in_its_tier(name) for name in zoo.NAMES])
def test_only_attention_stands_in_the_way_of_a_target(name):
    blockers = snn_deploy.check(captured(name)[0]).blockers
    blocked = {target for target in ("onnx", "nir", "loihi2") if blockers[target]}
    assert blocked == ({"loihi2"} if name == "spikformer" else set())  # NIR holds attention this small


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(in_its_tier(name, "onnx") for name in zoo.NAMES),
        *(in_its_tier(name, "nir") for name in WITHOUT_ATTENTION),
        *(pytest.param(name, "c", marks=EXHAUSTIVE) for name in zoo.NAMES if name.endswith("-rte")),
        *(pytest.param(name, "loihi2", marks=EXHAUSTIVE) for name in WITHOUT_ATTENTION),
    ],
)
def test_exported(name, target, tmp_path):
    """An export is put in place only once it has been run and found equal to the model."""
    graph, x, _ = captured(name)
    snn_deploy.export(graph, x, target, tmp_path / "out")
    assert (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(("demo", target) for target in ("onnx", "nir", "c")),
        in_its_tier("resnet20", "nir"),
        ("spikformer", "onnx"),
    ],
)
def test_a_shift_on_currents_is_exported(name, target, tmp_path):
    graph, x, expected = captured(name, "currents")
    trace = SequenceEngine(graph).trace(x)
    np.testing.assert_allclose(trace.output, expected, atol=1e-4)
    assert all(spikes.any() for spikes in trace.spikes.values())
    assert snn_deploy.export(graph, x, target, tmp_path / "out").verification.spike_agreement == 1


@EXHAUSTIVE
def test_a_shift_on_currents_runs_in_lava():
    graph, x, expected = captured("demo", "currents")
    result = snn_deploy.simulate(graph, x, "lava", precision="float")
    np.testing.assert_allclose(result.output, expected, atol=1e-4)
