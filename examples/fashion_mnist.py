"""Fashion-MNIST for the other examples, from its four gzipped IDX files (Debian: dataset-fashion-mnist)."""

import gzip
from pathlib import Path

import numpy as np


def read(folder: Path, split: str, limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The first `limit` images and labels of `split`, which is "train" or "t10k"."""
    images = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    x = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28)
    return x[:limit], np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)[:limit]
