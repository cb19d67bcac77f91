"""Tensors that lie in a parameter's memory, as `nn.Parameter(encoder.weight.t())` does.

A copy of the model has them apart, but weights that are loaded into the user's class change both.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from snn_deploy.watch.compiled import unwrapped
from snn_deploy.watch.sites import modules_of


class _Attribute(NamedTuple):
    path: str
    name: str


class _Alias(NamedTuple):
    place: _Attribute
    owner: _Attribute
    layout: tuple[torch.Size, tuple[int, ...], int]  # shape, strides, and offset from the owner's


class Aliases:
    """Those of the user's `model`, to be made again in a copy of it."""

    def __init__(self, model: nn.Module) -> None:
        self._all: list[_Alias] = []
        model = unwrapped(model)
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        owners: dict[int, list[tuple[_Attribute, Tensor]]] = {}
        held = sorted(_tensors(model), key=lambda each: (not _is_owner(each[1]), -each[1].numel()))
        for place, tensor in held:
            in_its_storage = owners.setdefault(tensor.untyped_storage().data_ptr(), [])
            found = next((each for each in in_its_storage if _lies_in(tensor, each[1])), None)
            if found and found[1] is not tensor:
                offset = int(tensor.storage_offset() - found[1].storage_offset())
                self._all.append(_Alias(place, found[0], (tensor.shape, tensor.stride(), offset)))
            elif _is_owner(tensor):
                in_its_storage.append((place, tensor))

    def tie(self, copy: nn.Module) -> None:
        for module, name, view in self._views(copy):
            getattr(module, name).data = view.detach()

    @contextmanager
    def with_gradients(self, copy: nn.Module) -> Iterator[None]:
        """For a copy that runs once. Each alias becomes a view, whose gradient goes to its owner."""
        for module, name, view in self._views(copy):
            delattr(module, name)
            setattr(module, name, view)
        yield

    def _views(self, copy: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
        modules = modules_of(copy) if self._all else {}
        for place, owner, (shape, strides, offset) in self._all:
            whole = getattr(modules[owner.path], owner.name)
            view = whole.as_strided(shape, strides, whole.storage_offset() + offset)
            yield modules[place.path], place.name, view


def _tensors(model: nn.Module) -> Iterator[tuple[_Attribute, Tensor]]:
    for path, module in modules_of(model).items():
        for table in (module._parameters, module._buffers, vars(module)):
            for name, value in table.items():
                is_plain = type(value) in (Tensor, nn.Parameter)
                if value is not None and is_plain and value.layout is torch.strided and value.numel():
                    yield _Attribute(path, name), value


def _span(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _is_owner(tensor: Tensor) -> bool:
    """A parameter with no gaps, whose copy therefore has the same strides."""
    return isinstance(tensor, nn.Parameter) and _span(tensor) == tensor.numel()


def _lies_in(tensor: Tensor, owner: Tensor) -> bool:
    offset = tensor.storage_offset() - owner.storage_offset()
    return tensor.dtype is owner.dtype and bool(0 <= offset <= owner.numel() - _span(tensor))
