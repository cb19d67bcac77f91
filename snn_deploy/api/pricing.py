"""What counting on a graph and counting live share: the request, and the figures that it adds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from math import ceil, prod
from os import PathLike
from pathlib import Path

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.data import Batch, Samples, open_samples
from snn_deploy.data.events.binning import bin_microseconds
from snn_deploy.deployment.model_check import Verify
from snn_deploy.deployment.request import Request
from snn_deploy.engine.kernels.extremes import extremes_of
from snn_deploy.ir.validity import MAX_ELEMENTS
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import track
from snn_deploy.messages.validation import described
from snn_deploy.profiler.assumed import AssumedRates, FiringRate
from snn_deploy.profiler.model_size import ModelSize
from snn_deploy.profiler.result import Profile
from snn_deploy.profiler.structure import Structure
from snn_deploy.profiler.summary import Summary
from snn_deploy.profiler.tally import CONVENTIONS, STATIC_LAYERS, Outline, Tally
from snn_energy import CostTable, TableError, load_table

MAX_EVENT_COUNT = 65_535
STAND_INS = 2


def cost_table(tech: str | Path | CostTable) -> CostTable:
    if not isinstance(tech, str | PathLike | CostTable):
        raise DeployError(f"tech must be the name of a cost table or a path, not {described(tech)}")
    try:
        return tech if isinstance(tech, CostTable) else load_table(tech)
    except TableError as error:
        raise DeployError(str(error)) from error


class Pricing:
    """How counts become energy and time. `step_time` is seconds, or text such as "1ms"."""

    def __init__(
        self,
        convention: str | None,
        tech: str | Path | CostTable,
        step_time: str | float | None = None,
        static_layers: str | None = None,
        firing_rate: FiringRate | None = None,
    ) -> None:
        if convention not in (None, *CONVENTIONS):
            raise DeployError(f"there is no convention {convention!r}; choose from {', '.join(CONVENTIONS)}")
        if static_layers not in (None, "once", "each-step"):
            raise DeployError(f"static layers count once or each-step, not {static_layers!r}")
        self.table = cost_table(tech)
        self.rates = None if firing_rate is None else AssumedRates(firing_rate)
        if self.rates and convention not in (None, "sop"):
            raise DeployError(
                f"--firing-rate gives the convention sop; {convention} needs --data in its place"
            )
        self.convention = convention or ("sop" if self.table.sram or self.rates else "events")
        self._static_layers = {name: static_layers or usual for name, usual in STATIC_LAYERS.items()}
        try:
            self._step_time = None if step_time is None else bin_microseconds(step_time) / 1e6
        except DeployError:
            raise DeployError(
                f"the step time {step_time!r} is not a time such as 1ms, 500us or 0.01s"
            ) from None

    def profile(self, network: Structure | Outline, tally: Tally, size: ModelSize) -> Profile:
        """`network` is a graph's structure, or the outline of a model that was counted live."""
        outline, structure = (network.outline, network) if isinstance(network, Structure) else (network, None)
        if self.rates:
            (outline, tally), structure = self.rates.applied(outline, tally), None
        if self.convention not in outline.conventions:
            raise DeployError(
                f"there is no count under {self.convention}, since {outline.why_no_others}, "
                f"or choose from {', '.join(outline.conventions)}"
            )
        if "neurobench" not in outline.conventions:  # these are not the weights that it would see
            size = replace(size, connection_sparsity=None)
        summary = Summary(outline, structure, tally, self.convention, self.table, self._static_layers)
        result = replace(summary.profile(), **asdict(size), rates_assumed=bool(self.rates))
        if self._step_time is None:
            return result
        latency = (result.timesteps + result.latency_steps) * self._step_time
        power = result.per_sample.energy_j / latency
        return replace(result, step_time_s=self._step_time, latency_s=latency, mean_power_w=power)


def samples_to_count(
    network: object,
    data: Samples | None,
    pricing: Pricing,
    shape: Sequence[int] | None,
    temporal: bool | None,
    input_kind: str | None,
) -> Samples:
    """At assumed rates a few suffice, and noise of the right `shape` may stand in for them."""
    if data is not None and shape is not None:
        raise DeployError("--input-shape stands in for --data; give only one of them")
    if data is not None:
        return data.spread(STAND_INS) if pricing.rates else data
    if isinstance(network, ir.Graph):
        shape, events = shape or network.sample_shape, network.input.signal is not ir.Signal.ANALOG
    else:
        events = input_kind == "spikes" or (bool(temporal) and input_kind is None)
    if not (pricing.rates and shape):
        raise DeployError(
            "give samples as --data; or, before training, --input-shape 3,32,32 with --firing-rate 0.15"
        )
    if min(shape) < 1 or prod(map(int, shape)) > MAX_ELEMENTS:
        raise DeployError(f"a sample of shape {tuple(shape)} must hold from 1 to {MAX_ELEMENTS:,} values")
    noise = np.random.default_rng(0).random((STAND_INS, *shape), np.float32)
    return open_samples(noise.round() if events else noise)


@dataclass(frozen=True)
class ProfileRequest:
    samples: Samples
    pricing: Pricing
    batch_size: int | None
    device: torch.device
    verify: Verify
    integers: Request | None = None  # the target whose integers are counted
    calibration: Samples | None = None

    def tracked(self, batches: Iterable[Batch], size: int, signal: ir.Signal) -> Iterator[Batch]:
        """`batches` of `size` samples, under a progress bar."""
        total = ceil(self.samples.count / size) if self.samples.count and size > 0 else None
        return _checked_counts(track(batches, "Profiling", total), signal)


def _holds_counts(x: np.ndarray) -> bool:
    low, high, _, fraction = extremes_of(x)
    return not fraction.any() and bool(max(high.max(), -low.min()) <= MAX_EVENT_COUNT)


def _checked_counts(batches: Iterable[Batch], signal: ir.Signal) -> Iterator[Batch]:
    """Every rank checks every batch, so that all stop with the same error."""
    done = 0
    for batch in batches:
        x = batch.x
        if signal is not ir.Signal.ANALOG and not _holds_counts(x):
            wrong = (x != np.rint(x)) | (np.abs(x) > MAX_EVENT_COUNT)
            raise DeployError(
                f"the input is taken as spikes, but sample {done + np.argwhere(wrong)[0, 0]} holds "
                f"{x[wrong][0]:g}, which is not a whole number up to {MAX_EVENT_COUNT:,}; "
                "use --input-kind analog"
            )
        done += len(x)
        yield batch
