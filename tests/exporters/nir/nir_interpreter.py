"""NIR's equations by forward Euler, in float64. Written from the specification; shares no code with us."""

import json
from collections import defaultdict

import nir
import numpy as np


def run_file(path, batch, temporal):
    """From a sample-first batch to the output [T, batch, ...] and every node's values at every step."""
    graph = nir.read(path)
    facts = json.loads(graph.metadata["snn_deploy"])
    machine = Machine(graph, facts["dt"], len(batch))
    for step in range(facts["steps"] + facts["latency"]):
        valid = step < facts["steps"]
        x = (batch[:, step % facts["steps"]] if temporal else batch) * valid
        machine.step({"input": x, "valid": np.full(len(batch), float(valid))})
    history = {name: np.stack(values) for name, values in machine.history.items()}
    return history["output"][facts["latency"] :], history


class Machine:
    def __init__(self, graph, dt, samples):
        self.nodes, self.dt, self.samples = graph.nodes, dt, samples
        self.sources = defaultdict(list)
        for source, target in graph.edges:
            self.sources[target].append(source)
        self.history = defaultdict(list)
        self.lines = defaultdict(list)
        self.v, self.i = defaultdict(float), defaultdict(float)

    def step(self, inputs):
        self.inputs, self.now, self.open = inputs, {}, set()
        for name in sorted(self.nodes, key=lambda name: name != "output"):
            self.value(name)
        for name, node in self.nodes.items():
            if isinstance(node, nir.Delay):
                self.lines[name].append(self.arriving(name))
        for name, value in self.now.items():
            self.history[name].append(value)

    def zeros(self, name):
        return np.zeros((self.samples, *self.nodes[name].output_type["output"]))

    def arriving(self, name):
        return sum(self.value(source) for source in self.sources[name])

    def value(self, name):
        if name in self.open:  # a loop with no Delay reads the step before
            return self.history[name][-1] if self.history[name] else self.zeros(name)
        if name not in self.now:
            self.open.add(name)
            self.now[name] = self.compute(name, self.nodes[name])
            self.open.remove(name)
            assert self.now[name].shape == self.zeros(name).shape, name
        return self.now[name]

    def compute(self, name, node):
        if isinstance(node, nir.Input):
            return self.inputs[name].reshape(self.zeros(name).shape).astype(float)
        if isinstance(node, nir.Delay):
            [steps] = np.unique(np.round(node.delay / self.dt).astype(int))
            return self.lines[name][-steps] if len(self.lines[name]) >= steps else self.zeros(name)
        x = self.arriving(name)
        match type(node).__name__:
            case "Output" | "Flatten":
                return x.reshape(self.zeros(name).shape)
            case "Linear":
                return x @ node.weight.T
            case "Affine":
                return x @ node.weight.T + node.bias
            case "Scale":
                return x * node.scale
            case "Threshold":
                return (x > node.threshold).astype(float)
            case "SumPool2d" | "AvgPool2d":
                sums = windows(x, node.kernel_size, node.stride, node.padding, 1).sum(axis=(-2, -1))
                return sums / np.prod(node.kernel_size) if isinstance(node, nir.AvgPool2d) else sums
            case "Conv1d" | "Conv2d":
                assert node.groups == 1
                seen = windows(x, node.weight.shape[2:], node.stride, node.padding, node.dilation)
                formula = "bclk,ock->blo" if x.ndim == 3 else "bchwjk,ocjk->bhwo"
                return np.moveaxis(np.einsum(formula, seen, node.weight) + node.bias, -1, 1)
        return self.neuron(name, node, x)

    def neuron(self, name, node, x):
        v = self.v[name]
        if hasattr(node, "tau_syn"):
            self.i[name] += self.dt / node.tau_syn * (node.w_in * x - self.i[name])
            v = v + self.dt / node.tau_mem * (node.v_leak - v + node.r * self.i[name])
        elif hasattr(node, "tau"):
            v = v + self.dt / node.tau * (node.v_leak - v + node.r * x)
        else:
            v = v + self.dt * node.r * x
        if not hasattr(node, "v_threshold"):
            self.v[name] = v
            return v
        fired = v > node.v_threshold
        self.v[name] = np.where(fired, node.v_reset, v)
        return fired.astype(float)


def windows(x, kernel, stride, padding, dilation):
    """[batch, channel, *positions, *kernel]"""
    rank = x.ndim - 2
    kernel, stride, padding, dilation = (
        np.broadcast_to(v, rank) for v in (kernel, stride, padding, dilation)
    )
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)])
    seen = np.lib.stride_tricks.sliding_window_view(x, (kernel - 1) * dilation + 1, tuple(range(2, x.ndim)))
    return seen[(..., *(slice(None, None, gap) for gap in (*stride, *dilation)))]
