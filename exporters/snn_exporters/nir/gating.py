"""At which steps a value is wanted: what a shift's zero padding and a scale for each step ask of it."""

from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_exporters.nir.builder import Wire


class TimedWire(NamedTuple):
    """A wire that is zero before step `first`."""

    wire: Wire
    first: int


class Gating(NamedTuple):
    """A value is wanted during `steps`, and zero before them. If the gate `closes`, also zero after them.

    What arrives before step `wiped_until` may be left in, if there is no way to gate it: the neuron that it
    reaches has not begun by then, and is reset just before it does.
    """

    steps: range
    closes: bool = True
    wiped_until: int = 0

    def earlier(self, count: int) -> "Gating":
        """The same demand on the input of a delay of `count` steps."""
        start, stop = self.steps.start - count, self.steps.stop - count
        return Gating(range(max(start, 0), stop), self.closes, self.wiped_until - count)


def read_until(graph: ir.Graph) -> dict[str, int]:
    """For each node, the step from which on what it gives no longer matters, so that no gate need close."""
    until: dict[str, int] = {}
    for node in reversed(graph.nodes):
        ends = [node.lag + graph.steps]
        for reader in graph.readers[node.name]:
            if isinstance(reader, ir.Stateful):
                ends.append(reader.lag + graph.steps)
            elif not isinstance(reader, ir.Delay | ir.Window):
                ends.append(until[reader.name])
        until[node.name] = max(ends)
    return until


def impulse_response(node: ir.Integrator, steps: int) -> list[np.ndarray]:
    """Per element, the share of an input that is in the potential 0, 1, 2... steps later."""
    synapse_decay = 0 if node.synapse_decay is None else node.synapse_decay
    current = potential = node.gain.astype(np.float64)
    response = []
    for _ in range(steps):
        response.append(potential.astype(np.float32))
        current = current * synapse_decay
        potential = potential * node.decay + current
    return response
