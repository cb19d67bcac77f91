"""The tables and figures of the TS-SNN and RTE papers, for small networks.

    python examples/compare_runs.py TRAIN TEST runs

TRAIN and TEST are .npz files with `x` and `y`, or both the folder of Fashion-MNIST. `runs/shifts` gets
TS-SNN's Tables 4 and 5 and its Fig. 7, and `runs/methods` RTE's Table 1 and its Figs. 1, 4 and 6.
Checkpoints that are already there are not trained again.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import fashion_mnist
import numpy as np

import snn_deploy

SHIFTS = {name: {"shift": name, "method": "ce"} for name in ("none", "paper", "past")}
EVENTS = {"temporal": True, "width": 0.5, "epochs": 10, "batch_size": 32, "learning_rate": 0.01}
IMAGES = {"epochs": 4, "learning_rate": 0.005, "augment": ["flip"]}
SHIFT_COLUMNS = "accuracy,firing_rate,ac,mac,energy_j,latency_steps,buffer_bits"

METHODS = {name: {"method": name} for name in ("tet", "at", "rat", "mppd", "trades", "rte")}
METHODS["at+sr"] = {"method": "at", "sr": 0.002}
ROBUST = {"shift": "none", "width": 0.5, "epochs": 3, "learning_rate": 0.01, "attack_steps": 3, "gamma": 6}
ATTACK = {"eps": 8 / 255, "iterations": 10, "queries": 200, "batch_size": 125}


def read(path: Path, split: str, limit: int) -> tuple[np.ndarray, np.ndarray]:
    if path.is_dir():
        return fashion_mnist.read(path, split, limit)
    with np.load(path) as data:
        return data["x"][:limit], data["y"][:limit]


def compare(folder, rows, seeds, train, measure, columns=None):
    """Train each row's network from each seed, measure it, and write the table and the figures."""
    files = {name: [] for name in rows}
    for name, options in rows.items():
        for seed in range(seeds):
            checkpoint = folder / f"{name}-{seed}.safetensors"
            if not checkpoint.exists():
                train(checkpoint, seed=seed, resume=True, **options)
            files[name].append(checkpoint.with_suffix(".json"))
            files[name][-1].write_text(json.dumps(measure(snn_deploy.load(checkpoint)).to_dict()))
    print(snn_deploy.table(files, columns=columns, figures=folder), flush=True)
    (folder / "table.tex").write_text(snn_deploy.table(files, columns=columns, format="latex").text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("train", "test", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", choices=("shifts", "methods"))
    parser.add_argument("--temporal", action="store_true", help="the data is event frames")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--limit", type=int, default=20_000, help="most samples to train and to profile on")
    parser.add_argument("--attacked", type=int, default=500, help="most samples to attack")
    parser.add_argument("--attacks", default="fgsm,pgd-10,pgd-50,apgd-ce,apgd-dlr,square")
    parser.add_argument(
        "--precision", choices=("float", "fixed"), default="float", help="of what is attacked"
    )
    parser.add_argument("--convention", default="events")
    asked = parser.parse_args()
    training, (x, y) = read(asked.train, "train", asked.limit), read(asked.test, "t10k", asked.limit)
    train = partial(snn_deploy.train, "demo", training)

    if asked.only != "methods":
        recipe = EVENTS if asked.temporal else IMAGES
        profile = partial(snn_deploy.profile, data=(x, y), convention=asked.convention)
        compare(
            asked.output / "shifts", SHIFTS, asked.seeds, partial(train, **recipe), profile, SHIFT_COLUMNS
        )
    if asked.only != "shifts":
        recipe, few = {"temporal": asked.temporal, **ROBUST}, (x[: asked.attacked], y[: asked.attacked])
        attack = partial(
            snn_deploy.attack, data=few, attacks=asked.attacks, precision=asked.precision, **ATTACK
        )
        compare(asked.output / "methods", METHODS, asked.seeds, partial(train, **recipe), attack)


if __name__ == "__main__":
    main()
