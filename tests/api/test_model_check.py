"""The graph is compared with the model on samples chosen to find trouble."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import ir
from snn_deploy.deployment.sampling import SamplePicker
from tests.support.models import Classifier, exact, images


def model_and_data(samples=600):
    x = images(8, samples=samples).numpy()
    x[[-7, -40]] *= 3
    return exact(Classifier(nn.Linear(8, 12), snn_deploy.nn.LIF(0.5, 0.5), nn.Linear(12, 4))), x


def clamped(graph):
    """Wrong only for inputs above 1."""
    formula = ir.Formula(
        arguments=("x",),
        constants={"top": np.ones((1, 1), np.float32)},
        instructions=(ir.Instruction("y", "min", ("x", "top")),),
        result="y",
    )
    first, *rest = graph.nodes
    clamp = ir.Elementwise(
        name="clamp", path="clamp", shape=first.shape, inputs=(first.name,), formula=formula
    )
    rest = [replace(n, inputs=tuple("clamp" if i == first.name else i for i in n.inputs)) for n in rest]
    return graph.with_nodes([first, clamp, *rest])


def test_a_fault_on_a_few_loud_samples_late_in_the_data_is_found(tmp_path):
    model, x = model_and_data()
    graph = snn_deploy.capture(model, x)
    faulty = clamped(graph)
    assert snn_deploy.simulate(faulty, x[:500], verify="all").verification.samples == 500
    with pytest.raises(
        snn_deploy.VerificationError, match=r'"model -> graph" is broken: layer layers.1 .* step'
    ):
        snn_deploy.simulate(faulty, x)
    with pytest.raises(snn_deploy.VerificationError, match="model -> graph"):
        snn_deploy.export(faulty, x, "onnx", tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())
    counted = snn_deploy.profile(faulty, x)
    assert counted.counted_on == "model"
    assert counted.per_sample.spikes == snn_deploy.profile(graph, x).per_sample.spikes > 0


@pytest.mark.parametrize(
    ("verify", "samples", "checked"), [(None, 600, 8), (None, 5120, 20), (3, 60, 3), ("all", 60, 60)]
)
def test_results_say_how_many_were_checked(verify, samples, checked):
    model, x = model_and_data(samples)
    found = snn_deploy.simulate(model, x, verify=verify).verification
    assert (found.samples, found.against, found.links[0]) == (checked, "the model", "model -> graph")


@pytest.mark.parametrize("verify", [0, -1, "some", 2.5, True])
def test_a_bad_number_to_verify(verify):
    with pytest.raises(snn_deploy.DeployError, match="verify must be"):
        snn_deploy.simulate(*model_and_data(60), verify=verify)


@pytest.mark.parametrize(
    ("bias", "words"), [(-100, "No neuron of layers.1 fired"), (100, "Every neuron of layers.1")]
)
def test_layers_that_never_or_always_fire_are_named(bias, words, tmp_path):
    model, x = model_and_data(60)
    with torch.no_grad():
        model.layers[0].bias.fill_(bias)
    graph = snn_deploy.capture(model, x)
    run, written = snn_deploy.simulate(graph, x), snn_deploy.export(graph, x, "onnx", tmp_path / "a.onnx")
    for result in (run, written, snn_deploy.check(graph, "onnx", data=x)):
        assert any(words in warning for warning in result.to_dict()["warnings"])
    assert run.verification.silent_layers == (("layers.1",) if bias < 0 else ())


def test_the_choice_holds_each_extreme_whatever_the_batch_size():
    x = np.random.default_rng(0).random((500, 6), np.float32)
    x[490, 0], x[300, 1], x[77] = 9, -9, 1.5
    activity = np.arange(500) == 123
    choices = []
    for size in (1, 37, 500):
        chooser = SamplePicker(64)
        for first in range(0, 500, size):
            chooser.see(x[first : first + size], activity[first : first + size])
        choices.append([int((x == row).all(1).argmax()) for row in chooser.chosen(8)])
    assert choices[0] == choices[1] == choices[2]
    assert set(choices[0]) > {490, 300, 123}
    assert len(set(choices[0])) == 8


@pytest.mark.parametrize(("given", "words"), [("net.nir", "snn_deploy.load"), (3, "not 3")])
def test_what_is_neither_a_model_nor_a_graph(given, words):
    with pytest.raises(snn_deploy.DeployError, match=words):
        snn_deploy.simulate(given, np.zeros((2, 8)))


def test_a_notebook_shows_the_report_with_names_as_text():
    model, x = model_and_data(60)
    graph = snn_deploy.capture(model, x)
    graph = graph.with_nodes(replace(node, path="<b>") for node in graph.nodes)
    page = snn_deploy.simulate(graph, x, precision="fixed")._repr_html_()
    assert "Cost against the model" in page
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
