"""Capture's CPU time on one thread: against a forward pass of ResNet-34, and against T on event models."""

import resource
import time

import numpy as np
import torch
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


if __name__ == "__main__":
    torch.set_num_threads(1)
    for shift in ("none", "paper"):
        resnet34(shift)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")
    for name in EVENT_MODELS:
        for steps in (30, 100, 300):
            event_model(name, steps)
