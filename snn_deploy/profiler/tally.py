"""What counting leaves behind, on a graph or live: an outline of the network, and integers for its layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from snn_deploy.data import distributed
from snn_deploy.data.scoring import Scorer
from snn_deploy.profiler.result import Unpriced

CONVENTIONS = ("events", "paper", "neurobench", "sop")
STATIC_LAYERS = {"sop": "once", "paper": "each-step"}  # the defaults, where there is a choice
BESIDE = ("neuron_updates", "spikes", "bias_adds", "elementwise", "delay_events")
ARITHMETIC = (
    *(f"{convention}_{kind}" for convention in CONVENTIONS for kind in ("ac", "mac")),
    *(f"{convention}_repeats" for convention in STATIC_LAYERS),  # the MACs of static layers after step 0
)
MEMORY = ("memory_j", "spike_memory_j")  # joules, which only a table with an SRAM fills in
COLUMNS = (*ARITHMETIC, *BESIDE, *MEMORY)

Shares = Mapping[str, float]
"""By the name of a layer of neurons, or `INPUT`, the share of a layer's input that its spikes reach."""
INPUT = ""


class Words(NamedTuple):
    """What a convolution or a linear layer holds in memory. `inputs` and `outputs` are those of one step."""

    inputs: float
    outputs: float
    parameters: int
    fan_out: int  # the outputs of a linear layer; a kernel's size times the output channels of its group
    convolves: bool
    biased: bool


@dataclass(frozen=True, kw_only=True)
class LayerOutline:
    """A row of the tally. Counts are for one sample, over all its steps."""

    name: str
    path: str
    kind: str
    neurons: int = 0
    graded: bool = False  # a neuron may fire several spikes at one step
    weighted: bool = False
    static: bool = False
    takes_spikes: bool = False
    takes_events: bool = False  # the input's own events reach it, whatever the neurons do
    dense: int = 0  # what `paper` charges before any firing rate
    connections: int = 0  # NeuroBench's dense operations
    steps: float = 1  # at which it runs
    passes: float = 1  # how many times as often as in a network without spikes
    operations: float = 0  # the dense operations of its weights at one step
    spiking_operations: float = 0  # what `sop` multiplies by the firing rate of its input
    operands: tuple[Shares, ...] = ()  # those that hold spikes
    words: Words | None = None
    without_spikes: Mapping[str, float] = field(default_factory=dict)
    steps_ahead: int = 0  # of the output


@dataclass(frozen=True, kw_only=True)
class Outline:
    """`latency` is that of the delay lines, in steps."""

    layers: list[LayerOutline]
    steps: int
    counted_on: Literal["graph", "model"]
    spiking_input: bool
    conventions: tuple[str, ...] = CONVENTIONS  # those that were counted
    why_no_others: str = "this target merges layers; give --precision float"
    latency: int = 0
    buffer_bits: int = 0
    notes: tuple[str, ...] = ()
    unpriced: list[Unpriced] = field(default_factory=list)


@dataclass(kw_only=True)
class Tally:
    """Sums over samples, but for `by_sample`, `input_rates` and `raster`. Layers are rows of an `Outline`."""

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
    input_rates: list[dict[int, np.ndarray]] = field(default_factory=list)  # by layer, for each batch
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
            input_rates=distributed.unshard(self.input_rates),
            raster=shards[0].raster,
        )

    def without_repeats(self, convention: str) -> "Tally":
        """With the static layers counted once under `convention`."""

        def once(columns: np.ndarray) -> np.ndarray:
            columns = columns.copy()
            columns[COLUMNS.index(f"{convention}_mac")] -= columns[COLUMNS.index(f"{convention}_repeats")]
            return columns

        return replace(self, by_step=once(self.by_step), by_sample=list(map(once, self.by_sample)))

    def input_rate(self, row: int) -> float | None:
        rates = [batch[row] for batch in self.input_rates if row in batch]
        return float(np.concatenate(rates).mean()) if rates else None


def _summed(shards: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.sum([shard[name] for shard in shards], axis=0) for name in shards[0]}
