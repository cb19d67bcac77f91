"""Numbers that a model draws as it is built, and that no checkpoint holds: a mask, decays, a permutation.

Only a run shows whether one is part of the network. It may be an example input, or be overwritten.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from snn_deploy.messages.errors import DeployError
from snn_deploy.settling.trials import Trial
from snn_deploy.watch.aten import is_dense, tensors_in
from snn_deploy.watch.sites import modules_of


class Draw(NamedTuple):
    """The model has these `numbers` under `key`, and had the `other` value when it was built again."""

    key: str
    numbers: np.ndarray
    other: object


_HOLDERS = (Tensor, np.ndarray, list)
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
            held, other = _own_attributes(module).get(name), draw.other
            if same_numbers(draw.numbers, numbers_in(held)):
                if isinstance(held, Tensor) and isinstance(other, Tensor):
                    other = other.to(held, copy=True)
                setattr(module, name, other)


def attributes_of(model: nn.Module) -> dict[str, object]:
    """The buffers and plain attributes of all its modules, by path."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in modules_of(model).items()
        for name, value in _own_attributes(module).items()
    }


def _own_attributes(module: nn.Module) -> dict[str, object]:
    return vars(module) | dict(module._buffers.items())


def unsaved_numbers(model: nn.Module) -> dict[str, np.ndarray]:
    """Those that may have been drawn: no state dict holds them, and they are not one number repeated."""
    saved = {_address(x) for x in tensors_in(list(model.state_dict(keep_vars=True).values()))}
    found = {}
    for key, value in attributes_of(model).items():
        is_own = isinstance(value, _HOLDERS) and saved.isdisjoint(map(_address, tensors_in(value)))
        if is_own and (x := numbers_in(value)) is not None and (x != (x[0] if x.size > 1 else 0)).any():
            found[key] = x
    return found


def _address(x: Tensor) -> int:
    return id(x) if nn.parameter.is_lazy(x) or not is_dense(x) else x.untyped_storage().data_ptr()


def numbers_in(value: object) -> np.ndarray | None:
    """A flat copy of a tensor, an array, or a list of those or of numbers."""
    if isinstance(value, Tensor):
        is_plain = not nn.parameter.is_lazy(value) and is_dense(value) and not value.is_complex()
        return value.detach().to("cpu", torch.float32, copy=True).numpy().ravel() if is_plain else None
    if isinstance(value, list):
        parts = [part for part in map(numbers_in, value) if part is not None]
        return np.concatenate(parts) if parts and len(parts) == len(value) else None
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "buif"
    return np.array(value, np.float32).ravel() if is_numeric or isinstance(value, int | float) else None


def same_numbers(numbers: np.ndarray, others: np.ndarray | None) -> bool:
    return others is not None and np.array_equal(numbers, others, equal_nan=True)
