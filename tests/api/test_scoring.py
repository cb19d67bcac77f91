"""Labels meet the right scores, or there is a question or a reason. They are the model's own answers."""

import json
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import snn_deploy
from snn_deploy import Ambiguous, DeployError
from snn_deploy.data import open_samples

STEPS = 6
SPIKES = (np.random.default_rng(0).random((160, STEPS, 12)) < 0.3).astype(np.float32)
PIXELS = np.random.default_rng(1).integers(0, 256, (240, 4, 3)).astype(np.uint8)


class Net(nn.Module):
    """`readout` takes [B, T, outputs]. Each output averages zero on `x`, so that all classes occur."""

    def __init__(self, x, outputs, readout):
        super().__init__()
        torch.manual_seed(0)
        self.static, self.readout = x.shape[1] != STEPS, lambda steps: steps
        self.first, self.last = nn.Linear(12, 32), nn.Linear(32, outputs)
        self.requires_grad_(False)
        self.first.weight *= 4
        self.last.bias -= self(x).mean((0, 1))
        self.readout = readout

    def forward(self, x):
        v, steps = 0, []
        for frame in [4 * x.flatten(1) - 2] * 4 if self.static else x.unbind(1):
            v = 0.8 * v + self.first(frame)
            z = (v > 1).float()
            v = v * (1 - z)
            steps.append(self.last(z))
        return self.readout(torch.stack(steps, 1))


def mean(steps):
    return steps.mean(1)


def votes(output):
    return output.reshape(len(output), 4, 5).sum(2)


def on_spikes(readout, outputs=4):
    model = Net(torch.tensor(SPIKES), outputs, readout)
    return snn_deploy.capture(model, SPIKES, temporal=True), model(torch.tensor(SPIKES))


def everywhere(graph, data, **keywords):
    """The results of a simulation, of a count on the graph and of a live one."""
    counts = (snn_deploy.profile(graph, data, live=live, **keywords) for live in (False, True))
    return [snn_deploy.simulate(graph, data, **keywords), *counts]


@pytest.mark.parametrize(
    ("readout", "answer"),
    [
        pytest.param(lambda y: y[:, 2:], lambda y: y.mean(1).argmax(1), id="after a warm-up"),
        pytest.param(lambda y: y[:, 2:].transpose(1, 2), lambda y: y.mean(2).argmax(1), id="with time last"),
        pytest.param(lambda y: y, lambda y: y[:, -1].argmax(1), id="the last step"),
        pytest.param(lambda y: y, lambda y: y.argmax(2), id="each step"),
        pytest.param(lambda y: y, lambda y: F.one_hot(y.argmax(2)).float(), id="each step, one-hot"),
        pytest.param(lambda y: y.transpose(1, 2), lambda y: y.argmax(1).double(), id="each step, as floats"),
    ],
)
def test_the_classes_are_found_among_the_steps(readout, answer):
    graph, output = on_spikes(readout, outputs=5)
    assert [result.accuracy for result in everywhere(graph, (SPIKES, answer(output)))] == [1, 1, 1]


def test_several_outputs_for_each_class_need_predict():
    graph, output = on_spikes(mean, outputs=20)
    data = SPIKES, votes(output).argmax(1)
    for result in everywhere(graph, data):
        assert result.accuracy is None
        assert any("5 for each class" in text and "predict" in text for text in result.warnings)
    assert [result.accuracy for result in everywhere(graph, data, predict=votes)] == [1, 1, 1]
    attacked = snn_deploy.attack(
        graph, data, predict=votes, attacks=["fgsm"], gradients=["surrogate"], eps=0.3
    )
    assert attacked.clean == 1 > attacked.worst_case
    with pytest.raises(DeployError, match="need class scores"):
        snn_deploy.attack(graph, data)


def test_features_are_no_class_scores():
    graph, output = on_spikes(mean, outputs=32)
    labels = (output @ torch.randn(32, 4)).argmax(1)
    result = snn_deploy.simulate(graph, (SPIKES, labels))
    assert (result.accuracy, result.predictions.size, result.reading.scoring.value) == (None, 0, None)
    assert "no more often than by chance" in result.reading.scoring.why


def test_data_that_only_lacks_the_last_classes_is_scored():
    graph, output = on_spikes(mean, outputs=8)
    kept = output.argmax(1).numpy() < 3
    assert snn_deploy.simulate(graph, (SPIKES[kept], output.argmax(1)[kept])).accuracy == 1


@pytest.mark.parametrize("labels", [(0, 1, -1, 2, 3), (1, 2, 3, 4, -1)])
def test_labels_that_were_numbered_otherwise_get_no_accuracy(labels):
    graph, output = on_spikes(mean, outputs=5)
    y = np.array(labels)[output.argmax(1)]
    result = snn_deploy.simulate(graph, (SPIKES[y >= 0], y[y >= 0]))
    assert result.accuracy is None and any("renumber" in text for text in result.warnings)


