import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import h5py
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import snn_deploy
from snn_deploy.cli.profile import CHARTS
from snn_deploy.files import atomic_output, check_output, write_text
from snn_deploy.frontends.checkpoint import save_checkpoint
from snn_deploy.messages.diagnostics import collecting
from snn_deploy.messages.errors import DeployError
from snn_deploy.nn import zoo
from tests.support.models import images, shift_classifier

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SNN_DEPLOY_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def write_folder(path, text, force=False):
    with atomic_output(path, force) as draft:
        draft.mkdir()
        (draft / "manifest").write_text(text)


def test_a_folder_replaces_its_earlier_version_but_never_other_files(tmp_path):
    write_folder(tmp_path / "kit", "first")
    write_folder(tmp_path / "kit", "second")
    (tmp_path / "kit/thesis").write_text("mine")
    with pytest.raises(DeployError, match="holds other files, such as thesis"):
        write_folder(tmp_path / "kit", "third")
    assert {path.read_text() for path in tmp_path.glob("*/[!.]*")} == {"second", "mine"}


def test_an_interruption_leaves_the_earlier_file_and_no_draft(tmp_path):
    (tmp_path / "out").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), atomic_output(tmp_path / "out", force=True) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_an_edited_export_stays_and_listed_build_products_go(tmp_path):
    def export():
        with atomic_output(tmp_path / "kit") as draft:
            (draft / "src").mkdir(parents=True)
            (draft / "src/net.c").write_text("ours")
            (draft / ".gitignore").write_text("/build/\n*.o\n")

    export()
    (tmp_path / "kit/net.o").write_text("built")
    export()
    assert not (tmp_path / "kit/net.o").exists()
    (tmp_path / "kit/src/net.c").write_text("mine")
    with pytest.raises(DeployError, match=r"net\.c was edited"):
        export()
    assert (tmp_path / "kit/src/net.c").read_text() == "mine"


def test_a_users_folder_with_the_same_names_is_no_export(tmp_path):
    (tmp_path / "manifest").write_text("mine")
    with pytest.raises(DeployError, match="holds other files"):
        write_folder(tmp_path, "ours")
    assert (tmp_path / "manifest").read_text() == "mine"


@pytest.mark.parametrize("name", ["x_1.npy", "link", "hard", "net.py", "images", "images/cat/1.png", "."])
def test_not_even_force_replaces_a_named_input(tmp_path, name):
    (tmp_path / "images/cat").mkdir(parents=True)
    for file in ("x_1.npy", "net.py", "images/cat/1.png"):
        (tmp_path / file).write_text("mine")
    (tmp_path / "link").symlink_to("x_1.npy")
    (tmp_path / "hard").hardlink_to(tmp_path / "x_1.npy")
    inputs = [tmp_path / "x_*.npy", f"{tmp_path}/net.py:Net", tmp_path / "images", np.ones(2), None]
    with pytest.raises(DeployError, match="also reads"):
        check_output(tmp_path / name, inputs, force=True)
    (tmp_path / "images/empty.png").touch()
    for free in ("images/new.png", "images/empty.png"):
        check_output(tmp_path / free, inputs)


def test_a_file_of_any_format_is_ours_until_it_is_edited(tmp_path):
    (path := tmp_path / "table.tex").touch()
    (link := tmp_path / "latest").symlink_to(path)
    write_text(path, "first")
    write_text(link, "second")
    assert link.is_symlink() and path.read_text() == "second"
    path.write_text("edited")
    with pytest.raises(DeployError, match="--force"):
        write_text(link, "third")
    assert path.read_text() == "edited"
    write_text(path, "third", force=True)
    assert path.read_text() == "third"


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    with pytest.raises(DeployError, match="--force"), atomic_output(tmp_path / "out") as draft:
        draft.write_text("ours")
        (tmp_path / "out").write_text("mine")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    "name", ["export_v1.nir", "export_v2.nir", "export_v1.onnx", "netx_v1.net", "simulation_v1.npz"]
)
def test_the_outputs_of_earlier_releases_are_replaced(tmp_path, name):
    write_text(shutil.copy(FIXTURES / name, tmp_path), "new")
    assert (tmp_path / name).read_text() == "new"


@pytest.mark.parametrize("name", ["checkpoint_v1.safetensors", "checkpoint_v2.safetensors"])
def test_only_weights_replace_a_checkpoint(tmp_path, name):
    path = shutil.copy(FIXTURES / name, tmp_path)
    with pytest.raises(DeployError, match="holds trained weights"):
        write_text(path, "a report")
    with atomic_output(path) as draft:
        save_file({"w": np.ones(2)}, draft)
    assert list(load_file(path)) == ["w"]


def test_not_even_force_replaces_the_code_of_a_module_or_of_predict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets").mkdir()
    for file, spec in {"nets/small.py": "nets.small:Net", "nets/__init__.py": "nets:Net"}.items():
        (tmp_path / file).write_text("def scores(x): return x")
        with pytest.raises(DeployError, match="also reads"):
            check_output(file, [spec], force=True)
    x, code = images(2, 6, 6, samples=3), "nets/small.py"
    with pytest.raises(DeployError, match="also reads"):
        snn_deploy.export(shift_classifier(), x, "onnx", code, predict=f"{code}:scores", force=True)


