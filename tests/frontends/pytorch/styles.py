"""One family of networks, written in coding styles that are drawn at random."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.models import Spike, exact, sliced_shift


def straight_through(excess, inclusive):
    soft = excess.clamp(-1, 1) / 2
    return (Spike.apply(excess, inclusive) - soft).detach() + soft


FIRING = [
    Spike.apply,
    straight_through,
    lambda excess, inclusive: torch.heaviside(excess, torch.tensor(float(inclusive))),
    lambda excess, inclusive: 1 - (excess < 0 if inclusive else excess <= 0).float(),
    lambda excess, inclusive: torch.where(excess >= 0 if inclusive else excess > 0, 1.0, 0.0),
]
CHARGING = [
    lambda v, x, decay, rest: decay * v + x,
    lambda v, x, decay, rest: v + (x - (v - rest)) * (1 - decay / 2),
    lambda v, x, decay, rest: v + x,
    lambda v, x, decay, rest: (x * 2).add_(v * decay),
]
RESETS = [
    lambda v, s, threshold, rest: v * (1 - s) + rest * s,
    lambda v, s, threshold, rest: torch.where(s.bool(), rest, v),
    lambda v, s, threshold, rest: v.masked_fill(s > 0.5, rest),
    lambda v, s, threshold, rest: v - s * v,
    lambda v, s, threshold, rest: v - s * threshold,
    lambda v, s, threshold, rest: v,
]


def rolled_shift(x, first, second):
    steps = torch.arange(len(x)).view(-1, 1, 1, 1, 1)
    ahead, behind = x.roll(-1, 0) * (steps < len(x) - 1), x.roll(1, 0) * (steps > 0)
    return torch.cat([behind[:, :, :first], x[:, :, first:second], ahead[:, :, second:]], dim=2)


def padded_shift(x, first, second):
    padded = F.pad(x, (0, 0, 0, 0, 0, 0, 0, 0, 1, 1))
    return torch.cat([x[:, :, :first], padded[2:, :, first:second], padded[:-2, :, second:]], dim=2)


def in_place_shift(x, first, second):
    z = x.clone()
    z[1:, :, first:] += x[:-1, :, first:]
    z[:-1, :, :second] += x[1:, :, :second]
    return z


SHIFTS = [sliced_shift, rolled_shift, padded_shift, in_place_shift]


class Cell(nn.Module):
    """One step of a neuron. Its state is passed in, or else kept on the module."""

    def __init__(self, draw, channels):
        super().__init__()
        self.fire, self.charge, self.discharge = (
            draw.choice(FIRING),
            draw.choice(CHARGING),
            draw.choice(RESETS),
        )
        self.inclusive = draw.random() < 0.5
        self.rest = draw.choice([0.0, 0.0, -0.25])
        self.synapse = draw.choice([None, None, 0.25])
        self.delayed_subtraction = draw.random() < 0.15
        self.decay, self.threshold = (
            draw.choice([draw.choice(values), torch.tensor(draw.choices(values, k=channels)).view(-1, 1, 1)])
            for values in ([0.5, 0.25, 1.0], [0.5, 1.0, 0.75])
        )

    def forward(self, x, state):
        v, current, last = state or (torch.full_like(x, self.rest), 0.0, torch.zeros_like(x))
        current = x if self.synapse is None else current * self.synapse + x
        v = self.charge(v, current, self.decay, self.rest)
        if self.delayed_subtraction:
            v = v - last * self.threshold
        spikes = self.fire(v - self.threshold, self.inclusive)
        if not self.delayed_subtraction:
            v = self.discharge(v, spikes, self.threshold, self.rest)
        return spikes, (v, current, spikes)


def loop(cell, x, preallocate):
    state, spikes = None, torch.zeros_like(x) if preallocate else [None] * len(x)
    for step in range(len(x)):
        spikes[step], state = cell(x[step], state)
    return spikes if preallocate else torch.stack(spikes)


OVER_TIME = [
    lambda layer, x: layer(x.flatten(0, 1)).unflatten(0, x.shape[:2]),
    lambda layer, x: torch.stack([layer(frame) for frame in x]),
    lambda layer, x: layer(x.transpose(0, 1).flatten(0, 1)).unflatten(0, (-1, len(x))).transpose(0, 1),
    lambda layer, x: torch.cat([layer(frame[0])[None] for frame in x.chunk(len(x))]),
]
READOUTS = [
    lambda y: y.mean(0),
    lambda y: y.sum(0),
    lambda y: y[-1],
    lambda y: y.transpose(0, 1),
    lambda y: y.permute(1, 2, 0),
    lambda y: sum(y) / len(y),
]


class Block(nn.Module):
    def __init__(self, draw, channels, cell, may_shift):
        super().__init__()
        kernel, options = draw.choice(
            [
                (3, {"padding": 1}),
                (1, {}),
                (3, {"padding": 2, "dilation": 2}),
                ((1, 3), {"padding": "same"}),
                (3, {"padding": 1, "groups": 2}),
            ]
        )
        norm = [nn.BatchNorm2d(channels)] * (draw.random() < 0.6)
        self.synapse = nn.Sequential(
            nn.Conv2d(channels, channels, kernel, bias=draw.random() < 0.5, **options), *norm
        )
        self.cell = cell or Cell(draw, channels)
        self.shortcut = draw.choice([None, "spikes", "membrane"])
        self.shift = draw.choice([None, *SHIFTS]) if may_shift else None
        self.splits, self.alpha = sorted(draw.sample(range(1, channels), 2)), draw.choice([None, 0.5, 1.25])
        self.over_time, self.preallocate = draw.choice(OVER_TIME), draw.random() < 0.5

    def forward(self, x):
        shifted = self.shift(x, *self.splits) if self.shift else x
        if self.shift and self.alpha:
            shifted = x + self.alpha * shifted
        current = self.over_time(self.synapse, shifted)
        spikes = loop(self.cell, current + x if self.shortcut == "membrane" else current, self.preallocate)
        return spikes + x if self.shortcut == "spikes" else spikes

    def step(self, x, state):
        current = self.synapse(x)
        if self.shortcut == "membrane":
            current += x
        spikes, state = self.cell(current, state)
        return spikes + x if self.shortcut == "spikes" else spikes, state


class RandomNetwork(nn.Module):
    """Takes [B, 2, 4, 4], or [B, T, 2, 4, 4] if `temporal`. Its output is sample-first."""

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.steps, channels = draw.choice([1, 2, 4, 4, 8]), draw.choice([4, 6])
        self.temporal, self.step_by_step, self.stem_once = (draw.random() < 0.4 for _ in range(3))
        self.stem, self.cell = nn.Conv2d(2, channels, 3, padding=1), Cell(draw, channels)
        shared = self.cell if draw.random() < 0.25 else None
        depth = draw.randint(1, 3)
        self.blocks = nn.ModuleList(
            Block(draw, channels, shared, not self.step_by_step) for _ in range(depth)
        )
        pool, side = draw.choice(
            [(nn.AvgPool2d(2), 2), (nn.MaxPool2d(2), 2), (nn.AdaptiveAvgPool2d(1), 1), (nn.Dropout(), 4)]
        )
        self.head = nn.Sequential(pool, nn.Flatten(), nn.Linear(channels * side * side, draw.choice([3, 4])))
        self.over_time, self.readout = draw.choice(OVER_TIME), draw.choice(READOUTS)
        exact(self, seed)

    def forward(self, x):
        frames = x.transpose(0, 1) if self.temporal else x.expand(self.steps, *x.shape)
        once = self.stem(x) if self.stem_once and not self.temporal else None
        if self.step_by_step:
            return self.readout(torch.stack(list(self._steps(frames, once))))
        currents = self.over_time(self.stem, frames) if once is None else once.repeat(self.steps, 1, 1, 1, 1)
        y = loop(self.cell, currents, preallocate=False)
        for block in self.blocks:
            y = block(y)
        return self.readout(self.over_time(self.head, y))

    def _steps(self, frames, once):
        states = [None] * (len(self.blocks) + 1)
        for frame in frames:
            y, states[-1] = self.cell(self.stem(frame) if once is None else once, states[-1])
            for index, block in enumerate(self.blocks):
                y, states[index] = block.step(y, states[index])
            yield self.head(y)
