"""Graphs built by hand, with small multiples of 1/8 as weights, so that float32 is exact."""

from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.windows import windowed_shape


class Builder:
    def __init__(self, shape=(2, 6, 6), *, steps=4, events=False, seed=0):
        self.rng = np.random.default_rng(seed)
        self.steps = steps
        self.names = ir.Names()
        self.nodes = []
        signal = ir.Signal.SPIKES if events else ir.Signal.ANALOG
        self.input = self.node(ir.Input, [], shape, signal=signal, static=not events)

    def node(self, kind, inputs, shape=None, name=None, **fields):
        name = self.names.fresh(name or kind.__name__.lower())
        sources = tuple(x if isinstance(x, str) else x.name for x in inputs)
        self.nodes.append(
            kind(name=name, path=name, shape=shape or inputs[0].shape, inputs=sources, **fields)
        )
        return self.nodes[-1]

    def eighths(self, *shape, low=-4, high=5):
        return (self.rng.integers(low, high + 1, shape) / 8).astype(np.float32)

    def conv(self, x, channels, kernel=3, stride=1, padding=1, dilation=1, groups=1):
        window = {"stride": (stride,) * 2, "padding": ((padding,) * 2,) * 2, "dilation": (dilation,) * 2}
        shape = (channels, *windowed_shape(x.shape[1:], (kernel,) * 2, **window))
        weight = self.eighths(channels, x.shape[0] // groups, kernel, kernel)
        return self.node(
            ir.Conv, [x], shape, weight=weight, bias=self.eighths(channels), groups=groups, **window
        )

    def linear(self, x, features):
        weight, bias = self.eighths(features, x.shape[-1]), self.eighths(features)
        return self.node(ir.Linear, [x], (*x.shape[:-1], features), weight=weight, bias=bias)

    def norm(self, x):
        shape = (1, x.shape[0], *[1] * (len(x.shape) - 1))
        scale = self.rng.choice([0.5, 1.0], shape).astype(np.float32)
        return self.node(ir.Affine, [x], scale=scale, offset=self.eighths(*shape), batch_norm=True)

    def neuron(self, x, decay=0.5, threshold=1.0, gain=1.0, reset_value=0.0, synapse_decay=None, **fields):
        values = {"decay": decay, "threshold": threshold, "gain": gain, "reset_value": reset_value}
        if synapse_decay is not None:
            values["synapse_decay"] = synapse_decay
        return self.node(
            ir.Neuron, [x], **{k: ir.per_element(v, x.shape) for k, v in values.items()}, **fields
        )

    def shift(self, x, alpha=0.5, splits=(1, 2)):
        """The residual shift of TS-SNN."""
        group = np.searchsorted(splits, np.arange(x.shape[0]), side="right")
        weights = np.stack([alpha * (group == 1), 1 + alpha * (group == 2), alpha * (group == 0)])
        weights = weights.reshape(3, -1, *[1] * (len(x.shape) - 1)).astype(np.float32)
        return self.node(ir.Shift, [x], offsets=(-1, 0, 1), weights=weights)

    def add(self, *inputs):
        return self.node(ir.Add, inputs)

    def pool(self, x, size=2, kind=ir.AvgPool):
        shape = (x.shape[0], x.shape[1] // size, x.shape[2] // size)
        extra = {"divisor": ir.per_element(size * size, shape)} if kind is ir.AvgPool else {}
        return self.node(
            kind, [x], shape, kernel=(size,) * 2, stride=(size,) * 2, padding=((0, 0),) * 2, **extra
        )

    def flatten(self, x):
        return self.node(ir.Reshape, [x], (prod(x.shape),))

    def recurrent(self, x, **neuron):
        """A layer of neurons that also read their own last spikes, through a linear layer."""
        name = f"loop{len(self.nodes)}"
        feedback = self.linear(self.node(ir.Delay, [name], x.shape, steps=1), x.shape[-1])
        return self.neuron(self.add(x, feedback), name=name, **neuron)

    def graph(self, output, **fields):
        layout = ir.Layout.BATCH if self.input.static else ir.Layout.BATCH_TIME
        return ir.Graph(
            nodes=tuple(self.nodes), output=output.name, steps=self.steps, **{"layout": layout} | fields
        )


def shift_network(steps=4, shifts=2, inclusive=False, events=False, seed=0):
    """A stem, `shifts` blocks of shift, conv, batch norm and neuron with a spike-add shortcut, and a head."""
    net = Builder(steps=steps, events=events, seed=seed)
    x = net.neuron(net.norm(net.conv(net.input, 4)), inclusive=inclusive)
    for _ in range(shifts):
        x = net.add(x, net.neuron(net.norm(net.conv(net.shift(x), 4)), inclusive=inclusive))
    return net.graph(net.linear(net.flatten(net.pool(x)), 5))


def batch_for(graph, samples=8, seed=0):
    rng, shape = np.random.default_rng(seed), (samples, *graph.sample_shape)
    spikes = graph.input.signal is ir.Signal.SPIKES
    return (rng.random(shape) < 0.4 if spikes else rng.integers(0, 9, shape) / 8).astype(np.float32)
