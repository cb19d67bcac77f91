"""What counting leaves behind, on a graph or live: an outline of the network, and integers for its layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from snn_deploy.data import distributed
from snn_deploy.data.scoring import Scorer
from snn_deploy.profiler.result import Unpriced

CONVENTIONS = ("events", "paper", "neurobench")
BESIDE = ("neuron_updates", "spikes", "bias_adds", "elementwise", "delay_events")
COLUMNS = (*(f"{convention}_{kind}" for convention in CONVENTIONS for kind in ("ac", "mac")), *BESIDE)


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


@dataclass(kw_only=True)
class Tally:
    """Sums over samples, but for `by_sample` and `raster`. Layers are the rows of an `Outline`."""

    by_step: np.ndarray  # [column, layer, step]; a live count has all steps in one
    chances: np.ndarray  # [layer]: neurons times steps
    correct: np.ndarray  # [step]: right answers, had the run stopped there; empty if that is not known
    samples: int = 0
    activations: int = 0
    active: int = 0  # the activations that were not zero
    scorer: Scorer = field(default_factory=Scorer)
    by_neuron: dict[str, np.ndarray] = field(default_factory=dict)  # the steps at which each neuron fired
    into_shift: dict[str, np.ndarray] = field(default_factory=dict)  # [step, *shape]: events that reach it
    by_sample: list[np.ndarray] = field(default_factory=list)  # [column, sample] for each batch
    raster: dict[str, np.ndarray] = field(default_factory=dict)  # [step, neuron] of the first sample

    def over_all_ranks(self) -> "Tally":
        shards = distributed.gather(self)
        return Tally(
            by_step=np.sum([shard.by_step for shard in shards], axis=0),
            chances=np.sum([shard.chances for shard in shards], axis=0),
            correct=np.sum([shard.correct for shard in shards], axis=0),
            samples=sum(shard.samples for shard in shards),
            activations=sum(shard.activations for shard in shards),
            active=sum(shard.active for shard in shards),
            scorer=Scorer.merged(shard.scorer for shard in shards),
            by_neuron=_summed([shard.by_neuron for shard in shards]),
            into_shift=_summed([shard.into_shift for shard in shards]),
            by_sample=distributed.unshard(self.by_sample),
            raster=shards[0].raster,
        )


def _summed(shards: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.sum([shard[name] for shard in shards], axis=0) for name in shards[0]}
