"""A sparse integer matrix, stored as short diagonals so that one vector operation serves several rows.

Shortcuts, pools and unrolled convolutions are made of whole diagonals, and so waste no lanes.
"""

from math import ceil

import numpy as np
from scipy.sparse import csr_array

from snn_deploy.engine.kernels import INT32, LANES, Array, Call, Code, Value, Variable


class SparseMatrix:
    """Rows come in blocks of `LANES`. A diagonal reads neighbouring inputs, one for each row of a block."""

    def __init__(self, matrix: csr_array) -> None:
        self._rows, entries = matrix.shape[0], matrix.tocoo()
        blocks, lanes = np.divmod(entries.row.astype(np.int64), LANES)
        width = matrix.shape[1] + LANES  # a diagonal may begin before the first column
        diagonals, places = np.unique(blocks * width + entries.col + LANES - lanes, return_inverse=True)
        self._starts = np.searchsorted(diagonals // width, np.arange(ceil(self._rows / LANES) + 1))
        self._columns = diagonals % width
        self._weights = np.zeros((len(diagonals), LANES), matrix.dtype)
        self._weights[places, lanes] = entries.data

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """From [frames, 1, columns] to int32 [frames, rows]."""
        frames, blocks = len(x), len(self._starts) - 1
        padded = np.pad(x.ravel(), LANES)
        sums = np.empty((frames, blocks * LANES), np.int32)
        arguments = padded, x.shape[2], self._starts, self._columns, self._weights, blocks, sums
        Call(_multiply, (), frames, *arguments, work=frames * self._weights.size).run()
        return sums[:, : self._rows]


def _multiply(
    code: Code,
    frame: Value,
    x: Array,
    size: Value,
    starts: Array,
    columns: Array,
    weights: Array,
    blocks: Value,
    sums: Array,
) -> None:
    with code.loop(0, blocks) as block:
        total = Variable(code.number(0, INT32).spread(LANES))
        with code.loop(starts[block], starts[block + 1]) as diagonal:
            inputs = x.load(frame * size + columns[diagonal], LANES).to(INT32, x.signed)
            total.value += inputs * weights.load(diagonal * LANES, LANES).to(INT32)
        sums[(frame * blocks + block) * LANES] = total.value
