"""Let the labels choose among readings: one that scores clearly worse than another is refuted."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from math import sqrt
from typing import NamedTuple

import numpy as np

from snn_deploy.data import Batch, Samples
from snn_deploy.messages.errors import DeployError

AT_A_TIME, MOST_SAMPLES = 16, 128
CLEAR = 3  # standard deviations
SCORES_WELL = 0.75


class Rival(NamedTuple):
    """A reading of the data: its `batches` of a size, and the `output` for one, sample-first."""

    batches: Callable[[Samples, int], Iterator[Batch]]
    output: Callable[[np.ndarray], np.ndarray]


def best_by_labels(samples: Samples, rivals: Sequence[Rival], first_is_usual: bool) -> int | None:
    """The place of the rival that beats all others, or None. The first wins if all give the same.

    If the `first_is_usual`, the trial ends as soon as nothing speaks against it.
    """
    if first_is_usual and not samples.labelled:
        return None
    few = samples.spread(MOST_SAMPLES) if samples.count else samples
    rounds = zip(*(rival.batches(few, AT_A_TIME) for rival in rivals), strict=True)
    hits, same = np.zeros((len(rivals), 0), bool), True
    labels = list[int]()
    try:
        for batches in islice(rounds, MOST_SAMPLES // AT_A_TIME):
            outputs = [rival.output(batch.x) for rival, batch in zip(rivals, batches, strict=True)]
            same &= all(np.array_equal(outputs[0], each) for each in outputs) and _mostly_differ(outputs[0])
            right = [_right(output, batch.y) for output, batch in zip(outputs, batches, strict=True)]
            if any(each is None for each in right):
                break
            hits = np.concatenate([hits, np.array(right)], axis=1)
            labels.extend(np.asarray(batches[0].y))
            best = int(hits.sum(1).argmax())
            scores_well = hits[best].mean() > SCORES_WELL
            wins = all(is_clearly_better(hits[best], other) for other in np.delete(hits, best, 0))
            # Chance is clearly better than none right, and yet no evidence.
            if wins and (scores_well or beats_commonest(hits[best], np.array(labels))):
                return best
            if first_is_usual and best == 0 and (scores_well or hits.shape[1] > AT_A_TIME):
                return None
    except DeployError:  # the run itself will report it
        return None
    return 0 if same else None


def _mostly_differ(output: np.ndarray) -> bool:
    """A silent or saturated network gives many samples one output, whatever its first layers did."""
    return len({sample.tobytes() for sample in output}) > len(output) / 2


def _right(output: np.ndarray, y: np.ndarray | None) -> np.ndarray | None:
    """Any axis that holds no classes is taken for the steps. The classes are on the last that can."""
    if y is None or y.dtype.kind == "f" or y.ndim > 1:
        return None
    axes = [axis for axis in range(1, output.ndim) if output.shape[axis] > max(y.max(), 1)]
    if not axes:
        return None
    right = (
        np.moveaxis(output, axis, 1).reshape(len(y), output.shape[axis], -1).mean(2).argmax(1) == y
        for axis in axes[::-1]
    )
    return max(right, key=np.sum)


def beats_commonest(right: np.ndarray, wanted: np.ndarray) -> bool:
    """A reading that only hits on the commonest label is no evidence."""
    return is_clearly_better(right, is_commonest(wanted))


def is_commonest(wanted: np.ndarray) -> np.ndarray:
    labels, counts = np.unique(wanted, return_counts=True)
    return np.asarray(wanted == labels[counts.argmax()])


def is_clearly_better(right: np.ndarray, other: np.ndarray) -> bool:
    """McNemar's test, on which samples each of two readings gets right."""
    gained, lost = np.count_nonzero(right & ~other), np.count_nonzero(other & ~right)
    return bool(gained - lost > CLEAR * sqrt(gained + lost))


def halves_errors(right: np.ndarray, other: np.ndarray) -> bool:
    return is_clearly_better(right, other) and bool(2 * np.sum(~right) <= np.sum(~other))
