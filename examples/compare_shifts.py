"""No shift, the paper's shift and the past-only shift: accuracy, energy and latency.

    python examples/compare_shifts.py nmnist_train.npz nmnist_test.npz runs/nmnist --temporal
    python examples/compare_shifts.py cifar10_train.npz cifar10_test.npz runs/cifar10

Each file holds `x` and `y`.
Checkpoints that are already in the output folder are evaluated without being trained again.
"""

import argparse
from pathlib import Path
from statistics import mean, stdev

import numpy as np

import snn_deploy

SHIFTS, SEEDS = ("none", "paper", "past"), (0, 1, 2)
EVENTS = {"temporal": True, "width": 0.5, "epochs": 10, "batch_size": 32, "learning_rate": 0.01}
IMAGES = {"epochs": 4, "learning_rate": 0.005, "augment": ["flip"]}


def read(path: str, limit: int) -> tuple[np.ndarray, np.ndarray]:
    with np.load(path) as data:
        return data["x"][:limit], data["y"][:limit]


def spread(values: list[float]) -> str:
    return f"{mean(values):.2f} ± {stdev(values):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("output", type=Path)
    parser.add_argument("--temporal", action="store_true", help="the data is event frames")
    parser.add_argument("--limit", type=int, default=20_000, help="most samples to train and to test on")
    arguments = parser.parse_args()
    training, test = (read(path, arguments.limit) for path in (arguments.train, arguments.test))
    options = {"method": "ce", **(EVENTS if arguments.temporal else IMAGES)}

    paths = {
        (shift, seed): arguments.output / f"{shift}-{seed}.safetensors" for shift in SHIFTS for seed in SEEDS
    }
    for (shift, seed), path in paths.items():
        if not path.exists():
            snn_deploy.train("demo", training, path, shift=shift, seed=seed, resume=True, **options)
            print(f"trained {path}", flush=True)

    print("| Shift | Accuracy, % | Energy, µJ | Firing rate, % | Steps a sample | Buffer bits |")
    print("|---|---|---|---|---|---|")
    for shift in SHIFTS:
        runs = [snn_deploy.profile(snn_deploy.load(paths[shift, seed]), test) for seed in SEEDS]
        cells = [
            shift,
            spread([100 * run.accuracy for run in runs]),
            spread([1e6 * run.per_sample.energy_j for run in runs]),
            spread([100 * run.firing_rate for run in runs]),
            f"{runs[0].timesteps} + {runs[0].latency_steps}",
            f"{runs[0].buffer_bits:,}",
        ]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
