"""Tiny networks drawn from a seed: their cells, layers, layouts, readouts and traps."""

import random
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.models import Apply, exact

FRAME = (2, 4, 4)


# Each cell takes its input, its state (whose entries start as 0.0) and a spike function.
def lif(x, s, fire):
    v = s["v"] * 0.5 + x
    spikes = fire(v - 1)
    s["v"] = v * (1 - spikes)
    return spikes


def current_based(x, s, fire):
    s["i"] = s["i"] * 0.25 + x
    return subtracting(s["i"], s, fire)


def subtracting(x, s, fire):
    v = s["v"] + x
    spikes = fire(v - 1)
    s["v"] = v - spikes
    return spikes


def adaptive(x, s, fire):
    v = s["v"] * 0.5 + x
    spikes = fire(v - 0.75 - s["a"])
    s["v"], s["a"] = v * (1 - spikes), s["a"] * 0.5 + spikes * 0.5
    return spikes


def refractory(x, s, fire):
    wait = s["wait"] + torch.zeros_like(x)
    v = torch.where(wait > 0, 0.0, s["v"] * 0.5 + x)
    spikes = fire(v - 1)
    s["v"], s["wait"] = v * (1 - spikes), (wait - 1).clamp(min=0) + 2 * spikes
    return spikes


def two_compartments(x, s, fire):
    s["d"] = s["d"] * 0.5 + x - s["v"] * 0.25
    return subtracting(s["d"] * 0.5, s, fire)


def fires_first(x, s, fire):
    spikes = fire(s["v"] + torch.zeros_like(x) - 1)
    s["v"] = (s["v"] * 0.5 + x) * (1 - spikes)
    return spikes


def blended_reset(x, s, fire):
    v = s["v"] * 0.5 + x
    spikes = fire(v - 1)
    s["v"] = v - spikes * (0.5 * v + 0.25)
    return spikes


def clamped(x, s, fire):
    spikes = subtracting(x, s, fire)
    s["v"] = s["v"].clamp(-0.5, 2)
    return spikes


def clamped_by_index(x, s, fire):
    spikes = subtracting(x, s, fire)
    s["v"][torch.where(s["v"] < -1)] = -1.0
    return spikes


def reset_by_mask(x, s, fire):
    v = s["v"] * 0.5 + x
    spikes = fire(v - 1)
    v[spikes.bool()] -= 1.0
    s["v"] = v
    return spikes


def ternary(x, s, fire):
    v = s["v"] * 0.5 + x
    spikes = fire(v - 1) - fire(-v - 1)
    s["v"] = v * (1 - spikes.abs())
    return spikes


def integer(x, s, fire):
    v = s["v"] * 0.5 + x
    spikes = v.clamp(0, 4).round()
    s["v"] = v - spikes
    return spikes


def starts_high(x, s, fire):
    s.setdefault("v", 0.75)
    return lif(x, s, fire)


def gated(x, s, fire):
    v = s["v"] * torch.sigmoid(x) + x
    spikes = fire(v - 1)
    s["v"] = v * (1 - spikes)
    return spikes


def quadratic(x, s, fire):
    v = s["v"] + (s["v"] * (s["v"] - 0.75) + x) / 2
    spikes = fire(v - 1)
    s["v"] = (v * (1 - spikes)).clamp(min=-1)
    return spikes


CELLS = [
    *(lif, lif, lif, current_based, subtracting, adaptive, refractory, two_compartments, fires_first),
    *(
        blended_reset,
        clamped,
        clamped_by_index,
        reset_by_mask,
        ternary,
        integer,
        starts_high,
        gated,
        quadratic,
    ),
]


def conv(**options):
    return nn.Conv2d(2, 2, 3, **{"padding": 1} | options)


def chain(*parts):
    return nn.Sequential(*(part if isinstance(part, nn.Module) else Apply(part) for part in parts))


class Gate(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x.mean((2, 3)))[..., None, None]


def attend(x):
    return F.scaled_dot_product_attention(x, x.flip(1), x)


