"""The demo and the Braille network as Verilog: their bits against integer C, their cycles, and their size.

    python benchmarks/verilog.py --images 1000 --lanes 8 32 --part ecp5-25k --braille braille.npz

It needs Verilator and Debian's dataset-fashion-mnist; `--part` needs the extra `fpga`, and takes minutes.
"""

import argparse
import os
import runpy
import sys
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from firmware_networks import fashion_mnist

import snn_deploy
from snn_deploy.ir import Graph

DEMO = Path(str(files("snn_deploy"))) / "demo_files"
SHOWN = ("cycles", "memory_bits", "multipliers", "luts", "flip_flops", "block_rams", "dsp_blocks", "fmax_mhz")


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def braille(path: Path) -> tuple[Graph, tuple[torch.Tensor, torch.Tensor]]:
    """As the example trains and splits it."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/braille_on_cortex_m4.py"))
    torch.manual_seed(0)
    data = np.load(path)
    order = torch.randperm(len(data["y"]))
    x, y = torch.tensor(data["x"]).float()[order], torch.tensor(data["y"])[order]
    split = len(x) * 4 // 5
    test = x[split:], y[split:]
    return snn_deploy.capture(example["trained"](x[:split], y[:split], 20), test), test


def measure(name: str, graph: Graph, data: tuple, arguments: argparse.Namespace) -> bool:
    runs = [
        snn_deploy.simulate(graph, data, backend, precision="fixed", spikes=len(data[0]))
        for backend in ("c", "verilog")
    ]
    in_c, in_verilog = ({"outputs": run.output, **run.spikes} for run in runs)
    differing = sum(int(np.sum(values != in_verilog[key])) for key, values in in_c.items())
    total = sum(values.size for values in in_c.values())
    print(
        f"{name}: {differing} of {total:,} spikes and outputs differ from C; accuracy {runs[1].accuracy:.2%}"
    )
    for lanes in arguments.lanes:
        with TemporaryDirectory() as folder:
            started = cpu_seconds()
            details = snn_deploy.export(
                graph, data, "verilog", Path(folder, "rtl"), lanes=lanes, part=arguments.part
            ).details
        figures = ", ".join(f"{key} {details[key]}" for key in SHOWN if key in details)
        print(f"  {lanes} lanes: {figures}; exported in {cpu_seconds() - started:.0f} CPU-seconds")
        for layer in details["layers"]:
            busy = f", {layer['lanes_busy']:.1%} busy" if layer["lanes"] else ""
            print(f"    {layer['module']}: {layer['cycles']:,} cycles{busy}", flush=True)
    return not differing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--lanes", type=int, nargs="*", default=[8])
    parser.add_argument("--part")
    parser.add_argument("--braille", type=Path, help="the recordings of examples/braille_on_cortex_m4.py")
    arguments = parser.parse_args()
    images = fashion_mnist("t10k", arguments.images)
    networks = (
        {"Demo": (snn_deploy.load(DEMO / "demo.safetensors", images), images)} if arguments.images else {}
    )
    networks |= {"Braille": braille(arguments.braille)} if arguments.braille else {}
    equal = [measure(name, *each, arguments) for name, each in networks.items()]
    return int(not all(equal))


if __name__ == "__main__":
    sys.exit(main())
