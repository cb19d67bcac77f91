"""Convolutions and linear layers on channels-last arrays, in float or integer arithmetic.

The event-driven kernel adds one row of weights for each non-zero input. The dense kernel takes the same
terms in the same order, zeros included, so the choice between the two never changes a result.
"""

from enum import Enum, auto
from math import ceil
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from snn_deploy.engine.kernels import native
from snn_deploy.engine.kernels.code import INDEX, LANES, Array, Code, Value, Variable
from snn_deploy.engine.kernels.layout import aligned

BLOCK = 64  # input channels to one bit mask; their weights for one tile stay in the first-level cache
POSITIONS = 256  # the most output positions that use a block of weights before the next is fetched
TOGETHER = 4  # positions that are summed side by side, at most
ROOM = POSITIONS + 2 * TOGETHER  # for a list of positions and its fillers
MARKED = 2**14  # inputs in one job of marking
TILES = (16, 32, 64, 128)  # output channels whose sums stay in registers
DENSE_ABOVE = 0.4  # the share of non-zero inputs at which both kernels take about as long

Memory = TypeVar("Memory", np.ndarray, Array)
Size = TypeVar("Size", int, Value)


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
        self._sources = np.zeros((1, 1), np.int64) if sources is None else sources.astype(np.int64, "C")
        self._tile = next(tile for tile in TILES if tile >= min(self._outputs // groups, _widest_tile()))
        self._weights, self._spans = _packed(weight.reshape(*weight.shape[:2], -1), groups, self._tile)
        self._bias = np.zeros(len(self._weights) * self._tile, weight.dtype)
        self._bias[: self._outputs] = 0 if bias is None else bias

    def __call__(self, x: np.ndarray, dense: bool | None = None, out: np.ndarray | None = None) -> np.ndarray:
        """From [frames, input positions, channels] to [frames, output positions, channels].

        For a linear layer there is one position. By default the faster kernel for this input is chosen.
        `out`, if given, must be contiguous.
        """
        x, (tiles, taps, rows, tile) = np.ascontiguousarray(x), self._weights.shape
        frames, inputs, channels = x.shape
        masks, active, binary = _marked(x)
        if dense is None:
            dense = frames * inputs >= TOGETHER and active > DENSE_ABOVE * x.size
        if out is None:
            out = aligned((frames, self._sources.shape[1], self._outputs), self._weights.dtype)
        positions = frames * out.shape[1]
        chunks = max(ceil(positions / POSITIONS), min(ceil(torch.get_num_threads() / tiles), positions))
        layer = _Layer(x, masks, self._sources, self._weights, self._spans, self._bias, out)
        sizes = _Sizes(inputs, channels, taps, rows, out.shape[1], self._outputs, positions, chunks)
        work = out.size * taps * rows // BLOCK
        method = _Method.DENSE if dense else _Method.SPIKES if binary else _Method.EVENTS
        native.Call(_accumulate, (tile, method), tiles * chunks, *layer, *sizes, work=work).run()
        return out


class _Method(Enum):
    DENSE = auto()
    EVENTS = auto()
    SPIKES = auto()  # events that are all 1, so that the masks say everything


class _Layer(NamedTuple, Generic[Memory]):
    x: Memory
    masks: Memory
    sources: Memory
    weights: Memory
    spans: Memory
    bias: Memory
    out: Memory


class _Sizes(NamedTuple, Generic[Size]):
    inputs: Size  # positions in a frame
    channels: Size
    taps: Size
    rows: Size  # of packed weights, for one tile and tap
    outputs: Size  # positions in a frame
    features: Size
    positions: Size  # of the output, in all frames
    chunks: Size  # of those


def _widest_tile() -> int:
    """Sums that fill eight registers, which hides the latency of an addition."""
    return 128 if native.has_wide_registers() else 64


def _packed(weight: np.ndarray, groups: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Weights as [tile, tap, input channel, `width`], and the input channels that each tile reads."""
    outputs, inputs, taps = weight.shape
    size = outputs // groups
    tiles = [range(first, min(first + width, outputs)) for first in range(0, outputs, width)]
    spans = np.array([(t[0] // size * inputs, (t[-1] // size + 1) * inputs) for t in tiles], np.int64)
    packed = aligned((len(tiles), taps, int(np.diff(spans).max()), width), weight.dtype)
    packed[:] = 0
    for target, tile, (start, _) in zip(packed, tiles, spans, strict=True):
        for group in range(tile[0] // size, tile[-1] // size + 1):
            low, high = max(tile.start, group * size), min(tile.stop, (group + 1) * size)
            row = group * inputs - start
            target[:, row : row + inputs, low - tile.start : high - tile.start] = weight[low:high].T
    return packed, spans


def _marked(x: np.ndarray) -> tuple[np.ndarray, int, bool]:
    """Words for each position with a bit for each non-zero input, their number, and whether all are 1."""
    positions, channels = len(x) * x.shape[1], x.shape[2]
    masks, jobs = np.empty((positions, ceil(channels / BLOCK)), np.int64), ceil(x.size / MARKED)
    found = np.empty((jobs, 2), np.int64)
    native.Call(_mark, (), jobs, x, masks, found, positions, channels, jobs, work=x.size).run()
    active, ones = found.sum(0).tolist()
    return masks, active, active == ones


def _mark(
    code: Code,
    job: Value,
    x: Array,
    masks: Array,
    found: Array,
    positions: Value,
    channels: Value,
    jobs: Value,
) -> None:
    active, ones, words = Variable(code.number(0)), Variable(code.number(0)), (channels + BLOCK - 1) // BLOCK
    with (
        code.loop(job * positions // jobs, (job + 1) * positions // jobs) as position,
        code.loop(0, words) as word,
    ):
        block, mask = x + position * channels + word * BLOCK, Variable(code.number(0))
        for at, width in code.in_lanes((channels - word * BLOCK).at_most(BLOCK)):
            values = block.load(at, width)
            mask.value |= values.differs(0).as_mask() << at
            ones.value += values.equals(1).as_mask().intrinsic("ctpop")
        masks[position * words + word] = mask.value
        active.value += mask.value.intrinsic("ctpop")
    found[job * 2], found[job * 2 + 1] = active.value, ones.value


def _accumulate(code: Code, tile: int, method: _Method, job: Value, *arguments: Any) -> None:
    """One tile of output channels, at one chunk of the output positions."""
    layer, sizes = _Layer(*arguments[: len(_Layer._fields)]), _Sizes(*arguments[len(_Layer._fields) :])
    index, chunk = job // sizes.chunks, job % sizes.chunks
    first = chunk * sizes.positions // sizes.chunks
    count = (chunk + 1) * sizes.positions // sizes.chunks - first
    sums = _Sums(code, tile, layer, sizes)
    with code.loop(0, count + 1) as row:
        sums.values[row * tile] = layer.bias.load(index * tile, tile)
    low, high = layer.spans[index * 2], layer.spans[index * 2 + 1]
    with code.loop(0, sizes.taps) as tap:
        linked = sums.link(layer.sources + tap * sizes.outputs, first, count)
        with code.loop(low - low % BLOCK, high, BLOCK) as block:
            start = block.at_least(low)
            weights = layer.weights + ((index * sizes.taps + tap) * sizes.rows + start - low) * tile
            rows = (block + BLOCK).at_most(high) - start
            if method is _Method.DENSE:
                sums.add_all(linked, start, rows, weights)
            else:
                sums.add_events(linked, start, rows, weights, method is _Method.SPIKES)
    width = (sizes.features - index * tile).at_most(tile)
    with code.loop(0, count) as row:
        target = layer.out + (first + row) * sizes.features + index * tile
        for at, lanes in code.in_lanes(width):
            target[at] = sums.values.load(row * tile + at, lanes)


class _Sums:
    """The sums of one job, [position, tile], and for one tap the input position that each of them reads."""

    def __init__(self, code: Code, tile: int, layer: _Layer[Array], sizes: _Sizes[Value]) -> None:
        self._code, self._tile, self._layer, self._sizes = code, tile, layer, sizes
        self.values = code.scratch(layer.out.element, (POSITIONS + 1) * tile)
        self._sources, self._targets, self._masks = (code.scratch(INDEX, ROOM) for _ in range(3))
        self._buckets, self._filled = (
            code.scratch(INDEX, (BLOCK + 1) * ROOM),
            code.scratch(INDEX, BLOCK + LANES),
        )

    def link(self, sources: Array, first: Value, count: Value) -> Value:
        """List the pairs of positions, leaving out the padding, and give their number."""
        code, sizes = self._code, self._sizes
        frame, position = Variable(first // sizes.outputs * sizes.inputs), Variable(first % sizes.outputs)
        linked = Variable(code.number(0))
        with code.loop(0, count) as row:
            source = sources[position.value]
            self._sources[linked.value], self._targets[linked.value] = frame.value + source, row * self._tile
            linked.value += (source >= 0).to(INDEX)
            wraps = (position.value + 1).equals(sizes.outputs)
            frame.value += wraps.picks(sizes.inputs, 0)
            position.value = wraps.picks(code.number(0), position.value + 1)
        for filler in range(TOGETHER - 1):  # rounds the list up, into a row that is never read
            self._sources[linked.value + filler] = code.number(0)
            self._targets[linked.value + filler] = count * self._tile
        return linked.value

    def add_events(self, linked: Value, start: Value, rows: Value, weights: Array, binary: bool) -> None:
        """Links are taken by their number of events, so that the CPU can predict where each one ends."""
        code, tile = self._code, self._tile
        together = min(_widest_tile() // tile, TOGETHER)
        self._sort(linked, start, rows)
        with code.loop(1, rows + 1) as events:
            bucket, filled = self._buckets + events * ROOM, self._filled[events]
            for filler in range(together - 1):
                bucket[filled + filler] = linked
            with code.loop(0, filled, together) as place:
                links = [bucket[place + each] for each in range(together)]
                inputs = [self._sources[link] * self._sizes.channels + start for link in links]
                targets = [self._targets[link] for link in links]
                masks = [Variable(self._masks[link]) for link in links]
                totals = [Variable(self.values.load(target, tile)) for target in targets]
                with code.loop(0, events):
                    for at, mask, total in zip(inputs, masks, totals, strict=True):
                        row = mask.value.lowest_bit()
                        x = total.value.like(1) if binary else self._input(at + row, tile)
                        total.value = x.times_plus(weights.load(row * tile, tile), total.value)
                        mask.value &= mask.value - 1
                for target, total in zip(targets, totals, strict=True):
                    self.values[target] = total.value

    def _sort(self, linked: Value, start: Value, rows: Value) -> None:
        code, words = self._code, (self._sizes.channels + BLOCK - 1) // BLOCK
        masks, wanted = self._layer.masks + start // BLOCK, code.number(-1) >> (code.number(BLOCK) - rows)
        self._filled[0] = code.number(0).spread(BLOCK + LANES)
        self._masks[linked] = wanted  # the filler never runs out of events
        with code.loop(0, linked) as link:
            mask = self._masks[link] = (masks[self._sources[link] * words] >> start % BLOCK) & wanted
            events = mask.intrinsic("ctpop")
            place = self._filled[events]
            self._buckets[events * ROOM + place], self._filled[events] = link, place + 1

    def add_all(self, linked: Value, start: Value, rows: Value, weights: Array) -> None:
        code, tile = self._code, self._tile
        strip = min(tile, 4 * LANES if native.has_wide_registers() else LANES)
        with code.loop(0, linked, TOGETHER) as link, code.loop(0, tile, strip) as lane:
            inputs = [self._sources[link + each] * self._sizes.channels + start for each in range(TOGETHER)]
            targets = [self._targets[link + each] + lane for each in range(TOGETHER)]
            totals = [Variable(self.values.load(target, strip)) for target in targets]
            with code.loop(0, rows) as row:
                shared = weights.load(row * tile + lane, strip)
                for at, total in zip(inputs, totals, strict=True):
                    total.value = self._input(at + row, strip).times_plus(shared, total.value)
            for target, total in zip(targets, totals, strict=True):
                self.values[target] = total.value

    def _input(self, at: Value, width: int) -> Value:
        return self._layer.x[at].to(self.values.element, self._layer.x.signed).spread(width)
