"""A file of flags does what the flags do."""

import json
import tomllib

import numpy as np
import onnx
import pytest
import torch

from snn_deploy.cli.main import app
from tests.support.models import images, shift_classifier

MODEL = """
from tests.support.models import shift_classifier

def net(steps=4, name="net"):
    assert isinstance(name, str)
    return shift_classifier(steps)
"""
FLAGS = ["model.py:net", "--weights", "best é.pth", "--data", "data.npz", "--arg", "steps=3"]
FILE = "model = 'model.py:net'\nweights = 'best é.pth'\ndata = 'data.npz'\n"


@pytest.fixture
def run(cli, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    model, x = shift_classifier(), images(2, 6, 6, samples=7)
    torch.save(model.state_dict(), tmp_path / "best é.pth")
    np.savez(tmp_path / "data.npz", x=x, y=model(x).argmax(1))

    def with_file(text, *arguments):
        if text is not None:
            (tmp_path / "flags.toml").write_text(text, "utf-8-sig", newline="\r\n")
        return cli(*arguments, *(["--config", "flags.toml"] if text is not None else []), cwd=tmp_path)

    return with_file


def result(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_command_takes_one(cli):
    for command in app.registered_commands:
        assert "--config FILE" in cli(command.callback.__name__, "--help").stdout


def test_a_saved_file_serves_other_commands(run, tmp_path):
    flags = [*FLAGS, "--mean", "0.1,0.2", "--limit", "5"]
    result(run(None, "check", *flags, "--target", "onnx", "--streaming", "--save-config", "a.toml", "--json"))
    assert tomllib.loads((tmp_path / "a.toml").read_text("utf-8"))["export"] == {
        "target": "onnx",
        "streaming": True,
    }
    typed, read = (result(run(None, "profile", *each, "--json")) for each in (flags, ["--config=a.toml"]))
    assert (read["timesteps"], read["samples"]) == (3, 5)
    assert read == typed
    result(run(None, "export", "--config", "a.toml", "-o", "net.onnx", "--json"))
    assert len(onnx.load(tmp_path / "net.onnx").graph.input) > 1  # with ports for the state


def test_typed_flags_override_a_commands_table_which_overrides_the_rest(run):
    text = FILE + "Limit = 6\njson = true\nmax_loss = inf\nepochs = 3\nstreaming = true\nstd = [1, 1.0]\n"
    text += "[arg]\nsteps = 2\nname = '5'\n[simulate]\nlimit = 4\n"
    found = result(run(text, "simulate"))
    assert (found["samples"], found["timesteps"]) == (4, 2)
    found = result(run(text, "simulate", "--limit", "3", "--arg", "steps=5"))
    assert (found["samples"], found["timesteps"]) == (3, 5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stepz = 4", "sets stepz, which is no flag; did you mean steps?"),
        ("[simulate]\nepochs = 3", "[simulate] of flags.toml sets epochs"),
        ("steps = four", "as TOML: Invalid value (at line 4"),
        ("temporal = 'no'", "true or false"),
        ("steps = true", "a number"),
        ("steps = 0", "--steps"),
        ('labels = "data\\test.npy"', "single quotes"),
        ("max-loss = 1\nmax_loss = 2", "max-loss twice"),
        ("config = 'flags.toml'", "no flag"),
        ("version = 2", "upgrade snn-deploy"),
        pytest.param("mean = " + "[" * 5000, "as TOML", id="nested"),
        pytest.param("#" * 2**20, "the limit is 1 MiB", id="large"),
    ],
)
def test_bad_files(run, line, message):
    done = run(FILE + line, "simulate")
    assert done.returncode in (1, 2)
    assert message in done.stderr


def test_the_file_is_an_input_and_its_pick_is_no_path(run, tmp_path):
    assert run(FILE, "simulate", "--save", "flags.toml", "--force").returncode == 1
    assert (tmp_path / "flags.toml").read_text("utf-8-sig") == FILE
    for typed in ([], ["--output", "net.onnx"]):
        assert "-o PATH" in run(FILE + "output = 0", "export", "--target", "onnx", *typed).stderr


def test_the_labels_of_a_file_stay_with_its_data(run, tmp_path):
    stored = np.load(tmp_path / "data.npz")
    np.save(tmp_path / "x.npy", stored["x"])
    np.save(tmp_path / "y.npy", (stored["y"] + 1) % 2)
    text = FILE.replace("data.npz", "x.npy") + "labels = 'y.npy'\nstatic = true\njson = true\n"
    assert result(run(text, "simulate"))["accuracy"] < 1
    assert result(run(text, "simulate", "--data", "data.npz"))["accuracy"] == 1
    assert result(run(text + "[simulate]\ndata = 'data.npz'", "simulate"))["accuracy"] == 1
    assert (
        result(
            run(
                text.replace("data = 'x.npy'\nlabels = 'y.npy'", "input-shape = [2, 6, 6]"),
                "profile",
                "--data",
                "data.npz",
            )
        )["samples"]
        == 7
    )
