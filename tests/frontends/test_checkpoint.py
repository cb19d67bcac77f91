import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from snn_deploy.frontends.checkpoint import load_checkpoint, save_checkpoint
from snn_deploy.frontends.weights import load_weights
from snn_deploy.messages.errors import DeployError
from snn_deploy.nn import zoo

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1.safetensors"


def test_round_trip_keeps_steps_split_points_and_normalisation(tmp_path):
    torch.manual_seed(0)
    model = zoo.build("demo", input_shape=(2, 16, 16), steps=3, temporal=True, mean=[0.1, 0.2], std=[0.05])
    model.body.block.first.shift.split.copy_(torch.tensor([1, 7]))
    x = torch.rand(8, 3, 2, 16, 16)
    for _ in range(20):
        model(x)
    save_checkpoint(tmp_path / "net é.safetensors", model.eval().to(memory_format=torch.channels_last))
    random_state = torch.get_rng_state()
    loaded = load_checkpoint(tmp_path / "net é.safetensors")
    assert (loaded.steps, loaded.temporal, loaded.input_shape) == (3, True, (2, 16, 16))
    assert torch.equal(loaded.model(x), model.to(memory_format=torch.contiguous_format)(x))
    assert loaded.model(x).std(0).min() > 0
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_opens(version):
    x = torch.zeros(3, 1, 12, 12) + 0.2 + 0.6 * (torch.arange(12) // 4 == torch.arange(3).view(-1, 1, 1, 1))
    model = load_checkpoint(FIXTURE.with_stem(f"checkpoint_v{version}")).model
    assert model(x).argmax(1).tolist() == [0, 1, 2]


def metadata(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["snn_deploy"])


def test_a_network_of_version_1_is_stored_again_as_version_2(tmp_path):
    stored = metadata(FIXTURE)
    save_checkpoint(tmp_path / "again", load_checkpoint(FIXTURE).model, stored["training"])
    stored["architecture"] |= {"surrogate_width": None, "detach_reset": True, "shift_on": "spikes"}
    again = metadata(tmp_path / "again")
    del again["training"]["weights_crc32"]
    assert again == stored | {"version": 2}


def test_one_flipped_bit_fails_the_checksum(tmp_path):
    model, path = zoo.build("demo", width=0.05), tmp_path / "net.safetensors"
    save_checkpoint(path, model)
    assert load_weights(model, path) == []
    data = bytearray(path.read_bytes())
    data[data.index(max(model.parameters(), key=torch.numel).detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    for load in (load_checkpoint, lambda path: load_weights(model, path)):
        with pytest.raises(DeployError, match="fail their checksum"):
            load(path)


@pytest.mark.parametrize(
    "options",
    [{"shift_on": "currents"}, {"surrogate_width": 2}, {"detach_reset": False}, {"name": "sew-resnet19-rte"}],
)
def test_the_options_of_version_2_are_kept(tmp_path, options):
    model = zoo.build(**{"name": "demo", "width": 0.05} | options)
    save_checkpoint(tmp_path / "net", model)
    assert metadata(tmp_path / "net")["version"] == 2
    assert load_checkpoint(tmp_path / "net").model.architecture == model.architecture


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors, fields: fields.update(version=3), "upgrade"),
        (lambda tensors, fields: fields.clear(), "damaged"),
        (lambda tensors, fields: fields["architecture"].update(name="lenet"), "name"),
        (lambda tensors, fields: fields["architecture"].update(input_shape=[4096] * 3), "stem.conv.weight"),
        (lambda tensors, fields: tensors.pop("head.linear.bias"), "head.linear.bias"),
        (lambda tensors, fields: tensors["stem.conv.weight"].fill_(torch.nan), "NaN"),
        (lambda tensors, fields: tensors["body.reduce.shift.split"].fill_(2), "split points"),
    ],
)
def test_damaged_checkpoints(tmp_path, damage, cause):
    tensors = safetensors.torch.load(FIXTURE.read_bytes())
    fields = metadata(FIXTURE)
    damage(tensors, fields)
    safetensors.torch.save_file(tensors, tmp_path / "bad", {"snn_deploy": json.dumps(fields)})
    with pytest.raises(DeployError, match=cause):
        load_checkpoint(tmp_path / "bad")


@pytest.mark.parametrize("size", [0, 5, 200, -1])
def test_truncated_checkpoints(tmp_path, size):
    (tmp_path / "cut").write_bytes(FIXTURE.read_bytes()[:size])
    with pytest.raises(DeployError, match="cannot read"):
        load_checkpoint(tmp_path / "cut")


def test_bare_weights_point_to_the_weights_flag(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(2)}, tmp_path / "bare")
    with pytest.raises(DeployError, match="--weights"):
        load_checkpoint(tmp_path / "bare")
