import argparse
import collections
import pathlib

import pytest
import torch
from torch.torch_version import TorchVersion

from snn_deploy.files.torch_files import load_torch_file
from snn_deploy.messages.diagnostics import collecting
from snn_deploy.messages.errors import DeployError

containers = pytest.mark.parametrize("zipped", [True, False])


class Settings:
    def __init__(self):
        self.rate = 0.1


@containers
def test_a_trainers_objects_are_passed_over(tmp_path, zipped):
    logs = [collections.deque([1, 2], 5), collections.deque([1]), collections.defaultdict(list, a=[1])]
    saved = {"w": torch.ones(2), "rest": [Settings(), pathlib.Path("a"), range(3), *logs]}
    torch.save(saved, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    assert load_torch_file(tmp_path / "a.pth")["w"].tolist() == [1, 1]


@containers
def test_a_later_protocol_is_named_as_the_cause(tmp_path, zipped):
    torch.save({}, tmp_path / "a.pth", pickle_protocol=4, _use_new_zipfile_serialization=zipped)
    with pytest.raises(DeployError, match="pickle protocol 4"):
        load_torch_file(tmp_path / "a.pth")


def test_the_callers_safe_globals_stay(tmp_path):
    torch.save({"args": argparse.Namespace(a=1), "other": Settings()}, tmp_path / "a.pth")
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        load_torch_file(tmp_path / "a.pth")
        assert set(torch.serialization.get_safe_globals()) == before


@pytest.mark.parametrize(("version", "warned"), [("2.9.1+cpu", 1), ("2.10.0+cpu", 0)])
def test_an_old_torch_is_warned_of(tmp_path, monkeypatch, version, warned):
    torch.save({}, tmp_path / "a.pth")
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    with collecting() as warnings:
        load_torch_file(tmp_path / "a.pth")
    assert ["can run code" in text for text in warnings] == [True] * warned
