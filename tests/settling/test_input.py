"""The divisor and the kind of input rest on evidence, and a file's preprocessing is applied once."""

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import Ambiguous, DeployError, Events, open_samples, profile, simulate
from tests.support.models import Apply, Classifier, Lif, exact

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (64, 8)).astype("u1")


def classifier(*front):
    return exact(Classifier(*front, nn.Linear(8, 12), Lif(), nn.Linear(12, 4)))


def own_labels(model, x):
    x, last = torch.tensor(x).float(), model.layers[-1]
    last.bias.data += torch.arange(4) / 1024 - model(x).mean(0).detach()
    return model(x).argmax(1).numpy()


@pytest.mark.parametrize(
    ("stored", "divisor", "source"),
    [
        (PIXELS, 255, "convention"),
        (PIXELS // 128, 1, "labels"),
        (PIXELS // 64, 1, "labels"),
        (PIXELS.astype("i8"), 255, "labels"),
        (PIXELS.astype("f4"), 255, "labels"),
        (PIXELS.astype("u2") * 257, 65535, "labels"),
        (PIXELS.view("i1"), 128, "labels"),
        (PIXELS.view("i1").astype("i2") * 256, 32768, "labels"),
    ],
)
def test_the_divisor(stored, divisor, source):
    model = classifier()
    data = stored, own_labels(model, stored / divisor)
    from_floats = snn_deploy.capture(model, np.float32(stored / divisor + 0.125))
    for result in (simulate(model, data), simulate(from_floats, data), profile(model, data, live=True)):
        part = result.reading.divide_by
        assert (result.accuracy, part.value, part.source) == (1, divisor, source)


def test_labels_refute_the_convention():
    model = classifier(Apply(lambda x: x / 64 - 2))
    assert simulate(model, (PIXELS, own_labels(model, PIXELS))).accuracy == 1


def test_a_quantiser_of_the_input_does_not_take_raw_bytes():
    model = classifier(Apply(lambda x: (x * 255).round() / 255))
    assert profile(model, PIXELS).reading.divide_by.value == 255


def test_spikes_that_are_stored_as_black_and_white_pictures():
    model = exact(nn.Sequential(Apply(lambda x: x.transpose(0, 1)), nn.Linear(8, 4), Lif()))
    x = RANDOM.integers(0, 2, (6, 5, 8)).astype("u1")
    result = profile(model, 255 * x)
    assert result.total == profile(model, x).total and result.total["mac"] == 0 < result.total["spikes"]


def test_times_of_first_spikes_are_no_class_scores():
    model = classifier(Apply(lambda x: 16 * x - 8))
    data = PIXELS, own_labels(model, PIXELS / 255)
    result = simulate(nn.Sequential(model, Apply(torch.neg)), data)
    assert result.accuracy is None and "smallest" in result.warnings[0]
    assert simulate(nn.Sequential(model, Apply(torch.neg)), data, predict=torch.neg).accuracy == 1


def test_a_model_that_divides_by_itself_needs_no_labels_to_show_it():
    model = classifier(Apply(lambda x: x / 256))
    result = simulate(model, PIXELS)
    assert (result.reading.divide_by.value, result.reading.divide_by.source) == (1, "model")
    np.testing.assert_allclose(result.output, model(torch.tensor(PIXELS)).detach(), atol=1e-5)


@pytest.mark.parametrize("stored", [PIXELS.astype("i8"), PIXELS // 16])
def test_without_labels_an_open_scale_is_asked(stored):
    with pytest.raises(Ambiguous) as asked:
        profile(classifier(), stored)
    assert [each.flags for each in asked.value.choices] == ["--divide-by 1", "--divide-by 255"]
    assert profile(classifier(), stored, divide_by=16).reading.divide_by.source == "given"


def series_model():
    return exact(nn.Sequential(Apply(lambda x: x.transpose(0, 1)), nn.Linear(8, 5), Lif(), Apply(sum)))


@pytest.mark.parametrize(
    ("stored", "kind"),
    [
        (RANDOM.poisson(0.3, (6, 5, 8)), "spikes"),
        (RANDOM.integers(-1, 2, (6, 5, 8)), "spikes"),
        (RANDOM.integers(-3000, 3000, (6, 5, 8)), "analog"),
        (RANDOM.integers(0, 1024, (6, 5, 8)), "analog"),
        (RANDOM.integers(0, 8, (6, 5, 8)), None),
    ],
)
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_integers_are_events_only_on_evidence(stored, kind, dtype):
    model = series_model()
    with snn_deploy.Profiler(model) as profiler:
        model(torch.tensor(stored).float())
    for count in (lambda: profile(model, stored.astype(dtype)), profiler.result):
        if kind is None:
            with pytest.raises(Ambiguous, match="counts of events"):
                count()
        else:
            assert count().input_kind == kind and (count().total["mac"] == 0) == (kind == "spikes")


def test_token_ids_stay_integers():
    torch.manual_seed(0)
    model, ids = Classifier(nn.Embedding(200, 8), Lif(), nn.Linear(8, 2)), torch.randint(200, (5, 12))
    spikes = model.layers[:2](ids.repeat(4, 1, 1)).sum()
    result = profile(model, ids)
    assert (result.timesteps, result.total["spikes"], result.total["mac"]) == (4, spikes, 0) and spikes > 0


def test_an_export_keeps_its_divisor_and_its_time_axis(tmp_path):
    model, x = series_model(), RANDOM.integers(0, 64, (6, 8, 5)).astype("u1")
    model[0].function = lambda x: x.movedim(-1, 0)
    snn_deploy.export(model, open_samples(x, divide_by=64), "nir", tmp_path / "a.nir")
    graph = snn_deploy.load(tmp_path / "a.nir", x)
    expected = model(torch.tensor(x) / 64).detach()
    np.testing.assert_allclose(simulate(graph, x).output, expected, atol=1e-5)
    assert expected.any() and graph.reading.divide_by.source == "file"
    with pytest.raises(DeployError, match="divided by 64"):
        simulate(graph, open_samples(x, divide_by=255))


def test_an_export_keeps_its_bins(tmp_path):
    rows = [
        np.stack([c, 0 * c, 1000 * t + 500, 0 * c], 1)
        for t, c in map(np.nonzero, RANDOM.random((6, 5, 8)) < 0.4)
    ]
    snn_deploy.export(series_model(), Events(rows, 8, 5, bin="1ms"), "nir", tmp_path / "a.nir")
    graph = snn_deploy.load(tmp_path / "a.nir")
    assert simulate(graph, Events(rows, 8, 5, bin="1ms")).output.any()
    with pytest.raises(DeployError, match="1000us"):
        simulate(graph, Events(rows, 8, 5, bin="2ms"))


def test_a_checkpoint_keeps_its_divisor(tmp_path):
    data = RANDOM.integers(0, 17, (8, 1, 12, 12)), np.arange(8) % 2
    path = tmp_path / "a.safetensors"
    snn_deploy.train("demo", open_samples(data, divide_by=16), path, width=0.25, epochs=1)
    for graph in (snn_deploy.load(path), snn_deploy.load(path, data)):
        part = simulate(graph, data).reading.divide_by
        assert (part.value, part.source) == (16, "file")
    with pytest.raises(DeployError, match="divided by 16"):
        snn_deploy.load(path, data, divide_by=255)
