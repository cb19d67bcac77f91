"""Convert between PyTorch's order of elements and the kernels', which has channels last."""

from math import prod

import numpy as np

from snn_deploy import ir


def positions_and_channels(shape: ir.Shape) -> tuple[int, int]:
    """Anything but a map (C, H, W) is one position."""
    channels = shape[0] if len(shape) == 3 else prod(shape)
    return prod(shape) // channels, channels


def channels_last(values: np.ndarray, shape: ir.Shape) -> np.ndarray:
    """From [..., elements] in PyTorch's order to [..., positions, channels]."""
    positions, channels = positions_and_channels(shape)
    return np.ascontiguousarray(values.reshape(*values.shape[:-1], channels, positions).swapaxes(-1, -2))


def channels_first(values: np.ndarray) -> np.ndarray:
    return values.swapaxes(-1, -2).reshape(*values.shape[:-2], -1)


def element_order(shape: ir.Shape) -> np.ndarray:
    """For each element in the kernels' order, its number in PyTorch's."""
    return channels_last(np.arange(prod(shape)), shape).ravel()
