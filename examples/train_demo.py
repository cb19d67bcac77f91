"""Train the network that `snn-deploy demo` runs: a warm start with TET, then RTE. About 20 CPU-minutes.

    python examples/train_demo.py FASHION_MNIST_FOLDER snn_deploy/demo_files

The folder holds Fashion-MNIST's four gzipped IDX files (Debian: dataset-fashion-mnist).
"""

import argparse
import logging
from pathlib import Path

import fashion_mnist
import numpy as np
import torch

import snn_deploy
from snn_deploy.nn import zoo

STAGES = (
    {"method": "tet", "epochs": 7, "learning_rate": 5e-3, "seed": 0},
    {"method": "rte", "epochs": 4, "learning_rate": 2e-3, "seed": 1, "gamma": 3, "attack_steps": 3},
)
SHIPPED_IMAGES = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--limit", type=int, help="use only this many images, for a quick trial")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    torch.set_num_threads(1)  # the order of summation, and so the weights, depend on the thread count

    train, test = (fashion_mnist.read(arguments.data, split, arguments.limit) for split in ("train", "t10k"))
    torch.manual_seed(0)
    model, path = zoo.build("demo"), arguments.output / "demo.safetensors"
    for stage in STAGES:
        result = snn_deploy.train(model, train, path, test_data=test, weight_decay=0.02, **stage)
        print(f"after {stage['method']}: {result.accuracy:.2%} on the test set")
    x, y = test
    np.savez_compressed(arguments.output / "images.npz", x=x[:SHIPPED_IMAGES], y=y[:SHIPPED_IMAGES])


if __name__ == "__main__":
    main()
