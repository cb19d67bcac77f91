"""The samples that are kept from training, and on which every choice is made."""

from dataclasses import replace
from math import prod

import numpy as np
import torch
from torch import Tensor

from snn_deploy.data import open_samples
from snn_deploy.data.scoring import Score, Scoring, score
from snn_deploy.deployment.loss import Loss, loss_between
from snn_deploy.messages.errors import DeployError
from snn_deploy.settling.models import Settled
from snn_deploy.training.sample_cache import SampleCache
from snn_deploy.tuning.measuring import Gauge, Measured
from snn_deploy.tuning.runner import Runner

SHARE, MOST_SAMPLES, MOST_VALUES = 0.1, 2000, 2**26
FEWEST_IN_ALL = 20


class Rest:
    """The samples of a cache that are not held out."""

    def __init__(self, cache: SampleCache, held: np.ndarray) -> None:
        self._cache, self._kept_before = cache, torch.from_numpy(held - np.arange(len(held)))

    def __len__(self) -> int:
        return len(self._cache) - len(self._kept_before)

    def __getitem__(self, indices: Tensor) -> tuple[Tensor, ...]:
        return self._cache[indices + torch.searchsorted(self._kept_before, indices.contiguous(), right=True)]


class HeldOut:
    """One from each of equal stretches of the data, which may be sorted by class. The `rest` train."""

    def __init__(
        self, cache: SampleCache, teacher: Settled, scoring: Scoring, batch_size: int, seed: int
    ) -> None:
        if len(cache) < FEWEST_IN_ALL:
            raise DeployError(
                f"tuning needs at least {FEWEST_IN_ALL} samples, to train on and to hold some out, "
                f"and --data has {len(cache)}; give the data that the model was trained on"
            )
        fitting = max(MOST_VALUES // prod(teacher.way.example.sample_shape), FEWEST_IN_ALL)
        count = min(round(SHARE * len(cache)), MOST_SAMPLES, fitting)
        edges = np.arange(count + 1) * len(cache) // count
        indices = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
        self.rest, self._scoring, self._batch_size = Rest(cache, indices), scoring, batch_size
        self._x, *labels = cache[torch.from_numpy(indices)]
        self._y = labels[0].numpy() if labels else None
        self._expected = self._in_float(teacher)

    def __len__(self) -> int:
        return len(self._x)

    def measure(self, gauge: Gauge, settled: Settled, exported: bool = True) -> Measured:
        """The samples are as the model takes them, so nothing of its reading applies to them again."""
        samples, reading = open_samples(self._x.numpy(), divide_by=1), settled.reading
        plain = replace(
            reading,
            stored_as=replace(reading.stored_as, value="float32"),
            divide_by=replace(reading.divide_by, value=1),
            time_axis=replace(reading.time_axis, value=reading.time_axis.value and 1),
        )
        return gauge.measure(replace(settled, samples=samples, reading=plain), exported)

    def score(self, settled: Settled, scoring: Scoring) -> Score:
        return score(scoring, self._in_float(settled), self._y)

    def loss(self, settled: Settled, scoring: Scoring, measured: Measured) -> Loss:
        """Against the teacher in float."""
        if measured.prepared:
            found = np.concatenate([output for output, _ in measured.in_integers()])
        else:
            found = self._in_float(settled)
        expected = self._expected
        if scoring.shape != self._scoring.shape:  # other steps: only the scores can be compared
            expected, found = self._scoring.scores(expected), scoring.scores(found)
            scoring = replace(scoring, shape=(scoring.classes,), step_axes=(), predict=None)
        loss = loss_between(measured.graph, scoring, expected, found.reshape(expected.shape), self._y)
        # Where one output is always the largest, nothing would keep tuning from ruining all the values.
        if self._y is None and scoring.classifies and len(np.unique(scoring.predictions(expected))) == 1:
            return replace(loss, points=max(loss.points, 100 * min(loss.output_error**2, 1)))
        return loss

    @torch.no_grad()
    def _in_float(self, settled: Settled) -> np.ndarray:
        run, batches = Runner(settled), enumerate(self._x.split(self._batch_size))
        device = next(torch.nn.Module.parameters(run.model)).device
        return torch.cat([run(x.to(device), seed=index).cpu() for index, x in batches]).numpy()
