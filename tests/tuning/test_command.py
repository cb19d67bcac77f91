"""`snn-deploy tune`, and the training loop behind it."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import snn_deploy
from snn_deploy import DeployError
from snn_deploy.data import Batch
from snn_deploy.training import loop
from snn_deploy.training.sample_cache import SampleCache
from snn_deploy.tuning.held_out import Rest
from tests.tuning import networks
from tests.tuning.networks import blobs, trained

MODEL = f"{Path(networks.__file__)}:Net"


@pytest.fixture
def given(tmp_path):
    torch.save(trained().state_dict(), tmp_path / "best.pth")
    for name, (x, y) in {"train": blobs(), "test": blobs(200, seed=1)}.items():
        np.savez(tmp_path / f"{name}.npz", x=x, y=y)
    return MODEL, "--weights", tmp_path / "best.pth", "--data", tmp_path / "train.npz", "--epochs", 3


@pytest.mark.slow
def test_other_commands_take_the_weights(cli, given, tmp_path):
    small, tests = tmp_path / "small.safetensors", tmp_path / "test.npz"
    pages = "--html", tmp_path / "tune.html", "--figures", tmp_path / "charts"
    run = cli(
        "tune",
        *given,
        "--test-data",
        tests,
        "--energy",
        "0.5x",
        "--set",
        "T=3",
        "-o",
        small,
        *pages,
        "--json",
    )
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    counted = json.loads(
        cli("profile", MODEL, "--weights", small, "--set", "T=3", "--data", tests, "--json").stdout
    )
    assert result["after"]["energy_j"] == counted["per_sample"]["energy_j"]
    assert result["after"]["accuracy"] == counted["accuracy"]
    assert (result["before"]["timesteps"], result["after"]["timesteps"]) == (4, 3)
    assert result["reading"]["layout"]["value"] == "b" and "--set T=3" in result["notes"][0]
    assert (tmp_path / "tune.html").read_text().count("<img") == 2
    assert {each.stem for each in (tmp_path / "charts").iterdir()} == {
        "accuracy_against_energy",
        "savings_by_layer",
    }

    again = cli("tune", *given, "--bits", 4, "--target", "c", "--name", "net", "-o", small)
    assert again.returncode == 0, again.stderr
    for line in ("What each layer gave", "(chosen)", "Accuracy in c", "32 -> 4", f"Wrote {small}"):
        assert line in again.stdout


def test_exit_codes_and_files_that_are_kept(cli, given, tmp_path):
    small = tmp_path / "small.safetensors"
    missed = cli("tune", *given, "--energy", "0.01x", "-o", small, "--html", tmp_path / "tune.html")
    assert missed.returncode == 3 and "past --max-loss 2" in missed.stderr and "The way" in missed.stdout
    assert "Most of the energy that is left is in" in missed.stderr
    assert (
        not list(tmp_path.glob("small*"))
        and "No weights were written" in (tmp_path / "tune.html").read_text()
    )
    assert cli("tune", *given, "-o", small).returncode == 2
    assert cli("tune", *given, "--bits", 4).returncode == 2
    over_input = cli("tune", *given, "--bits", 4, "-o", tmp_path / "best.pth", "--force")
    assert over_input.returncode == 1 and "also reads it" in over_input.stderr


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one_and_test_data_decides_nothing(tmp_path, monkeypatch):
    path, update = tmp_path / "small.pt", loop._update

    def tune(*where, **options):
        return snn_deploy.tune(
            trained(), blobs(), *where, **{"energy": "0.5x", "bits": 4, "epochs": 3} | options
        )

    def interrupted(lesson, examples, indices, done, device):
        if done == 17:
            raise KeyboardInterrupt
        return update(lesson, examples, indices, done, device)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_update", interrupted)
        tune(path)
    with pytest.raises(DeployError, match="holds an unfinished run"):
        tune(path)
    with pytest.raises(DeployError, match=r"other settings \(bits was 4"):
        tune(path, resume=True, bits=5)
    resumed, unbroken = tune(path, resume=True), tune(test_data=blobs(40, seed=1))
    torch.testing.assert_close(torch.load(path), unbroken.model.state_dict(), rtol=0, atol=0)
    assert resumed.way == unbroken.way and list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_two_ranks(torchrun, given, tmp_path):
    small = tmp_path / "small.safetensors"
    run = torchrun("tune", *given, "--energy", "0.5x", "--target", "c", "-o", small, "--json")
    assert run.returncode == 0, run.stderr
    result, model = json.loads(run.stdout), networks.Net()
    model.load_state_dict(load_file(small))
    assert result["after"]["energy_j"] <= result["before"]["energy_j"] / 2
    assert networks.accuracy(model, *blobs(200, seed=1)) >= 0.97


def test_no_held_out_sample_is_trained_on():
    cache = SampleCache([Batch(np.arange(10, dtype=np.float32)[:, None], None)])
    rest = Rest(cache, np.array([0, 3, 4, 9]))
    assert rest[torch.arange(len(rest))][0].ravel().tolist() == [1, 2, 5, 6, 7, 8]


def test_the_cache_holds_no_sample_in_memory():
    batches = (
        Batch(np.full((64, 1024), n, np.float32), np.full((64, 256), -n, np.float32)) for n in range(64)
    )
    tracemalloc.start()
    cache = SampleCache(batches)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    x, y = cache[torch.tensor([4095, 64])]
    assert x[:, 0].tolist() == [63, 1] and y[:, -1].tolist() == [-63, -1]
    assert peak < 64 * 64 * 1024 * 4 / 8
