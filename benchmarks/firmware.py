"""Instructions, flash and RAM of integer C on an emulated Cortex-M4.

    python benchmarks/firmware.py DATA [--cache FOLDER] [--only NAME ...]

DATA is a folder with N-MNIST as `nmnist_train_T10.npz`, `nmnist_test_T10.npz` and `nmnist_test_1ms.npz`.
It needs arm-none-eabi-gcc, qemu-system-arm and Debian's dataset-fashion-mnist. An operation is an AC or a
MAC of `profile`.
"""

import argparse
import tempfile
from importlib.resources import files
from pathlib import Path

import firmware_networks as networks
import torch

import snn_deploy

DEMO = files("snn_deploy") / "demo_files"
COUNTED_SAMPLES = 16


def demo():
    images, labels = networks.fashion_mnist("t10k", 10000)
    return networks.Case(snn_deploy.load(str(DEMO / "demo.safetensors")), images[:256], (images, labels))


def cases(cache, data):
    return {
        "demo": demo,
        "recurrent": lambda: networks.recurrent(cache),
        "4-bit": lambda: networks.recurrent(cache, networks.four_bits),
        "pruned": lambda: networks.recurrent(cache, networks.pruned),
        "depthwise": lambda: networks.depthwise(cache, data),
        "events": lambda: networks.perceptron(cache, data),
    }


def row(name, case, folder):
    model, calibration, test = case
    is_module = isinstance(model, torch.nn.Module)
    graph = snn_deploy.capture(model, test[0][:2], temporal=True) if is_module else model
    options = {"precision": "fixed", "calibration": calibration}
    result = snn_deploy.simulate(graph, test, "c", **options)
    samples = test[0][:: len(test[0]) // COUNTED_SAMPLES][:COUNTED_SAMPLES]
    details = snn_deploy.export(graph, samples, "c", folder, max_loss=float("inf"), **options).details
    counts = snn_deploy.profile(graph, samples).per_sample
    instructions = details.get("emulated_instructions_from_events") if name == "events" else None
    instructions = instructions or details["emulated_instructions"]
    return (
        f"| {name} | {result.reference_accuracy:.2%} | {result.accuracy:.2%} | {instructions:,} "
        f"| {instructions / (counts.ac + counts.mac):.2f} "
        f"| {details['flash_bytes']:,} | {details['ram_bytes']:,} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, default=Path("runs/firmware"), help="for the trained weights")
    parser.add_argument("--only", nargs="+")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    print("| Network | Float | Integers | Instructions | An operation | Flash | RAM |")
    for name, make in cases(arguments.cache, arguments.data).items():
        if not arguments.only or name in arguments.only:
            with tempfile.TemporaryDirectory() as scratch:
                print(row(name, make(), Path(scratch, "net")), flush=True)


if __name__ == "__main__":
    main()
