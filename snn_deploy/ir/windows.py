"""Where a convolution or a pooling reads."""

from math import prod

import numpy as np

Shape = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]  # (before, after) on each spatial axis


def windowed_shape(size: Shape, kernel: Shape, stride: Shape, padding: Padding, dilation: Shape) -> Shape:
    """The spatial shape that a convolution or pooling gives."""
    axes = zip(size, kernel, stride, padding, dilation, strict=True)
    return tuple((n + sum(pad) - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes)


def window_sources(
    size: Shape, outputs: Shape, kernel: Shape, stride: Shape, before: Shape, dilation: Shape
) -> np.ndarray:
    """[taps, output positions]: the position that each tap reads in a plane of `size`, or -1 for padding."""
    taps = np.indices(kernel).reshape(len(size), -1, 1)
    corners = np.indices(outputs).reshape(len(size), 1, -1)
    sources = np.zeros((prod(kernel), prod(outputs)), np.int32)
    inside = np.ones(sources.shape, bool)
    for axis, length in enumerate(size):
        read = taps[axis] * dilation[axis] + corners[axis] * stride[axis] - before[axis]
        inside &= (read >= 0) & (read < length)
        sources = sources * length + read.astype(np.int32)
    return np.where(inside, sources, np.int32(-1))
