"""What one call of the model leaves behind: measurements, before any convention is applied to them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from snn_deploy.data.values import Values
from snn_deploy.ir import Signal
from snn_deploy.profiler.live.batch_axis import BatchDims
from snn_deploy.profiler.tally import Words
from snn_deploy.watch.carrying import Carried

WEIGHTED = ("conv", "linear", "mat_mul")


class LayerSite(NamedTuple):
    """Identifies a layer. One module may hold several, which `call_stack` tells apart."""

    path: str
    kind: str
    call_stack: tuple[int, ...]  # its weights' address or its callers, then each caller's place in its source
    fed_by: int = 0  # for a source of spikes, the weights that ran last, since one line may serve many layers

    @property
    def line(self) -> "LayerSite":
        """The same site, whatever feeds it."""
        return self._replace(fed_by=0)


Sources = Mapping[LayerSite, float]
"""Whose spikes a tensor holds, each with the share of the elements that it reaches."""


def by_line(sources: Sources, kept_apart: Collection[LayerSite] = ()) -> Sources:
    """The sources of one line count as one, unless they are `kept_apart`."""
    joined = defaultdict[LayerSite, float](float)
    for site, share in sources.items():
        joined[site if site in kept_apart else site.line] += share
    return {site: min(share, 1) for site, share in joined.items()}


def mean_shares(parts: Sequence[Sources], sizes: Sequence[int] = ()) -> Sources:
    """Those of a concatenation of parts of these sizes, or else of equal ones."""
    sizes = sizes or [1] * len(parts)
    sums = defaultdict[LayerSite, float](float)
    for part, size in zip(parts, sizes, strict=True):
        for site, share in part.items():
            sums[site] += share * size
    total = sum(sizes)
    return {site: share / total for site, share in sums.items()}


class InputFacts(NamedTuple):
    """What outlives the `TensorTag` of a layer's input. `elements` are those of the whole batch."""

    signal: Signal
    elements: int
    made_of_spikes: bool
    is_data: bool
    before_neurons: bool
    holds_events: bool
    is_state: bool
    repeated: bool
    broadcast: bool
    sources: Sources
    summed_lengths: frozenset[int]  # of the axes, or the runs of tensors, that its spikes were summed over
    rounded_by: frozenset[LayerSite]  # `before_neurons` holds only if these are quantisers
    padded: bool
    binary: bool


class RowHashes(NamedTuple):
    """A number for each row of a layer's input, to find out later whether the steps repeat one frame.

    The numbers of equal rows differ at most by the rounding error of a number of size `scale`.
    """

    numbers: Tensor
    batch_dims: BatchDims
    scale: float


class Measurement(NamedTuple):
    """Integers [input, field of `Census`, sample], for each candidate batch axis that reaches a layer.

    The `reached` and `weighted` of the first input are the products of the whole layer. For a layer of
    neurons, `weighted` is the number of spikes.
    """

    by_candidate: tuple[np.ndarray | None, ...]
    any_split: np.ndarray  # one of those, or else the batch as a single sample

    def under(self, candidate: int | None) -> np.ndarray | None:
        """Without a `candidate`, the batch counts as a single sample."""
        return self.any_split.sum(2, keepdims=True) if candidate is None else self.by_candidate[candidate]


class SpikingPart(NamedTuple):
    """The spikes in a layer's input, where analog values lie beside them."""

    measured: Measurement
    facts: InputFacts
    share: float  # of the elements


@dataclass(slots=True)
class LayerRecord:
    """One execution of a layer. Integers are for the whole batch.

    Nothing is `measured`, and there are no `inputs`, if it read a constant, such as an initial state.
    """

    site: LayerSite
    measured: Measurement | None = None
    inputs: tuple[InputFacts, ...] = ()
    row_hashes: RowHashes | None = None
    rows: int = 0  # the vectors or images that the weights were applied to
    dense: int = 0  # what `paper` charges before any firing rate
    linear_bias: int = 0  # the length of a linear layer's bias, which `paper` charges once for each sample
    operations: int = 0  # what `sop` charges before any firing rate
    words: Words | None = None  # with the inputs and outputs of the whole batch
    spiking_part: SpikingPart | None = None
    connections: int = 0
    synapses: int = 0  # the connections whose weight is not zero
    bias_adds: int = 0
    elementwise: int = 0
    reduced_length: int = 0  # of the one axis that a reduction runs over, which may be time
    potential: Hashable = None  # what a threshold looked at; two thresholds of one neuron share it
    fed_by: int = 0  # as in `LayerSite`
    below_threshold: bool = False  # it is true below the threshold, so its complement may be the spikes
    rounding: LayerSite | None = None  # where it rounded, if that may be a quantiser's work and no neuron's
    used: bool = True  # spikes that nothing reads count as activations, but not as spikes
    untraced: int = 0  # the values that it read, if they are not zero and no PyTorch call made them from data


@dataclass
class ModelCall:
    """One call of the model."""

    number: int
    samples: tuple[int, ...] = ()  # the length of each candidate batch axis, or 0
    input_shape: tuple[int, ...] = ()
    spiking_input: bool = False
    inputs: int = 0  # the first tensor that it was given, and each further batch that is not all zero
    records: list[LayerRecord] = field(default_factory=list)
    # All that may be spikes, read or not, each with the number of `records` before it
    comparisons: list[tuple[int, LayerRecord]] = field(default_factory=list)
    trains: list[LayerRecord] = field(default_factory=list)  # sources of spikes other than neurons
    made_from: dict[LayerSite, Sources] = field(default_factory=dict)  # for max pools and products
    firing_roundings: set[LayerSite] = field(default_factory=set)  # those known to be neurons
    elementwise: Counter[str] = field(default_factory=Counter)  # by module
    unpriced: Counter[tuple[str, str]] = field(default_factory=Counter)  # by module and operation
    behind_kernels: set[str] = field(default_factory=set)  # the modules whose weights read `UnseenWrites`
    returns_no_data: bool = False  # no call that was seen made its output from the data
    uncounted_weights: set[tuple[str, str]] = field(default_factory=set)  # the unpriced that apply weights
    self_weights: dict[str, np.ndarray] = field(default_factory=dict)  # as in `ir.CountingHints`
    activations: int = 0  # the outputs of ReLUs and sigmoids
    active: int = 0  # those that were not zero
    carried: Carried | None = None  # how it carried state, unless the reading is settled
    unsure_of_events: Values | None = None  # its input, if that may be events or a signal
    idle_thresholds: set[str] = field(default_factory=set)  # modules that compared a state without data
    reads_state: bool = False  # it read a tensor of an earlier call, so it is a further step of those samples
    branches: bool = False  # Python saw a value that depends on the data
    drew_noise: bool = False
