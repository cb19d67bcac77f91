"""A fault in any pass or writer stops the export, and its link is named."""

import os
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import ir
from snn_deploy.deployment import blockers
from snn_deploy.plugins.registry import target_names
from snn_deploy.targets import load_target
from snn_exporters.lava import targets as lava_targets
from snn_exporters.loihi import quantise
from tests.api.plug_ins import install
from tests.support.models import Apply, Classifier, EachStep, Lif, images, sliced_shift

X = images(2, 6, 6, samples=16) + torch.rand(16, 2, 6, 6, generator=torch.Generator().manual_seed(0)) / 8


@cache
def captured(shift=True):
    """Its weights are not round, as trained ones are not."""
    torch.manual_seed(0)
    convs = [nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)]
    middle = [Apply(sliced_shift)] if shift else []
    layers = (
        EachStep(convs[0], nn.BatchNorm2d(4)),
        Lif(threshold=0.3),
        *middle,
        EachStep(convs[1]),
        Lif(threshold=0.2),
    )
    graph = snn_deploy.capture(Classifier(*layers, nn.Flatten(2), nn.Linear(144, 5)), X)
    assert all(0.05 < spikes.mean() < 0.9 for spikes in graph.source.trace(X.numpy()).spikes.values())
    return graph


def changing(kinds, change):
    def damage(graph):
        victim = [node for node in graph.nodes if isinstance(node, kinds)][-1]
        return graph.with_nodes(
            replace(node, **change(node)) if node is victim else node for node in graph.nodes
        )

    return damage


def one_step_off(node):
    if isinstance(node, ir.Delay):
        return {"steps": node.steps + 1}
    return {"offsets": tuple(offset - (offset < 0) for offset in node.offsets)}


FAULTS = {
    "sign": changing(ir.Conv, lambda node: {"weight": -node.weight}),
    "bias": changing(ir.Conv, lambda node: {"bias": None}),
    "delay": changing(ir.Delay | ir.Shift, one_step_off),
    "threshold": changing(ir.Neuron, lambda node: {"threshold": node.threshold * np.float32(1.01)}),
}
each_fault = pytest.mark.parametrize("damage", FAULTS.values(), ids=FAULTS)
needs_cc = pytest.mark.skipif(not shutil.which(os.environ.get("CC", "cc")), reason="needs a C compiler")
needs_verilator = pytest.mark.skipif(not shutil.which("verilator"), reason="needs Verilator")


@pytest.fixture
def stops(tmp_path):
    def check(link, target, graph=None, **options):
        with pytest.raises(
            snn_deploy.VerificationError, match=rf'link "{link}" is broken: layer layers\.\d.* step'
        ) as caught:
            snn_deploy.export(graph or captured(), X, target, tmp_path / "out", **options)
        assert caught.value.exit_code == 3
        assert not list(tmp_path.iterdir())

    return check


@each_fault
def test_in_capture(damage, stops):
    stops("model -> graph", "onnx", damage(captured()))


@each_fault
@pytest.mark.parametrize(
    ("target", "index"),
    [(name, index) for name in target_names() for index in range(len(load_target(name).passes))],
)
def test_in_each_pass(target, index, damage, stops, monkeypatch):
    kind = type(load_target(target))
    passes, real = list(kind.passes), kind.passes[index]
    passes[index] = replace(real, run=lambda graph: damage(real.run(graph)), ensures=())
    monkeypatch.setattr(kind, "passes", tuple(passes))
    stops(f"{passes[index - 1].name if index else 'graph'} -> {real.name}", target)


@each_fault
def test_in_dropping_identities(damage, stops, monkeypatch):
    monkeypatch.setattr(blockers, "DROP_IDENTITIES", replace(blockers.DROP_IDENTITIES, run=damage))
    stops("graph -> drop identities", "onnx")


@each_fault
@pytest.mark.parametrize(("target", "module"), [("lava", lava_targets), ("loihi2", quantise)])
def test_in_loihis_float_form(target, module, damage, stops, monkeypatch):
    real = module.to_circuit
    monkeypatch.setattr(module, "to_circuit", lambda graph, **how: real(damage(graph), **how))
    stops("graph -> float form", target)


@each_fault
def test_in_loihis_integers(damage, stops, monkeypatch):
    def faulty(self, graph, calibration, precision):
        right, wrong = (quantise.quantise(each, calibration) for each in (graph, damage(graph)))
        return replace(right, circuit=wrong.circuit, neurons=wrong.neurons)

    monkeypatch.setattr(lava_targets.LavaTarget, "quantise", faulty)
    stops("float form -> integers", "loihi2")


@each_fault
@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("onnx", {}),
        ("onnx", {"streaming": True}),
        ("nir", {}),
        pytest.param("c", {}, marks=needs_cc),
        pytest.param("verilog", {}, marks=[needs_verilator, pytest.mark.slow]),
        ("loihi2", {}),
        ("lava", {}),
        ("netx", {}),
    ],
)
def test_in_each_writer(target, options, damage, stops, monkeypatch):
    if target == "netx" and damage is FAULTS["delay"]:
        pytest.skip("NetX holds no shift")

    class Faulty(type(load_target(target))):
        def write(self, job, path):
            graph = damage(job.graph)
            fixed = job.fixed and self.quantise(graph, X.numpy(), "fixed")
            return super().write(replace(job, graph=graph, fixed=fixed), path)

    install(monkeypatch, **{target: Faulty})
    stops(f"[a-z ]+ -> {target} artefact", target, captured(shift=target != "netx"), **options)
