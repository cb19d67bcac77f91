"""The commands: their exit codes, their two streams, and signals."""

import json
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from snn_deploy.cli.main import app
from snn_deploy.data.distributed import process_group
from snn_deploy.messages.errors import DeployError
from tests.support.models import images, shift_classifier

MODEL = """
from tests.support.models import *
print("chatter from the user's file")

def net(steps=4):
    return shift_classifier(steps)

def wrapping():
    return Classifier(conv_block(2, 4), Apply(lambda x: x.roll(1, 0)), conv_block(4, 4))
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("résumé with spaces")
    (folder / "model.py").write_text(MODEL)
    model, x = shift_classifier(), images(2, 6, 6, samples=7)
    torch.save({"net": {f"module.{k}": v for k, v in model.state_dict().items()}}, folder / "best.pth")
    np.savez(folder / "data.npz", x=x, y=model(x).argmax(1))
    return folder


def given(files, name="net"):
    return f"{files}/model.py:{name}", "--data", files / "data.npz", "--untrained"


def test_help_and_version_do_not_import_torch():
    for arguments in (
        ["--help"],
        ["--version"],
        ["simulate", "--help"],
        ["export", "-h"],
        ["train", "--help"],
    ):
        command = [sys.executable, "-X", "importtime", "-m", "snn_deploy", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "snn-deploy" in done.stdout
        assert "<bool>" not in done.stdout
        assert "torch" not in done.stderr


def test_check_needs_no_data_and_prints_only_json(cli, files):
    done = cli("check", f"{files}/model.py:net", "--input-shape", "2,6,6", "--arg", "steps=8", "--json")
    result = json.loads(done.stdout)
    assert (result["timesteps"], result["latency_steps"]) == (8, 2)
    assert result["blockers"]["nir"] == []
    assert result["blockers"]["netx"]


def test_check_of_one_target_exits_1_when_it_is_blocked(cli, files):
    done = cli("check", *given(files), "--target", "netx")
    assert done.returncode == 1
    assert "Delay buffers: 504 bits" in done.stdout  # 36 pixels x (2 x 4 + 1 channels, then 4 + 1)
    assert "cannot run on netx" in done.stderr


def test_a_refusal_is_one_error_with_the_path(cli, files):
    done = cli("simulate", *given(files, "wrapping"))
    assert (done.returncode, done.stdout) == (1, "")
    assert "error: 1 layer cannot be captured\n  layers.1  makes step 0 read step 3" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export --target nir -o out --streaming", "--streaming does not apply to nir"),
        ("simulate --backend onnx --precision fixed", "onnx has no precision 'fixed'"),
    ],
)
def test_a_bad_option_fails_before_the_model_is_read(command, message):
    with pytest.raises(DeployError, match=message):
        CliRunner().invoke(app, [*command.split(), "absent.py:Net"], catch_exceptions=False)


def test_usage_errors_exit_2(cli, files):
    assert cli("simulate", *given(files), "--backend", "abacus").returncode == 2
    assert cli("export", *given(files), "--target", "nir").returncode == 2


@pytest.mark.parametrize(
    "command",
    [
        "export model.py:net --target onnx -o model.py",
        "export model.py:net --weights best.pth --target nir -o ./best.pth",
        "simulate model.py:net --save data.npz",
        "profile model.py:net --csv report --html report",
        "attack model.py:net --html data.npz",
        "train demo --init best.pth -o best.pth",
    ],
)
def test_no_output_replaces_an_input_or_another_output(cli, files, command):
    before = {path: path.read_bytes() for path in files.glob("*.*")}
    done = cli(*command.split(), "--data", files / "data.npz", cwd=files)
    assert done.returncode == 1
    assert "this command also" in done.stderr
    assert {path: path.read_bytes() for path in files.glob("*.*")} == before


@pytest.mark.slow
def test_two_ranks_simulate_like_one_and_save_the_models_output(files):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    options = ["--weights", files / "best.pth", "--batch-size", "3", "--json", "--spikes", "5"]
    outputs = ["--save", files / "out.npz", "--plot", files / "spikes.png"]
    command = [*launch, "-m", "snn_deploy", "simulate", *given(files), *options, *outputs]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    result, saved = json.loads(done.stdout), np.load(files / "out.npz")
    assert (result["samples"], result["accuracy"]) == (7, 1)
    np.testing.assert_array_equal(saved["output"], shift_classifier()(images(2, 6, 6, samples=7)).detach())
    assert saved["spikes/layers.0.1"].shape == (5, 4, 4, 6, 6)
    assert (files / "spikes.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["nir", "onnx"])
def test_a_full_disk_leaves_the_earlier_export_whole(cli_process, files, tmp_path, target):
    path = tmp_path / "model"
    path.write_text("earlier")

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    done = cli_process(
        "export", *given(files), "--target", target, "-o", path, "--force", preexec_fn=little_room
    )
    assert done.returncode == 1
    assert "error: cannot write" in done.stderr
    assert "Traceback" not in done.stderr
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["earlier"]


STALLED = """
import sys, time
from snn_deploy.files import atomic_output
with atomic_output("out") as draft:
    draft.write_text("half")
    print("ready", file=sys.stderr)
    time.sleep(60)
"""


@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGHUP])
def test_an_interruption_is_one_line_and_leaves_no_draft(tmp_path, blow):
    def as_in_a_terminal():  # a job in the background, or under nohup, inherits the signal as ignored
        signal.signal(blow, signal.SIG_DFL)

    (tmp_path / "slow.py").write_text(STALLED)
    command = [sys.executable, "-B", "-m", "snn_deploy", "check", "slow.py:Net"]
    options = {"stderr": subprocess.PIPE, "text": True, "cwd": tmp_path, "preexec_fn": as_in_a_terminal}
    with subprocess.Popen(command, **options) as process:
        assert process.stderr.readline() == "ready\n"
        process.send_signal(blow)
        assert process.stderr.read().strip() == "error: interrupted"
    assert process.returncode == 130
    assert [path.name for path in tmp_path.iterdir()] == ["slow.py"]


@pytest.mark.slow
def test_a_closed_pipe_is_one_error(files):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "snn_deploy", "simulate", *given(files)]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, check=False)
    os.close(writer)
    assert done.returncode == 1
    assert done.stderr.endswith("error: cannot write the result to stdout: Broken pipe\n")


def test_a_world_size_without_a_rank(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(DeployError, match="there is no RANK"), process_group():
        pass
