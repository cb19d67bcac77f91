"""The batch sizes that a model may be written for, if it fails on ours."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from snn_deploy.messages.errors import DeployError
from snn_deploy.settling.trials import Trial
from snn_deploy.watch.batch_size import LARGEST, FixedBatch, ShapeRewriter, named_batches
from snn_deploy.watch.feeding import Way
from snn_deploy.watch.harness import Harness

MOST_SIZES = 4  # that are tried from the shapes that a model spells out


def fixed_batches(harness: Harness, ways: Sequence[Way]) -> list[FixedBatch]:
    spelt: dict[int, None] = {}
    for example, feeding in ways:
        with ShapeRewriter({}) as shapes, suppress(DeployError):
            harness.run(feeding, example.batch[:1])
        for lengths in filter(None, shapes.seen):
            sizes = _batch_sizes_in(lengths, feeding.steps or 1)
            spelt.update(dict.fromkeys(size for size in sizes if 1 < size <= LARGEST))
    return [*named_batches(harness.pristine), *map(FixedBatch, list(spelt)[:MOST_SIZES]), FixedBatch(1)]


def _batch_sizes_in(lengths: Sequence[int], steps: int) -> list[int]:
    """At 4 steps, `view(4, 32, -1)` may be for a batch of 32 or 4, and `view(128, -1)` for 128 or 32."""
    first, *rest = lengths
    if first == steps:
        return [*rest, first]
    return [first] if first % steps else [first, first // steps]


def holds_at_its_own_size(trial: Trial) -> bool:
    """Changing a number in the model is a guess, so the unchanged model must give the same for a sample."""
    harness, (example, feeding), returns = trial.harness, trial.way, trial.returns
    assert harness.fixed_batch
    if (size := harness.fixed_batch.size) == 1 or returns is None:
        return size == 1
    own = harness.run(feeding, example.batch_of(size))
    if own.numel() * trial.samples != trial.output.numel() * size:
        return False
    theirs, ours = returns.first(own, size)[0], returns.first(trial.output, trial.samples)[0]
    return not returns.confirmed or bool(np.isclose(ours, theirs, 1e-3, 1e-5).mean() > 0.5)
