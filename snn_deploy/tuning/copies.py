"""The user's model as teacher, and copies of it with the changes of `--set`."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import nn

from snn_deploy import ir
from snn_deploy.data import Samples
from snn_deploy.data.feeding import as_stored
from snn_deploy.data.scoring import OverSteps, Scoring
from snn_deploy.frontends.checkpoint import Checkpoint, first_difference
from snn_deploy.messages.errors import DeployError
from snn_deploy.nn import zoo
from snn_deploy.nn.zoo.network import Network
from snn_deploy.settling.models import Settled, settle
from snn_deploy.settling.runnables import Output, Runnable
from snn_deploy.settling.said import Said
from snn_deploy.settling.scores import scoring_of
from snn_deploy.tuning.aliases import Aliases
from snn_deploy.tuning.runner import Runner
from snn_deploy.watch.settings import parse_settings
from snn_deploy.watch.sites import parameters_of

NAMES_OF_STEPS = ("T", "steps")


class Copies:
    """`said.settings` are for the copies alone. `flags` are those that later commands need for them.

    `record` is the preprocessing that the model's checkpoint holds, if it came from one.
    """

    def __init__(self, model: nn.Module, samples: Samples, said: Said, record: Any = None) -> None:
        self._record = record
        self._original, self._said = model, replace(said, settings=())
        self.teacher = self.original_on(samples)
        self.aliases = Aliases(model)
        self._samples = samples.divided_by(self.teacher.reading.divide_by.value)
        self._model, self.settings = model, parse_settings(said.settings)
        self._own = self._with_settings(dict(self.settings))
        self.flags = [f"--set {path}={value}" for path, value in parse_settings(self._own.settings).items()]
        if self._own.steps not in (None, said.steps):
            self.flags.append(f"--steps {self._own.steps}")

    def original_on(self, samples: Samples) -> Settled:
        return self._settled(self._original, samples, self._said)

    def changed_on(self, samples: Samples | None = None) -> Settled:
        settled = self._settled(self._model, samples or self._samples, self._own)
        if not samples and settled.way.example.sample_shape != self.teacher.way.example.sample_shape:
            raise DeployError("with --set, the model takes its samples in another shape than the original")
        self.aliases.tie(settled.harness.pristine)
        return settled

    def for_the_user(self) -> nn.Module:
        """On the device of their own, since `Module.to` would not move all of it back."""
        harness = self._own.harness(self._model)
        harness.move_to(parameters_of(self._model)[0].device)
        model = harness.pristine
        is_double = any(each.dtype is torch.float64 for each in nn.Module.parameters(self._model))
        self.aliases.tie(nn.Module.double(model) if is_double else model)
        return model

    @property
    def preprocessing(self) -> Any:
        """For a checkpoint of the copy."""
        example = self.teacher.way.example
        own = self.teacher.samples.preprocessing(temporal=example.temporal, shape=example.sample_shape)
        return self._record or own.to_dict()

    def _settled(self, model: nn.Module, samples: Samples, said: Said) -> Settled:
        if not (isinstance(model, Network) and is_of_the_zoo(model)):
            return settle(model, samples, said)
        checkpoint = Checkpoint.of(model, self._record)
        return settle(model, as_stored(checkpoint.stored_input, samples), *checkpoint.read_as(said))

    def _with_settings(self, settings: dict[str, Any]) -> Said:
        """T may be no attribute: that of a zoo network is one of its options, and ours is the loop's."""
        feeding, steps = self.teacher.way.feeding, self._said.steps
        key = next((path for path in settings if path.rpartition(".")[2] in NAMES_OF_STEPS), None)
        is_whole = isinstance(self._model, Network) and is_of_the_zoo(self._model)
        if is_whole and (settings.keys() - {key} or (key and feeding.temporal)):
            raise DeployError("of a network of the zoo, --set changes only T, and only for static images")
        if is_whole and key:
            assert isinstance(self._original, Network)
            options = self._original.architecture.model_dump() | {"steps": settings.pop(key)}
            with torch.random.fork_rng(devices=[]):
                self._model = zoo.build(**options)
            self._model.load_state_dict(self._original.state_dict())
        if feeding.layout is ir.Layout.BATCH:
            steps = None if self.settings else steps
        elif key and not feeding.temporal:
            is_attribute = key not in NAMES_OF_STEPS or hasattr(self.teacher.harness.pristine, key)
            steps = settings[key] if is_attribute else settings.pop(key)
        return replace(self._said, steps=steps, settings=settings)


def is_of_the_zoo(model: nn.Module) -> bool:
    """Whether a checkpoint of ours holds all of it."""
    return isinstance(model, Network) and first_difference(model, model.architecture) is None


def scoring_for(settled: Settled, graph: ir.Graph | None) -> Scoring:
    if graph:
        return scoring_of(graph, settled.samples)
    feeding = settled.way.feeding
    shape = _output(settled, settled.way.example.batch[:1]).shape[1:]
    form = Output.guessed(shape, feeding.model_steps, feeding.layout)
    network = Runnable(form, partial(settled.batches, outputs=prod(shape)), partial(_output, settled))
    return scoring_of(network, settled.samples)


def with_other_steps(scoring: Scoring, teacher: Settled, student: Settled) -> Scoring:
    """The teacher's scoring, for a student whose output may have fewer steps."""
    taught, learnt = (_output(each, teacher.way.example.batch[:1]).size for each in (teacher, student))
    if taught == learnt or scoring.predict:
        return scoring
    if len(scoring.step_axes) != 1 or scoring.over_steps is OverSteps.EACH or learnt % scoring.classes:
        raise DeployError(f"with --set, the model gives {learnt} values a sample, and the original {taught}")
    steps = learnt // scoring.classes
    return replace(
        scoring,
        shape=tuple(steps if axis in scoring.step_axes else n for axis, n in enumerate(scoring.shape)),
    )


@torch.no_grad()
def _output(settled: Settled, x: np.ndarray) -> np.ndarray:
    return Runner(settled)(torch.tensor(x)).numpy()
