"""The captured model as something to verify against: its output and its spikes, on any batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.probe import PlainRun, run_batch
from snn_deploy.frontends.pytorch.tracing.program import CallResult
from snn_deploy.settling.models import Settled
from snn_deploy.watch.feeding import Feeding
from snn_deploy.watch.harness import Harness


class ProbedNeuron(NamedTuple):
    """A neuron or cell, and where each of its steps is among the elements of a call's result."""

    shape: ir.Shape
    binary: bool
    steps: Sequence[tuple[CallResult, Positions]]
    time_axis: int | None = None  # if one call gives all steps


@dataclass(frozen=True)
class TorchSource:
    settled: Settled
    output_layout: ir.Layout
    output_shape: ir.Shape  # of one sample, as `Graph.read_out` gives it
    neurons: Mapping[str, ProbedNeuron]
    empty_steps: int = 0

    @property
    def harness(self) -> Harness:
        return self.settled.harness

    @property
    def feeding(self) -> Feeding:
        return self.settled.way.feeding

    def trace(self, batch: np.ndarray) -> ir.Trace:
        return self.trace_of(self.run(batch), len(batch))

    def run(self, batch: np.ndarray) -> PlainRun:
        results = {result for neuron in self.neurons.values() for result, _ in neuron.steps}
        given = batch[:, : self.feeding.steps] if self.empty_steps else batch
        return run_batch(self.harness, self.feeding, given, {result.number for result in results})

    def trace_of(self, run: PlainRun, samples: int) -> ir.Trace:
        output = run.output
        if self.output_layout in (ir.Layout.TIME_BATCH, ir.Layout.MERGED):
            output = output.reshape(-1, samples, prod(self.output_shape[1:])).swapaxes(0, 1)
        found = ((name, self.spikes_of(neuron, run, samples)) for name, neuron in self.neurons.items())
        spikes = {name: values for name, values in found if values is not None}
        return ir.Trace(output.reshape(samples, *self.output_shape), spikes)

    def spikes_of(self, neuron: ProbedNeuron, run: PlainRun, samples: int) -> np.ndarray | None:
        rows = {}
        for result in dict.fromkeys(result for result, _ in neuron.steps):
            values, size = run.results.get(result.number), prod(result.shape)
            if values is None or values.size not in (size, size * samples):
                return None
            # The batch axis is the one that has grown since the run on a single sample.
            grown = next(
                (axis for axis, n in enumerate(values.shape) if (n,) != result.shape[axis:][:1]), None
            )
            outer = prod(values.shape[: grown or 0])
            if grown is not None and grown == neuron.time_axis:
                if self.feeding.layout is ir.Layout.BATCH_TIME:  # it may be [T * B] or [B * T]
                    return None
                outer *= 1 if self.feeding.layout is ir.Layout.BATCH_MERGED else len(neuron.steps)
            values = values.reshape(outer, values.size // size, -1).swapaxes(0, 1).reshape(-1, size)
            rows[result] = np.broadcast_to(values == 0 if result.inverted else values, (samples, size))
        picked = [positions.pick(rows[result].T).T for result, positions in neuron.steps]
        return np.array(picked, bool if neuron.binary else np.float32).reshape(-1, samples, *neuron.shape)


@dataclass(frozen=True)
class InBatches:
    """A source that is always run on `size` samples."""

    source: ir.Source
    size: int

    def trace(self, batch: np.ndarray) -> ir.Trace:
        filled = batch[np.arange(len(batch) + -len(batch) % self.size) % len(batch)]
        traces = [self.source.trace(part) for part in np.split(filled, len(filled) // self.size)]
        spikes = {
            name: np.concatenate([trace.spikes[name] for trace in traces], axis=1)[:, : len(batch)]
            for name in traces[0].spikes
        }
        return ir.Trace(np.concatenate([trace.output for trace in traces])[: len(batch)], spikes)
