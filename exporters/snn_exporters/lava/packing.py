"""Two ways to deal one layer out to cores. A core holds neurons of one layer, and the synapses into them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from snn_exporters.lava.chip import Chip


@dataclass(frozen=True)
class KernelLoad:
    weights_per_channel: int
    groups: int


@dataclass(frozen=True)
class MatrixLoad:
    """`precision` is the bits that its weights really use."""

    sources: int
    synapses: int
    precision: int
    delayed: bool
    may_be_dense: bool = True


@dataclass(frozen=True)
class LayerLoad:
    """`shape` is Lava's, with the channels last."""

    shape: Sequence[int]
    kernels: Sequence[KernelLoad]
    matrices: Sequence[MatrixLoad]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[-1]


class Packed(NamedTuple):
    synapse_bits: float  # of the layer as a whole
    cores: int | None  # None if one neuron overfills a core


def pack_tightly(load: LayerLoad, chip: Chip) -> Packed:
    """A channel after a channel, until a core is full. No compiler does better."""
    kernel_bits = sum(each.weights_per_channel for each in load.kernels) * chip.weight_bits
    own_bits = 0
    for matrix in load.matrices:
        bits = matrix.synapses * (chip.weight_bits + chip.index_bits)
        if matrix.may_be_dense:
            bits = min(bits, matrix.sources * load.size * chip.weight_bits)
        own_bits += bits + (matrix.synapses * chip.delay_bits if matrix.delayed else 0)
    held = np.arange(1, min(load.size, chip.neurons_per_core) + 1)
    used = held * (8 * chip.bytes_per_neuron + own_bits / load.size)
    used += np.ceil(held / (load.size // load.channels)) * kernel_bits
    most = np.count_nonzero(used <= 8 * chip.bytes_per_core)
    return Packed(own_bits + kernel_bits * load.channels, ceil(load.size / most) if most else None)


def pack_in_tiles(load: LayerLoad, chip: Chip) -> Packed:
    """As Intel's compiler logged it: tiles of a map, split further while synapses overfill a core."""
    room = 8 * chip.bytes_per_core

    def kernel_bits(channels: int) -> float:
        return sum(_kernel_bits(kernel, channels, load.channels, chip) for kernel in load.kernels)

    def matrix_bits(neurons: int) -> float:
        return sum(_matrix_bits(matrix, neurons, load.size, chip) for matrix in load.matrices)

    def core_bits(neurons: int) -> float:
        return (
            kernel_bits(min(neurons, channels)) + matrix_bits(neurons) + 8 * chip.bytes_per_neuron * neurons
        )

    whole = kernel_bits(load.channels) + matrix_bits(load.size)
    groups = _parts(load.channels, lambda held: max(kernel_bits(held) / room, held / chip.neurons_per_core))
    if groups is None:
        return Packed(whole, None)
    channels, plane = ceil(load.channels / groups), load.shape[:-1]
    tile = _tile(plane, chip.neurons_per_core // channels)
    tiles = prod(ceil(length / side) for length, side in zip(plane, tile, strict=True))
    parts = _parts(prod(map(min, plane, tile)) * channels, lambda held: core_bits(held) / room)
    return Packed(whole, parts and groups * tiles * parts)


def _parts(count: int, fullness: Callable[[int], float]) -> int | None:
    """The compiler divides a core by the factor that it is overfull, rounded up, and tries again."""
    parts = 1
    while (factor := fullness(ceil(count / parts))) > 1:
        if parts == count:
            return None
        parts = min(parts * ceil(factor), count)
    return parts


def _tile(plane: Sequence[int], most: int) -> list[int]:
    """The width is the largest power of two that fits. The height is cut only if one column does not."""
    tile = list(plane)
    for axis, length in enumerate(plane):
        tile[axis] = 1 << (length - 1).bit_length()
        while tile[axis] > 1 and prod(tile) > most:
            tile[axis] //= 2
        if prod(tile) <= most:
            break
    return tile


def _rows(rows: float, bits: float, chip: Chip) -> float:
    """Each source has a row of its own, in whole words."""
    return rows * ceil((chip.row_bits + bits) / chip.word_bits) * chip.word_bits


def _kernel_bits(kernel: KernelLoad, held: int, channels: int, chip: Chip) -> float:
    per_group = channels // kernel.groups
    rows = kernel.weights_per_channel * ceil(held / per_group)
    return _rows(rows, min(held, per_group) * chip.weight_bits, chip)


def _matrix_bits(matrix: MatrixLoad, held: int, size: int, chip: Chip) -> float:
    if not matrix.synapses:
        return 0
    bits = min(matrix.precision, chip.weight_bits) + chip.index_bits
    bits += chip.delay_bits if matrix.delayed else 0
    if matrix.may_be_dense and matrix.synapses >= chip.sparse_below * matrix.sources * size:
        return _rows(matrix.sources, held * bits, chip)  # the log charges a dense layer for its zeros too
    synapses = matrix.synapses * held / size
    rows = min(synapses, matrix.sources)
    return _rows(rows, synapses / rows * bits, chip)
