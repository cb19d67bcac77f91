"""Random networks of everything that a circuit can hold, with weights that float32 holds exactly."""

from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.windows import windowed_shape
from tests.support.graphs import Builder


class RandomNetwork(Builder):
    any_reset = False  # also sums of spikes into maxima and products, and integrators inside

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def window(self, x, largest, dilated):
        """A window that fits, with any stride and uneven padding."""
        rank = len(x.shape) - 1
        while True:
            kernel = tuple(self.rng.integers(1, largest + 1, rank).tolist())
            dilation = tuple(self.pick(1, 1, 2) if dilated else 1 for _ in kernel)
            padding = tuple(tuple(self.rng.integers(0, k // 2 + 1, 2).tolist()) for k in kernel)
            stride = tuple(self.pick(1, 1, 2) for _ in kernel)
            size = windowed_shape(x.shape[1:], kernel, stride, padding, dilation)
            if min(size) > 0:
                return kernel, dilation, size, {"stride": stride, "padding": padding}

    def any_conv(self, x):
        kernel, dilation, size, sliding = self.window(x, 3, dilated=True)
        groups = self.pick(1, 1, x.shape[0], 2 - x.shape[0] % 2)
        channels = groups * self.pick(1, 2) if groups > 2 else 4
        weight, bias = self.eighths(channels, x.shape[0] // groups, *kernel), self.eighths(channels, low=0)
        fields = {"weight": weight, "bias": bias, "dilation": dilation, "groups": groups}
        return self.node(ir.Conv, [x], (channels, *size), **fields, **sliding)

    def any_pool(self, x, kind=ir.AvgPool):
        kernel, _, size, sliding = self.window(x, 3, dilated=False)
        shape = (x.shape[0], *size)
        if kind is ir.AvgPool:
            sliding["divisor"] = ir.per_element(self.pick(2, 4, self.rng.choice([2, 4], size)), shape)
        return self.node(kind, [x], shape, kernel=kernel, **sliding)

    def varied(self, x, *values):
        """One of the values for the layer, for each channel, or for each element."""
        return self.rng.choice(values, self.pick((), (), (x.shape[0], *[1] * (len(x.shape) - 1)), x.shape))

    def settings(self, x):
        return {
            "decay": self.varied(x, 0.5, 1.0, 0.25),
            "threshold": self.varied(x, 0.5, 0.75, 0.25),
            "gain": self.pick(1.0, 1.0, 0.5, self.varied(x, 1.0, 2.0)),
            "reset_value": self.pick(0.0, 0.0, 0.0, -0.25, 0.125),
            "synapse_decay": self.pick(None, None, None, 0.5),
            "inclusive": self.pick(False, True),
        } | (self.other_reset(x) if self.any_reset else {})

    def other_reset(self, x):
        reset = self.pick(*ir.Reset)
        value = self.pick(0.0, 0.5) if reset is ir.Reset.TO_VALUE else self.varied(x, 0.5, 1.0)
        return {"reset": reset, "reset_value": value, "threshold": self.varied(x, 0.5, 0.75, 0.25, 0, -0.25)}

    def any_shift(self, x):
        if self.pick(0, 0, 0, 1):
            return self.node(ir.Delay, [x], steps=self.pick(1, 2))
        return self.shift(x, self.pick(0.5, 1.0, -0.5), self.pick((1, 2), (0, 2), (1, 1)))

    def per_step_norm(self, x):
        shape = (self.steps, x.shape[0], *[1] * (len(x.shape) - 1))
        scale = self.rng.choice([0.5, 1.0], self.pick(shape, (1, *shape[1:]))).astype(np.float32)
        return self.node(ir.Affine, [x], scale=scale, offset=self.eighths(*shape))

    def joined(self, x):
        other = self.neuron(self.norm(x), threshold=0.25)
        index = np.arange(2 * prod(x.shape)).reshape(-1, *x.shape[1:])[1 : x.shape[0] + 2]
        return self.node(ir.Gather, [x, other], index.shape, index=index)

    def transposed(self, x):
        index = np.arange(prod(x.shape)).reshape(x.shape).swapaxes(-1, -2)
        return self.node(ir.Gather, [x], index.shape, index=index)

    def same_size(self, x):
        rank = len(x.shape) - 1
        sliding = {"stride": (1,) * rank, "padding": ((1, 1),) * rank, "dilation": (1,) * rank}
        return self.node(ir.Conv, [x], weight=self.eighths(x.shape[0], x.shape[0], *[3] * rank), **sliding)

    def loop(self, x, synapses):
        name = f"loop{len(self.nodes)}"
        feedback = synapses(self.node(ir.Delay, [name], x.shape, steps=self.pick(1, 1, 2)))
        return self.neuron(self.add(x, feedback), name=name, **self.settings(x))

    def linear_part(self, x):
        steps = [self.any_conv, self.any_pool, self.any_shift, self.any_shift, self.norm]
        for _ in range(self.pick(0, 1, 1, 2)):
            x = self.pick(*steps, *steps, self.per_step_norm, self.transposed, self.joined)(x)
        return x

    def fire(self, x):
        return self.neuron(x, **self.settings(x))

    def whole_numbers(self, x):
        """Sums of spikes, of which some can be negative."""
        spikes = [self.fire(self.same_size(x)) for _ in range(self.pick(1, 2, 3))]
        if self.pick(0, 0, 1):
            scale = np.full((1, *[1] * len(x.shape)), self.pick(-1, 2), np.float32)
            spikes[0] = self.node(ir.Affine, spikes[:1], scale=scale, offset=scale * self.pick(0, -1))
        return self.add(*spikes)

    def counting_block(self, x):
        match self.pick("max", "product", "reduce", "integrator"):
            case "max":
                return self.any_pool(self.whole_numbers(x), ir.MaxPool)
            case "product":
                return self.node(ir.Product, [self.whole_numbers(x), self.whole_numbers(x)])
            case "reduce":
                shape = (*x.shape[:-1], 1)
                return self.node(
                    ir.Reduce, [self.whole_numbers(x)], shape, reduction=self.pick(*ir.Reduction)
                )
        half = ir.per_element(0.5, x.shape)
        return self.node(ir.Integrator, [x], decay=half, gain=half, synapse_decay=self.pick(None, half))

    def block(self, x):
        if self.any_reset and self.pick(0, 1):
            return self.counting_block(x)
        match self.pick("plain", "plain", "spike add", "membrane", "max", "and", "loop", "through a vector"):
            case "spike add":
                return self.add(x, self.fire(self.same_size(self.any_shift(x))))
            case "membrane":
                return self.fire(self.add(x, self.same_size(self.fire(self.same_size(self.any_shift(x))))))
            case "max":
                return self.any_pool(self.fire(self.any_conv(x)), ir.MaxPool)
            case "and":
                return self.node(ir.Product, [self.fire(self.norm(x)), self.fire(self.same_size(x))])
            case "loop":
                return self.loop(self.any_conv(x), self.same_size)
            case "through a vector":
                y = self.any_conv(x)
                return self.node(ir.Reshape, [self.fire(self.flatten(y))], y.shape)
        x = self.any_conv(self.linear_part(x))
        return self.fire(self.pick(self.norm, self.linear_part)(x))

    def head(self, x):
        if self.pick(0, 0, 1):
            x = self.loop(self.linear(self.flatten(x), 6), lambda spikes: self.linear(spikes, 6))
        match self.pick("linear", "linear", "neuron", "leaky", "as it is"):
            case "as it is":
                return self.any_pool(x) if len(x.shape) > 1 else x
            case "neuron":
                return self.fire(self.linear(self.flatten(x), 5))
            case "leaky":
                half = ir.per_element(0.5, (5,))
                fields = {"decay": half, "gain": half, "synapse_decay": self.pick(None, half)}
                return self.node(ir.Integrator, [self.linear(self.flatten(x), 5)], **fields)
        return self.linear(self.flatten(self.any_shift(x) if self.pick(0, 1) else x), 5)


def random_graph(seed, blocks=3, any_reset=False):
    rng = np.random.default_rng(seed)
    shape = [(2, 7, 6), (3, 5, 8), (2, 12)][rng.integers(3)]
    net = RandomNetwork(shape, steps=int(rng.choice([1, 2, 3, 4, 5])), events=rng.random() < 0.4, seed=seed)
    net.any_reset = any_reset
    x = net.fire(net.any_conv(net.linear_part(net.input)))
    for _ in range(blocks):
        x = net.block(x)
    return net.graph(net.head(x), readout=ir.Readout.STEPS)


def off_the_grid(graph, seed=0):
    """With weights that need rounding."""
    rng = np.random.default_rng(seed)
    for node in graph.nodes:
        if hasattr(node, "weight"):
            node.weight[:] += rng.normal(0, 0.05, node.weight.shape)
    return graph


def chain(net, pooled=True):
    """Conv, pool, conv and two linear layers, with no shift or shortcut."""
    x = net.neuron(net.norm(net.conv(net.input, 4)))
    x = net.neuron(net.conv(net.pool(x) if pooled else x, 4), gain=0.5, threshold=0.25)
    return net.linear(net.neuron(net.linear(net.flatten(x), 8), threshold=0.5), 5)
