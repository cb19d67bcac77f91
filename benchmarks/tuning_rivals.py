"""Other ways to the demo's two budgets, and each network's worst case under attack.

    python benchmarks/tuning_rivals.py [--cache FOLDER] [--only NAME ...]

Run `tuning.py` first: this reads its weights, and how long it took.
"""

import argparse
import copy
import json
import tempfile
import time
from functools import partial
from math import inf
from pathlib import Path

import torch
import tuning_networks as networks
from torch import nn
from torch.utils.data import TensorDataset

import snn_deploy
from snn_deploy.frontends.checkpoint import load_checkpoint
from snn_deploy.integers import rounded
from snn_deploy.nn import zoo
from snn_deploy.training.loop import fit
from snn_deploy.training.recipe import Recipe

CHOICE_SAMPLES, ATTACKED_SAMPLES, TIMED_SAMPLES = 1000, 500, 6400
HALVINGS = 6


def energy(model, data):
    return snn_deploy.profile(model, data).per_sample.energy_j


def firmware(model, data):
    with tempfile.TemporaryDirectory() as folder:
        details = snn_deploy.export(model, data, "c", folder, precision="fixed", max_loss=inf).details
    return details["flash_bytes"], details["emulated_instructions"]


def cut(model, share, bits):
    """Each layer that takes spikes loses its smallest weights."""
    model = copy.deepcopy(model)
    for index, layer in enumerate(
        each for each in model.modules() if isinstance(each, nn.Conv2d | nn.Linear)
    ):
        weight = layer.weight.data
        kept = weight.abs() > weight.abs().quantile(share if index else 0)
        layer.weight.data = rounded(weight * kept, bits)
    return model


def least_cut(model, bits, fits):
    too_few, enough = 0.0, 1.0
    for _ in range(HALVINGS):
        share = (too_few + enough) / 2
        too_few, enough = (too_few, share) if fits(cut(model, share, bits)) else (share, enough)
    return cut(model, enough, bits)


def untuned_for_energy(demo, cache):
    x = demo.train[0][:CHOICE_SAMPLES]
    limit = energy(demo.model, x) / 5
    return least_cut(demo.model, 8, lambda model: energy(model, x) <= limit)


def untuned_for_firmware(demo, cache):
    def fits(model):
        flash, instructions = firmware(model, demo.train[0][:64])
        return flash <= 16_000 and instructions <= 1.2e6

    return least_cut(demo.model, 4, fits)


def narrower(width, run, demo, cache):
    """Trained from the start with TET, for the CPU time of that run of tuning."""
    path = cache / f"narrower-{width}.safetensors"
    if not path.exists():
        torch.manual_seed(0)
        few, start = TensorDataset(*(each[:TIMED_SAMPLES] for each in demo.train)), time.process_time()
        fit(zoo.build("demo", width=width), few, Recipe(epochs=1))
        an_epoch = (time.process_time() - start) * len(demo.train[0]) / TIMED_SAMPLES
        seconds = json.loads((cache / f"tuned-{run}.json").read_text())["cpu_seconds"]
        recipe = {"epochs": max(round(seconds / an_epoch), 1), "learning_rate": 5e-3, "weight_decay": 0.02}
        snn_deploy.train(zoo.build("demo", width=width), demo.train, path, **recipe)
        print(f"width {width}: {recipe['epochs']} epochs in {time.process_time() - start:.0f} s", flush=True)
    return load_checkpoint(path).model


def tuned(run, demo, cache):
    return load_checkpoint(cache / f"tuned-{run}.safetensors").model


NETWORKS = {
    "original": lambda demo, cache: demo.model,
    "tuned-energy": partial(tuned, "energy"),
    "tuned-energy-rte": partial(tuned, "energy-rte"),
    "untuned-energy": untuned_for_energy,
    "narrower": partial(narrower, 0.375, "energy"),
    "tuned-firmware": partial(tuned, "firmware"),
    "untuned-firmware": untuned_for_firmware,
}


def row(name, model, test):
    graph = snn_deploy.capture(model, test[0][:8])
    counted, (flash, instructions) = snn_deploy.profile(graph, test), firmware(graph, test)
    in_c = snn_deploy.simulate(graph, test, "c", precision="fixed", max_loss=inf)
    few = tuple(each[:ATTACKED_SAMPLES] for each in test)
    attacked = snn_deploy.attack(graph, few, iterations=10, queries=200, transfer=False)
    return (
        f"| {name} | {counted.per_sample.energy_j * 1e9:.0f} | {flash:,} | {instructions:,} "
        f"| {counted.accuracy:.2%} | {in_c.accuracy:.2%} | {attacked.worst_case:.1%} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("runs/tuning"))
    parser.add_argument("--only", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    demo = networks.demo(arguments.cache, None)
    print("| Network | nJ | Flash | Instructions | Accuracy | In C | Worst case |")
    for name in arguments.only:
        print(row(name, NETWORKS[name](demo, arguments.cache), demo.test), flush=True)


if __name__ == "__main__":
    main()
