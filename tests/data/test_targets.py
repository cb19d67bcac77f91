"""Float targets, and labels that only look like them."""

from dataclasses import replace

import numpy as np
import pytest

from snn_deploy import ir
from snn_deploy.data import open_samples
from snn_deploy.data.feeding import checked_batches
from snn_deploy.data.scoring import Scorer, score
from snn_deploy.messages.errors import DeployError
from snn_deploy.settling.scores import scoring_of
from snn_deploy.training.sample_cache import ClassifiedSamples
from tests.support.graphs import Builder

RNG = np.random.default_rng(0)
X = np.ones((600, 4, 5), np.float32)


def graph_of(outputs, **fields):
    build = Builder((5,), events=True)
    graph = build.graph(build.linear(build.neuron(build.input), outputs))
    return replace(graph, **{"readout": ir.Readout.STEPS} | fields)


def labels(graph, y, **options):
    samples = open_samples((X, y), **options)
    batches = scoring_of(graph, samples).checked(checked_batches(graph, samples, 7))
    return np.concatenate([batch.y for batch in batches])


@pytest.mark.parametrize(("outputs", "shape"), [(1, ()), (1, (4,)), (3, (3,)), (3, (4, 3))])
def test_targets_for_each_sample_or_step_are_scored_as_defined(outputs, shape):
    graph, y = graph_of(outputs), RNG.normal(1e4, 1, (600, *shape)).astype(np.float32)
    output = RNG.normal(1e4, 1, (600, 4, outputs))
    targets, scoring = labels(graph, y), scoring_of(graph, open_samples((X, y)))
    np.testing.assert_array_equal(targets.reshape(y.shape), y, strict=True)
    found = (output if y.size == output.size else output.mean(1)).reshape(-1, outputs)
    wanted = y.reshape(-1, outputs).astype(float)
    r2 = np.mean(1 - ((found - wanted) ** 2).sum(0) / ((wanted - wanted.mean(0)) ** 2).sum(0))
    ranks = [Scorer() for _ in range(3)]
    for number, start in enumerate(range(0, 600, 7)):
        ranks[number % 2].add(scoring, output[start : start + 7], targets[start : start + 7])
    for result in (score(scoring, output, targets), Scorer.merged(ranks).score()):
        assert (result.accuracy, result.r2) == (None, pytest.approx(r2))
        assert result.mse == pytest.approx(((found - wanted) ** 2).mean())


def test_targets_follow_a_model_that_has_time_last():
    graph, y = graph_of(3, output_layout=ir.Layout.TIME_LAST), RNG.random((600, 4, 3), np.float32)
    output = y.swapaxes(1, 2)
    for stored in (y, output):
        assert score(scoring_of(graph, open_samples((X, stored))), output, stored).mse == 0


def test_whole_floats_are_classes_unless_the_model_has_one_output():
    y = np.arange(600) % 3
    for stored in (y.astype(float), y[:, None].astype(np.float32), np.eye(3)[y]):
        np.testing.assert_array_equal(labels(graph_of(3), stored), y, strict=True)
    assert labels(graph_of(1), y.astype(float)).dtype == np.float32


def test_the_limit_does_not_turn_targets_into_classes():
    y = np.concatenate([np.eye(3), RNG.random((597, 3))])
    assert labels(graph_of(3), y, limit=2).shape == (2, 3)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.full(600, 0.5), "class labels must be whole numbers"),
        (np.r_[np.zeros(599), 0.5], "must be whole numbers"),
        (np.ones((600, 3), int), "one class number for each sample or each step"),
        (np.full((600, 3, 4), 0.5), r"targets of shape \(3, 4\) a sample, but the model gives \(4, 3\)"),
    ],
)
def test_targets_that_do_not_fit_the_output(y, message):
    with pytest.raises(DeployError, match=message):
        labels(graph_of(3), y)


def test_training_refuses_float_targets():
    with pytest.raises(DeployError, match="train fits only classes"):
        ClassifiedSamples(open_samples((X, RNG.random(600))), (4, 5), True)


def test_steps_that_the_model_appends_are_added_to_the_data():
    graph, padded = graph_of(3).with_input(empty_steps=1), X * np.float32([1, 1, 1, 0])[:, None]
    for given in (X[:, :3], padded):
        np.testing.assert_array_equal(next(checked_batches(graph, open_samples(given), 600)).x, padded)
    with pytest.raises(DeployError, match="give it 3 steps"):
        next(checked_batches(graph, open_samples(X), 600))
