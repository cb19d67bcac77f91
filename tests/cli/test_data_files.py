"""Each format gives the commands what the same numbers give as arrays."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import savemat, wavfile
from torch import nn

import snn_deploy

NAMES = np.array(["down", "left", "up"])


class Net(nn.Module):
    """It cuts a sample into frames of four values."""

    def __init__(self, scale=1):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.out, self.scale = nn.Linear(4, 16), nn.Linear(16, 3), scale
        self.hidden.weight.data *= 6

    def forward(self, x):
        v = total = 0
        for frame in (x / self.scale).reshape(len(x), -1, 4).unbind(1):
            v = 0.8 * v + self.hidden(frame)
            spikes = (v > 1).float()
            v, total = v * (1 - spikes), total + self.out(spikes)
        return total


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """Its labels are its own predictions."""
    monkeypatch.chdir(tmp_path)
    net = Net().requires_grad_(False)
    x = np.random.default_rng(0).integers(-(2**15), 2**15, (60, 5, 4)).astype(np.float32) / 2**15
    net.out.bias -= net(torch.tensor(x)).mean(0) / 5
    y = net(torch.tensor(x)).argmax(1).numpy()
    assert np.bincount(y).min() > 5
    torch.save(net.state_dict(), "net.pt")
    return net, x, y


def test_sound_is_a_signal_whether_or_not_the_model_scales_it(trained):
    net, x, y = trained
    for index, (clip, name) in enumerate(zip(x, NAMES[y], strict=True)):
        Path("set", name).mkdir(parents=True, exist_ok=True)
        wavfile.write(f"set/{name}/{index}.wav", 8000, (clip.ravel() * 2**15).astype(np.int16))
    expected, found = snn_deploy.profile(net, (x.reshape(60, -1), y)), snn_deploy.profile(net, "set")
    assert (found.accuracy, found.input_kind) == (1, "analog")
    assert found.per_sample.energy_j == pytest.approx(expected.per_sample.energy_j)
    net.scale = 2**15
    unlabelled = snn_deploy.profile(net, "set/*/*.wav")
    assert unlabelled.per_sample.energy_j == pytest.approx(expected.per_sample.energy_j)


def test_matlab_counts_classes_from_one(trained):
    net, x, y = trained
    savemat("a.mat", {"X": np.moveaxis(x[y < 2], 0, -1), "y": y[y < 2] + 1.0})
    assert snn_deploy.simulate(net, "a.mat").accuracy == 1


def test_a_question_is_answered_with_the_text_that_it_gives(cli, trained):
    _, x, y = trained
    rows = [
        ";".join([str(trial), *(repr(float(value)).replace(".", ",") for value in frame), NAMES[y[trial]]])
        for trial in range(60)
        for frame in x[trial]
    ]
    Path("my test.csv").write_text("\n".join(["Trial;a;b;c;d;Gesture", *rows]), "utf-8-sig")
    command = ["simulate", f"{__file__}:Net", "--weights", "net.pt", "--json"]
    asked = cli(*command, "--data", "my test.csv")
    assert asked.returncode == 1
    answer = shlex.split(asked.stderr.split("column Gesture holds the labels:")[1].splitlines()[0])
    assert json.loads(cli(*command, *answer).stdout)["accuracy"] == 1
    overwriting = cli(*command, *answer, "--save", "my test.csv", "--force")
    assert "also reads it" in overwriting.stderr
    assert "3 columns as input (a, b, c)" in cli(*command, "--data", answer[1] + ":x=2-4").stderr
