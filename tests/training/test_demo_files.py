from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch

from snn_deploy.data import open_samples
from snn_deploy.frontends.checkpoint import load_checkpoint

FOLDER = Path(str(files("snn_deploy") / "demo_files"))
DEBIAN_TEST_SET = Path("/usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz")


@torch.no_grad()
def accuracy(data):
    model = load_checkpoint(FOLDER / "demo.safetensors").model
    batches = open_samples(data).batches(100, temporal=False, shape=(1, 28, 28))
    return np.concatenate([model(torch.tensor(b.x)).argmax(1).numpy() == b.y for b in batches]).mean()


def test_the_shipped_files_are_small_and_belong_together():
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 1_000_000
    assert accuracy(FOLDER / "images.npz") >= 0.85


@pytest.mark.skipif(not DEBIAN_TEST_SET.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_demo_network_scores_85_percent_on_the_full_test_set():
    assert accuracy(DEBIAN_TEST_SET) >= 0.85