@pytest.mark.parametrize(
    ("readout", "key"),
    [
        (lambda y: ((y > 99).float(), y), "1"),  # neurons that never fire, and their potentials
        (lambda y: {"aux": mean(y).flip(1), "logits": mean(y)}, "logits"),
        (lambda y: (y.mean(), mean(y)), "1"),
        (lambda y: (mean(y), y), "0"),
    ],
)
def test_the_labels_pick_among_several_outputs(readout, key):
    model = Net(torch.tensor(SPIKES), 4, mean)
    scores, model.readout = model(torch.tensor(SPIKES)), readout
    result = snn_deploy.profile(model, (SPIKES, scores.argmax(1)), live=True)
    assert (result.accuracy, result.reading.output.value) == (1, key)
    assert snn_deploy.simulate(model, (SPIKES, scores)).r2 == pytest.approx(1)


def test_labels_refute_the_output_of_a_graph_that_was_captured_without():
    graph, (_, scores) = on_spikes(lambda y: (mean(y).flip(1), mean(y)))
    for run in (snn_deploy.simulate, snn_deploy.profile):
        with pytest.raises(Ambiguous, match="entry 1: output='1'"):
            run(graph, (SPIKES, scores.argmax(1)))
    assert snn_deploy.simulate(graph, (SPIKES, scores.flip(1).argmax(1))).accuracy == 1


def test_the_last_step_of_a_fair_model_on_data_that_starts_with_its_last_class():
    model, x = Net(torch.tensor(SPIKES), 4, lambda y: y), np.concatenate([SPIKES] * 6)
    found = model(torch.tensor(x))[:, -1].argmax(1).numpy()
    y = np.where(np.arange(len(x)) % 7 < 2, (found + 1) % 4, found)
    order = np.argsort(-y, kind="stable")
    assert snn_deploy.simulate(model, (x[order], y[order])).accuracy == np.mean(found == y)


@pytest.mark.parametrize("readout", [lambda y: y[:, -1], lambda y: y.sum(1), mean])
def test_one_row_of_targets_for_a_model_that_returns_each_step(readout):
    graph, output = on_spikes(lambda y: y)
    assert snn_deploy.simulate(graph, (SPIKES, readout(output))).r2 == pytest.approx(1)


def test_a_first_output_that_fits_less_well_is_asked_about():
    model = Net(torch.tensor(SPIKES), 4, lambda y: (mean(y[:, :3]), mean(y)))
    first, second = (each.argmax(1) for each in model(torch.tensor(SPIKES)))
    with pytest.raises(Ambiguous, match="output='1'"):
        snn_deploy.profile(model, (SPIKES, second))
    accuracy = snn_deploy.profile(model, (SPIKES, second), output=0).accuracy
    assert accuracy == (first == second).double().mean()


def test_one_class_alone_is_no_evidence_for_another_readout():
    graph, output = on_spikes(lambda y: y + torch.eye(STEPS, 4).flip(0) * 9 + torch.tensor([0, 2, 0, 0]))
    assert (output[:, -1].argmax(1) == 0).all()
    expected = (output.mean(1).argmax(1) == 0).double().mean()
    assert snn_deploy.simulate(graph, (SPIKES, np.zeros(len(SPIKES), int))).accuracy == expected < 0.5


def test_a_function_that_reads_the_wrong_axis_is_refused():
    graph, output = on_spikes(lambda y: y)
    with pytest.raises(DeployError, match="samples on axis 0"):
        snn_deploy.simulate(graph, (SPIKES, output.mean(1).argmax(1)), predict=lambda y: y.mean(0))


def test_square_targets_are_read_the_way_that_fits():
    graph, output = on_spikes(lambda y: y.transpose(1, 2), outputs=STEPS)
    for targets in (output, output.transpose(1, 2)):
        assert snn_deploy.simulate(graph, (SPIKES, targets)).r2 == pytest.approx(1)


@pytest.fixture(scope="module")
def pictures():
    x = torch.tensor(PIXELS)[:, None] / 255
    model = Net(x, 12, mean)
    return snn_deploy.capture(model, x), model(x).argmax(1).numpy()


