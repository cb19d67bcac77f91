"""What one call of the model leaves behind: measurements, before any convention is applied to them."""

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from torch import Tensor

from snn_deploy.ir import Signal
from snn_deploy.profiler.live.batch_axis import BatchDims


class LayerSite(NamedTuple):
    """A layer. `code` sets it apart in its module: its weights' address, and where each caller stands."""

    path: str
    kind: str
    code: tuple[int, ...]


class CountRow(IntEnum):
    """Of a visit's counts. The first three are a census of one operand; a second's starts at `SECOND`."""

    NONZERO = 0
    GRADED = 1
    NEGATIVE = 2
    SECOND = 3
    REACHED = 6  # products of non-zero values
    PRODUCTS = 7  # products of addends; for neurons, their spikes


class InputFacts(NamedTuple):
    """An operand, as the `Tag` of the same names describes it. `elements` are those of the whole batch."""

    signal: Signal
    elements: int
    made_of_spikes: bool = False
    is_data: bool = False
    before_neurons: bool = False
    holds_events: bool = False
    is_state: bool = False
    repeated: bool = False


class RowHashes(NamedTuple):
    """A number for each row of a layer's input. Those of equal rows differ by a rounding error of `scale`."""

    numbers: Tensor
    batch_dims: BatchDims
    scale: float


@dataclass(slots=True)
class LayerRecord:
    """One execution of a layer. Integers are for the whole batch.

    `counts` has [row, sample] for each candidate of the batch axis that reaches it, then the pooled batch.
    It has no `readings` if its input was a constant, such as a state before the first step.
    """

    site: LayerSite
    counts: list[np.ndarray | None]
    inputs: tuple[InputFacts, ...] = ()
    dense: int = 0
    bias_once: int = 0  # what `paper` adds for each sample
    connections: int = 0
    synapses: int = 0  # the connections whose weight is not zero
    bias_adds: int = 0
    elementwise: int = 0
    reduces: int = 0  # the length of the one axis that it sums over, which may be time
    used: bool = True  # spikes that nothing reads are activations, but no traffic
    unfollowed: bool = False  # it read values that are not zero, and that no PyTorch call made from the data
    frames: RowHashes | None = None


@dataclass
class ModelCall:
    """`samples` is the length of each candidate of the batch axis, or 0."""

    number: int
    samples: tuple[int, ...] = ()
    input_shape: tuple[int, ...] = ()
    spiking_input: bool = False
    inputs: int = 0  # the tensors of data that it was given, but for those that are all zero
    records: list[LayerRecord] = field(default_factory=list)
    elementwise: Counter[str] = field(default_factory=Counter)  # by module
    unpriced: Counter[tuple[str, str]] = field(default_factory=Counter)  # by module and operation
    self_weights: dict[str, np.ndarray] = field(default_factory=dict)  # by neuron: which are not zero
    activations: int = 0
    active: int = 0
    broadcast_weights: set[str] = field(default_factory=set)  # modules that multiply and then sum
    copies: int = 0  # how often the input was first repeated
    copies_channels: bool = False  # along an axis that it had, as when grey becomes RGB
    reads_state: bool = False  # of an earlier call, so it is a further step of the same samples
    branches: bool = False  # Python saw a value that depends on the data
    drew_noise: bool = False
