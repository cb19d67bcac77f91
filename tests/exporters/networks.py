"""Small networks with exact weights, one for each construct, and random stacks of them."""

from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.ir.windows import windowed_shape
from snn_deploy.targets import Job
from tests.support.graphs import Builder, batch_for


class Balanced(Builder):
    """Weights of zero mean keep deep layers from firing all the time."""

    def eighths(self, *shape, low=-4, high=4):
        return super().eighths(*shape, low=low, high=high)


def conv(net, x, channels, kernel, padding, stride=None, dilation=None):
    ones = (1,) * len(kernel)
    window = {"stride": stride or ones, "padding": padding, "dilation": dilation or ones}
    shape = (channels, *windowed_shape(x.shape[1:], kernel, **window))
    weight = net.eighths(channels, x.shape[0], *kernel)
    return net.node(ir.Conv, [x], shape, weight=weight, bias=net.eighths(channels), **window)


def pool(net, x, kind, kernel, stride, padding, divisor=4):
    shape = (x.shape[0], *windowed_shape(x.shape[1:], kernel, stride, padding, (1,) * len(kernel)))
    extra = {"divisor": ir.per_element(divisor, shape)} if kind is ir.AvgPool else {}
    return net.node(kind, [x], shape, kernel=kernel, stride=stride, padding=padding, **extra)


def gather(net, inputs, move):
    ends = np.cumsum([prod(x.shape) for x in inputs])
    labels = [
        np.arange(end - prod(x.shape), end).reshape(x.shape) for x, end in zip(inputs, ends, strict=True)
    ]
    index = np.ascontiguousarray(move(*labels))
    return net.node(ir.Gather, inputs, index.shape, index=index)


def affine(net, x, scale, offset):
    scale, offset = (ir.per_element(values, (1, *x.shape)) for values in (scale, offset))
    return net.node(ir.Affine, [x], scale=scale, offset=offset)


def integrator(net, x, **values):
    return net.node(ir.Integrator, [x], **{key: ir.per_element(v, x.shape) for key, v in values.items()})


def per_channel(net, x, *choices):
    return np.resize(choices, x.shape[0]).reshape(-1, *[1] * (len(x.shape) - 1))


def firing(**neuron):
    return lambda net, x: net.neuron(net.conv(x, 4), **neuron)


def looped_map(net, x):
    name = f"loop{len(net.nodes)}"
    feedback = net.conv(net.node(ir.Delay, [name], (4, *x.shape[1:]), steps=1), 4)
    return net.neuron(net.add(net.conv(x, 4), feedback), name=name)


def long_loop(net, x):
    name = f"loop{len(net.nodes)}"
    feedback = net.conv(net.node(ir.Delay, [name], (4, *x.shape[1:]), steps=2), 4)
    return net.neuron(net.conv(net.neuron(net.add(net.conv(x, 4), feedback)), 4), name=name)


def membrane_shortcut(net, x):
    trunk = net.conv(x, 4)
    return net.neuron(net.add(trunk, net.conv(net.shift(net.neuron(trunk)), 4)))


def shortcut_after_shift(net, x):
    for _ in range(2):
        x = net.shift(x)
        x = net.add(x, net.neuron(net.conv(x, x.shape[0])))
    return net.neuron(net.conv(x, 4))


def past_only(net, x):
    weights = np.stack([ir.per_element(value, x.shape) for value in (0.5, 1)])
    return net.node(ir.Shift, [x], offsets=(-1, 0), weights=weights)


