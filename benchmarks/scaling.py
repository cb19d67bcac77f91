"""Time and memory of capture, export and profile at ten times the usual samples, steps and depth.

python benchmarks/scaling.py

Each figure comes from a process of its own, after a warm-up on a tiny case. Times are CPU seconds on one
thread. Memory is the peak of the resident set over its size before the job (Linux only).
"""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import snn_deploy
from snn_deploy.nn import LIF, TemporalShift

USUAL = {"samples": 100, "steps": 4, "blocks": 8}
CHANNELS, SIDE = 32, 8
JOBS = {
    "capture": lambda model, graph, x, path: snn_deploy.capture(model, x, model.steps),
    "export nir": lambda model, graph, x, path: snn_deploy.export(graph, x, "nir", path),
    "export onnx": lambda model, graph, x, path: snn_deploy.export(graph, x, "onnx", path),
    "profile": lambda model, graph, x, path: snn_deploy.profile(graph, x),
}


class Layer(nn.Sequential):
    def __init__(self, inputs):
        super().__init__(nn.Conv2d(inputs, CHANNELS, 3, padding=1), nn.BatchNorm2d(CHANNELS, momentum=1.0))

    def forward(self, x):
        return super().forward(x.flatten(0, 1)).unflatten(0, x.shape[:2])


class Block(nn.Module):
    """As in the TS-SNN paper's ResNets: a shift opens the branch, and the shortcut meets it at a neuron."""

    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(TemporalShift(random=False), Layer(CHANNELS), LIF(), Layer(CHANNELS))
        self.fire = LIF()

    def forward(self, x):
        return self.fire(self.branch(x) + x)


class Network(nn.Sequential):
    def __init__(self, steps, blocks):
        super().__init__(Layer(3), LIF(), *(Block() for _ in range(blocks)))
        self.steps = steps

    def forward(self, x):
        return super().forward(x.expand(self.steps, *x.shape)).mean((0, 3, 4))


def prepared(samples, steps, blocks):
    torch.manual_seed(0)
    model, x = Network(steps, blocks), torch.rand(samples, 3, SIDE, SIDE)
    with torch.no_grad():
        model(x[:2])  # fits batch norm, so that every layer fires
    return model.eval(), snn_deploy.capture(model, x, steps), x


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(job, size):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        JOBS[job](*prepared(2, 4, 1), Path(folder, "warm-up"))
        given = prepared(**size)
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
        before, started = megabytes("VmRSS"), time.process_time()
        JOBS[job](*given, Path(folder, "network"))
        return time.process_time() - started, megabytes("VmHWM") - before


if __name__ == "__main__":
    print("| Job | Usual |", " | ".join(f"10 x {name}" for name in USUAL), "|\n|---|---|---|---|---|")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for job in JOBS:
            seconds, memory = pool.apply(measure, (job, USUAL))
            larger = [pool.apply(measure, (job, USUAL | {name: 10 * n})) for name, n in USUAL.items()]
            cells = (f"{t / seconds:.1f} x, {m:.0f} MB" for t, m in larger)
            print(f"| {job} | {seconds:.2f} s, {memory:.0f} MB |", " | ".join(cells), "|", flush=True)