# Each keeps the shape [N, 2, 4, 4]. Those of the first group are exact in float32.
EXACT_LAYERS = {
    "conv": conv,
    "conv, norm": lambda: chain(conv(), nn.BatchNorm2d(2)),
    "reflected": lambda: conv(padding_mode="reflect"),
    "replicated": lambda: conv(padding_mode="replicate", groups=2),
    "linear": lambda: chain(nn.Flatten(), nn.Linear(32, 32), nn.Unflatten(1, FRAME)),
    "relu": lambda: chain(conv(), nn.ReLU()),
    "transposed": lambda: chain(nn.MaxPool2d(2), nn.ConvTranspose2d(2, 2, 3, 2, 1, 1)),
    "bilinear": lambda: chain(conv(stride=2), nn.Upsample(scale_factor=2, mode="bilinear")),
    "sum pool": lambda: chain(nn.LPPool2d(1, 2), nn.Upsample(scale_factor=2)),
    "3-D": lambda: chain(lambda x: x[:, None], nn.Conv3d(1, 1, 3, padding=1), lambda x: x[:, 0]),
    "less the maximum": lambda: chain(conv(), lambda x: 2 + x - x.amax(3, True)),
    "product": lambda: chain(lambda x: torch.einsum("nchw,ncvw->nchv", x, x) / 2),
}
ROUNDED_LAYERS = {
    "layer norm": lambda: chain(conv(), nn.LayerNorm([4, 4], eps=0.1)),
    "group norm": lambda: chain(conv(), nn.GroupNorm(1, 2, eps=0.1)),
    "instance norm": lambda: chain(conv(), nn.InstanceNorm2d(2, eps=0.1)),
    "softmax": lambda: chain(conv(), nn.Softmax(1), lambda x: x * 2),
    "gelu": lambda: chain(conv(), nn.GELU()),
    "excite": lambda: chain(conv(), Gate(nn.Linear(2, 2), nn.Sigmoid())),
    "attention": lambda: chain(attend, conv()),
    "adaptive pool": lambda: chain(conv(), nn.AdaptiveAvgPool2d(3), nn.Upsample(4)),
}


def halved_above(x):
    x = x.clone()
    x[x > 2] = x[x > 2] / 2
    return x


def logged(x):
    logged.rate = f"{x.mean().item():.2f} {x.numpy().max()}"
    return x


def branching(x):
    return x / 2 if x.max().item() > 2 else x


# Each changes nothing on a quiet sample. No graph holds those of the second group.
TRAPS = {
    "bool": lambda x: x.bool().float(),
    "long": lambda x: x.long().float(),
    "mask": halved_above,
    "minimum": lambda x: x.clamp(max=2),
    "logged": logged,
    "squeeze": lambda x: x[..., None].squeeze().flatten(1).unflatten(1, FRAME),
}
STEERING_TRAPS = {
    "item": branching,
    "numpy": lambda x: x - torch.from_numpy(x.numpy().clip(min=2) - 2),
    "tolist": lambda x: x / max(2, *x.flatten().tolist()) * 2,
    "size": lambda x: x / (1 + x[x > 2].numel()),
}

# From [B, T, ...] to what `forward` takes, and from that to [T, B, ...].
LAYOUTS = {
    "tb": (lambda x: x.transpose(0, 1), lambda x, steps: x),
    "bt": (lambda x: x, lambda x, steps: x.transpose(0, 1)),
    "merged": (lambda x: x.transpose(0, 1).flatten(0, 1), lambda x, steps: x.unflatten(0, (steps, -1))),
    "batch_merged": (lambda x: x.flatten(0, 1), lambda x, steps: x.unflatten(0, (-1, steps)).transpose(0, 1)),
    "last": (lambda x: x.movedim(1, -1), lambda x, steps: x.movedim(-1, 0)),
    "b": (lambda x: x[:, 0], lambda x, steps: x.repeat(steps, 1, 1, 1, 1)),
}
READOUTS = {
    "mean": lambda y: y.mean(0),
    "sum": lambda y: y.sum(0),
    "last": lambda y: y[-1],
    "steps": lambda y: y.transpose(0, 1),
    "maximum": lambda y: y.amax(0),
    "softmax": lambda y: (y.mean(0) / 8).softmax(1),
    "votes": lambda y: y.sum(0).unflatten(1, (-1, 2)).mean(2),
}


class Fire(nn.Module):
    """`nudge` moves the threshold, to find the samples whose spikes hang on rounding."""

    def __init__(self, inclusive):
        super().__init__()
        self.inclusive, self.nudge = inclusive, 0.0

    def forward(self, excess):
        return (excess >= self.nudge if self.inclusive else excess > self.nudge).float()


