"""What a layer of weights costs in each layout, and so which layout it gets.

The counts are of Cortex-M4 instructions, read from what GCC 12 makes of the kernels at -O2. They take no
compiler and no emulator, so they also serve as a quick estimate while a network is pruned.
"""

from enum import StrEnum
from math import ceil
from typing import NamedTuple

import numpy as np

BLOCK = 16  # neighbouring outputs of one input at one tap: the zeros that are skipped together
WINDOW_BLOCK = 8  # outputs that a pass over a window gives
PACKED_BITS = (2, 4, 6, 8)
FLOAT_BITS = 32
MOST_IN_A_COUNT = 16
LONGEST_WINDOW = 1024  # it is copied to RAM
USUAL_DENSITY = 0.2  # of spikes


class Inputs(StrEnum):
    SPIKES = "spikes"
    COUNTS = "counts"  # from 0 to MOST_IN_A_COUNT
    VALUES = "values"
    ANALOG = "analog"  # values with no neuron before them, which may be too dense for a list


class Layout(StrEnum):
    ROWS = "rows"  # each input that is not zero adds its row, a block at a time
    BLOCKS = "blocks"  # the same, without the blocks that are all zero
    SINGLE = "single"  # only the weights that are not zero, each with its column
    WINDOWS = "windows"  # every output reads all of its inputs, two at a time
    DEPTHWISE = "depthwise"


class Cost(NamedTuple):
    """`instructions` are for one input that is not zero, at one tap."""

    layout: Layout
    flash_bytes: int
    instructions: float


# For one block: each event, and each list of events.
_AN_EVENT = {Inputs.SPIKES: 15, Inputs.COUNTS: 26, Inputs.VALUES: 42, Inputs.ANALOG: 42}
_A_LIST = {Inputs.SPIKES: 40, Inputs.COUNTS: 90, Inputs.VALUES: 90, Inputs.ANALOG: 90}
_LONGEST_LIST = 64
_BLOCK_LOOKUP, _SINGLE_ROW, _SINGLE_WEIGHT, _DEPTHWISE_WEIGHT = 7, 10, 8, 7
_WINDOW_VALUE, _WINDOW_WEIGHT = 6, 1.5
_SPARSE_CODE_BYTES = 100


def matrices_of(weight: np.ndarray, groups: int = 1) -> np.ndarray:
    """From torch's [outputs, inputs, *kernel], one [inputs, outputs] matrix for each group and tap."""
    outputs, inputs = len(weight) // groups, weight.shape[1]
    return weight.reshape(groups, outputs, inputs, -1).transpose(0, 3, 2, 1).reshape(-1, inputs, outputs)


def bits_of(weight: np.ndarray) -> int:
    if weight.dtype.kind == "f":
        return FLOAT_BITS
    largest = max(int(weight.max()), -1 - int(weight.min()))
    return next(bits for bits in PACKED_BITS if largest < 1 << bits - 1)


def kept_blocks(matrices: np.ndarray) -> np.ndarray:
    """[matrices, inputs, blocks]: whether a block has any weight."""
    return np.logical_or.reduceat(matrices != 0, np.arange(0, matrices.shape[2], BLOCK), axis=2)


def cheapest(weight: np.ndarray, inputs: Inputs, groups: int = 1, density: float = USUAL_DENSITY) -> Cost:
    """The layout with the least product of flash and instructions. `density` of the inputs are not zero."""
    if groups > 1 and weight.shape[1] == 1:
        item_bytes = 4 if weight.dtype.kind == "f" else 1
        return Cost(Layout.DEPTHWISE, weight.size * item_bytes, _DEPTHWISE_WEIGHT * len(weight) / groups)
    matrices, bits = matrices_of(weight, groups), bits_of(weight)
    count, rows, outputs = matrices.shape
    kept, single = kept_blocks(matrices), int(np.count_nonzero(matrices))
    events = np.clip(rows * density, 1, _LONGEST_LIST)
    whole_rows = (_AN_EVENT[inputs] + _A_LIST[inputs] / events) * outputs / BLOCK
    flash = ceil(weight.size * bits / 8)
    costs = [
        Cost(Layout.ROWS, flash, whole_rows),
        Cost(
            Layout.BLOCKS,
            ceil(flash * kept.mean()) + kept.size * _bytes_to_count(rows) + _SPARSE_CODE_BYTES,
            whole_rows * kept.mean() + _BLOCK_LOOKUP * kept.shape[2],
        ),
        Cost(
            Layout.SINGLE,
            single * (ceil(bits / 8) + _bytes_to_count(outputs - 1))
            + count * rows * _bytes_to_count(single)
            + _SPARSE_CODE_BYTES,
            _SINGLE_ROW + _SINGLE_WEIGHT * single / (count * rows),
        ),
    ]
    if inputs is Inputs.ANALOG and bits != FLOAT_BITS and groups == 1 and count * rows <= LONGEST_WINDOW:
        every_input = _WINDOW_VALUE + _WINDOW_WEIGHT * outputs
        costs.append(Cost(Layout.WINDOWS, flash, every_input / max(density, 1e-6)))
    return min(costs, key=lambda cost: cost.flash_bytes * cost.instructions) if single else costs[0]


def _bytes_to_count(most: int) -> int:
    return np.min_scalar_type(most).itemsize
