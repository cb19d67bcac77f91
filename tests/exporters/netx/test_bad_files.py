import os
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest

from snn_deploy.messages.errors import DeployError
from snn_exporters.netx import read_netx
from tests.exporters.netx.files import conv, dense, neuron, pool, weights, write

OURS = Path(__file__).parents[2] / "fixtures/netx_v1.net"
ROUNDS = 1000 if os.environ.get("SNN_DEPLOY_EXHAUSTIVE") else 120


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ([dense(3, 4, **neuron(type="SDNN"))], "sigma-delta"),
        ([dense(3, 4, **neuron(type="RF_PHASE"))], "resonate-and-fire"),
        ([dense(3, 4, **neuron(gradedSpike=True))], "graded spikes"),
        ([dense(3, 4, type="dense_rec")], "recurrent"),
        ([dense(3, 4), {"type": "add"}], "unknown type .'add'"),
        ([dense(3, 4), dense(2, 5)], "Layer 1 .* takes 5 inputs"),
        ([dense(3, 4, weight=np.full((3, 4), np.nan))], "nan in its weight"),
        ([dense(3, 4, delay=[0, -1, 2])], "-1 to 2 in its delay"),
        ([dense(3, 4, delay=[0, 1])], "delays of shape"),
        ([dense(3, 4, shape=[2**20, 2**20])], "limit"),
        ([dense(3, 4), conv([2, 4, 4], 3)], "cannot make shape"),
        ([{"type": "flatten"}], "no layer of neurons"),
    ],
)
def test_what_cannot_be_read_is_named(layers, words, tmp_path):
    with pytest.raises(DeployError, match=words):
        read_netx(write(tmp_path / "a.net", layers))


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (dense(3, 4, delay=[0, 70, 2]), "cut to Loihi's 62"),
        (dense(3, 4, weight=np.resize([255, -3], (3, 4))), "floored to even"),
        (dense(3, 4, bias=[0.5, 1, 2]), "fractions in its bias"),
        (dense(3, 4, bias=[1, 1, 2], delay=[0, 1, 2]), "SLAYER delays both"),
        (dense(3, 4, **neuron(weight_exp=2)), "weight_exp"),
    ],
)
def test_what_lava_dl_would_change_is_warned_of(layer, words, tmp_path):
    [warning] = read_netx(write(tmp_path / "a.net", [layer])).warnings
    assert words in warning


def test_links_and_huge_arrays_are_refused(tmp_path):
    with h5py.File(path := write(tmp_path / "a.net", [dense(3, 4)]), "a") as file:
        file["layer/1"] = h5py.ExternalLink(write(tmp_path / "b.net", [dense(2, 3)]), "layer/0")
    with pytest.raises(DeployError, match="links to other data"):
        read_netx(path)
    with h5py.File(write(path, [dense(3, 4)]), "a") as file:
        file.create_dataset("layer/0/bias", (2**20, 2**20), "f", chunks=(8, 8))
    with pytest.raises(DeployError, match="limit"):
        read_netx(path)


@pytest.mark.slow
def test_any_field_may_hold_anything(tmp_path):
    random, read = np.random.default_rng(0), 0
    odd = [0, 1, -1, 3, 2**40, np.inf, 0.5, True, "text", [], [1, 2], [[1], [2]], [1, 1, 1, 1], weights(4, 4)]
    odd += [
        np.float16(60000),
        np.uint64(2**63),
        np.array([b"a", b"b"]),
        np.ones(2, complex),
        weights(4, 1, 2, 2),
    ]
    for _ in range(ROUNDS):
        layers = [
            {"type": "input", "shape": [2, 4, 5], "weight": 30, "bias": 2} | neuron(),
            conv([4, 4, 4], 2, bias=weights(4), delay=[0, 1, 2, 0]),
            pool([4, 2, 2]),
            dense(4, 16, bias=weights(4), delay=[0, 1, 2, 0]),
        ][random.integers(4) :]
        layer = layers[random.integers(len(layers))]
        key = random.choice(list(layer))
        del layer[key]
        if key != "type" and random.random() < 0.9:
            layer[key] = odd[random.integers(len(odd))]
        with suppress(DeployError):
            read += bool(read_netx(write(tmp_path / "a.net", layers)))
    assert 0 < read < ROUNDS


def test_any_byte_may_be_damaged(tmp_path):
    random, whole, read = np.random.default_rng(0), np.fromfile(OURS, np.uint8), 0
    for _ in range(ROUNDS // 2):
        damaged = whole.copy()
        damaged[random.choice(np.flatnonzero(whole), 2)] = random.integers(0, 256, 2)
        damaged.tofile(tmp_path / "a.net")
        with suppress(DeployError):
            read += bool(read_netx(tmp_path / "a.net"))
    assert 0 < read < ROUNDS // 2
