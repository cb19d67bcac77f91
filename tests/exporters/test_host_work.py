"""Every artefact states what its host must do to the data first, and to the output after."""

import json

import h5py
import nir
import numpy as np
import onnx
import pytest
from torch import nn

import snn_deploy
from snn_deploy.data import open_samples
from tests.support.models import Apply, EachStep, conv_block, exact

READERS = {
    "nir": lambda path: json.loads(nir.read(path).metadata["snn_deploy"]),
    "onnx": lambda path: json.loads(onnx.load(path).metadata_props[0].value),
    "loihi2": lambda path: json.loads((path / "manifest.json").read_text())["interface"],
    "netx": lambda path: json.loads(h5py.File(path).attrs["snn_deploy"])["interface"],
}


def exported(target, path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 2, 4, 4), np.uint8)
    data = open_samples(pixels, mean=[0.25, 0.5], std=[0.5])
    layers = conv_block(2, 4), EachStep(nn.Flatten(), nn.Linear(64, 3)), Apply(lambda x: x.amax(0))
    model = exact(nn.Sequential(Apply(lambda x: x.expand(4, *x.shape)), *layers))
    snn_deploy.export(model, data, target, path)
    return path


@pytest.mark.parametrize("target", READERS)
def test_in_the_metadata(tmp_path, target):
    stated = READERS[target](exported(target, tmp_path / "net"))
    first = stated["preprocessing"]
    assert (first["divisor"], np.ravel(first["mean"]).tolist(), np.ravel(first["std"])[0]) == (
        255,
        [0.25, 0.5],
        0.5,
    )
    assert (first["mean"], first["event_bins"]) == ([[[0.25]], [[0.5]]], None)
    assert bool(stated["host_readout"]) == (target != "onnx")


def test_in_the_c_header(tmp_path):
    header = (exported("c", tmp_path / "net") / "snn.h").read_text()
    assert "1. divide by 255\n *   2. subtract the mean (0.25, 0.5) along the first axis" in header
