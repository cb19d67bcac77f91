"""How samples reach the model, and a plain run of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.frontends.pytorch.harness import Harness
from snn_deploy.frontends.pytorch.probe import SpikeProbe

ASK_FOR_STEPS = "If forward takes one step a call, or a time axis, give --steps and --layout."


@dataclass(frozen=True)
class Example:
    """One way to read the user's data: a few samples, sample-first."""

    batch: np.ndarray
    temporal: bool
    signal: ir.Signal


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


class Run(NamedTuple):
    output: np.ndarray
    comparisons: Mapping[int, np.ndarray]


def run_batch(harness: Harness, feeding: Feeding, batch: np.ndarray) -> Run:
    model, x, probe = harness.fresh(), feeding.tensor(batch), SpikeProbe()
    with harness.isolated(), probe:
        output = harness.call(model, x, feeding.layout)
    return Run(output.detach().float().numpy(), probe.results)