def attention(net, x):
    tokens = net.node(ir.Reshape, [x], (2, 2, prod(x.shape) // 4))
    scores = net.node(ir.MatMul, [tokens, gather(net, [tokens], lambda i: i.swapaxes(1, 2))], (2, 2, 2))
    mixed = net.node(ir.MatMul, [scores, tokens], tokens.shape)
    return net.neuron(net.node(ir.Reshape, [mixed], x.shape), threshold=4)


def one_dimensional(net, x):
    line = net.node(ir.Reshape, [x], (x.shape[0], prod(x.shape[1:])))
    line = net.neuron(conv(net, net.shift(line), 3, (4,), ((1, 2),), dilation=(2,)))
    line = pool(net, line, ir.MaxPool, (2,), (2,), ((0, 0),))
    return net.neuron(
        conv(net, pool(net, line, ir.AvgPool, (2,), (1,), ((0, 0),)), 3, (3,), ((1, 1),)), threshold=0.25
    )


def subtracting(reset=ir.Reset.SUBTRACT, **neuron):
    return firing(**{"reset": reset, "reset_value": 1} | neuron)


def subtracting_loop(net, x):
    name = f"loop{len(net.nodes)}"
    feedback = net.conv(net.node(ir.Delay, [name], (4, *x.shape[1:]), steps=1), 4)
    total = net.add(net.conv(x, 4), feedback)
    return net.neuron(total, name=name, reset=ir.Reset.SUBTRACT_NEXT, reset_value=1, synapse_decay=0.5)


def spike_sum(net, x, sign=1):
    """Whole numbers from 0 to 2, or from -1 to 1."""
    first, second = (firing(threshold=0.25)(net, x) for _ in range(2))
    return net.add(first, affine(net, second, sign, 0))


def pooled_sum(sign):
    def block(net, x):
        largest = pool(net, spike_sum(net, x, sign), ir.MaxPool, (2, 2), (1, 1), ((0, 1), (0, 1)))
        return firing()(net, largest)

    return block


def multiplied_sums(*signs):
    return lambda net, x: firing()(net, net.node(ir.Product, [spike_sum(net, x, sign) for sign in signs]))


def scale_per_step(net, x):
    steps = np.arange(net.steps).reshape(-1, 1, 1, 1)
    return net.neuron(affine(net, net.conv(x, 4), 1 + steps // 2 / 2, steps / 8))


def delay_line(net, x):
    weights = net.eighths(3, x.shape[0], 1, 1, low=0, high=8)
    return firing()(net, net.node(ir.Shift, [x], offsets=(-3, -1, 0), weights=weights))


def formula(net, inputs, text, states=None, kind=ir.Cell, **constants):
    """`text` has lines of `result function operands`. The last result is the output; `v'` updates state v."""
    rules = [
        ir.Instruction(result, name, tuple(rest)) for result, name, *rest in map(str.split, text.split(";"))
    ]
    shape, states = inputs[0].shape, states or {}
    numbers = {name: float(name) for rule in rules for name in rule.operands if name[-1].isdigit()}
    constants = {name: ir.per_element(value, (1, *shape)) for name, value in (numbers | constants).items()}
    arguments = tuple("xyz"[: len(inputs)])
    body = ir.Formula(
        arguments=arguments, constants=constants, instructions=tuple(rules), result=rules[-1].result
    )
    if kind is ir.Elementwise:
        return net.node(kind, inputs, formula=body)
    initial = {name: ir.per_element(value, shape) for name, value in states.items()}
    return net.node(
        kind, inputs, formula=body, initial=initial, updates={name: f"{name}'" for name in states}
    )


def cell(text, **states):
    def block(net, x):
        current = net.conv(x, 4)
        return firing()(net, formula(net, [current], text, states, c=per_channel(net, current, 0.5, -1, 2)))

    return block


def of_spike_sums(text):
    def block(net, x):
        sums = [spike_sum(net, x), spike_sum(net, x, -1)]
        return firing()(net, formula(net, sums, text, kind=ir.Elementwise))

    return block


def reduced(reduction):
    def block(net, x):
        sums = spike_sum(net, x, -1)
        return net.node(ir.Reduce, [sums], (*sums.shape[:-1], 1), reduction=reduction)

    return block


def three_dimensional(net, x):
    volume = net.node(ir.Reshape, [x], (2, x.shape[0] // 2, *x.shape[1:]))
    window = {"stride": (1, 2, 1), "padding": ((1, 0), (0, 0), (1, 1)), "dilation": (1, 1, 1)}
    shape = (3, *windowed_shape(volume.shape[1:], (2, 2, 3), **window))
    weight, bias = net.eighths(3, 2, 2, 2, 3), net.eighths(3)
    return net.neuron(net.node(ir.Conv3d, [volume], shape, weight=weight, bias=bias, **window), threshold=0.5)


def loop_on_a_flat_map(net, x):
    return looped_map(net, net.node(ir.Reshape, [net.neuron(net.linear(net.flatten(x), 18))], (2, 3, 3)))


# Each takes spikes of shape (C, H, W), and gives the same.
MAPS = {
    "lif": firing(),
    "inclusive": firing(inclusive=True),
    "quarter decay": firing(decay=0.25),
    "quarter decay inclusive": firing(decay=0.25, inclusive=True),
    "no memory": firing(decay=0),
    "no leak": firing(decay=1),
    "input decays": firing(gain=0.5, threshold=0.5),
    "odd gain": firing(gain=0.75, decay=0.5, threshold=0.75),
    "negative gain": firing(gain=-2),
    "reset value": firing(reset_value=-0.25),
    "no reset": firing(reset=ir.Reset.NONE),
    "threshold alone": firing(reset=ir.Reset.SUBTRACT, reset_value=1, decay=0),
    "current based": firing(synapse_decay=0.25, gain=0.5),
    "current based, no reset": firing(synapse_decay=1, reset=ir.Reset.NONE),
    "fires at rest": firing(threshold=0, inclusive=True),
    "per channel": lambda net, x: net.neuron(
        y := net.conv(x, 4), decay=per_channel(net, y, 0, 0.25, 0.5, 1), threshold=per_channel(net, y, 0.5, 1)
    ),
    "per neuron": lambda net, x: net.neuron(
        y := net.conv(x, 4), threshold=net.eighths(*y.shape, low=2, high=9)
    ),
    "shift": lambda net, x: net.neuron(net.norm(net.conv(net.shift(x), 4))),
    "past only": lambda net, x: net.neuron(past_only(net, net.conv(x, 4))),
    "shortcut after shift": shortcut_after_shift,
    "membrane shortcut": membrane_shortcut,
    "doubled": lambda net, x: net.neuron(net.add(y := net.conv(x, 4), y)),
    "norm before conv": lambda net, x: net.neuron(net.conv(net.norm(x), 4)),
    "constant per element": lambda net, x: net.neuron(
        affine(net, x, 1, net.eighths(*x.shape)), threshold=0.5
    ),
    "constant per step": lambda net, x: net.neuron(
        affine(net, x, 1, net.eighths(net.steps, 1, 1, 1)), threshold=0.5
    ),
    "groups": lambda net, x: net.neuron(net.conv(net.neuron(net.conv(x, 4)), 4, groups=2), threshold=0.5),
    "dilation": lambda net, x: net.neuron(net.conv(x, 4, padding=2, dilation=2)),
    "wide kernel": lambda net, x: net.neuron(conv(net, x, 4, (1, 3), ((0, 0), (1, 1))), threshold=0.5),
    "odd kernel": lambda net, x: net.neuron(conv(net, x, 4, (2, 3), ((1, 1), (2, 2)), (1, 2), (1, 2))),
    "same padding": lambda net, x: net.neuron(conv(net, x, 4, (4, 4), ((1, 2), (1, 2)))),
    "max pool": lambda net, x: pool(net, x, ir.MaxPool, (3, 3), (1, 1), ((1, 1), (1, 1))),
    "uneven max pool": lambda net, x: pool(net, x, ir.MaxPool, (2, 2), (1, 1), ((0, 1), (0, 1))),
    "padded average": lambda net, x: net.neuron(pool(net, x, ir.AvgPool, (3, 3), (1, 1), ((1, 1), (1, 1)))),
    "and": lambda net, x: net.node(ir.Product, [net.neuron(net.conv(x, 4), threshold=0), firing()(net, x)]),
    "concatenation": lambda net, x: gather(
        net, [x, firing()(net, x)], lambda *parts: np.concatenate(parts)[1:]
    ),
    "padding": lambda net, x: gather(
        net, [x], lambda i: np.pad(i, ((1, 0), (0, 1), (2, 0)), constant_values=-1)
    ),
    "stride and crop": lambda net, x: gather(
        net, [x], lambda i: i[::-1, 1::2, :-1] if min(i.shape) > 1 else i
    ),
    "recurrent map": looped_map,
    "long loop": long_loop,
}

# The same; NIR has no node for these, and builds them from several.
CONSTRUCTIONS = {
    "subtract": subtracting(),
    "subtract next": subtracting(ir.Reset.SUBTRACT_NEXT),
    "subtract next, no memory": subtracting(ir.Reset.SUBTRACT_NEXT, decay=0),
    "subtract, no leak": subtracting(decay=1, inclusive=True),
    "subtract, input decays": subtracting(gain=0.5, threshold=0.5, reset_value=0.5),
    "subtract, current based": subtracting(synapse_decay=0.5, gain=0.5),
    "subtract, recurrent": subtracting_loop,
    "subtract, fires at rest": subtracting(threshold=-0.125, reset_value=0.5),
    "subtract, growing": subtracting(decay=1.5, synapse_decay=-0.5),
    "restless": firing(threshold=-0.125, reset_value=-1),
    "restless, current based": firing(threshold=-0.125, reset_value=-1, synapse_decay=0.5),
    "shift of potentials": lambda net, x: net.neuron(
        net.shift(integrator(net, net.conv(x, 4), decay=0.5, gain=1))
    ),
    "analog shift": lambda net, x: net.neuron(net.shift(net.norm(net.conv(x, 4)))),
    "two analog shifts": lambda net, x: subtracting()(net, net.shift(net.conv(net.shift(net.conv(x, 4)), 4))),
    "scale per step": scale_per_step,
    "delay line": delay_line,
    "max of sums": pooled_sum(1),
    "max of signed sums": pooled_sum(-1),
    "product of sums": multiplied_sums(1, 1),
    "product of signed sums": multiplied_sums(-1, -1),
}

# The same, with operations that a target may lack.
FORMULAS = {
    "threshold": cell("s ge x c"),
    "staircase": cell("a mul x c; b add a 0.5; f floor b; d div f 4; e max d 0; s min e 1"),
    "ternary": cell("up gt x 0.5; down gt -0.5 x; s sub up down"),
    "integer lif": cell(
        "u add v x; a max u 0; b min a 4; n round b; w sub u n; v' mul w 0.25; s mul n 1", v=0
    ),
    "starts high": cell("d mul v 0.5; u add d x; n gt u 1; v' where n -0.25 u; s mul n 1", v=0.875),
    "starts high, current based": cell(
        "k mul i 0.5; i' add k x; u add v i'; n ge u 1; m sub 1 n; w mul u m; v' mul w 0.75; s mul n 1",
        v=0.5,
        i=0.25,
    ),
    "adaptive threshold": cell(
        "u add v x; t add a 0.5; n gt u t; w sub u n; v' mul w 0.5; b mul a 0.75; a' add b n; s mul n 1",
        v=0.25,
        a=0,
    ),
    "function of sums": of_spike_sums("a abs y; m max x y; e eq x y; p mul a m; s where e 2 p"),
}

# Each takes spikes of shape (C, H, W), and gives any shape.
ENDS = {
    "pooled": lambda net, x: net.linear(
        net.flatten(pool(net, x, ir.AvgPool, (2, 2), (2, 2), ((0, 1), (0, 1)))), 5
    ),
    "recurrent": lambda net, x: net.recurrent(net.linear(net.flatten(x), 8)),
    "leaky readout": lambda net, x: integrator(net, net.linear(net.flatten(x), 5), decay=0.5, gain=1),
    "summing readout": lambda net, x: integrator(net, net.linear(net.flatten(x), 5), decay=1, gain=0.5),
    "transposed": lambda net, x: net.linear(net.flatten(gather(net, [x], lambda i: i.transpose(1, 2, 0))), 5),
    "joined": lambda net, x: net.linear(
        gather(net, [x, firing()(net, x)], lambda *p: np.concatenate(p, None)), 5
    ),
    "tokens": lambda net, x: net.neuron(
        net.linear(gather(net, [x], lambda i: i.reshape(len(i), -1).T), 3), threshold=0.25
    ),
    "unflattened": lambda net, x: net.conv(
        net.node(ir.Reshape, [net.neuron(net.linear(net.flatten(x), 18))], (2, 3, 3)), 2
    ),
    "one dimensional": one_dimensional,
    "flat shift": lambda net, x: net.linear(net.shift(net.neuron(net.linear(net.flatten(x), 6))), 5),
}

# The same; NIR builds these from several nodes.
OTHER_ENDS = {
    **{f"{reduction} over an axis": reduced(reduction) for reduction in ir.Reduction},
    "three dimensional": three_dimensional,
    "loop on a flat map": loop_on_a_flat_map,
    "attention": attention,
}

# The value is a word of NIR's reason.
BEYOND_NIR = {
    "growing": (firing(decay=1.5), "decay"),
    "analog max": (lambda net, x: net.neuron(net.pool(net.conv(x, 4), kind=ir.MaxPool)), "--approximate"),
    "analog product": (lambda net, x: net.neuron(net.node(ir.Product, [net.conv(x, 4), x])), "multiplies"),
}


def stack(*blocks, steps=4, events=False, seed=0, **fields):
    net = Balanced((2, 6, 6), steps=steps, events=events, seed=seed)
    x = net.neuron(net.norm(net.conv(net.input, 4)), threshold=0.5)
    for block in blocks:
        x = block(net, x)
    return net.graph(x, **{"readout": ir.Readout.STEPS} | fields)


def around_shifts(block):
    """The block runs late, and a shift reads what it gives after its last step."""
    return stack(MAPS["shift"], block, MAPS["shift"])


def random_network(seed):
    rng = np.random.default_rng(seed)
    names = [
        *rng.choice([*MAPS, *["shift"] * 8], 3),
        rng.choice(["pooled", "recurrent", "joined", "flat shift"]),
    ]
    steps, events = int(rng.choice([1, 2, 4])), bool(rng.integers(2))
    return stack(*((MAPS | ENDS)[name] for name in names), steps=steps, events=events, seed=seed)


def exported(target, graph, path, samples=4):
    """Write the graph, and give the job with the reference engine's trace of its examples."""
    job = Job(graph=graph, examples=batch_for(graph, samples))
    target.write(job, path)
    return job, SequenceEngine(graph).trace(job.examples, record=True)


def assert_same(found, expected):
    np.testing.assert_array_equal(found.output, expected.output, strict=True)
    for name, spikes in expected.spikes.items():
        np.testing.assert_array_equal(found.spikes[name], spikes.reshape(found.spikes[name].shape), name)


def assert_fires(trace):
    assert all(0.005 < spikes.mean() < 0.95 for spikes in trace.spikes.values())
