"""Count a network's operations on data, and estimate its energy."""

from collections.abc import Iterator
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn_deploy import distributed, ir
from snn_deploy.data import Batch, Samples, open_samples
from snn_deploy.data.feeding import checked_batches
from snn_deploy.engine.batching import default_batch_size
from snn_deploy.engine.kernels.engine import KernelEngine
from snn_deploy.engine.sequence import SequenceEngine, choose_device
from snn_deploy.errors import DeployError
from snn_deploy.profiler.meter import Meter
from snn_deploy.profiler.result import Profile
from snn_deploy.profiler.structure import Structure
from snn_deploy.profiler.summary import Summary
from snn_deploy.profiler.tally import CONVENTIONS
from snn_deploy.progress import track
from snn_energy import DEFAULT_TABLE, CostTable, TableError, load_table

MAX_EVENT_COUNT = 65_535


def profile(
    graph: ir.Graph,
    data: Any,
    *,
    convention: str = "events",
    tech: str | Path | CostTable = DEFAULT_TABLE,
    batch_size: int | None = None,
    device: str | torch.device = "cpu",
) -> Profile:
    """Run `graph` once over `data`: arrays, tensors, an (x, y) pair, a DataLoader or a file.

    All three conventions are counted; `convention` is the one that is broken down. `tech` is a built-in
    cost table or a TOML file. Under torchrun each rank takes a share, and all return the whole result.
    """
    if convention not in CONVENTIONS:
        raise DeployError(f"there is no convention {convention!r}; choose from {', '.join(CONVENTIONS)}")
    table, samples, device = cost_table(tech), open_samples(data), choose_device(device)
    structure = Structure(graph)
    on_cpu = device.type == "cpu"
    meter = Meter(
        structure, KernelEngine(structure.folded) if on_cpu else SequenceEngine(structure.folded, device)
    )
    size = default_batch_size(graph) if batch_size is None else batch_size
    for batch in distributed.shard(_countable_batches(graph, samples, size)):
        outputs = meter.count(batch.x)
        if batch.y is not None:
            meter.tally.correct += _right_answers(graph, outputs, batch.y)
            meter.tally.labelled += len(batch.y)
    return Summary(structure, meter.tally.over_all_ranks(), convention, table).profile()


def cost_table(tech: str | Path | CostTable) -> CostTable:
    try:
        return tech if isinstance(tech, CostTable) else load_table(tech)
    except TableError as error:
        raise DeployError(str(error)) from error


def _countable_batches(graph: ir.Graph, samples: Samples, size: int) -> Iterator[Batch]:
    """Every rank checks every batch, so that all stop with the same error."""
    total = ceil(samples.count / size) if samples.count and size > 0 else None
    for index, batch in enumerate(track(checked_batches(graph, samples, size), "Profiling", total)):
        if graph.input.signal is not ir.Signal.ANALOG:
            _check_counts(batch.x, index * size)
        yield batch


def _check_counts(x: np.ndarray, first_sample: int) -> None:
    wrong = (x != np.rint(x)) | (np.abs(x) > MAX_EVENT_COUNT)
    if wrong.any():
        raise DeployError(
            f"the input is taken as spikes, but sample {first_sample + np.argwhere(wrong)[0, 0]} holds "
            f"{x[wrong][0]:g}, which is not a whole number up to {MAX_EVENT_COUNT:,}; use --input-kind analog"
        )


def _right_answers(graph: ir.Graph, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
    """For each step, how many samples the readout gets right from the outputs up to that step."""
    scores = outputs.flatten(2).cpu().numpy()
    if graph.readout is not ir.Readout.LAST:
        scores = scores.cumsum(0, dtype=np.float64)
    return (scores.argmax(2) == labels).sum(1)
