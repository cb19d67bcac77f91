"""Convolutions and linear layers on channels-last arrays, in float or integer arithmetic.

A frame is one sample at one step. A linear layer is a convolution with one position and one tap.
This file lays out the weights and divides the work; `accumulate.py` has the kernel.
"""

from math import ceil

import numpy as np
import torch

from snn_deploy.engine.kernels import native
from snn_deploy.engine.kernels.accumulate import (
    BLOCK,
    POSITIONS,
    TOGETHER,
    Method,
    SynapseArguments,
    accumulate,
)
from snn_deploy.engine.kernels.code import CACHE_LINE
from snn_deploy.engine.kernels.layout import aligned
from snn_deploy.engine.kernels.masks import masks_of

TILES = (16, 32, 64, 128)  # the numbers of output channels that are summed at once, in registers
DENSE_ABOVE = 0.5  # the share of non-zero inputs at which both methods take about as long
STREAM_ABOVE = 2**23  # bytes of output, which would have left the cache before they are read


class PackedWeights:
    """The weights of a layer, packed for the kernel. Sums have the dtype of `weight`.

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
        self._features = len(weight)
        self._sources = np.zeros((1, 1), np.int64) if sources is None else sources
        widest = 128 if native.has_wide_registers() else 64  # eight registers
        self.tile = next(tile for tile in TILES if tile >= min(self._features // groups, widest))
        self.weights, self._spans = _packed(weight.reshape(*weight.shape[:2], -1), groups, self.tile)
        self.bias = np.zeros(len(self.weights) * self.tile, weight.dtype)
        self.bias[: self._features] = 0 if bias is None else bias
        self._links: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, x: np.ndarray, dense: bool | None = None, out: np.ndarray | None = None) -> np.ndarray:
        """From [frames, input positions, channels] to [frames, output positions, channels].

        By default the faster method for this input is chosen. `out`, if given, must be contiguous.
        """
        x = np.ascontiguousarray(x)
        frames, inputs, channels = x.shape
        tiles, taps, rows, tile = self.weights.shape
        positions = self._sources.shape[1]
        masks = masks_of(x)
        if dense is None:
            dense = frames * positions >= TOGETHER and masks.nonzero > DENSE_ABOVE * x.size
        if dense:
            method = Method.DENSE
        elif masks.binary:
            method = Method.SPIKES
        else:
            method = Method.EVENTS
        if out is None:
            out = aligned((frames, positions, self._features), self.weights.dtype)
        if (inputs, channels) not in self._links:
            self._links[inputs, channels] = _links(self._sources, inputs, channels, tile)
        links, link_counts = self._links[inputs, channels]
        # Equal shares of the frames, as large as a job holds, but enough of them for all threads.
        shares = max(
            ceil(frames / max(POSITIONS // positions, 1)),
            min(ceil(torch.get_num_threads() / tiles / len(links)), frames),
        )
        arguments = SynapseArguments(
            x=x,
            masks=masks.words,
            links=links,
            link_counts=link_counts,
            weights=self.weights,
            spans=self._spans,
            bias=self.bias,
            out=out,
            frames=frames,
            shares=shares,
            frame_size=inputs * channels,
            positions=positions,
            features=self._features,
            taps=taps,
            rows=rows,
            streams=int(self._streams(out)),
        )
        jobs, work = tiles * shares * len(links), out.size * taps * rows // BLOCK
        native.Call(accumulate, (tile, method), jobs, *arguments, work=work).run()
        return out

    def _streams(self, out: np.ndarray) -> bool:
        if out.nbytes <= STREAM_ABOVE:
            return False
        return self._features % self.tile == 0 and out.ctypes.data % CACHE_LINE == 0


def _packed(weight: np.ndarray, groups: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Weights as [tile, tap, input channel, `width`], and the span of input channels that each tile reads."""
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


def _links(sources: np.ndarray, inputs: int, channels: int, tile: int) -> tuple[np.ndarray, np.ndarray]:
    """[part, tap, POSITIONS, 2]: where each link reads in the input, and where it adds in a job's sums.

    Links into the padding are left out. Those of a frame are followed by those of the next, for as many
    frames as a job holds. The second array, [part, tap], is the number of links of one frame.
    """
    taps, positions = sources.shape
    parts, frames = ceil(positions / POSITIONS), max(POSITIONS // positions, 1)
    padded = np.full((taps, parts * min(positions, POSITIONS)), -1)
    padded[:, :positions] = sources
    by_part = padded.reshape(taps, parts, 1, -1).swapaxes(0, 1)
    read = (by_part + np.arange(frames)[:, None] * inputs).reshape(parts, taps, -1)
    in_padding = np.repeat(by_part < 0, frames, axis=2).reshape(read.shape)
    targets = np.argsort(in_padding, axis=2, kind="stable")
    links = np.zeros((parts, taps, POSITIONS, 2), np.int64)
    links[:, :, : targets.shape[2], 0] = np.take_along_axis(read, targets, 2) * channels
    links[:, :, : targets.shape[2], 1] = targets * tile
    return links, np.ascontiguousarray((by_part >= 0).sum((2, 3), dtype=np.int64))
