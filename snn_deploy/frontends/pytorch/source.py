"""The captured model as something to verify against: its output and its spikes, on any batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.feeding import Feeding, Run, run_batch
from snn_deploy.frontends.pytorch.harness import Harness


class Comparison(NamedTuple):
    """The call that gives one step of a neuron's spikes, and its shape for a single sample."""

    number: int
    shape: ir.Shape
    inverted: bool


@dataclass(frozen=True)
class TorchSource:
    harness: Harness
    feeding: Feeding
    output_layout: ir.Layout
    output_shape: ir.Shape  # of one sample, as `Graph.read_out` gives it
    neurons: Mapping[str, tuple[ir.Shape, Sequence[Comparison]]]

    def trace(self, batch: np.ndarray) -> ir.Trace:
        return self.trace_of(run_batch(self.harness, self.feeding, batch), len(batch))

    def trace_of(self, run: Run, samples: int) -> ir.Trace:
        output = run.output
        if self.output_layout in (ir.Layout.TIME_BATCH, ir.Layout.MERGED):
            output = output.reshape(self.output_shape[0], samples, -1).swapaxes(0, 1)
        spikes = {}
        for name, (shape, comparisons) in self.neurons.items():
            steps = [_sample_first(run.comparisons.get(c.number), c, samples) for c in comparisons]
            if all(step is not None for step in steps):
                spikes[name] = np.array(steps).reshape(len(steps), samples, *shape)
        return ir.Trace(output.reshape(samples, *self.output_shape), spikes)


def _sample_first(result: np.ndarray | None, comparison: Comparison, samples: int) -> np.ndarray | None:
    """The batch axis is the one that has grown since the run on a single sample."""
    size = int(np.prod(comparison.shape))
    if result is None or result.size not in (size, size * samples):
        return None
    grown = [axis for axis, (a, b) in enumerate(zip(result.shape, comparison.shape, strict=False)) if a != b]
    outer = int(np.prod(result.shape[: grown[0]])) if grown else 1
    rows = result.reshape(outer, result.size // size, -1).swapaxes(0, 1).reshape(-1, size)
    return np.broadcast_to(rows ^ comparison.inverted, (samples, size))
