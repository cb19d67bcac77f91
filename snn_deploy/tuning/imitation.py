"""The loss: how far the student's output is from the teacher's, and from any labels."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from snn_deploy.data.scoring import Labels, Scoring
from snn_deploy.training.losses import divergence

CONFIDENCE = 0.85  # in its best class, that the teacher's scores are scaled to
MOST_SPREAD = 8  # the standard deviation of such scores, where ties keep them from that confidence
LABELS_SHARE = 0.3
LEAST_PROBABILITY = 1e-6


class Imitation:
    """Scores may be logits, probabilities, firing rates or spike counts, so their scale is taken from data.

    `taught` and `learnt` are the teacher's and the student's outputs for the same samples. The two are scored
    alike, but may have other numbers of steps.
    """

    def __init__(self, teacher: Scoring, student: Scoring, taught: Tensor, learnt: Tensor) -> None:
        self._teacher, self._student = teacher, student
        self.has_classes = teacher.labels is Labels.CLASSES
        self._has_labels = teacher.labels in (Labels.CLASSES, Labels.TARGETS)
        # Single spikes may move in time.
        gives_spikes = bool((taught == taught.round()).all())
        self._by_scores = self._has_labels or gives_spikes or teacher.shape != student.shape
        rows = self._rows(teacher, taught)
        self._are_probabilities = self.has_classes and _are_probabilities(rows)
        spreads = rows.var(0, correction=0)
        self._variance = spreads.where(spreads > 0, spreads.mean()).clamp(min=1e-20)
        self._scale = self._own_scale = 1.0
        if self.has_classes:
            scores, own = self._unbounded(rows), self._unbounded(self._rows(student, learnt))
            self._scale = _sharpness(scores)
            # A count of spikes over fewer steps is smaller.
            self._own_scale = self._scale * float((_spread(scores) / _spread(own)).clamp(0.25, 4))

    def of_teacher(self, output: Tensor) -> Tensor:
        return self._scale * self._unbounded(self._rows(self._teacher, output))

    def of_student(self, output: Tensor) -> Tensor:
        return self._own_scale * self._unbounded(self._rows(self._student, output))

    def by_step(self, output: Tensor) -> Tensor:
        """The student's logits [samples, steps, classes]."""
        return self.as_logits(self._student.by_step(output))

    def as_logits(self, scores: Tensor) -> Tensor:
        return self._own_scale * self._unbounded(scores)

    def distance(self, wanted: Tensor, found: Tensor) -> Tensor:
        if self.has_classes:
            return divergence(wanted, found).mean()
        return ((found - wanted).square() / self._variance).mean()

    def loss(self, wanted: Tensor, found: Tensor, y: Tensor | None) -> Tensor:
        """`y` are the labels of the first samples, as they are stored."""
        imitation = self.distance(wanted, found)
        if y is None or not self._has_labels:
            return imitation
        labels = torch.as_tensor(np.array(self._teacher.wanted(y.cpu().numpy())), device=found.device)
        found = found[: len(labels)]
        error = F.cross_entropy(found, labels) if self.has_classes else self.distance(labels, found)
        return (1 - LABELS_SHARE) * imitation + LABELS_SHARE * error

    def _rows(self, scoring: Scoring, output: Tensor) -> Tensor:
        return scoring.scores(output) if self._by_scores else scoring.by_step(output).flatten(0, 1)

    def _unbounded(self, scores: Tensor) -> Tensor:
        return (scores + LEAST_PROBABILITY).log() if self._are_probabilities else scores


def _are_probabilities(rows: Tensor) -> bool:
    return bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-4).all())


def _spread(scores: Tensor) -> Tensor:
    return scores.std(1, correction=0).mean().clamp(min=1e-12)


def _sharpness(scores: Tensor) -> float:
    factors = MOST_SPREAD / _spread(scores) * torch.logspace(-2, 0, 65, device=scores.device)
    confidence = (factors[:, None, None] * scores).softmax(2).amax(2).mean(1)
    return float(factors[(confidence - CONFIDENCE).abs().argmin()])
