"""Tensors that a model draws as it is built, and that no checkpoint holds: a mask, decays, a permutation.

Only a run shows whether one is part of the network. It may be an example input, or be overwritten.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from snn_deploy.messages.errors import DeployError
from snn_deploy.settling.trials import Trial
from snn_deploy.watch.sites import modules_of


class Draw(NamedTuple):
    """The model has `values` under `key`, and had `others` when it was built again."""

    key: str
    values: Tensor
    others: Tensor


_draws = WeakKeyDictionary[nn.Module, Sequence[Draw]]()


def note_draws(model: nn.Module, draws: Sequence[Draw]) -> None:
    _draws[model] = draws


def refuse_draws_that_matter(trial: Trial) -> None:
    draws = _draws.get(trial.harness.users_model, ())
    if not draws or not trial.depends_on(partial(_redraw, draws)):
        return
    keys = [each.key for each in draws if trial.depends_on(partial(_redraw, [each]))]
    raise DeployError(
        f"the model draws {', '.join(keys or (each.key for each in draws))} at random as it is built, and "
        "no checkpoint sets that, so this is not the network that was trained. Save it with register_buffer, "
        "or set the training's seed in the model's file; to run this draw, add --untrained"
    )


def _redraw(draws: Sequence[Draw], model: nn.Module) -> None:
    """They are known by their values, since the copy may lack a wrapper, or have had its state reset."""
    for module in modules_of(model).values():
        for draw in draws:
            name = draw.key.rpartition(".")[2]
            held = (vars(module) | dict(module._buffers.items())).get(name)
            if isinstance(held, Tensor) and torch.equal(held, draw.values.to(held)):
                setattr(module, name, draw.others.to(held, copy=True))
