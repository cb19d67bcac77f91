"""Choose ranges by the error that they cause, so that one outlier does not take every other value's bits."""

from collections.abc import Callable, Iterable
from contextvars import Context
from math import ceil
from typing import TypeVar

import numpy as np

from snn_deploy import ir
from snn_deploy.integers.calibration import ReferenceRun
from snn_deploy.integers.network import IntegerNetwork
from snn_deploy.messages.diagnostics import holding_back

CLEARLY_LESS = 0.9  # clipping risks errors on data that was not seen, so it must gain this much
CLIP_LEVELS = 5
ROW_CLIPS = (1, 1.4, 2, 4)  # a row's largest active weight over the ranges that are tried
SORTED_VALUES = 2**16  # at most, for a quantile
OUTLYING = 8  # times what 99% of the input's non-zero values stay within

Candidate = TypeVar("Candidate")
Network = TypeVar("Network", bound=IntegerNetwork)


def least_error(candidates: Iterable[Candidate], error: Callable[[Candidate], float]) -> Candidate:
    """The first, unless a later one is clearly better. It stops drawing candidates at one without error."""
    remaining = iter(candidates)
    best = next(remaining)
    least = error(best)
    while least and (candidate := next(remaining, None)) is not None:
        if (found := error(candidate)) < CLEARLY_LESS * least:
            best, least = candidate, found
    return best


def clip_levels(values: np.ndarray, spread: float) -> list[float]:
    """Ranges to try: the largest magnitude, then ones that halve down to `spread` times the median."""
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    typical = spread * _quantile(values, 0.5) or largest
    return [largest, *(min(largest, typical * 2**level) for level in reversed(range(CLIP_LEVELS - 1)))]


def row_steps(weights: np.ndarray, activity: np.ndarray, largest: int) -> np.ndarray:
    """For each row of `weights`, the step of whole numbers up to `largest` that errs least in its sum.

    `activity` is the mean square of each input, so a weight from a silent one is clipped for nothing.
    """
    sizes = abs(weights)
    whole, active = sizes.max(axis=1), sizes.max(axis=1, where=activity > 0, initial=0)
    best, least = np.ones(len(weights)), np.full(len(weights), np.inf)
    for reach in (whole, *(np.where(active > 0, active / part, whole) for part in ROW_CLIPS)):
        steps = np.where(reach > 0, reach / largest, 1)[:, None]
        errors = (np.square(np.rint(sizes / steps).clip(max=largest) * steps - sizes) * activity).sum(axis=1)
        better = errors < CLEARLY_LESS * least
        best[better], least[better] = steps[better, 0], errors[better]
    return best


def with_input_range(
    graph: ir.Graph,
    samples: np.ndarray,
    build: Callable[[np.ndarray, float | None], tuple[Network, ReferenceRun]],
) -> tuple[Network, ReferenceRun]:
    """The better of two networks: for the whole input and, if that has outliers, for one that is cut off.

    `build` takes the samples, and the limit that they were cut off at, or None.
    """
    whole, usual = build(samples, None), _quantile(samples, 0.99)
    if abs(samples).max() <= OUTLYING * usual:
        return whole
    limit = ceil(2 * usual) if graph.input.signal is ir.Signal.SPIKES else 2 * usual
    reference = whole[1]

    def error(candidate: tuple[Network, ReferenceRun]) -> float:
        """Each sample counts alike, however large its output."""
        wanted, found = (
            graph.without_head().read_out(steps).reshape(len(reference.samples), -1)
            for steps in (reference.output, candidate[0].run(reference.samples).output)
        )
        missed, size = (np.linalg.norm(values, axis=1) for values in (found - wanted, wanted))
        return float(np.mean(missed / np.maximum(np.maximum(size, missed), np.finfo(np.float32).tiny)))

    clipped = build(samples.clip(-limit, limit), limit)
    # In a context of their own, the warnings of these runs reach no result.
    return Context().run(holding_back()(least_error), [whole, clipped], error)


def _quantile(values: np.ndarray, share: float) -> float:
    """Of the non-zero magnitudes, from a sample if there are many."""
    flat = values.reshape(-1)
    if len(flat) > SORTED_VALUES:
        flat = flat[np.random.default_rng(0).integers(len(flat), size=SORTED_VALUES)]
    if not flat.any():
        return float(abs(values).max(initial=0))
    return float(np.quantile(abs(flat[flat != 0]), share))
