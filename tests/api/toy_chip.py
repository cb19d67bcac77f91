"""A whole plug-in: chains of linear layers and subtracting neurons, in 12-bit integers of its own."""

import json

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import Blocker, IntegerNetwork, Job, Rounding, Target, Written

ONE = 2**12  # of inputs, spikes and decays


def run_layers(layers, steps, batch, forced):
    """Each layer's integer currents and its spikes; the last layer only sums."""
    x, currents, spikes = np.rint(batch * ONE).astype(np.int64)[None].repeat(steps, 0), {}, {}
    for layer in layers:
        name = layer["name"]
        currents[name] = x @ np.array(layer["weight"]).T + np.array(layer["bias"]) * ONE
        if "threshold" in layer:
            v, spikes[name] = 0, np.empty(currents[name].shape, bool)
            for step, current in enumerate(currents[name]):
                v = v * layer["decay"] // ONE + current
                spikes[name][step] = v > layer["threshold"]
                v = v - spikes[name][step] * layer["taken"]
            x = forced.get(name, spikes[name]).astype(np.int64) * ONE
    return currents, ir.Trace(currents[name] / (layer["scale"] * ONE), spikes)


class ToyIntegers(IntegerNetwork):
    def __init__(self, graph):
        self.graph, self.stored = graph, []
        for node in (node for node in graph.nodes if isinstance(node, ir.Linear)):
            scale = 2047 / float(np.abs(node.weight).max())
            whole = {
                key: np.rint(getattr(node, key) * scale).astype(int).tolist() for key in ("weight", "bias")
            }
            self.stored.append({"name": node.name, "linear": node.name, "scale": scale} | whole)
            for neuron in graph.readers[node.name]:
                threshold, taken = (
                    round(v.item() * scale * ONE) for v in (neuron.threshold, neuron.reset_value)
                )
                decay = round(neuron.decay.item() * ONE)
                self.stored[-1] |= {
                    "name": neuron.name,
                    "threshold": threshold,
                    "taken": taken,
                    "decay": decay,
                }

    def run(self, batch, forced=None):
        return run_layers(self.stored, self.graph.steps, batch, forced or {})[1]

    def roundings(self, batch, spikes):
        currents, x = run_layers(self.stored, self.graph.steps, batch, spikes)[0], batch[None].astype(float)
        for layer in self.stored:
            name, linear, unit = layer["name"], self.graph[layer["linear"]], layer["scale"] * ONE
            error = (np.abs(x).sum(-1, keepdims=True) + 2) / 2 / layer["scale"]
            error = error + np.abs(linear.weight).sum(1) / ONE * (x.dtype != bool)
            yield Rounding(name, "current", currents[name] / unit, x @ linear.weight.T + linear.bias, error)
            if "threshold" in layer:
                yield Rounding(
                    name, "threshold", layer["threshold"] / unit, self.graph[name].threshold, 1 / unit
                )
                x = spikes[name]


class ToyChip(Target):
    precisions = ("int12",)
    operations = (ir.Input, ir.Linear, ir.Neuron)

    def blockers(self, graph):
        reason = "does not reset by subtraction, as the toy chip does."
        return [Blocker(node.path, reason) for node in graph.neurons if node.reset is not ir.Reset.SUBTRACT]

    def quantise(self, graph, calibration, precision):
        return ToyIntegers(graph)

    def write(self, job: Job, path):
        path.write_text(json.dumps(job.fixed.stored))
        return Written()

    def run(self, job, path, batches, record):
        for batch in batches:
            steps = run_layers(json.loads(path.read_text()), job.graph.steps, batch, {})[1]
            yield ir.Trace(job.graph.read_out(steps.output).astype(np.float32), steps.spikes)
