"""Convolutions and linear layers on channels-last arrays, in float or integer arithmetic.

The event-driven kernel adds one row of weights for each non-zero input. The dense kernel takes the same
terms in the same order, zeros included, so the choice between the two never changes a result.
"""

from math import ceil, prod

import numpy as np
from numba import njit, prange

from snn_deploy import ir
from snn_deploy.engine.kernels.compiling import kernel
from snn_deploy.engine.kernels.lanes import load, lowest_bit, multiply_add, store

BLOCK = 64  # input channels to one bit mask
TILE = 64  # output channels that stay in registers; BLOCK x TILE weights stay in the first-level cache
STRIP = 16  # output channels of the dense kernel, which takes four positions at once
POSITIONS = 256  # output positions that use a block of weights before the next is fetched
DENSE_ABOVE = 0.7  # the share of non-zero inputs at which both kernels take about as long
CACHE_LINE = 64


class Synapses:
    """The weights of a layer, packed for the kernels. Sums have the dtype of `weight`.

    `weight` is (out, in / groups, *kernel), or (out, in) for a linear layer. `sources`, from
    `Conv.sources`, says where a convolution reads.
    """

    def __init__(
        self,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
        sources: np.ndarray | None = None,
        groups: int = 1,
    ) -> None:
        self._outputs = len(weight)
        self._sources = np.zeros((1, 1), np.int32) if sources is None else sources
        self._weights, self._spans = _packed(weight.reshape(*weight.shape[:2], -1), groups)
        self._bias = np.zeros(len(self._weights) * TILE, weight.dtype)
        self._bias[: self._outputs] = 0 if bias is None else bias
        self._dense_above = DENSE_ABOVE * ceil(min(self._outputs, TILE) / STRIP) * STRIP / TILE

    def __call__(self, x: np.ndarray, dense: bool | None = None) -> np.ndarray:
        """From [frames, input positions, channels] to [frames, output positions, channels].

        For a linear layer there is one position. By default the faster kernel for this input is chosen.
        """
        x = np.ascontiguousarray(x)
        masks = np.empty((len(x), x.shape[1], ceil(x.shape[2] / BLOCK)), np.int64)
        active = _mark_events(x, masks)
        if dense is None:
            dense = active > self._dense_above * x.size
        out = np.empty((len(x), self._sources.shape[1], self._outputs), self._weights.dtype)
        _accumulate(x, masks, self._sources, self._weights, self._spans, self._bias, dense, out)
        return out


