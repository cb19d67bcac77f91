import pytest

from snn_deploy.messages.errors import DeployError
from snn_deploy.nn.zoo.architecture import Architecture
from snn_deploy.training.recipe import Recipe, load_preset, preset_names

TEXT = '[model]\nwidth = 0.5\n[training]\neps = "4/255"  # Größe\n'


@pytest.mark.parametrize("name", preset_names())
def test_shipped_presets_are_valid(name):
    preset = load_preset(name)
    assert Recipe.checked(preset.training, name).optimiser == "sgd"
    shift = Architecture.checked({"name": "resnet20", **preset.model}, name).shift
    assert shift == ("paper" if name.startswith("ts-") else "none")


def test_a_preset_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "mon réglage.toml"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    preset = load_preset(str(path))
    assert preset.model == {"width": 0.5}
    assert Recipe.checked(preset.training, "recipe").eps == 4 / 255


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.encode("utf-16"), "UTF-8"),
        (b"[training", "TOML"),
        (b"epochs = 3", "epochs"),
        (b"version = 2", "version"),
        (b"a = " + b"[" * 20_000, "TOML"),
        (b"#" * 100_000, "too large"),
    ],
    ids=range(6),
)
def test_bad_presets(tmp_path, content, cause):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(DeployError, match=cause):
        load_preset(str(tmp_path / "bad.toml"))


def test_every_bad_value_is_named():
    values = {"eps": "8/0", "learning_rate": float("nan"), "epoch": 3, "augment": ["blur"]}
    with pytest.raises(DeployError) as error:
        Recipe.checked(values, "recipe")
    assert all(f" {key}" in str(error.value) for key in values)
    assert "learning_rate must be a finite number, not nan;" in str(error.value)
