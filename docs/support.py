"""Write support.md by capturing one small model for each construct, and checking it for each target.

python docs/support.py
"""

from pathlib import Path

import torch
from torch import nn

import snn_deploy
from snn_deploy.nn import LIF, TemporalShift
from snn_deploy.plugins.registry import target_names

STEPS, CHANNELS = 4, 4
PAGE = Path(__file__).with_suffix(".md")
OPENING = """# What each target takes

`python docs/support.py` writes this page from the checks that `snn-deploy check` runs. Run that command on
your own model: it lists every blocker at once, combinations included. `lava` is the float simulation,
with [generated processes](lava-neurons.md) for what Loihi 2 lacks;
`loihi2` and `netx` are [fixed point](loihi.md). `c` is in float; [its integers](integers.md) take less.
Any model can be profiled.
"""


class Apply(nn.ModuleList):
    def __init__(self, function, *layers):
        super().__init__(layers)
        self.function = function

    def forward(self, x):
        return self.function(x, *self)


def each_step(layer):
    return Apply(lambda x, layer: layer(x.flatten(0, 1)).unflatten(0, x.shape[:2]), layer)


def conv(inputs=CHANNELS, kernel=3, **options):
    return each_step(nn.Conv2d(inputs, CHANNELS, kernel, padding="same", **options))


def spiking(*layers):
    return nn.Sequential(*layers, conv(), LIF())


def neuron(after_spike, synapse=0.0, threshold=1.0, initial=0.0):
    def run(x, feedback=None):
        v, current, spikes = initial, 0, [torch.zeros_like(x[0])]
        for given in x:
            current = synapse * current + given + (feedback(spikes[-1]) if feedback else 0)
            v = 0.5 * v + current
            spikes.append((v > threshold).float())
            v = after_spike(v, spikes[-1])
        return torch.stack(spikes[1:])

    return run


def to_zero(v, spikes):
    return v * (1 - spikes)


def adaptive(x):
    v, raised, spikes = 0, 0, []
    for given in x:
        v = 0.5 * v + given
        spikes.append((v > 0.5 + raised).float())
        v, raised = to_zero(v, spikes[-1]), 0.75 * raised + 0.25 * spikes[-1]
    return torch.stack(spikes)


def integer(x):
    v, spikes = 0, []
    for given in x:
        v = 0.5 * v + given
        spikes.append(v.clamp(0, 4).round())
        v = v - spikes[-1]
    return torch.stack(spikes)


def leaky(x):
    potentials = [torch.zeros_like(x[0])]
    for given in x:
        potentials.append(0.5 * potentials[-1] + given)
    return torch.stack(potentials[1:])


def attention(x):
    tokens = x.flatten(3)
    return (tokens @ tokens.mT @ tokens).view(x.shape)


def varied(length, axes):
    return torch.linspace(0.5, 1, length).view(-1, *[1] * (axes - 1))


CONSTRUCTS = {
    "Convolution, batch norm, LIF": [conv(), each_step(nn.BatchNorm2d(CHANNELS)), LIF()],
    "Grouped, dilated, non-square convolution": [conv(kernel=(1, 3), groups=2, dilation=2), LIF()],
    "Linear layer": [each_step(nn.Flatten()), nn.LazyLinear(8), LIF()],
    "Average pool": [spiking(each_step(nn.AvgPool2d(2)))],
    "Max pool of spikes": [spiking(each_step(nn.MaxPool2d(2)))],
    "Max pool of a sum of spikes": [
        spiking(Apply(lambda x, a: x + a(x), spiking()), each_step(nn.MaxPool2d(2)))
    ],
    "Max pool of currents": [conv(), each_step(nn.MaxPool2d(2)), LIF()],
    "Channel concatenation": [Apply(lambda x, a: torch.cat([x, a(x)], 2), spiking()), conv(8), LIF()],
    "Temporal shift": [spiking(TemporalShift(CHANNELS))],
    "Temporal shift of currents": [conv(), TemporalShift(CHANNELS), LIF()],
    "Delay along time": [spiking(Apply(lambda x: torch.cat([0 * x[:2], x[:-2]])))],
    "Spike-add (SEW) shortcut": [spiking(Apply(lambda x, a: x + a(x), spiking()))],
    "AND or IAND shortcut": [spiking(Apply(lambda x, a: x * (1 - a(x)), spiking()))],
    "Membrane shortcut": [conv(), Apply(lambda x, a: x + a(x), nn.Sequential(LIF(), conv())), LIF()],
    "A scale for each step (TEBN)": [conv(), Apply(lambda x: x * varied(STEPS, 5)), LIF()],
    "IF neuron": [conv(), LIF(decay=1.0)],
    "A threshold for each channel": [conv(), Apply(neuron(to_zero, threshold=varied(CHANNELS, 3)))],
    "Current-based LIF": [conv(), Apply(neuron(to_zero, synapse=0.25))],
    "Reset to another value than zero": [conv(), Apply(neuron(lambda v, s: to_zero(v, s) - 0.25 * s))],
    "Subtracting reset": [conv(), Apply(neuron(torch.sub))],
    "Subtracting reset, current-based": [conv(), Apply(neuron(torch.sub, synapse=0.25))],
    "No reset": [conv(), Apply(neuron(lambda v, s: v))],
    "An initial potential": [conv(), Apply(neuron(to_zero, initial=0.5))],
    "Adaptive threshold": [conv(), Apply(adaptive)],
    "Integer spikes": [conv(), Apply(integer)],
    "Leaky readout": [conv(), Apply(leaky)],
    "Recurrent layer": [conv(), Apply(neuron(to_zero), nn.Conv2d(CHANNELS, CHANNELS, 1))],
    "Spiking self-attention": [Apply(attention), LIF()],
    "ReLU of spikes": [spiking(nn.ReLU())],
    "ReLU of currents": [conv(), nn.ReLU(), conv(), LIF()],
    "Layer or group norm": [conv(), each_step(nn.GroupNorm(2, CHANNELS)), LIF()],
    "Transposed convolution": [each_step(nn.ConvTranspose2d(CHANNELS, CHANNELS, 2, 2)), LIF()],
    "3-D convolution": [each_step(nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 2, 2))), LIF()],
    "Maximum over time, as the readout": [conv(), Apply(lambda x: x.amax(0))],
}


def blockers_of(layers):
    model, x = nn.Sequential(conv(2), LIF(threshold=0.25), *layers).eval(), torch.rand(3, 2, 6, 6)
    model(x.expand(STEPS, *x.shape))  # gives lazy layers their size
    return snn_deploy.check(snn_deploy.capture(model, x, STEPS, layout="tb")).blockers


def page():
    torch.manual_seed(0)
    targets, reasons = target_names(), {}
    rows = [["Construct", *targets], ["---"] * (1 + len(targets))]
    for name, layers in CONSTRUCTS.items():
        found = blockers_of(layers)
        numbers = [{reasons.setdefault(b.reason, len(reasons) + 1) for b in found[t]} for t in targets]
        rows.append([name, *(f"no ({', '.join(map(str, sorted(n)))})" if n else "yes" for n in numbers)])
    table = (f"| {' | '.join(row)} |" for row in rows)
    notes = (f"{number}. The layer {reason}" for reason, number in reasons.items())
    return "\n".join([OPENING, *table, "", *notes, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
