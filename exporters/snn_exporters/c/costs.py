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
MOST_PADDING = 1024  # bytes that a layer may spend to fill its rows up to whole words
USUAL_DENSITY = 0.2  # of spikes


class InputKind(StrEnum):
    SPIKES = "spikes"
    COUNTS = "counts"  # from 0 to MOST_IN_A_COUNT
    VALUES = "values"
    ANALOG = "analog"  # values with no neuron before them, which may be too dense for a list


class WeightLayout(StrEnum):
    ROWS = "rows"  # each input that is not zero adds its row of packed words, a block at a time
    BLOCKS = "blocks"  # the same, without the blocks that are all zero
    PLAIN = "plain"  # rows of bytes or floats, with no padding
    FEW = "few"  # rows of bytes, for lists too short to repay loading the sums
    SINGLE = "single"  # only the weights that are not zero, each with its column
    WINDOWS = "windows"  # every output reads all of its inputs, two at a time
    DEPTHWISE = "depthwise"


class LayoutCost(NamedTuple):
    """`instructions` are for one input that is not zero, at one tap."""

    layout: WeightLayout
    flash_bytes: int
    instructions: float


class _Loop(NamedTuple):
    """The instructions of a kernel on one block."""

    an_event: float
    a_list: float

    def of_rows(self, outputs: int, events: float) -> float:
        return (self.an_event + self.a_list / events) * outputs / BLOCK


_SIGNED_BYTES, _PLAIN, _FEW = _Loop(14, 20), _Loop(40, 40), _Loop(64, 20)
_PACKED = {InputKind.SPIKES: _Loop(22, 45), InputKind.COUNTS: _Loop(28, 100)}
_VALUES = _Loop(42, 130)
_LONGEST_LIST = 64
_BLOCK_LOOKUP = _Loop(7, 50)  # each block makes a list of its own
_SINGLE_ROW, _SINGLE_WEIGHT, _DEPTHWISE_WEIGHT = 13, 7, 7
_WINDOW_VALUE, _WINDOW_WEIGHT = 6, 1.65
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


def cheapest(
    weight: np.ndarray, inputs: InputKind, groups: int = 1, density: float = USUAL_DENSITY
) -> LayoutCost:
    """The layout with the least product of flash and instructions. `density` of the inputs are not zero.

    `weight` is in torch's order, and holds either floats or the integers themselves.
    """
    item_bytes = 4 if weight.dtype.kind == "f" else 1
    if groups > 1 and weight.shape[1] == 1:
        return LayoutCost(
            WeightLayout.DEPTHWISE, weight.size * item_bytes, _DEPTHWISE_WEIGHT * len(weight) / groups
        )
    matrices, bits = matrices_of(weight, groups), bits_of(weight)
    count, rows, outputs = matrices.shape
    events = float(np.clip(rows * density, 1, _LONGEST_LIST))
    whole = _whole_rows(matrices, bits, inputs, events)
    costs = [whole]
    if weight.any():
        costs += _without_zeros(matrices, whole, item_bytes, events)
    if bits == 8:
        costs.append(LayoutCost(WeightLayout.FEW, weight.size, _FEW.of_rows(outputs, events)))
    if inputs is InputKind.ANALOG and bits != FLOAT_BITS and groups == 1 and count * rows <= LONGEST_WINDOW:
        every_input = _WINDOW_VALUE + _WINDOW_WEIGHT * outputs
        costs.append(
            LayoutCost(WeightLayout.WINDOWS, ceil(weight.size * bits / 8), every_input / max(density, 1e-6))
        )
    return min(costs, key=lambda cost: cost.flash_bytes * cost.instructions)


def _whole_rows(matrices: np.ndarray, bits: int, inputs: InputKind, events: float) -> LayoutCost:
    count, rows, outputs = matrices.shape
    if bits == FLOAT_BITS:
        return LayoutCost(WeightLayout.PLAIN, 4 * matrices.size, _PLAIN.of_rows(outputs, events))
    blocks, rest = divmod(outputs, BLOCK)
    flash = count * rows * 4 * (blocks * BLOCK * bits // 32 + ceil(ceil(rest / 2) * bits / 16))
    if flash > matrices.size + MOST_PADDING and not blocks:
        return LayoutCost(WeightLayout.PLAIN, matrices.size, _PLAIN.of_rows(outputs, events))
    loop = _SIGNED_BYTES if (inputs, bits) == (InputKind.SPIKES, 8) else _PACKED.get(inputs, _VALUES)
    return LayoutCost(WeightLayout.ROWS, flash, loop.of_rows(outputs, events))


def _without_zeros(
    matrices: np.ndarray, whole: LayoutCost, item_bytes: int, events: float
) -> list[LayoutCost]:
    count, rows, outputs = matrices.shape
    kept, single = kept_blocks(matrices), int(np.count_nonzero(matrices))
    slots = kept.size * _bytes_to_count(rows)
    entries = single * (item_bytes + _bytes_to_count(outputs - 1)) + count * rows * _bytes_to_count(single)
    return [
        LayoutCost(
            WeightLayout.BLOCKS,
            ceil(whole.flash_bytes * kept.mean()) + slots + _SPARSE_CODE_BYTES,
            whole.instructions * kept.mean() + _BLOCK_LOOKUP.of_rows(BLOCK * kept.shape[2], events),
        ),
        LayoutCost(
            WeightLayout.SINGLE,
            entries + _SPARSE_CODE_BYTES,
            _SINGLE_ROW + _SINGLE_WEIGHT * single / (count * rows),
        ),
    ]


def _bytes_to_count(most: int) -> int:
    return np.min_scalar_type(most).itemsize
