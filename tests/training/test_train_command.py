"""Training from data files to a checkpoint, in one process and in two."""

import json

import numpy as np
import pytest
import torch

from snn_deploy.api.training import train
from snn_deploy.frontends.checkpoint import load_checkpoint
from snn_deploy.messages.errors import DeployError
from snn_deploy.nn import LIF
from snn_deploy.training import loop
from tests.training.test_loop import network, stripes

SMALL = {"width": 0.25, "epochs": 2, "batch_size": 16}


@pytest.fixture
def data(tmp_path):
    x, y = stripes().tensors
    np.savez(tmp_path / "stripes.npz", x=(x * 255).byte().squeeze(1), y=y)
    return tmp_path / "stripes.npz"


@pytest.mark.parametrize("launcher", ["cli", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_one_rank_or_two_train_through_the_command(tmp_path, data, launcher, request):
    output = tmp_path / "net.safetensors"
    command = ["train", "demo", "--json"]
    command += ["--data", data, "--test-data", data, "-o", output, "--method=rte", "--width=0.25"]
    command += ["--epochs=8", "--batch-size=15", "--lr=0.03", "--mean=0.4", "--arg=attack_steps=1"]
    run = request.getfixturevalue(launcher)(*command)
    assert run.returncode == 0, run.stderr
    result, model = json.loads(run.stdout), load_checkpoint(output).model
    stored = np.load(data)
    predicted = model(torch.tensor(stored["x"])[:, None] / 255).argmax(1).numpy()
    assert result["accuracy"] == (predicted == stored["y"]).mean() > 0.9
    assert model.architecture.mean == (0.4,)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.safetensors", "stripes.npz"]


def test_flags_override_the_preset_and_the_data_gives_the_shape(tmp_path):
    events = np.random.default_rng(0).poisson(0.3, (20, 5, 2, 12, 14)).astype(np.uint8), np.arange(20) % 4
    result = train(
        "demo", events, tmp_path / "a.safetensors", SMALL | {"temporal": True}, preset="ts-cifar10-dvs"
    )
    loaded = load_checkpoint(result.checkpoint)
    assert (loaded.steps, loaded.temporal, loaded.input_shape) == (5, True, (2, 12, 14))
    assert (result.recipe["epochs"], result.recipe["optimiser"]) == (2, "sgd")
    assert (result.architecture["classes"], result.architecture["shift_alpha"]) == (4, 0.2)


def test_an_interrupted_run_is_kept_until_it_is_resumed(tmp_path, data, monkeypatch):
    unbroken, resumed, update = tmp_path / "a.safetensors", tmp_path / "b.safetensors", loop._update

    def interrupt(lesson, examples, indices, done, device):
        if done == 4:
            raise KeyboardInterrupt
        return update(lesson, examples, indices, done, device)

    train("demo", data, unbroken, SMALL)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_update", interrupt)
        train("demo", data, resumed, SMALL)
    with pytest.raises(DeployError, match="resume=True"):
        train("demo", data, resumed, SMALL)
    train("demo", data, resumed, SMALL, resume=True)
    assert resumed.read_bytes() == unbroken.read_bytes()


def test_a_warm_start_continues_from_a_checkpoint_of_the_same_network(tmp_path, data):
    path = tmp_path / "a.safetensors"
    cold = train("demo", data, path, SMALL)
    with pytest.raises(DeployError, match="also reads it"):
        train("demo", data, path, SMALL, warm_start=path)
    later = tmp_path / "b.safetensors"
    assert train("demo", data, later, SMALL, warm_start=path).losses[0] < cold.losses[0]
    with pytest.raises(DeployError, match="another network"):
        train("demo", data, later, SMALL | {"width": 0.5}, warm_start=path)


def test_keywords_train_the_papers_variants_and_the_checkpoint_keeps_them(tmp_path, data):
    variants = {"shift_on": "currents", "detach_reset": False, "surrogate_width": 0.5}
    recipe = {"method": "rat", "attack_steps": 1, "learning_rate": 0.03, "epochs": 8, "batch_size": 16}
    with torch.no_grad():
        result = train(
            "demo", data, tmp_path / "a.safetensors", test_data=data, width=0.25, **variants, **recipe
        )
    assert result.accuracy > 0.9
    assert result.warnings == ()
    assert variants.items() <= dict(load_checkpoint(result.checkpoint).model.architecture).items()


def test_a_built_network_is_trained_in_place_if_it_fits(tmp_path, data):
    model, path = network(), tmp_path / "a.safetensors"
    train(model, data, path, epochs=1)
    assert not torch.equal(model.stem.conv.weight, network().stem.conv.weight)
    torch.testing.assert_close(load_checkpoint(path).model.state_dict(), model.state_dict())
    with pytest.raises(DeployError, match=r"its width is 0\.25, not 0\.5"):
        train(model, data, path, width=0.5)
    with pytest.raises(DeployError, match="its input_shape is"):
        train(model, (torch.rand(4, 1, 14, 14), torch.arange(4) % 3), path)


def test_silent_layers_and_absent_classes_are_warned_of(tmp_path):
    x, y = stripes().tensors
    result = train("demo", (x, y + 1), tmp_path / "a.safetensors", threshold=1000, **SMALL)
    absent, silent = result.to_dict()["warnings"]
    assert "no sample of 1 of the 4 classes, starting with class 0" in absent
    neurons = [name for name, module in network().named_modules() if isinstance(module, LIF)]
    assert silent.startswith(f"No neuron of {', '.join(neurons)} fired")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": torch.nn.Linear(2, 2)}, "not Linear"),
        ({"output": None}, "output must be"),
        ({"preset": {"epochs": 1}}, "preset must be"),
        ({"warm_start": torch.nn.Linear(2, 2)}, "warm_start must be"),
        ({"options": 3}, "mapping"),
        ({"data": 3}, "data"),
        ({"epochs": [3]}, "epochs"),
        ({"lr": 0.1}, "learning_rate"),
    ],
)
def test_a_wrong_argument_gets_a_plain_error(tmp_path, data, arguments, cause):
    with pytest.raises(DeployError, match=cause):
        train(**{"model": "demo", "data": data, "output": tmp_path / "a.safetensors", **arguments})


