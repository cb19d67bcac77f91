"""Spikes times 8-bit weights with AVX-512 VNNI, whose one instruction adds 64 products."""

from functools import cache
from math import ceil

import numpy as np
from llvmlite import binding

from snn_deploy.engine.kernels import INT32, LANES, Array, Call, Code, Value, Variable, aligned

GROUP = 4  # input channels that the instruction adds into each lane
VECTORS, FRAMES = 4, 4  # their product is the number of sums that stay in registers
TILE = VECTORS * LANES  # output channels in one job


@cache
def has_vnni() -> bool:
    return bool(binding.get_host_cpu_features().get("avx512vnni"))


class VnniSynapses:
    """An ungrouped layer whose input channels are a multiple of `GROUP`.

    `weight` is int8 (out, in, *kernel). `sources` is [taps, output positions], as in `Kernel.sources`.
    """

    def __init__(self, weight: np.ndarray, sources: np.ndarray) -> None:
        self._outputs, inputs = weight.shape[:2]
        self._sources = sources.astype(np.int64, "C")
        tiles, taps = ceil(self._outputs / TILE), len(sources)
        padded = np.zeros((tiles * TILE, inputs, taps), np.int8)
        padded[: self._outputs] = weight.reshape(self._outputs, inputs, taps)
        self._weights = aligned((tiles, taps, inputs // GROUP, TILE, GROUP), padded.dtype)
        self._weights[:] = padded.reshape(tiles, TILE, -1, GROUP, taps).transpose(0, 4, 2, 1, 3)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """From uint8 [frames, input positions, channels] to int32 [frames, output positions, channels]."""
        tiles, (taps, positions) = len(self._weights), self._sources.shape
        sums = aligned((len(x), positions, tiles * TILE), np.dtype(np.int32))
        words = np.ascontiguousarray(x).view(np.int32)
        arrays = words, self._sources, self._weights.view(np.int32), sums
        jobs = tiles * ceil(len(x) / FRAMES)
        sizes = *words.shape, taps, positions, tiles
        Call(_accumulate, (), jobs, *arrays, *sizes, work=sums.size * taps).run()
        return sums[..., : self._outputs]


def _accumulate(
    code: Code,
    job: Value,
    x: Array,
    sources: Array,
    weights: Array,
    sums: Array,
    frames: Value,
    inputs: Value,
    groups: Value,
    taps: Value,
    positions: Value,
    tiles: Value,
) -> None:
    """One tile for `FRAMES` frames. These share each position, and so skip its padding together."""
    batches = (frames + FRAMES - 1) // FRAMES
    tile, first = job // batches, job % batches * FRAMES
    own = [(first + index).at_most(frames - 1) for index in range(FRAMES)]  # the last may be repeated
    with code.loop(0, positions) as position:
        totals = [[Variable(code.number(0, INT32).spread(LANES)) for _ in range(VECTORS)] for _ in own]
        with code.loop(0, taps) as tap:
            source = sources[tap * positions + position]
            rows = [x + (frame * inputs + source) * groups for frame in own]
            with code.when(source >= 0), code.loop(0, groups) as group:
                block = weights + ((tile * taps + tap) * groups + group) * TILE
                vectors = [block.load(index * LANES, LANES) for index in range(VECTORS)]
                for row, row_totals in zip(rows, totals, strict=True):
                    spikes = row[group].spread(LANES)
                    for total, vector in zip(row_totals, vectors, strict=True):
                        total.value = total.value._call(
                            "llvm.x86.avx512.vpdpbusd.512", total.value.raw.type, total.value, spikes, vector
                        )
        for frame, row_totals in zip(own, totals, strict=True):
            for index, total in enumerate(row_totals):
                sums[((frame * positions + position) * tiles + tile) * TILE + index * LANES] = total.value
