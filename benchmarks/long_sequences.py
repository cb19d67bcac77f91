"""`simulate` and `profile` of a recurrent MLP at T=200, against PyTorch's forward pass at a batch of 256.

    python benchmarks/long_sequences.py

700 channels feed two recurrent layers of 256 neurons. Our times include set-up and the check against the
model, but not capture. `torch.compile` needs a C++ compiler, and is given one step, as it would unroll all.
"""

import argparse
from copy import deepcopy
from functools import partial

import torch
from simulate_speed import compare, forward
from torch import nn

import snn_deploy

CHANNELS, HIDDEN, CLASSES, STEPS, BATCH = 700, 256, 20, 200, 256


class RecurrentLayer(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.forth, self.back = nn.Linear(inputs, HIDDEN), nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x, v, spikes):
        v = 0.9 * v * (1 - spikes) + self.forth(x) + self.back(spikes)
        return v, (v > 0.5).float()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = RecurrentLayer(CHANNELS), RecurrentLayer(HIDDEN)
        self.out = nn.Linear(HIDDEN, CLASSES)

    def step(self, frame, first, second, total):
        first = self.first(frame, *first)
        second = self.second(first[1], *second)
        return first, second, total + self.out(second[1])

    def forward(self, x):
        first, second = (tuple(x.new_zeros(2, len(x), HIDDEN)) for _ in range(2))
        total = x.new_zeros(len(x), CLASSES)
        for frame in x.unbind(1):
            first, second, total = self.step(frame, first, second, total)
        return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--samples", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    torch.manual_seed(0)
    events, model = torch.empty(options.samples, STEPS, CHANNELS).bernoulli_(0.05), Network().eval()
    graph, compiled = snn_deploy.capture(model, events[:4], temporal=True), deepcopy(model)
    compiled.step = torch.compile(compiled.step)
    forward(compiled, BATCH, events[:BATCH])
    runs = {
        "PyTorch forward": (partial(forward, model, BATCH), events[: 2 * BATCH]),
        "torch.compile": (partial(forward, compiled, BATCH), events[: 2 * BATCH]),
        "simulate": (partial(snn_deploy.simulate, graph), events),
        "profile": (partial(snn_deploy.profile, graph), events),
    }
    rate = snn_deploy.profile(graph, events[:16]).firing_rate
    compare(f"{len(events)} samples, {rate:.1%} firing, {torch.get_num_threads()} threads", runs, options)