IMAGES, LABELS = np.zeros((4, 1, 12, 12), np.float32), np.arange(4)


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (IMAGES, {}, "no labels"),
        ((IMAGES, LABELS - 1), {}, "label -1"),
        ((IMAGES, LABELS), {"classes": 3}, "label 3"),
        ((IMAGES, LABELS * 10**9), {}, "classes"),
        ((IMAGES, LABELS), {"epoch": 3}, "epoch"),
        ((IMAGES - 1, LABELS), {"method": "at"}, "`mean`"),
        ((IMAGES[:, None], LABELS), {}, "temporal=True"),
        ((IMAGES[:, None], LABELS), {"temporal": True, "steps": 4}, "steps=1"),
        ((IMAGES[:1], LABELS[1:2]), {}, "two samples"),
    ],
)
def test_bad_input_leaves_an_earlier_checkpoint_whole(tmp_path, samples, options, cause):
    (tmp_path / "a.safetensors").write_text("earlier")
    with pytest.raises(DeployError, match=cause):
        train("demo", samples, tmp_path / "a.safetensors", options, force=True)
    assert (tmp_path / "a.safetensors").read_text() == "earlier"


def test_the_image_policy_may_not_clip_event_counts(tmp_path):
    events = np.full((4, 2, 1, 12, 12), 3.0), np.arange(4) % 2
    with pytest.raises(DeployError, match="event-policy"):
        train("demo", events, tmp_path / "a.safetensors", temporal=True, augment="image-policy")
