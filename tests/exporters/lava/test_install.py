"""The installer, on a small wheel that pip finds in a folder."""

import hashlib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from snn_deploy.messages.errors import DeployError
from snn_exporters.lava.install import Wheel, lava_python


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    path = tmp_path / "sample-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("lava/sample.py", "whole = True\n")
        archive.writestr(
            "sample-1.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: sample\nVersion: 1\nRequires-Python: <3\n",
        )
        archive.writestr("sample-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("sample-1.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("SNN_DEPLOY_CACHE", str(tmp_path / "the cache é"))
    monkeypatch.delenv("SNN_DEPLOY_LAVA_PYTHON", raising=False)
    return Wheel("sample", "1", hashlib.sha256(path.read_bytes()).hexdigest(), 1)


def test_first_runs_at_once_install_once_and_say_so(wheel, caplog):
    def first_run(_):
        return (lava_python([wheel])[1][0] / "lava" / "sample.py").read_text()

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(first_run, range(3))) == {"whole = True\n"}
    assert caplog.text.count("installing sample 1") == 1


def test_a_folder_that_lost_its_files_is_filled_again(wheel):
    (wheel.folder / "left over").mkdir(parents=True)
    assert (lava_python([wheel])[1][0] / "lava" / "sample.py").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"sha256": "0" * 64}, "DO NOT MATCH THE HASHES"), ({"version": "2"}, "No matching distribution")],
)
def test_a_wrong_or_missing_wheel_leaves_nothing_and_says_what_to_do(change, cause, wheel):
    with pytest.raises(
        DeployError, match=f"(?s){cause}.*pip install --no-deps --ignore-requires-python --target"
    ):
        lava_python([replace(wheel, **change)])
    assert not [entry for entry in wheel.folder.parent.iterdir() if entry.is_dir()]


def test_a_cache_that_cannot_be_written_says_what_to_do(wheel):
    wheel.folder.parent.write_text("a file, since permissions do not stop root")
    with pytest.raises(DeployError, match=r"(?s)cannot write to.*SNN_DEPLOY_CACHE.*SNN_DEPLOY_LAVA_PYTHON"):
        lava_python([wheel])