def test_other_peoples_files_in_our_formats_are_kept(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "best.pth")
    save_file({"w": np.ones(2)}, tmp_path / "best.safetensors")
    np.savez(tmp_path / "mine.npz", output=[1], predictions=[1])
    with h5py.File(tmp_path / "other.nir", "w") as file:
        file["node/metadata/about"] = "for snn_deploy"
    (tmp_path / "cut.nir").write_bytes((FIXTURES / "export_v1.nir").read_bytes()[:300])
    (tmp_path / "paper.pdf").write_bytes(b"%PDF-1.5\n/PTEX.InfoDict << /Creator (snn-deploy) >>")
    (tmp_path / "notes.html").write_text("<!doctype html>Written by snn-deploy, then by me")
    for path in tmp_path.iterdir():
        with pytest.raises(DeployError, match="not known as an output"):
            check_output(path, weights=True)


def test_export_keeps_an_unrelated_checkpoint_and_its_own_data(tmp_path):
    x, model = images(2, 6, 6, samples=3), shift_classifier()
    np.save(data := tmp_path / "x.npy", x)
    torch.save(model.state_dict(), best := tmp_path / "best.pth")
    with pytest.raises(DeployError, match="force=True"):
        snn_deploy.export(model, data, "onnx", best)
    with pytest.raises(DeployError, match="also reads it"):
        snn_deploy.export(model, data, "onnx", data, force=True)
    assert torch.load(best, weights_only=True).keys() == model.state_dict().keys()
    snn_deploy.export(model, data, "onnx", best, force=True)
    assert b"snn-deploy" in best.read_bytes()[:20]


def test_commands_take_force_and_their_reports_are_known_on_any_machine(cli, tmp_path, cache):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((2, 1, 12, 12)))
    save_checkpoint(tmp_path / "net.safetensors", zoo.build("demo", width=0.25, input_shape=(1, 12, 12)))
    (tmp_path / "charts").mkdir()
    for command, names in {
        "profile --csv a.csv --html a.html --figures charts": ["a.csv", "a.html", "charts/firing_rates.pdf"],
        "simulate --save a.npz --plot a.png": ["a.npz", "a.png"],
        "simulate --plot a.svg": ["a.svg"],
    }.items():
        arguments = [*command.split(), "net.safetensors", "--data", "x.npy"]
        for name in reversed(names):
            (tmp_path / name).write_text("mine")
            assert f"cannot write {name}" in cli(*arguments, cwd=tmp_path).stderr
        assert cli(*arguments, "--force", cwd=tmp_path).returncode == 0
        for name in names:
            check_output(tmp_path / name)
    assert {path.stem for path in (tmp_path / "charts").iterdir()} == set(CHARTS)
    assert not list(cache.iterdir())


@pytest.mark.parametrize("as_folder", [False, True])
def test_of_two_writers_at_once_one_wins_whole_and_says_so(tmp_path, as_folder):
    both_drafted, path = Barrier(2), tmp_path / "out"
    parts = ("a", "b") if as_folder else ("",)

    def write(text):
        with collecting() as warnings, atomic_output(path) as draft:
            for part in parts:
                (draft / part).parent.mkdir(exist_ok=True)
                (draft / part).write_text(text)
            both_drafted.wait(10)
        return [text for warning in warnings if "Another run wrote" in warning]

    with ThreadPoolExecutor(2) as pool:
        [last] = [text for said in pool.map(write, ["one", "two"]) for text in said]
    assert {(path / part).read_text() for part in parts} == {last}
    assert list(tmp_path.iterdir()) == [path]


def test_force_replaces_our_names_in_a_folder_and_keeps_the_rest(tmp_path):
    with atomic_output(kit := tmp_path / "kit") as draft:
        draft.mkdir()
        for name in ("manifest", "stale", "edited"):
            (draft / name).write_text("ours")
    for name in ("manifest", "edited", "thesis"):
        (kit / name).write_text("mine")
    write_folder(kit, "new", force=True)
    found = {path.name: path.read_text() for path in kit.glob("[!.]*")}
    assert found == {"manifest": "new", "edited": "mine", "thesis": "mine"}


@pytest.mark.parametrize("name", ["n" * 300, f"new/{'n' * 300}/out"])
def test_a_name_that_is_too_long_leaves_nothing(tmp_path, name):
    with pytest.raises(DeployError, match="name too long"):
        write_text(tmp_path / name, "result")
    assert not list(tmp_path.iterdir())


def test_a_folder_without_a_record_needs_force(tmp_path):
    shutil.unpack_archive(FIXTURES / "loihi2_folder_v1.zip", kit := tmp_path / "kit")
    with pytest.raises(DeployError, match="--force"):
        write_folder(kit, "new")
    write_folder(kit, "new", force=True)
    assert (kit / "manifest").read_text() == "new"
