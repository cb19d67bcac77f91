"""`simulate` against PyTorch's own forward pass, in one run and on the same threads.

    python benchmarks/simulate_speed.py cifar10_test.npz

ResNet-20 at T=4 and 17% firing, in float and in fixed point; then MLPs at T=200, with LIF neurons and with
cells. Each time includes set-up and the check against the model, but not capture.
"""

import argparse
import time
from functools import partial

import numpy as np
import torch
from profile_speed import BATCH, network_firing_at
from torch import nn

import snn_deploy
from snn_deploy import ir

INPUTS, HIDDEN, STEPS = 700, 256, 200


def lif(current, v, _):
    v = 0.9 * v + current
    spikes = (v > 1).float()
    return spikes, v * (1 - spikes), _


def adaptive(current, v, adaptation):
    v = 0.9 * v + current
    spikes = (v > 1 + 0.5 * adaptation).float()
    return spikes, v * (1 - spikes), 0.95 * adaptation + spikes


def gated(current, v, _):
    v = torch.sigmoid(current + 2) * v + current
    spikes = (v > 1).float()
    return spikes, v * (1 - spikes), _


class Mlp(nn.Module):
    def __init__(self, neuron, recurrent):
        super().__init__()
        self.neuron, self.first, self.last = neuron, nn.Linear(INPUTS, HIDDEN), nn.Linear(HIDDEN, 20)
        self.loop = nn.Linear(HIDDEN, HIDDEN, bias=False) if recurrent else None
        nn.init.normal_(self.first.weight, 0.002, 0.08)

    def forward(self, x):
        spikes = v = other = x.new_zeros(len(x), HIDDEN)
        trains = []
        for current in self.first(x).unbind(1):
            spikes, v, other = self.neuron(current + self.loop(spikes) if self.loop else current, v, other)
            trains.append(spikes)
        return self.last(torch.stack(trains)).mean(0)


@torch.no_grad()
def forward(model, size, x):
    for batch in x.split(size):
        model(batch)


def compare(title, runs, options):
    """`runs` maps a name to a function and its data. The first is the yardstick."""
    clock = time.process_time if options.cpu_time else time.perf_counter
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(options.repeats):
        for name, (run, x) in runs.items():
            start = clock()
            run(x)
            best[name] = min(best[name], (clock() - start) / len(x))
    print(f"\n{title}")
    for name, seconds in best.items():
        print(f"  {name:24}{seconds * 1e3:8.2f} ms a sample{seconds / next(iter(best.values())):8.2f}x")


def resnet(options):
    images = torch.tensor(np.load(options.data)["x"][: options.samples]) / 255
    model = network_firing_at(0.17, images[:BATCH])
    graph = snn_deploy.capture(model, images[:2], steps=4)
    runs = {"PyTorch forward": (partial(forward, model, BATCH), images[: 8 * BATCH])}
    for precision in options.precisions:
        runs[f"simulate, {precision}"] = partial(snn_deploy.simulate, graph, precision=precision), images
    compare(f"ResNet-20, T=4, {len(images)} samples", runs, options)


def mlps(options):
    torch.manual_seed(0)
    events = (torch.rand(options.samples // 2, STEPS, INPUTS) < 0.05).float()
    for neuron, recurrent in [(lif, True), (adaptive, False), (adaptive, True), (gated, True)]:
        model = Mlp(neuron, recurrent).eval()
        graph = snn_deploy.capture(model, events[:2], temporal=True)
        runs = {
            "PyTorch forward": (partial(forward, model, 256), events),
            "simulate": (partial(snn_deploy.simulate, graph), events),
        }
        kind = "cells" if any(isinstance(node, ir.Cell) for node in graph.nodes) else "neurons"
        compare(
            f"{'Recurrent' if recurrent else 'Plain'} MLP, {neuron.__name__} {kind}, T={STEPS}", runs, options
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="an .npz file whose x holds uint8 CIFAR-10 images [N, 3, 32, 32]")
    parser.add_argument("--samples", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precisions", nargs="*", choices=["float", "fixed"], default=["float", "fixed"])
    parser.add_argument("--only", choices=["resnet", "mlps"])
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    for job in (resnet, mlps):
        if options.only in (None, job.__name__):
            job(options)
