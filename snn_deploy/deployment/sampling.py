"""Pick a few samples from a stream of many: those most likely to show a fault, and some from all over."""

from itertools import chain, zip_longest
from math import ceil
from typing import NamedTuple
from zlib import crc32

import numpy as np

from snn_deploy.data import distributed
from snn_deploy.engine.kernels.extremes import extremes_of

# The largest value, the least, the largest sum, the most spikes and the least sum. The last key is a
# checksum: it breaks ties, and draws a sample that depends on neither batch size nor rank.
EXTREMES = 5
VALUES_IN_CHECKSUM = 256


class _Candidate(NamedTuple):
    keys: tuple[float, ...]
    x: np.ndarray


class SamplePicker:
    """Holds about twice `most` samples, however many it sees."""

    def __init__(self, most: int) -> None:
        self.seen = 0
        self._room = [ceil(most / EXTREMES)] * EXTREMES + [most]
        self._held: list[_Candidate] = []

    def see(self, x: np.ndarray, activity: np.ndarray | None = None) -> None:
        """`activity` is the number of spikes that each sample caused."""
        flat = x.reshape(len(x), -1)
        low, high, total, _ = extremes_of(x)
        digests = np.column_stack([total, flat[:, :: ceil(flat.shape[1] / VALUES_IN_CHECKSUM)]])
        columns = [high, -low, total, total if activity is None else activity, -total]
        checksums = [crc32(row.tobytes()) for row in digests]
        keys = zip(*(np.asarray(column).tolist() for column in columns), checksums, strict=True)
        pool = [*self._held, *map(_Candidate, keys, x)]
        kept = sorted(set(chain(*_rankings(pool, self._room))))
        self._held = [pool[i] if i < len(self._held) else pool[i]._replace(x=pool[i].x.copy()) for i in kept]
        self.seen += len(x)

    def chosen(self, count: int) -> np.ndarray:
        """From all ranks. A quarter are drawn from all over, and the rest are the extremes in turn."""
        pool = list(chain(*distributed.gather(self._held)))
        *extremes, drawn = _rankings(pool, self._room)
        extreme = list(dict.fromkeys(i for i in chain(*zip_longest(*extremes)) if i is not None))
        order = list(dict.fromkeys([*extreme[: count - count // 4], *drawn]))
        return np.stack([pool[i].x for i in order[:count]])


def _rankings(pool: list[_Candidate], room: list[int]) -> list[list[int]]:
    keys = np.array([candidate.keys for candidate in pool]).T
    return [np.lexsort((-keys[-1], -row))[:most].tolist() for row, most in zip(keys, room, strict=True)]