def stored(folder, labels, names):
    """`names` has the folder of each class that is stored."""
    for index in np.flatnonzero(np.isin(labels, list(names))):
        (place := folder / names[labels[index]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[index]).save(place / f"{index}.png")
    return folder


AS_TEXT = sorted(map(str, range(12)))
WORDS = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay", "kiwi", "lynx"]


@pytest.mark.parametrize(
    "names",
    [
        pytest.param({n: str(n) for n in range(12)}, id="by number"),
        pytest.param({n: str(n) for n in (0, 2, 3, 4, 5, 6, 7)}, id="a class is absent"),
        pytest.param({n: str(n + 1) for n in range(12)}, id="from 1"),
        pytest.param(dict(enumerate(AS_TEXT)), id="as torchvision"),
        pytest.param({n: AS_TEXT[n] for n in range(12) if n != 2}, id="as torchvision, one absent"),
        pytest.param(dict(enumerate(WORDS)), id="words"),
    ],
)
def test_folders_get_the_numbers_that_the_model_has_for_them(pictures, names, tmp_path):
    graph, labels = pictures
    assert snn_deploy.simulate(graph, stored(tmp_path, labels, names)).accuracy == 1


def test_the_matches_of_a_pattern_share_their_classes(pictures, tmp_path):
    graph, labels = pictures
    for part, classes in (("a", range(6)), ("b", range(6, 12))):
        stored(tmp_path / part, labels, {n: WORDS[n] for n in classes})
    assert [result.accuracy for result in everywhere(graph, tmp_path / "*")] == [1, 1, 1]


@pytest.mark.parametrize("order", [WORDS, WORDS[::-1]], ids=["one is absent", "another order"])
def test_names_that_the_model_numbers_otherwise_are_asked_for(pictures, order, tmp_path):
    graph, labels = pictures
    stored(tmp_path, labels, {n: name for n, name in enumerate(order) if order is not WORDS or n != 1})
    with pytest.raises(Ambiguous, match="classes"):
        snn_deploy.simulate(graph, tmp_path)
    result = snn_deploy.simulate(graph, tmp_path, classes=order)
    assert (result.accuracy, result.reading.scoring.source) == (1, "given")
    with pytest.raises(DeployError, match="does not name"):
        snn_deploy.simulate(graph, tmp_path, classes=order[1:])


def test_a_model_at_chance_cannot_number_the_folders(pictures, tmp_path):
    graph, labels = pictures
    stored(tmp_path / "data", np.roll(labels, 1), {n: str(n) for n in range(12)})
    with pytest.raises(Ambiguous) as asked:
        snn_deploy.simulate(graph, tmp_path / "data")
    assert [choice.keywords for choice in asked.value.choices] == [{"classes": "number"}, {"classes": "text"}]
    assert "several ways" in snn_deploy.check(graph, data=tmp_path / "data").warnings[-1]
    assert snn_deploy.export(graph, tmp_path / "data", "nir", tmp_path / "net.nir").verification.links


def test_files_that_sort_two_ways_are_not_paired_with_labels_by_guess(pictures, tmp_path):
    graph, labels = pictures
    for index, part in enumerate(np.split(PIXELS, 12)):
        np.save(tmp_path / f"part{index}.npy", part)
    with pytest.raises(Ambiguous, match=r"part2\.npy comes before .*part10\.npy"):
        open_samples(tmp_path / "part*.npy", labels=labels)
    samples = open_samples(tmp_path / "part*.npy", labels=labels, classes="number")
    assert snn_deploy.simulate(graph, samples).accuracy == 1


def test_folders_of_recordings_are_numbered_alike(tmp_path):
    graph, output = on_spikes(mean)
    for index, label in enumerate(output.argmax(1).tolist()):
        if label != 1:
            (tmp_path / str(label)).mkdir(exist_ok=True)
            t, x = np.nonzero(SPIKES[index])
            np.savez(tmp_path / str(label) / f"{index}.npz", x=x, t=1000 * t)
    assert snn_deploy.simulate(graph, snn_deploy.Events(tmp_path, 12, STEPS, bin="1ms")).accuracy == 1


def test_training_numbers_the_test_folders_as_its_own(tmp_path):
    labels = np.arange(12) % 3
    train = open_samples(stored(tmp_path / "train", labels, dict(enumerate(WORDS[:3]))))
    test = open_samples(stored(tmp_path / "test", labels, {1: "bee", 2: "cat"}))
    numbered = open_samples(test, classes=train.names_for_training())
    assert next(numbered.batches(8, temporal=False)).y.tolist() == [1] * 4 + [2] * 4
    stored(tmp_path / "digits", labels, {0: "1", 1: "2", 2: "10"})
    with pytest.raises(Ambiguous, match="sort in two ways"):
        snn_deploy.train("resnet20", tmp_path / "digits", tmp_path / "net.safetensors")


def test_the_flags(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "voting.py").write_text(
        "import torch\n"
        "from tests.api.test_scoring import PIXELS, Net, mean, votes\n"
        "def build(): return Net(torch.tensor(PIXELS) / 255, 20, mean)\n"
    )
    model = runpy.run_path("voting.py")["build"]()
    stored(
        tmp_path / "data", votes(model(torch.tensor(PIXELS) / 255)).argmax(1).numpy(), dict(enumerate("dcba"))
    )
    flags = "--data data --untrained --predict voting.py:votes --classes d,c,b,a --json"
    assert json.loads(cli("simulate", "voting.py:build", *flags.split()).stdout)["accuracy"] == 1
