"""The labels of every tensor's elements. They are kept by storage, so views and in-place writes just work."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import (
    Attributes,
    Move,
    OpKind,
    TracedProgram,
    TracedTensor,
    latest_move,
)
from snn_deploy.frontends.pytorch.tracing.sites import OpSite
from snn_deploy.watch.storage import storage_size, storage_view, whole_storage

_NOWHERE = OpSite("", "constant", (), "")


@dataclass
class _StorageLabels:
    labels: int | np.ndarray  # the first of consecutive labels, or each one
    holds_data: bool
    last_move: Move | None


def constant(value: Tensor | np.ndarray | float) -> TracedTensor:
    """If all elements are equal, only one is kept."""
    if isinstance(value, int | float):
        return TracedTensor((), value=np.array(value, float))
    array = (
        value.detach().to(torch.float64).numpy().copy()
        if isinstance(value, Tensor)
        else np.asarray(value, float)
    )
    shape = array.shape
    if array.size and (array == array.flat[0]).all():
        array = np.asarray(array.flat[0])
    return TracedTensor(shape, value=array)


class LabelStore:
    def __init__(self, program: TracedProgram) -> None:
        self._program = program
        self._stored: WeakKeyDictionary[torch.UntypedStorage, _StorageLabels] = WeakKeyDictionary()

    def labelled(self, value: object) -> bool:
        return self._find(value) is not None

    def holds_data(self, value: object) -> bool:
        stored = self._find(value)
        return stored is not None and stored.holds_data

    def read(self, tensor: Tensor | float) -> TracedTensor:
        stored = self._find(tensor)
        if stored is None or not isinstance(tensor, Tensor):
            return constant(tensor)
        offset = int(tensor.storage_offset())
        if isinstance(stored.labels, np.ndarray):
            labels = Positions.of(_view(stored.labels[offset:], tensor))
        elif tensor.is_contiguous():
            labels = Positions(stored.labels + offset, tensor.numel())
        else:
            steps = (
                np.arange(size) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            labels = Positions.of(np.asarray(sum(np.ix_(*steps), stored.labels + offset)))
        value = None if stored.holds_data else constant(tensor).value
        return TracedTensor(tuple(tensor.shape), labels, value, stored.last_move)

    def labels_of(self, operand: TracedTensor) -> np.ndarray:
        """One label an element, in the operand's shape. A constant is given labels."""
        if operand.labels is not None:
            return operand.labels.array().reshape(operand.shape)
        assert operand.value is not None
        if not operand.value.any():
            return np.zeros(operand.shape, np.int64)
        op = self._program.add(
            OpKind.CONSTANT, operand.value.shape, (), _NOWHERE, operand.value, Attributes()
        )
        labels = np.arange(op.first_label, op.first_label + op.size).reshape(op.shape)
        return np.array(np.broadcast_to(np.where(operand.value != 0, labels, 0), operand.shape))

    def write(self, tensor: Tensor, operand: TracedTensor) -> None:
        """`tensor` now holds `operand`."""
        storage, size = tensor.untyped_storage(), storage_size(tensor)
        whole = tensor.is_contiguous() and tensor.numel() == size
        if whole and operand.labels is None:
            self._stored.pop(storage, None)
        elif whole and operand.labels is not None:
            labels = (
                operand.labels.start if operand.labels.scattered is None else operand.labels.scattered.copy()
            )
            self._stored[storage] = _StorageLabels(labels, operand.holds_data, operand.last_move)
        else:
            stored = self._stored.get(storage) or self._blank(tensor, size)
            if isinstance(stored.labels, int):
                stored.labels = np.arange(stored.labels, stored.labels + size)
            _view(stored.labels[int(tensor.storage_offset()) :], tensor)[...] = self.labels_of(operand)
            stored.holds_data |= operand.holds_data
            stored.last_move = latest_move([stored.last_move, operand.last_move])
            self._stored[storage] = stored

    def _blank(self, tensor: Tensor, size: int) -> _StorageLabels:
        """Labels for a storage that had none: zero under `tensor`, and constants for the rest."""
        if tensor.numel() == size:
            return _StorageLabels(np.zeros(size, np.int64), False, None)
        rest = whole_storage(tensor).clone()
        rest.as_strided(*storage_view(tensor)).zero_()
        return _StorageLabels(self.labels_of(constant(rest)), False, None)

    def _find(self, value: object) -> _StorageLabels | None:
        if isinstance(value, Tensor) and value.layout is torch.strided and value.numel():
            return self._stored.get(value.untyped_storage())
        return None


def _view(labels: np.ndarray, tensor: Tensor) -> np.ndarray:
    return as_strided(
        labels, tuple(tensor.shape), tuple(stride * labels.itemsize for stride in tensor.stride())
    )
