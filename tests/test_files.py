import pytest

from snn_deploy.errors import DeployError
from snn_deploy.files import atomic_output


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
    assert {path.read_text() for path in tmp_path.glob("*/*")} == {"second", "mine"}


def test_an_interruption_leaves_the_earlier_file_and_no_draft(tmp_path):
    (tmp_path / "out").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), atomic_output(tmp_path / "out") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
