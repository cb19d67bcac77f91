"""How a target tells the profiler that its export does other work than the graph."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from snn_deploy import ir


class AddedNeurons(NamedTuple):
    """Neurons that the model lacks, of a `kind` such as "relay", which serve the module at `path`.

    The `operations` of their synapses and their `spikes` are integers that broadcast to [steps, batch].
    """

    path: str
    kind: str
    neurons: int
    operations: np.ndarray | int
    spikes: np.ndarray | int


class SynapticWork(NamedTuple):
    """The non-zero weights [steps, batch] that the graph's node `source` reaches on its way to `target`."""

    source: str
    target: str
    operations: np.ndarray


WorkCounter = Callable[[np.ndarray, ir.Spikes], Iterable[AddedNeurons | SynapticWork]]
"""Takes a batch, and the spikes of any layers that are known already."""
