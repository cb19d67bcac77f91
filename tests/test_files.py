import os
import py_compile
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file
from torch.utils.data import DataLoader, Dataset

from snn_deploy.data import open_samples
from snn_deploy.files import atomic_output, write_text
from snn_deploy.files.user_code import resolve
from snn_deploy.messages.errors import DeployError


def write_folder(path, text):
    with atomic_output(path) as draft:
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
    with pytest.raises(KeyboardInterrupt), atomic_output(tmp_path / "out") as draft:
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


@pytest.mark.parametrize("name", ["x_1.npy", "y_1.npy", "link", "hard", "sizes_of_net.py", "table.txt"])
def test_no_output_replaces_what_was_read_however_it_was_found(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "sizes_of_net", raising=False)
    np.save(tmp_path / "x_1.npy", np.ones((2, 3)))
    np.save(tmp_path / "y_1.npy", np.arange(2))
    (tmp_path / "link").symlink_to("y_1.npy")
    (tmp_path / "hard").hardlink_to(tmp_path / "x_1.npy")
    (tmp_path / "table.txt").write_text("1 2")
    (tmp_path / "sizes_of_net.py").write_text(f"open({str(tmp_path / 'table.txt')!r}).close()")
    py_compile.compile(tmp_path / "sizes_of_net.py")
    (tmp_path / "net.py").write_text("import sizes_of_net")
    open_samples(tmp_path / "x_*.npy")
    resolve(f"{tmp_path}/net.py:sizes_of_net")
    before = (tmp_path / name).read_bytes()
    with pytest.raises(DeployError, match="also reads it"):
        write_text(tmp_path / name, "result")
    assert (tmp_path / name).read_bytes() == before


def test_a_program_may_replace_what_it_read_itself_or_we_wrote(tmp_path):
    (path := tmp_path / "out.npy").write_text("earlier")
    assert path.read_text() == "earlier"
    for value in (1, 2):
        with atomic_output(path) as draft:
            np.save(draft, [[value]])
        assert next(open_samples(path).batches(1, temporal=False)).x == value


@pytest.mark.parametrize("name", ["n" * 300, f"new/{'n' * 300}/out"])
def test_a_name_that_is_too_long_leaves_nothing(tmp_path, name):
    with pytest.raises(DeployError, match="name too long"):
        write_text(tmp_path / name, "result")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("edited", [None, "run.py", "README.md", "manifest.json"])
def test_a_folder_of_the_first_release_is_replaced_unless_it_was_edited(tmp_path, edited):
    shutil.unpack_archive(
        Path(__file__).with_name("fixtures") / "loihi2_folder_v1.zip", kit := tmp_path / "kit"
    )
    for path in kit.iterdir():
        os.utime(path, (1e9, 1e9))
    if edited:
        (kit / edited).write_text((kit / edited).read_text() + "\n")
    with pytest.raises(DeployError, match="empty folder") if edited else nullcontext():
        write_folder(kit, "new")
    assert (kit / "run.py").exists() == bool(edited)


class Parts(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.load(self.paths[index])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_file_that_only_a_loaders_worker_reads_is_kept(tmp_path):
    paths = [tmp_path / f"{index}.npy" for index in range(4)]
    for path in paths:
        np.save(path, np.ones(3))
    loader = DataLoader(Parts(paths), 2, num_workers=1, multiprocessing_context="fork")
    assert len(list(open_samples(loader).batches(2, temporal=False))) == 2
    with pytest.raises(DeployError, match="also reads it"):
        write_text(paths[3], "output")
    assert np.load(paths[3]).sum() == 3


def test_data_and_weights_that_code_may_have_read_from_c_are_kept(tmp_path):
    def hdf5(path, key):
        with h5py.File(path, "w") as file:
            file[key] = 1

    def weights(path):
        save_file({"w": np.ones(2)}, path)

    hdf5(tmp_path / "data", "x")
    hdf5(tmp_path / "network", "node")
    weights(tmp_path / "weights")
    for name in ("data", "weights"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(DeployError, match=f"it holds .* {name}"), atomic_output(tmp_path / name) as draft:
            hdf5(draft, "node")
        assert (tmp_path / name).read_bytes() == before
    with atomic_output(tmp_path / "weights") as draft:
        weights(draft)
    write_text(tmp_path / "network", "another export")
