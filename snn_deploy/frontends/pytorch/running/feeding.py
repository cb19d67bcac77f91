"""How samples reach the model, and a plain run of it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.frontends.pytorch.running.harness import Harness, laid_out
from snn_deploy.frontends.pytorch.running.probe import CallNumber, ReducedSizes, SpikeProbe
from snn_deploy.ir import Layout
from snn_deploy.messages.errors import DeployError

WITH_TIME = (
    Layout.TIME_BATCH,
    Layout.BATCH_TIME,
    Layout.MERGED,
    Layout.BATCH_MERGED,
    Layout.TIME_LAST,
    Layout.STEP,
)
ASK_FOR_STEPS = "If forward takes one step a call, or a time axis, give --steps and --layout."


@dataclass(frozen=True)
class Example:
    """One way to read the user's data: a few samples, sample-first."""

    batch: np.ndarray
    temporal: bool
    signal: ir.Signal
    signal_given: bool = False  # by the user, and not just the usual one for such data

    @property
    def frame_shape(self) -> ir.Shape:
        """Of one sample at one step."""
        return self.batch.shape[2:] if self.temporal else self.batch.shape[1:]


@dataclass(frozen=True)
class Feeding:
    """How samples reach `forward`."""

    layout: ir.Layout
    temporal: bool
    steps: int | None

    def tensor(self, batch: np.ndarray) -> Tensor:
        """A copy, with a static sample repeated for a model that wants a time axis."""
        if self.temporal or self.layout is ir.Layout.BATCH:
            return torch.tensor(batch)
        return torch.from_numpy(np.repeat(batch[:, None], self.steps or 1, axis=1))

    def shape(self, sample: ir.Shape) -> ir.Shape:
        """Of what `forward` is given for one sample."""
        x = self.tensor(np.zeros((1, *sample), np.float32))
        return tuple((x[:, 0] if self.layout is Layout.STEP else laid_out(x, self.layout)).shape)


def feedings(example: Example, steps: int | None, layout: ir.Layout | None) -> Iterator[Feeding]:
    """The ways in which a model may take `example`, likeliest first."""
    if example.temporal:
        length = example.batch.shape[1]
        if steps not in (None, length):
            raise DeployError(f"the samples have {length} time steps on axis 1, but --steps is {steps}")
        chosen = Layout.BATCH_TIME if layout is Layout.BATCH else layout
        yield from (Feeding(each, True, length) for each in ([chosen] if chosen else WITH_TIME))
    elif layout not in (None, Layout.BATCH) and steps is None:
        raise DeployError(f"with --layout {layout} and static data, give --steps; for event data, --temporal")
    else:
        layouts = [layout] if layout else [Layout.BATCH, *(WITH_TIME if steps else ())]
        yield from (Feeding(each, False, steps) for each in layouts)


class PlainRun(NamedTuple):
    """What an untraced run gave, and what `SpikeProbe` saw of it."""

    output: np.ndarray
    results: Mapping[CallNumber, np.ndarray]
    comparisons: int  # how many were made
    reduced: Mapping[CallNumber, ReducedSizes]


def run_batch(
    harness: Harness, feeding: Feeding, batch: np.ndarray, wanted: Collection[CallNumber] = ()
) -> PlainRun:
    model, x, probe = harness.fresh(len(batch)), feeding.tensor(batch), SpikeProbe(wanted)
    with harness.isolated(), probe:
        output = harness.call(model, x, feeding.layout)
    return PlainRun(output.detach().float().numpy(), probe.results, probe.comparisons, probe.reduced)
