"""Time the settling of the reading on small jobs, in CPU seconds. The first also pays for imports.

python benchmarks/reading_speed.py
"""

import time

import numpy as np
import torch
from torch import nn

from snn_deploy import open_samples
from snn_deploy.nn import LIF, zoo
from snn_deploy.settling.models import settle
from snn_deploy.settling.said import Said

SAMPLES = 128


def time_first(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 128), LIF(), nn.Linear(128, 10), LIF())


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    images, labels = rng.integers(0, 256, (SAMPLES, 1, 28, 28), np.uint8), rng.integers(0, 10, SAMPLES)
    jobs = {
        "The demo's network, on bytes": (
            zoo.build("demo", classes=10, input_shape=(1, 28, 28)),
            images,
            None,
        ),
        "Two layers on [T, B, 784], static bytes, T=25": (time_first(784), images.reshape(SAMPLES, -1), 25),
        "Two layers on [T, B, 700], events, T=100": (
            time_first(700),
            rng.random((SAMPLES, 100, 700)) < 0.05,
            None,
        ),
    }
    for name, (model, x, steps) in jobs.items():
        start = time.process_time()
        reading = settle(model, open_samples((x, labels)), Said(steps=steps)).reading
        seconds = time.process_time() - start
        print(f"{name}: {seconds:.2f} s, layout {reading.layout.value}, T={reading.steps.value}")


if __name__ == "__main__":
    main()
