"""Memory for the layers' outputs, used again from batch to batch."""

import weakref
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.engine.kernels.layout import aligned

SMALLEST = 2**20  # bytes; below this the C library keeps freed memory itself


class BufferPool:
    """A large new array comes from the operating system, which zeroes each page as it is first written.

    That costs about as much as the neurons do. Here an array's memory returns to the pool once the array and
    all views of it are gone.
    """

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def array(self, shape: ir.Shape, dtype: np.dtype) -> np.ndarray:
        """Like `aligned`."""
        size = prod(shape) * dtype.itemsize
        if size < SMALLEST:
            return aligned(shape, dtype)
        buffer = self._take(size)
        # Through a memoryview, so that views refer to this array and not straight to the buffer.
        array = np.frombuffer(buffer.data, dtype, prod(shape))
        weakref.finalize(array, self._free.append, buffer)
        return array.reshape(shape)

    def _take(self, size: int) -> np.ndarray:
        for index, buffer in enumerate(self._free):
            if size <= len(buffer) <= 2 * size:
                return self._free.pop(index)
        return aligned((size,), np.dtype(np.uint8))
