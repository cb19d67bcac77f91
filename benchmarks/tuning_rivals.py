"""Other ways to the demo's two budgets, and each network's worst case under attack.

    python benchmarks/tuning_rivals.py [--cache FOLDER] [--only NAME ...]

Run `tuning.py` first: this reads its weights.
"""

import argparse
import copy
import tempfile
import time
from functools import partial
from math import inf
from pathlib import Path

import torch
import tuning_networks as networks
from torch import nn

import snn_deploy
from snn_deploy.frontends.checkpoint import load_checkpoint
from snn_deploy.integers import rounded
from snn_deploy.nn import zoo

CHOICE_SAMPLES, ATTACKED_SAMPLES = 1000, 500
WIDTH = 0.375
HALVINGS = 6


def energy(model, data):
    return snn_deploy.profile(model, data).per_sample.energy_j


def firmware(model, data):
    with tempfile.TemporaryDirectory() as folder:
        details = snn_deploy.export(model, data, "c", folder, precision="fixed", max_loss=inf).details
    return details["flash_bytes"], details["emulated_instructions"]


def cut(model, share, bits, spared):
    """Each layer loses its smallest weights, but for the first `spared`."""
    model = copy.deepcopy(model)
    layers = [each for each in model.modules() if isinstance(each, nn.Conv2d | nn.Linear)]
    for index, layer in enumerate(layers):
        weight = layer.weight.data
        kept = weight.abs() > weight.abs().quantile(0 if index < spared else share)
        layer.weight.data = rounded(weight * kept, bits)
    return model


def least_cut(model, bits, fits, spared=0):
    too_few, enough = 0.0, 1.0
    for _ in range(HALVINGS):
        share = (too_few + enough) / 2
        too_few, enough = (too_few, share) if fits(cut(model, share, bits, spared)) else (share, enough)
    return cut(model, enough, bits, spared) if enough < 1 else None


def untuned_for_energy(demo, cache):
    x = demo.train[0][:CHOICE_SAMPLES]
    limit = energy(demo.model, x) / 5
    return least_cut(demo.model, 8, lambda model: energy(model, x) <= limit)


def untuned_for_firmware(demo, cache):
    def fits(model):
        flash, instructions = firmware(model, demo.train[0][:64])
        return flash <= 16_000 and instructions <= 1.2e6

    return least_cut(demo.model, 4, fits, spared=1)  # zeros in the dense first layer save nothing


def narrower(demo, cache):
    """Trained from the start with TET, as in the demo's own first stage."""
    path = cache / f"narrower-{WIDTH}.safetensors"
    if not path.exists():
        torch.manual_seed(0)
        model, start = zoo.build("demo", width=WIDTH), time.process_time()
        snn_deploy.train(model, demo.train, path, epochs=7, learning_rate=5e-3, weight_decay=0.02)
        print(f"The narrower network took {time.process_time() - start:.0f} CPU-seconds", flush=True)
    return load_checkpoint(path).model


def tuned(run, demo, cache):
    return load_checkpoint(cache / f"tuned-{run}.safetensors").model


NETWORKS = {
    "original": lambda demo, cache: demo.model,
    "tuned-energy": partial(tuned, "energy"),
    "tuned-energy-rte": partial(tuned, "energy-rte"),
    "untuned-energy": untuned_for_energy,
    "narrower": narrower,
    "tuned-firmware": partial(tuned, "firmware"),
    "untuned-firmware": untuned_for_firmware,
}


def row(name, model, test):
    if model is None:
        return f"| {name} | No share of pruning that was tried meets the budget |"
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
