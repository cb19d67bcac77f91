"""The training loop: one process or several, and able to continue where it stopped."""

import math
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from snn_deploy.data import distributed
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import log, track
from snn_deploy.nn.zoo.architecture import Architecture
from snn_deploy.nn.zoo.network import Network
from snn_deploy.training.augment import augment
from snn_deploy.training.methods import batch_loss, retract
from snn_deploy.training.recipe import Recipe
from snn_deploy.training.resume import RunState
from snn_deploy.training.seeding import seeded

SECONDS_BETWEEN_SAVES = 120
MOST_EPOCHS_LOGGED = 20


class Examples(Protocol):
    """Samples, with any labels, that are read a batch at a time, as from a `TensorDataset`."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Tensor, /) -> tuple[Tensor, ...]: ...


class Lesson(ABC):
    """What the loop trains. The `state_dict` of its `model` holds all that a resumed run needs.

    A run is resumed only with the same `settings`. Those that an older file lacks were at their `defaults`.
    """

    model: nn.Module
    optimiser: torch.optim.Optimizer
    recipe: Recipe
    settings: dict[str, Any]
    defaults: dict[str, Any]

    def begin(self) -> None:  # noqa: B027
        """Before the first update of a run that is not resumed."""

    @abstractmethod
    def backward(self, *batch: Tensor) -> Tensor:
        """Leave the gradients of a batch's loss, and give that loss."""

    def statistics(self) -> list[Tensor]:
        """What a batch changes beside the gradients, and so must be averaged over the ranks."""
        return []

    def updated(self, done: int) -> None:  # noqa: B027
        """After the optimiser's step number `done`, from 1. Every rank draws the same numbers here."""


class _ZooLesson(Lesson):
    model: Network

    def __init__(self, model: Network, recipe: Recipe) -> None:
        self.model, self.recipe, self.optimiser = model, recipe, _optimiser(model, recipe)
        self.settings = model.architecture.model_dump()
        self.defaults = {key: field.default for key, field in Architecture.model_fields.items()}

    def backward(self, *batch: Tensor) -> Tensor:
        x, labels = batch
        loss = batch_loss(self.model, augment(x, self.recipe.augment), labels, self.recipe)
        loss.backward()
        return loss.detach()

    def statistics(self) -> list[Tensor]:
        return [buffer for name, buffer in self.model.named_buffers() if ".running_" in name]

    def updated(self, done: int) -> None:
        if self.recipe.method == "rat":
            retract(self.model, self.recipe.rat_beta)


def fit(
    model: Network,
    examples: Examples,
    recipe: Recipe,
    *,
    device: str | torch.device = "cpu",
    state_file: Path | None = None,
    resume: bool = False,
) -> list[float]:
    """Train a network of the zoo in place, leave it in eval mode, and return each epoch's mean loss."""
    if min(recipe.batch_size, len(examples)) < 2 * distributed.world_size():
        raise DeployError("batch norm needs two samples on each rank; give more data or a larger batch")
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    losses = teach(_ZooLesson(model, recipe), examples, torch.device(device), state_file, resume)
    model.to(memory_format=torch.contiguous_format).eval().zero_grad()  # type: ignore[call-overload]
    return losses


def batches_an_epoch(recipe: Recipe, samples: int) -> int:
    return samples // min(recipe.batch_size, samples)


def teach(
    lesson: Lesson, examples: Examples, device: torch.device, state_file: Path | None, resume: bool
) -> list[float]:
    """Each epoch's mean loss. Progress goes to `state_file` after every epoch, and every two minutes."""
    recipe = lesson.recipe
    batch_size, batches = min(recipe.batch_size, len(examples)), batches_an_epoch(recipe, len(examples))
    rates = [group["lr"] for group in lesson.optimiser.param_groups]
    state = RunState(
        lesson.model,
        lesson.optimiser,
        {**lesson.settings, **recipe.model_dump(), "samples": len(examples)},
        lesson.defaults | {key: field.default for key, field in Recipe.model_fields.items()},
    )
    if resume and state_file:
        state.load(state_file)
    if not state.losses:
        with seeded(recipe.seed):
            lesson.begin()
    saved, updates = time.monotonic(), batches * recipe.epochs
    order, remaining = None, range(len(state.losses), updates)
    try:
        for done in track(remaining, "Training", len(remaining)):
            epoch, batch = divmod(done, batches)
            if order is None or batch == 0:
                shuffler = np.random.default_rng([recipe.seed, epoch])
                order = torch.from_numpy(shuffler.permutation(len(examples)))
            for group, rate in zip(lesson.optimiser.param_groups, rates, strict=True):
                group["lr"] = rate * (1 + math.cos(math.pi * done / updates)) / 2
            indices = order[batch * batch_size : (batch + 1) * batch_size]
            state.losses.append(_update(lesson, examples, indices, done, device))
            ends_epoch = batch == batches - 1
            if state_file and (ends_epoch or time.monotonic() - saved > SECONDS_BETWEEN_SAVES):
                state.save(state_file)
                saved = time.monotonic()
            if ends_epoch and (epoch + 1) % math.ceil(recipe.epochs / MOST_EPOCHS_LOGGED) == 0:
                mean = np.mean(state.losses[-batches:])
                log.info("epoch %d of %d: loss %.4f", epoch + 1, recipe.epochs, mean)
    except KeyboardInterrupt:
        if state_file and state_file.exists():
            log.warning("to continue, repeat the command with --resume")
        raise
    return np.reshape(state.losses, (recipe.epochs, batches)).mean(1).tolist()


def _optimiser(model: Network, recipe: Recipe) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if recipe.optimiser == "sgd":
        return torch.optim.SGD(groups, recipe.learning_rate, recipe.momentum)
    return torch.optim.AdamW(groups, recipe.learning_rate, betas=(recipe.momentum, 0.999))


def _update(lesson: Lesson, examples: Examples, indices: Tensor, done: int, device: torch.device) -> float:
    """One optimiser step, on this rank's part of the batch."""
    seed, own = lesson.recipe.seed, indices[distributed.rank() :: distributed.world_size()]
    lesson.optimiser.zero_grad()
    with seeded(seed, done, distributed.rank(), device=device):
        loss = lesson.backward(*(tensor.to(device) for tensor in examples[own]))
    trained = (parameter for group in lesson.optimiser.param_groups for parameter in group["params"])
    gradients = [parameter.grad for parameter in trained if parameter.grad is not None]
    if distributed.world_size() > 1:
        _average_over_ranks([loss, *gradients, *lesson.statistics()], share=len(own) / len(indices))
    # Spikes hide a NaN from the loss: a neuron whose potential is NaN never fires.
    if not (loss + torch.nn.utils.get_total_norm(gradients)).isfinite():
        raise DeployError(f"training diverged at update {done + 1}; lower the learning rate")
    lesson.optimiser.step()
    with seeded(seed, done):
        lesson.updated(done + 1)
    return loss.item()


def _average_over_ranks(tensors: list[Tensor], share: float) -> None:
    """Average in place, this rank weighted by its `share` of the batch.

    DistributedDataParallel would not average batch norm's statistics, which the next attack uses.
    """
    flat = torch.cat([tensor.flatten() for tensor in tensors]) * share
    torch.distributed.all_reduce(flat)
    for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(mean.view(tensor.shape))
