"""Runs a circuit in floating point. As a check on the integer engine, it shares no arithmetic with that."""

from collections.abc import Mapping
from functools import cached_property
from math import prod

import numpy as np
import torch
import torch.nn.functional as F

from snn_deploy import ir
from snn_exporters.loihi.circuit import (
    Circuit,
    Host,
    Kernel,
    Population,
    Projection,
    Role,
    Signals,
    is_dense,
    trace_of,
)


class FloatProjection:
    def __init__(self, projection: Projection) -> None:
        self.projection = projection

    @cached_property
    def _whole(self) -> torch.Tensor:
        synapses = self.projection.synapses
        whole = synapses.weight if isinstance(synapses, Kernel) else synapses.toarray()
        return torch.from_numpy(np.require(whole, np.float32, "W"))

    def __call__(self, source: np.ndarray, steps: range) -> np.ndarray:
        """The input [steps or 1, batch, elements] that the source brings."""
        x = tapped(self.projection, source, steps).astype(np.float32, copy=False)
        return self.weighted(x.reshape(-1, *x.shape[2:])).reshape(*x.shape[:2], -1)

    def weighted(self, frames: np.ndarray) -> np.ndarray:
        synapses, x = self.projection.synapses, torch.from_numpy(frames)
        if isinstance(synapses, Kernel):
            sliding = synapses.stride, synapses.padding, synapses.dilation
            sums = F.conv2d(x, self._whole, None, *sliding, synapses.groups).flatten(1).numpy()
        elif len(frames) > 1 and is_dense(synapses):
            sums = F.linear(x, self._whole).numpy()
        else:
            sums = (synapses @ frames.T).T
        return sums * 2.0**self.projection.exponent


def tapped(projection: Projection, source: np.ndarray, steps: range) -> np.ndarray:
    """What the synapses read: [steps or 1, batch, *input shape]."""
    taps = projection.taps
    same_at_each_step = len(source) == 1 and all(
        steps[0] in tap.steps and steps[-1] in tap.steps for tap in taps
    )
    if same_at_each_step:
        steps = steps[:1]
    source = source.reshape(*source.shape[:2], -1, *projection.input_shape[1:])
    parts = []
    for tap in taps:
        read = source[np.clip(np.add(steps, tap.offset), 0, len(source) - 1)]
        read[[step not in tap.steps for step in steps]] = 0
        parts.append(read if tap.channels is None else read[:, :, tap.channels])
    return np.concatenate(parts, axis=2)


def host_signals(graph: ir.Graph, batch: np.ndarray) -> Signals:
    frames = batch.reshape(len(batch), -1, prod(graph.input.shape)).swapaxes(0, 1)
    return {Host.INPUT: frames, Host.CLOCK: np.ones((1, len(batch), 1), bool)}


class FloatCircuit:
    """It is checked against the graph, and Lava's float models and Loihi's integers against it."""

    def __init__(self, graph: ir.Graph, circuit: Circuit) -> None:
        self.graph, self.circuit = graph, circuit

    @cached_property
    def _projections(self) -> dict[str, list[FloatProjection]]:
        return {each.name: list(map(FloatProjection, each.projections)) for each in self.circuit.populations}

    def trace(self, batch: np.ndarray) -> ir.Trace:
        signals = self.signals(batch, {})
        spikes = {
            each.name: signals[each.name] for each in self.circuit.populations if each.role is Role.NEURON
        }
        return trace_of(self.graph, signals[self.circuit.output], 1, spikes)

    def signals(self, batch: np.ndarray, known: Mapping[str, np.ndarray]) -> Signals:
        """The spikes of each population, and the readout's potentials. Those `known` are not computed."""
        circuit = self.circuit
        circuit.check_input(batch)
        signals = host_signals(self.graph, batch)
        signals.update(known.items())
        for stage in circuit.stages:
            wanted = sorted((each for each in stage if each.name not in known), key=lambda each: each.start)
            states = {each.name: np.zeros((2, len(batch), each.size)) for each in wanted}
            for each in wanted:
                kind = float if each.role is Role.READOUT else bool
                signals[each.name] = np.zeros((circuit.steps, len(batch), each.size), kind)
            for span in circuit.spans(stage, circuit.steps):
                for each in wanted:
                    self._advance(each, states[each.name], signals, span)
        return signals

    def _advance(self, population: Population, state: np.ndarray, signals: Signals, span: range) -> None:
        (u, v), output = state, signals[population.name]
        currents = np.zeros((len(span), *u.shape))
        for projection in self._projections[population.name]:
            currents += projection(signals[projection.projection.source], span)
        for step, current in zip(span, currents, strict=True):
            for ago, weights in enumerate(population.feedback[:step], start=1):
                current += weights * output[step - ago]
            u[:] = population.synapse_decay * u + current
            v[:] = population.decay * v + u + population.bias
            if population.role is Role.READOUT:
                output[step] = v
            else:
                output[step] = v >= population.threshold if population.inclusive else v > population.threshold
                v[output[step]] = 0
