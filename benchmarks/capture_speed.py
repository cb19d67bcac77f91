"""Capture's CPU time on one thread: against a forward pass of ResNet-34, and against T on event models.

First comes the memory that it takes for a DVS network (Linux only).
"""

import resource
import time
from pathlib import Path

import numpy as np
import torch
from scaling import megabytes
from torch import nn

import snn_deploy
from snn_deploy.nn import zoo


def seconds(work, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def resnet34(shift):
    model = zoo.build("resnet34", input_shape=(3, 224, 224), classes=1000, steps=4, shift=shift)
    x = torch.rand(2, 3, 224, 224)
    with torch.no_grad():
        for _ in range(3):  # batch norm statistics that let every layer fire
            model.train()(x)
        forward = seconds(lambda: model.eval()(x[:1]))
    capture = seconds(lambda: snn_deploy.capture(model, x), repeats=1)
    print(f"ResNet-34, shift {shift}: {capture:.1f} s, {capture / forward:.1f} x a forward pass of one image")


class AdaptiveLayer(nn.Linear):
    """A recurrent layer of neurons outside the LIF family."""

    def forward(self, x):
        v = adaptation = spikes = torch.zeros(len(x), self.out_features)
        trains = []
        for frame in x.flatten(2).unbind(1):
            v = 0.9 * v * (1 - spikes) + super().forward(torch.cat([frame, spikes], 1))
            adaptation = 0.95 * adaptation + spikes
            trains.append(spikes := (v > 0.5 + 0.1 * adaptation).float())
        return torch.stack(trains, 1)


EVENT_MODELS = {
    "LIF": lambda steps: zoo.build("demo", input_shape=(2, 34, 34), steps=steps, temporal=True),
    "adaptive": lambda steps: AdaptiveLayer(2 * 34 * 34 + 128, 128),
}


def event_model(name, steps):
    model = EVENT_MODELS[name](steps).eval()
    x = np.random.default_rng(0).random((3, steps, 2, 34, 34)) < 0.1
    capture = seconds(lambda: snn_deploy.capture(model, x, temporal=True, layout="bt"), repeats=1)
    print(f"{name} event model, T={steps}: {capture:.1f} s, {1000 * capture / steps:.1f} ms a step")


class Loop(nn.Module):
    """Layers of LIF neurons in one Python loop over time. `between` follows each."""

    def __init__(self, layers, between, out):
        super().__init__()
        self.layers, self.between, self.out = nn.ModuleList(layers), between, out

    def forward(self, x):
        v, total = [0] * len(self.layers), 0
        for z in x.unbind(1):
            for k, layer in enumerate(self.layers):
                u = 0.8 * v[k] + layer(z)
                z = (u > 1).float()
                v[k], z = u * (1 - z), self.between(z)
            total = total + self.out(z.flatten(1))
        return total


def long_loop(steps):
    model = Loop([nn.Linear(16, 16) for _ in range(3)], lambda z: z, nn.Linear(16, 4))
    x = (torch.rand(4, steps, 16) < 0.2).float()
    capture = seconds(lambda: snn_deploy.capture(model, x, temporal=True), repeats=1)
    print(f"A loop of three layers, T={steps}: {capture:.1f} s")


def dvs_memory():
    layers = [
        nn.Sequential(nn.Conv2d(n, 64, 3, padding=1), nn.BatchNorm2d(64, momentum=1)) for n in (2, 64, 64, 64)
    ]
    model, x = Loop(layers, nn.MaxPool2d(2), nn.Linear(64 * 8 * 8, 11)), torch.rand(4, 20, 2, 128, 128) < 0.1
    with torch.no_grad():
        model(x[:1, :2].float())  # fits batch norm
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = megabytes("VmRSS")
    snn_deploy.capture(model.eval(), x, temporal=True)
    print(f"DVS network, 128x128, 64 channels, T=20: {megabytes('VmHWM') - before:.0f} MB")


if __name__ == "__main__":
    torch.set_num_threads(1)
    dvs_memory()
    for steps in (196, 784):
        long_loop(steps)
    for shift in ("none", "paper"):
        resnet34(shift)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")
    for name in EVENT_MODELS:
        for steps in (30, 100, 300):
            event_model(name, steps)
