"""What `tune` reaches with no setting changed, on each network's whole test set.

    python benchmarks/tuning.py DATA [--cache FOLDER] [--only NAME ...] [--seed N]

DATA is a folder with `braille.npz`. It needs Debian's dataset-fashion-mnist, snnTorch and SpikingJelly, and
for instructions arm-none-eabi-gcc and qemu-system-arm. The tuned weights stay in the cache, where
`tuning_rivals.py` finds them.
"""

import argparse
import json
import logging
import os
from math import inf
from pathlib import Path

import torch
import tuning_networks as networks
from safetensors.torch import load_file

import snn_deploy

RUNS = {
    "energy": (networks.demo, {"energy": "0.2x"}),
    "firmware": (networks.demo, {"flash": "16KB", "instructions": "1.2M"}),
    "energy-rte": (networks.demo, {"energy": "0.2x", "method": "rte", "epochs": 1}),
    "snntorch": (networks.tutorial, {"energy": "0.5x", "bits": 4}),
    "spikingjelly": (networks.spikingjelly, {"energy": "0.5x", "bits": 4}),
    "braille": (networks.braille, {"energy": "0.5x", "bits": 4}),
    "braille-float": (networks.braille, {"energy": "0.5x"}),
}


def cpu_seconds():
    """With those of compilers and the emulator."""
    return sum(os.times()[:4])


def weight_error_in_c(case, path):
    """Of the weights in the file, loaded as their user would."""
    case.model.load_state_dict(load_file(path), strict=True)
    graph = snn_deploy.capture(case.model, x := case.test[0][:64], **case.keywords)
    return max(
        each.weight_error for each in snn_deploy.simulate(graph, x, "c", precision="fixed").quantisation
    )


def row(name, arguments):
    make, budget = RUNS[name]
    case, path = make(arguments.cache, arguments.data), arguments.cache / f"tuned-{name}.safetensors"
    options = {"test_data": case.test, "max_loss": inf, "seed": arguments.seed, "force": True}
    start = cpu_seconds()
    result = snn_deploy.tune(case.model, case.train, path, **budget, **case.keywords, **options)
    seconds, before, after = cpu_seconds() - start, result.before, result.after
    path.with_suffix(".json").write_text(
        json.dumps({"cpu_seconds": seconds, **result.to_dict()}, default=str)
    )
    costs = [f"{before.energy_j * 1e9:.0f} to {after.energy_j * 1e9:.0f} nJ"]
    costs += [f"{after.energy_j / before.energy_j:.3f}x"]
    if result.target:
        costs += [f"{before.flash_bytes:,} to {after.flash_bytes:,} bytes"]
        costs += [f"{before.instructions:,} to {after.instructions:,} instructions"]
    accuracy = (after.in_integers or after).accuracy
    error = weight_error_in_c(case, path) if after.bits <= 8 else ""
    return (
        f"| {name} | {', '.join(costs)} | {before.accuracy:.2%} to {accuracy:.2%} | {error} "
        f"| {seconds / 60:.1f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, default=Path("runs/tuning"), help="for the trained weights")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("snn_deploy").setLevel(logging.INFO)
    torch.set_num_threads(1)
    print("| Run | Cost | Accuracy | Weight error in C | CPU-minutes |")
    for name in arguments.only:
        print(row(name, arguments), flush=True)


if __name__ == "__main__":
    main()
