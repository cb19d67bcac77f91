"""Run a model whose code is written for certain batch sizes on another.

- One that takes only one size is given another number while it runs. That is a guess, so a graph is then
  checked against the model as it is, on batches of its own size.
- A bare `x.squeeze()` would drop the batch axis of a single sample, and is kept from it.
"""

import re
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snn_deploy.watch.sites import modules_of

LARGEST = 4096

Axes = tuple[int, ...]

_NAME = re.compile(r"(\w*_)?(batch_?size|batch|bs|b)(_\w+)?", re.IGNORECASE)
_FACTORIES = {torch.zeros, torch.ones, torch.empty, torch.full, torch.rand, torch.randn}
_METHODS = {
    *(Tensor.view, Tensor.reshape, torch.reshape, Tensor.expand, Tensor.repeat),
    *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty),
}


@dataclass(frozen=True)
class FixedBatch:
    """`named` if an attribute or a global holds the size; otherwise it is changed where shapes are given."""

    size: int
    named: bool = False

    @contextmanager
    def resized(self, model: nn.Module, samples: int, steps: int) -> Iterator[None]:
        if not self.named:
            with ShapeRewriter({self.size * steps: samples * steps, self.size: samples}):
                yield
            return
        places = [(holder, key) for holder, key in _named_sizes(model) if holder[key] == self.size]
        try:
            for holder, key in places:
                holder[key] = samples
            yield
        finally:
            for holder, key in places:
                holder[key] = self.size


def named_batches(model: nn.Module) -> list[FixedBatch]:
    sizes = dict.fromkeys(holder[key] for holder, key in _named_sizes(model))
    return [FixedBatch(size, named=True) for size in sizes if 1 < size <= LARGEST]


class ShapeRewriter(TorchFunctionMode):
    """Notes the first two lengths of each shape that the model spells out, and changes one by `changes`."""

    def __init__(self, changes: dict[int, int]) -> None:
        super().__init__()
        self.seen: dict[tuple[int, ...], None] = {}
        self._changes = changes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_method = func in _METHODS
        start = 1 if is_method else 0  # of the shape: x.view(32, -1), but torch.zeros(32, 10)
        if (is_method or func in _FACTORIES) and len(args) > start:
            packed = isinstance(args[start], list | tuple)
            shape = list(args[start] if packed else args[start:])
            leading = [length for length in shape[:2] if isinstance(length, int)]
            if len(shape) > 1 or is_method:
                self.seen[tuple(leading)] = None
                if (axis := next((i for i, n in enumerate(leading) if n in self._changes), None)) is not None:
                    shape[axis] = self._changes[shape[axis]]
                    args = (*args[:start], shape, *(args[start + 1 :] if packed else ()))
        return func(*args, **(kwargs or {}))


def _named_sizes(model: nn.Module) -> Iterator[tuple[MutableMapping[str, Any], str]]:
    modules = modules_of(model).values()
    files = {id(g): g for module in modules if (g := getattr(module.forward, "__globals__", None))}
    scopes = [*map(vars, modules), *(g for g in files.values() if not g["__name__"].startswith("torch."))]
    # Such as `args` or `config`.
    inner = (
        value if isinstance(value, dict) else getattr(value, "__dict__", None)
        for scope in scopes
        for value in scope.values()
        if not callable(value)
    )
    for holder in [*scopes, *(each for each in inner if isinstance(each, dict))]:
        for key, value in holder.items():
            if type(value) is int and isinstance(key, str) and _NAME.fullmatch(key):
                yield holder, key


class SqueezeGuard(TorchFunctionMode):
    """Notes the axes that each bare `squeeze()` drops. Given those of a larger batch, it drops no others."""

    def __init__(self, of_larger_batch: Sequence[Axes] = ()) -> None:
        super().__init__()
        self.dropped: list[Axes] = []
        self._wanted = iter(of_larger_batch)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.squeeze, torch.squeeze, Tensor.squeeze_) and len(args) == 1 and not kwargs:
            axes = tuple(axis for axis, length in enumerate(args[0].shape) if length == 1)
            wanted = next(self._wanted, axes)
            if set(wanted) < set(axes):
                axes, args = wanted, (args[0], wanted)
            self.dropped.append(axes)
        return func(*args, **(kwargs or {}))
