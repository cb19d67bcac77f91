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
            states = {each.name: _initial_states(each, len(batch)) for each in wanted}
            for each in wanted:
                kind = float if each.role is Role.READOUT or each.graded else bool
                signals[each.name] = np.zeros((circuit.steps, len(batch), each.size), kind)
            for span in circuit.spans(stage, circuit.steps):
                for each in wanted:
                    self._advance(each, states[each.name], signals, span)
        return signals

    def _advance(self, population: Population, state: np.ndarray, signals: Signals, span: range) -> None:
        output, cell = signals[population.name], population.cell
        currents = np.zeros((len(cell.inputs) if cell else 1, len(span), *output.shape[1:]))
        for each in self._projections[population.name]:
            currents[each.projection.port] += each(signals[each.projection.source], span)
        if cell:
            for step, inputs in zip(span, currents.swapaxes(0, 1), strict=True):
                if step >= cell.lag:
                    output[step] = _step_of_cell(cell, step - cell.lag, inputs, state)
            return
        u, v = state
        for step, current in zip(span, currents[0], strict=True):
            for ago, weights in enumerate(population.feedback[:step], start=1):
                current += weights * output[step - ago]
            u[:] = population.synapse_decay * u + current
            v[:] = population.decay * v + u + population.bias
            if population.role is Role.READOUT:
                output[step] = v
            else:
                output[step] = v >= population.threshold if population.inclusive else v > population.threshold
                v[output[step]] = 0


def _initial_states(population: Population, samples: int) -> np.ndarray:
    """[states, batch, ...]: u and v, or those of its cell."""
    if not (cell := population.cell):
        return np.zeros((2, samples, population.size))
    states = np.empty((len(cell.initial), samples, *cell.shape), np.float32)
    for state, values in zip(states, cell.initial.values(), strict=True):
        state[:] = values
    return states


def _step_of_cell(cell: ir.Cell, step: int, inputs: np.ndarray, states: np.ndarray) -> np.ndarray:
    """From [ports, batch, elements] to the output [batch, elements]. It updates `states`."""
    formula, shape = cell.formula, states.shape[1:]
    known = {name: values[min(step, len(values) - 1)] for name, values in formula.constants.items()}
    known |= dict(zip(cell.initial, states, strict=True))
    known |= dict(zip(formula.arguments, inputs.reshape(-1, *shape), strict=True))
    values = formula.run(
        {name: torch.tensor(each, dtype=torch.float32) for name, each in known.items()},
        lambda function, operands: ir.FUNCTIONS[function].evaluate(*operands),
    )
    for state, name in zip(states, cell.initial, strict=True):
        state[:] = values[cell.updates[name]].numpy()
    return values[formula.result].expand(shape).flatten(1).numpy()
