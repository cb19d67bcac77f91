"""What a summary must know of a network, whether a graph showed it or the running model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from snn_deploy.profiler.result import Unpriced


@dataclass(frozen=True, kw_only=True)
class LayerOutline:
    """A row of the tally. Counts are for one sample, over all its steps."""

    name: str
    path: str
    kind: str
    neurons: int = 0
    weighted: bool = False
    static: bool = False
    takes_spikes: bool = False
    takes_events: bool = False  # the input's own events reach it, whatever the neurons do
    dense: int = 0  # what `paper` charges before any firing rate
    connections: int = 0  # NeuroBench's dense operations
    without_spikes: Mapping[str, float] = field(default_factory=dict)
    steps_ahead: int = 0  # of the output


@dataclass(frozen=True, kw_only=True)
class Outline:
    """`latency` is that of the delay lines, in steps."""

    layers: list[LayerOutline]
    steps: int
    counted_on: Literal["graph", "model"]
    spiking_input: bool
    latency: int = 0
    buffer_bits: int = 0
    notes: tuple[str, ...] = ()
    unpriced: list[Unpriced] = field(default_factory=list)
