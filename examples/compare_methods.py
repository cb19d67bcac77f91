"""TET, AT, RAT, TRADES and RTE: clean and worst-case accuracy in float and fixed point.

    python examples/compare_methods.py FASHION_MNIST_FOLDER runs/methods

Checkpoints that are already in the output folder are evaluated without being trained again.
"""

import argparse
from pathlib import Path
from statistics import mean, stdev

import fashion_mnist

import snn_deploy

METHODS, SEEDS = ("tet", "at", "rat", "trades", "rte"), (0, 1, 2)
OPTIONS = {"shift": "none", "width": 0.5, "epochs": 3, "learning_rate": 0.01, "attack_steps": 3, "gamma": 6}
ATTACK = {"eps": 8 / 255, "iterations": 10, "queries": 200, "transfer": False, "batch_size": 125}
MOST_ATTACKED = 500


def spread(values: list[float]) -> str:
    return f"{100 * mean(values):.1f} ± {100 * stdev(values):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--limit", type=int, default=20_000, help="most samples to train on")
    arguments = parser.parse_args()
    training = fashion_mnist.read(arguments.data, "train", arguments.limit)
    test = fashion_mnist.read(arguments.data, "t10k", min(arguments.limit, MOST_ATTACKED))

    paths = {
        (method, seed): arguments.output / f"{method}-{seed}.safetensors"
        for method in METHODS
        for seed in SEEDS
    }
    for (method, seed), path in paths.items():
        if not path.exists():
            snn_deploy.train("demo", training, path, method=method, seed=seed, resume=True, **OPTIONS)
            print(f"trained {path}", flush=True)

    print("| Method | Clean | Worst case | Clean, fixed | Worst case, fixed | Masked gradients |")
    print("|---|---|---|---|---|---|")
    for method in METHODS:
        graphs = [snn_deploy.load(paths[method, seed]) for seed in SEEDS]
        cells, masked = [method], []
        for precision in ("float", "fixed"):
            runs = [snn_deploy.attack(graph, test, precision=precision, **ATTACK) for graph in graphs]
            cells += [spread([run.clean for run in runs]), spread([run.worst_case for run in runs])]
            masked += [run.gradient_masking for run in runs]
        cells.append(f"{masked.count(True)} of {len(masked)} runs")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
