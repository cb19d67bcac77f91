"""The captured model as something to verify against: its output and its spikes, on any batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.feeding import Feeding, run_batch
from snn_deploy.frontends.pytorch.harness import Harness
from snn_deploy.frontends.pytorch.positions import Positions
from snn_deploy.frontends.pytorch.program import CallResult


class Watched(NamedTuple):
    """A neuron or cell, and where each of its steps is among the elements of a call's result."""

    shape: ir.Shape
    binary: bool
    steps: Sequence[tuple[CallResult, Positions]]


@dataclass(frozen=True)
class TorchSource:
    harness: Harness
    feeding: Feeding
    output_layout: ir.Layout
    output_shape: ir.Shape  # of one sample, as `Graph.read_out` gives it
    neurons: Mapping[str, Watched]
    empty_steps: int = 0

    def trace(self, batch: np.ndarray) -> ir.Trace:
        samples = len(batch)
        results = {result for neuron in self.neurons.values() for result, _ in neuron.steps}
        given = batch[:, : self.feeding.steps] if self.empty_steps else batch
        run = run_batch(self.harness, self.feeding, given, {result.number for result in results})
        output = run.output
        if self.output_layout in (ir.Layout.TIME_BATCH, ir.Layout.MERGED):
            output = output.reshape(-1, samples, prod(self.output_shape[1:])).swapaxes(0, 1)
        rows = {
            result: _sample_first(values, result, samples)
            for result in results
            if (values := run.results.get(result.number)) is not None
            and values.size in (prod(result.shape), prod(result.shape) * samples)
        }
        spikes = {}
        for name, (shape, binary, steps) in self.neurons.items():
            if all(result in rows for result, _ in steps):
                picked = [positions.pick(rows[result].T).T for result, positions in steps]
                values = np.array(picked, bool if binary else np.float32)
                spikes[name] = values.reshape(len(steps), samples, *shape)
        return ir.Trace(output.reshape(samples, *self.output_shape), spikes)


def _sample_first(values: np.ndarray, result: CallResult, samples: int) -> np.ndarray:
    """The batch axis is the one that has grown since the run on a single sample."""
    size = prod(result.shape)
    grown = [axis for axis, (a, b) in enumerate(zip(values.shape, result.shape, strict=False)) if a != b]
    outer = prod(values.shape[: grown[0]]) if grown else 1
    rows = values.reshape(outer, values.size // size, -1).swapaxes(0, 1).reshape(-1, size)
    return np.broadcast_to(rows == 0 if result.inverted else rows, (samples, size))
