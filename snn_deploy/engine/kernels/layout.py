"""The order of elements in the kernels' arrays: convolutions need channels last."""

from collections.abc import Callable
from math import prod

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.kernels.code import CACHE_LINE

FLOAT32 = np.dtype(np.float32)
SPIKE_DTYPE = np.dtype(np.int8)  # holds only 0 and 1, in a quarter of the memory


def channels_last(x: Tensor) -> Tensor:
    """[steps, batch, channels, ...] as [steps, batch, elements], in the order that the kernels keep."""
    return x.movedim(2, -1).contiguous().flatten(2)


def is_channels_last(x: Tensor) -> bool:
    """Whether that order is the nearer one to how it lies in memory."""
    return x.ndim > 3 and x.stride(2) == 1


def as_row(values: np.ndarray, shape: ir.Shape, channels_last: bool) -> np.ndarray:
    """A per-element parameter of a node of that `shape`, as [elements]."""
    return np.moveaxis(np.broadcast_to(values, shape), 0, -1 if channels_last else 0).flatten()


def as_frames(x: Tensor, channels_last: bool) -> np.ndarray:
    """As [steps, batch, elements], copied only if need be. What is the same at every step keeps only one."""
    x = x[:1] if x.stride(0) == 0 else x
    return (x.movedim(2, -1) if channels_last else x).numpy().reshape(*x.shape[:2], -1)


def as_tensor(frames: np.ndarray, shape: ir.Shape, channels_last: bool) -> Tensor:
    if channels_last:
        return torch.from_numpy(frames.reshape(*frames.shape[:2], *shape[1:], shape[0])).movedim(-1, 2)
    return torch.from_numpy(frames.reshape(*frames.shape[:2], *shape))


def in_stored_order(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For a function that treats steps and samples alike. It saves a copy of sample-first data."""
    return function(x.transpose(0, 1)).transpose(0, 1) if 0 < x.stride(0) < x.stride(1) else function(x)


def aligned(shape: ir.Shape, dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`. A vector that straddles two cache lines takes twice as long to load or store."""
    spare = np.empty(prod(shape) + CACHE_LINE, dtype)
    return spare[-spare.ctypes.data % CACHE_LINE // dtype.itemsize :][: prod(shape)].reshape(shape)
