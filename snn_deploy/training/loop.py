"""The training loop: one process or several, and able to continue where it stopped."""

import math
import time
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from snn_deploy.data import distributed
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import log, track
from snn_deploy.nn.zoo.network import Network
from snn_deploy.training.augment import augment
from snn_deploy.training.methods import batch_loss, retract
from snn_deploy.training.recipe import Recipe
from snn_deploy.training.resume import RunState
from snn_deploy.training.seeding import seeded

SECONDS_BETWEEN_SAVES = 120


class Examples(Protocol):
    """Labelled samples that are read a batch at a time, as from a `TensorDataset`."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Tensor, /) -> tuple[Tensor, ...]: ...


def fit(
    model: Network,
    examples: Examples,
    recipe: Recipe,
    *,
    device: str | torch.device = "cpu",
    state_file: Path | None = None,
    resume: bool = False,
) -> list[float]:
    """Train in place, leave the model in eval mode, and return each epoch's mean loss.

    Progress goes to `state_file` after every epoch, and every two minutes within one.
    """
    device = torch.device(device)
    batch_size = min(recipe.batch_size, len(examples))
    if batch_size < 2 * distributed.world_size():
        raise DeployError("batch norm needs two samples on each rank; give more data or a larger batch")
    batches = len(examples) // batch_size
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    state = RunState(model, _optimiser(model, recipe), recipe, len(examples))
    if resume and state_file:
        state.load(state_file)
    saved = time.monotonic()
    for epoch in range(len(state.losses) // batches, recipe.epochs):
        order = torch.from_numpy(np.random.default_rng([recipe.seed, epoch]).permutation(len(examples)))
        remaining = range(len(state.losses) % batches, batches)
        for batch in track(remaining, f"epoch {epoch + 1} of {recipe.epochs}", len(remaining)):
            indices = order[batch * batch_size : (batch + 1) * batch_size]
            state.losses.append(_update(state, examples, indices, batches * recipe.epochs, device))
            if state_file and (batch == batches - 1 or time.monotonic() - saved > SECONDS_BETWEEN_SAVES):
                state.save(state_file)
                saved = time.monotonic()
        log.info("epoch %d of %d: loss %.4f", epoch + 1, recipe.epochs, np.mean(state.losses[-batches:]))
    model.to(memory_format=torch.contiguous_format).eval().zero_grad()  # type: ignore[call-overload]
    return np.reshape(state.losses, (recipe.epochs, batches)).mean(1).tolist()


def _optimiser(model: Network, recipe: Recipe) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if recipe.optimiser == "sgd":
        return torch.optim.SGD(groups, recipe.learning_rate, recipe.momentum)
    return torch.optim.AdamW(groups, recipe.learning_rate, betas=(recipe.momentum, 0.999))


def _update(
    state: RunState, examples: Examples, indices: Tensor, updates: int, device: torch.device
) -> float:
    """One optimiser step, of `updates` in all, on this rank's part of the batch."""
    recipe, done = state.recipe, len(state.losses)
    for group in state.optimiser.param_groups:
        group["lr"] = recipe.learning_rate * (1 + math.cos(math.pi * done / updates)) / 2
    own = indices[distributed.rank() :: distributed.world_size()]
    with seeded(recipe.seed, done, distributed.rank(), device=device):
        x, labels = (tensor.to(device) for tensor in examples[own])
        loss = batch_loss(state.model, augment(x, recipe.augment), labels, recipe)
    state.optimiser.zero_grad()
    loss.backward()
    loss = loss.detach()
    gradients = [parameter.grad for parameter in state.model.parameters() if parameter.grad is not None]
    if distributed.world_size() > 1:
        statistics = [buffer for name, buffer in state.model.named_buffers() if ".running_" in name]
        _average_over_ranks([loss, *gradients, *statistics], share=len(own) / len(indices))
    # Spikes hide a NaN from the loss: a neuron whose potential is NaN never fires.
    if not (loss + torch.nn.utils.get_total_norm(gradients)).isfinite():
        raise DeployError(f"training diverged at update {done + 1}; lower the learning rate")
    state.optimiser.step()
    if recipe.method == "rat":
        with seeded(recipe.seed, done):  # every rank must draw the same rows
            retract(state.model, recipe.rat_beta)
    return loss.item()


def _average_over_ranks(tensors: list[Tensor], share: float) -> None:
    """Average in place, this rank weighted by its `share` of the batch.

    DistributedDataParallel would not average batch norm's statistics, which the next attack uses.
    """
    flat = torch.cat([tensor.flatten() for tensor in tensors]) * share
    torch.distributed.all_reduce(flat)
    for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(mean.view(tensor.shape))