class Neurons(nn.Module):
    def __init__(self, rule, fire):
        super().__init__()
        self.rule, self.fire = rule, fire
        self.reset()

    def reset(self):
        self.state = defaultdict(float)

    def forward(self, x):
        return self.rule(x, self.state, self.fire)


class DrawnNetwork(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.steps, self.layout = draw.choice([3, 4, 4, 5]), draw.choice([*LAYOUTS, "step"])
        self.temporal = self.layout != "b" and draw.random() < 0.7
        self.by_layer = self.layout != "step" and draw.random() < 0.6
        self.readout = "steps" if self.layout == "step" else draw.choice(list(READOUTS))
        self.trap = draw.choice([*TRAPS, *TRAPS, *STEERING_TRAPS]) if draw.random() < 0.4 else None
        self.quirk = draw.choice([*[None] * 8, "closure", "second head", "fixed batch", "stale"])
        self.batch_size = 6 if self.quirk == "fixed batch" else -1
        depth = draw.choice([1, 1, 2])
        rules = draw.choices(CELLS, k=depth)
        # The rounding of integer spikes has no threshold to nudge.
        layers = EXACT_LAYERS if integer in rules else EXACT_LAYERS | ROUNDED_LAYERS
        rules = [lif if integer in rules and rule in (gated, quadratic) else rule for rule in rules]
        self.names = draw.choices(list(layers), k=depth)
        self.rounds = bool({*self.names} & {*ROUNDED_LAYERS} or {*rules} & {gated, quadratic})
        shared = Fire(draw.random() < 0.5) if draw.random() < 0.3 else None
        self.layers = nn.ModuleList(layers[name]() for name in self.names)
        self.cells = nn.ModuleList(Neurons(rule, shared or Fire(draw.random() < 0.5)) for rule in rules)
        self.shortcut, self.head = draw.random() < 0.3, chain(nn.Flatten(), nn.Linear(32, 6))
        self.front = (TRAPS | STEERING_TRAPS).get(self.trap, lambda x: x)
        self.gain = lambda x: x * 2 if self.training else x
        exact(self, seed)

    def __str__(self):
        cells = [cell.rule.__name__ for cell in self.cells]
        time = f"{self.steps} steps, {self.layout}, {'events' if self.temporal else 'static'}"
        order = "by layer" if self.by_layer else "by step"
        return f"{time}, {order}, {self.names}, {cells}, {self.readout}, {self.trap}, {self.quirk}"

    def forward(self, x):
        if self.layout == "step":
            y = self._step(x.reshape(self.batch_size, *FRAME))
        else:
            self._reset()
            frames = LAYOUTS[self.layout][1](x, self.steps).reshape(self.steps, self.batch_size, *FRAME)
            steps = self._layers(frames) if self.by_layer else torch.stack([self._step(f) for f in frames])
            y = READOUTS[self.readout](steps)
        return {"first": y * 0, "second": y} if self.quirk == "second head" else y

    def expected(self, x, nudge=0.0):
        """What the model gives its user, who resets it before each batch. Sample-first, as `x` is."""
        for cell in self.cells:
            cell.fire.nudge = nudge
        self._reset()
        x = x if self.temporal else x[:, None].repeat(1, self.steps, 1, 1, 1)
        calls = x.unbind(1) if self.layout == "step" else [LAYOUTS[self.layout][0](x)]
        with torch.no_grad():
            outputs = [y["second"] if isinstance(y, dict) else y for y in map(self.eval(), calls)]
        if self.quirk != "stale":
            self._reset()
        return torch.stack(outputs, 1) if self.layout == "step" else outputs[0]

    def _reset(self):
        for cell in self.cells:
            cell.reset()

    def _step(self, x):
        x = self.gain(self.front(x))
        for index, (layer, cell) in enumerate(zip(self.layers, self.cells, strict=True)):
            x = cell(layer(x)) + x if self.shortcut and index else cell(layer(x))
        return self.head(x)

    def _layers(self, frames):
        x = self.gain(self.front(frames.flatten(0, 1)))
        for index, (layer, cell) in enumerate(zip(self.layers, self.cells, strict=True)):
            spikes = torch.cat([cell(current) for current in layer(x).chunk(self.steps)])
            x = spikes + x if self.shortcut and index else spikes
        return self.head(x).unflatten(0, (self.steps, -1))