def _packed(weight: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Weights as [tile, tap, input channel, TILE], and the range of input channels that each tile reads."""
    outputs, inputs, taps = weight.shape
    size = outputs // groups
    tiles = [range(first, min(first + TILE, outputs)) for first in range(0, outputs, TILE)]
    spans = np.array([(t[0] // size * inputs // BLOCK * BLOCK, (t[-1] // size + 1) * inputs) for t in tiles])
    packed = _aligned_zeros((len(tiles), taps, int(np.diff(spans).max()), TILE), weight.dtype)
    for target, tile, (start, _) in zip(packed, tiles, spans, strict=True):
        for group in range(tile[0] // size, tile[-1] // size + 1):
            low, high = max(tile.start, group * size), min(tile.stop, (group + 1) * size)
            row = group * inputs - start
            target[:, row : row + inputs, low - tile.start : high - tile.start] = weight[low:high].T
    return packed, spans


def _aligned_zeros(shape: ir.Shape, dtype: np.dtype) -> np.ndarray:
    """A load that straddles two cache lines takes twice as long."""
    spare = np.zeros(prod(shape) + CACHE_LINE, dtype)
    return spare[-spare.ctypes.data % CACHE_LINE // dtype.itemsize :][: prod(shape)].reshape(shape)


@kernel
def _mark_events(x: np.ndarray, masks: np.ndarray) -> int:
    """Set one bit for each non-zero input, and count them."""
    active = 0
    for frame in prange(len(x)):
        for position in range(x.shape[1]):
            for block in range(masks.shape[2]):
                mask, found = np.int64(0), np.int64(0)
                for bit in range(min(BLOCK, x.shape[2] - block * BLOCK)):
                    event = np.int64(x[frame, position, np.uint64(block * BLOCK + bit)] != 0)
                    mask |= event << bit
                    found += event
                masks[frame, position, block] = mask
                active += int(found)
    return active


@kernel
def _accumulate(
    x: np.ndarray,
    masks: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    spans: np.ndarray,
    bias: np.ndarray,
    dense: bool,
    out: np.ndarray,
) -> None:
    chunks = (out.shape[0] * out.shape[1] + POSITIONS - 1) // POSITIONS
    for job in prange(len(weights) * chunks):
        tile, chunk = divmod(np.int64(job), chunks)
        _fill(x, masks, sources, weights[tile], spans[tile], bias, dense, out, tile * TILE, chunk * POSITIONS)


@njit
def _fill(
    x: np.ndarray,
    masks: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    span: np.ndarray,
    bias: np.ndarray,
    dense: bool,
    out: np.ndarray,
    channel: int,
    first: int,
) -> None:
    """One tile of output channels from `channel` on, at the output positions from `first` on."""
    frames, positions, channels = out.shape
    count, width = min(POSITIONS, frames * positions - first), min(TILE, channels - channel)
    spare = np.empty((POSITIONS + 2) * TILE, out.dtype)
    sums = spare[-np.int64(spare.ctypes.data) % CACHE_LINE // spare.itemsize :]
    for row in range(POSITIONS + 1):
        store(sums, row * TILE, load(bias, channel, TILE))
    links = np.empty((POSITIONS + 4, 2), np.int64)
    for tap in range(len(sources)):
        linked = _link(sources[tap], x.shape[1], first, count, links)
        for start in range(span[0], span[1], BLOCK):
            rows = weights[tap, start - span[0] : min(start + BLOCK, span[1]) - span[0]]
            if dense:
                _add_all(x, links, linked, start, rows, width, sums)
            else:
                _add_events(x, masks, links, linked, start, rows, sums)
    flat = out.reshape(-1)
    for row in range(count):
        at = (first + row) * channels + channel
        if width == TILE:
            store(flat, at, load(sums, row * TILE, TILE))
        else:
            for lane in range(width):
                flat[np.uint64(at + lane)] = sums[np.uint64(row * TILE + lane)]


@njit
def _link(sources: np.ndarray, inputs: int, first: int, count: int, links: np.ndarray) -> int:
    """List (input position, offset in the sums) for one tap, leaving out the padding."""
    frame, position = divmod(first, len(sources))
    linked = 0
    for row in range(count):
        links[linked, 0], links[linked, 1] = frame * inputs + sources[position], row * TILE
        linked += sources[position] >= 0
        position += 1
        if position == len(sources):
            frame, position = frame + 1, 0
    for filler in range(linked, linked + 3):  # rounds the list up to fours, into a row that is never read
        links[filler, 0], links[filler, 1] = 0, POSITIONS * TILE
    return linked


@njit
def _add_events(
    x: np.ndarray,
    masks: np.ndarray,
    links: np.ndarray,
    linked: int,
    start: int,
    rows: np.ndarray,
    sums: np.ndarray,
) -> None:
    marks, block = masks.reshape(-1), start // BLOCK
    wanted = -1 if len(rows) == BLOCK else (1 << len(rows)) - 1
    for link in range(linked):
        source, target = links[link, 0], links[link, 1]
        mask = marks[np.uint64(source * masks.shape[2] + block)] & wanted
        if mask:
            at, total = source * x.shape[2] + start, load(sums, target, TILE)
            while mask:
                bit = lowest_bit(mask)
                total = multiply_add(x, at + bit, load(rows, bit * TILE, TILE), total)
                mask &= mask - 1
            store(sums, target, total)


@njit
def _add_all(
    x: np.ndarray, links: np.ndarray, linked: int, start: int, rows: np.ndarray, width: int, sums: np.ndarray
) -> None:
    channels = x.shape[2]
    for link in range(0, linked, 4):
        a, b = links[link, 0] * channels + start, links[link + 1, 0] * channels + start
        c, d = links[link + 2, 0] * channels + start, links[link + 3, 0] * channels + start
        for lane in range(0, width, STRIP):
            to_a, to_b = links[link, 1] + lane, links[link + 1, 1] + lane
            to_c, to_d = links[link + 2, 1] + lane, links[link + 3, 1] + lane
            sum_a, sum_b = load(sums, to_a, STRIP), load(sums, to_b, STRIP)
            sum_c, sum_d = load(sums, to_c, STRIP), load(sums, to_d, STRIP)
            for row in range(len(rows)):
                strip = load(rows, row * TILE + lane, STRIP)
                sum_a, sum_b = multiply_add(x, a + row, strip, sum_a), multiply_add(x, b + row, strip, sum_b)
                sum_c, sum_d = multiply_add(x, c + row, strip, sum_c), multiply_add(x, d + row, strip, sum_d)
            store(sums, to_a, sum_a)
            store(sums, to_b, sum_b)
            store(sums, to_c, sum_c)
            store(sums, to_d, sum_d)
