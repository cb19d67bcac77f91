"""Where a tensor lies in its storage.

Both watchers keep what they know of the data by storage, so that views and in-place writes need no rule.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class StorageView(NamedTuple):
    """The arguments of `as_strided`."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


def has_storage(x: Tensor) -> bool:
    """Sparse and nested tensors have no single one."""
    return x.layout is torch.strided and not x.is_nested


def storage_view(x: Tensor) -> StorageView:
    return StorageView(x.shape, x.stride(), int(x.storage_offset()))


def storage_size(x: Tensor) -> int:
    """In elements."""
    return x.untyped_storage().nbytes() // x.element_size()


def is_slice(x: Tensor) -> bool:
    return x.numel() < storage_size(x)


def whole_storage(x: Tensor) -> Tensor:
    """A flat view of all the storage that `x` lies in."""
    return x.as_strided((storage_size(x),), (1,), 0)
