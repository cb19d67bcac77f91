"""How a layer finds the events under its window, and which row of weights each of them adds."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil
from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.program import Synapses
from snn_exporters.verilog.plan.frames import NOWHERE, Frame, PastFrame, Term


class Sum(NamedTuple):
    """The weighted sum of `terms`, which is one `argument` of a layer's formula."""

    argument: str
    node: Synapses
    terms: list[Term]


class Track(NamedTuple):
    """A source, with the words that a window moves in it from one output to the next, `down` and `across`."""

    source: PastFrame
    down: int
    across: int


class Entry(NamedTuple):
    """Words under the window: one at `offset`, and `more` behind it.

    An event at bit b of word n counts if `mask` has that bit, and adds row `row + n * row_step + b` to
    sum `which`. For outputs beyond `top`, `bottom`, `left` or `right`, the words are padding.
    """

    track: int
    which: int
    offset: int
    more: int
    mask: int
    row: int
    row_step: int
    top: int
    bottom: int
    left: int
    right: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Scan:
    """At each of `height` x `width` outputs, each group of channels has one of `lists`, of entries.

    The events that a list finds are replayed once a pass, each time for as many channels as there are lanes.
    `weights` is [groups, passes, rows, lanes].
    """

    sums: Sequence[Sum]
    height: int
    width: int
    tracks: Sequence[Track]
    lists: Sequence[Sequence[Entry]]
    weights: np.ndarray
    multiplies: bool

    @property
    def passes(self) -> int:
        return self.weights.shape[1]

    @property
    def lanes(self) -> int:
        return self.weights.shape[3]

    @property
    def channels_a_group(self) -> int:
        return len(self.sums[0].node.weight) // len(self.lists)

    @property
    def frames(self) -> list[Frame]:
        return list(dict.fromkeys(track.source.frame for track in self.tracks))

    @property
    def most_events(self) -> int:
        """Of one list."""
        return max(sum(each.mask.bit_count() * (each.more + 1) for each in entries) for entries in self.lists)

    @property
    def most_cycles(self) -> int:
        """Of one step, with no overlap and without the repeats of a count."""
        words = sum(each.more + 1 for entries in self.lists for each in entries)
        return (
            self.height * self.width * (words + len(self.lists) * (self.most_events + 1) * (self.passes + 1))
        )


def groups_of(node: Synapses) -> int:
    return node.groups if isinstance(node, ir.Conv) else 1


def can_slide(node: Synapses, term: Term) -> bool:
    """Whether the term's places move by whole words, and evenly, as the window does."""
    places = _as_map(node, term.places)
    places = places[(places != NOWHERE).any(axis=(1, 2))]
    down, across = _strides(places)
    _, y, x = np.indices(places.shape, sparse=True)
    is_even = (places == places[:, :1, :1] + y * down + x * across).all() and (places != NOWHERE).all()
    return bool(is_even) and not any(stride % term.source.frame.values_a_word for stride in (down, across))


def scan_of(sums: Sequence[Sum], most_lanes: int, counts: Collection[Frame]) -> Scan:
    """The frames in `counts` hold numbers of spikes, which add their row that many times."""
    first = sums[0].node
    groups, (_, height, width) = groups_of(first), _as_map(first, np.empty(first.shape, bool)).shape
    tracks: dict[Track, int] = {}
    lists: list[list[Entry]] = [[] for _ in range(groups)]
    tables: dict[
        int, tuple[int, np.ndarray]
    ] = {}  # by array of weights: its first row, and each input's rank
    rows: list[np.ndarray] = []
    for which, (_, node, terms) in enumerate(sums):
        if id(node.weight) not in tables:
            ranks = _ranks(node, terms)
            tables[id(node.weight)] = sum(part.shape[1] for part in rows), ranks
            by_tap = node.weight.reshape(*node.weight.shape[:2], -1).swapaxes(1, 2)
            rows.append(by_tap[:, :, np.argsort(ranks)].reshape(len(node.weight), -1))
        for term in terms:
            for group, entry in _entries(node, term, *tables[id(node.weight)], tracks):
                lists[group].append(entry._replace(which=which))
    nothing = Entry(*[0] * len(Entry._fields))
    return Scan(
        sums=sums,
        height=height,
        width=width,
        tracks=list(tracks),
        lists=[entries or [nothing] for entries in lists],
        weights=_in_passes(np.concatenate(rows, axis=1), groups, most_lanes),
        multiplies=any(term.source.frame not in counts for each in sums for term in each.terms),
    )


def _as_map(node: Synapses, values: np.ndarray) -> np.ndarray:
    """[channels, height, width]. A linear layer is a window of one on a row of vectors."""
    if isinstance(node, ir.Conv):
        return values.reshape(len(values), -1, values.shape[-1])
    return values.reshape(-1, values.shape[-1]).T[:, None]


def _strides(places: np.ndarray) -> tuple[int, int]:
    corner = places[0, :2, :2]
    return int(corner[-1, 0] - corner[0, 0]), int(corner[0, -1] - corner[0, 0])


def _ranks(node: Synapses, terms: list[Term]) -> np.ndarray:
    """The rows follow the order of the inputs in memory, so that a word's bits are rows side by side."""
    if groups_of(node) > 1:
        return np.arange(node.weight.shape[1])
    places = np.stack([_as_map(node, term.places)[:, 0, 0] for term in terms])
    first_term = (places != NOWHERE).argmax(0)
    return np.argsort(np.lexsort((places[first_term, np.arange(places.shape[1])], first_term)))


def _in_passes(weights: np.ndarray, groups: int, most_lanes: int) -> np.ndarray:
    """From [channels, rows], on the fewest lanes that need no further pass."""
    grouped = weights.reshape(groups, -1, weights.shape[1])
    passes = ceil(grouped.shape[1] / most_lanes)
    lanes = ceil(grouped.shape[1] / passes)
    padded = np.pad(grouped, ((0, 0), (0, passes * lanes - grouped.shape[1]), (0, 0)))
    return padded.reshape(groups, passes, lanes, -1).swapaxes(2, 3)


class _Axis(NamedTuple):
    """By tap: the input that it reads for output 0, and the outputs for which it reads no padding."""

    stride: int
    taps: list[tuple[int, np.ndarray]]


def _axes(node: Synapses, given: Sequence[int]) -> list[_Axis]:
    """Down and across an input of the `given` height and width."""
    sliding = len(node.stride) if isinstance(node, ir.Conv) else 0
    axes = [_Axis(1, [(0, np.arange(size))]) for size in given[: 2 - sliding]]
    if isinstance(node, ir.Conv):
        for axis, size in enumerate(given[2 - sliding :]):
            starts = np.arange(node.weight.shape[2 + axis]) * node.dilation[axis] - node.padding[axis][0]
            read = starts[:, None] + np.arange(node.shape[1 + axis]) * node.stride[axis]
            inside = [np.flatnonzero((each >= 0) & (each < size)) for each in read]
            axes.append(_Axis(node.stride[axis], list(zip(starts.tolist(), inside, strict=True))))
    return axes


def _entries(
    node: Synapses, term: Term, first_row: int, ranks: np.ndarray, tracks: dict[Track, int]
) -> Iterator[tuple[int, Entry]]:
    """Each with its group. A track that is new is added to `tracks`."""
    places, per_word = _as_map(node, term.places), term.source.frame.values_a_word
    down, across = (stride // per_word for stride in _strides(places[places[:, 0, 0] != NOWHERE]))
    vertical, horizontal = _axes(node, places.shape[1:])
    track = tracks.setdefault(
        Track(term.source, down * vertical.stride, across * horizontal.stride), len(tracks)
    )
    for group, corner in enumerate(np.split(places[:, 0, 0], groups_of(node))):
        runs = _runs(corner, ranks, per_word)
        for tap, ((y, ys), (x, xs)) in enumerate(product(vertical.taps, horizontal.taps)):
            if ys.size and xs.size:
                box = int(ys[0]), int(ys[-1]), int(xs[0]), int(xs[-1])
                for word, more, mask, row, row_step in runs:
                    offset, row = word + y * down + x * across, first_row + tap * len(ranks) + row
                    yield group, Entry(track, 0, offset, more, mask, row, row_step, *box)


class _WordRun(NamedTuple):
    word: int
    more: int
    mask: int
    row: int
    row_step: int


def _runs(places: np.ndarray, ranks: np.ndarray, per_word: int) -> list[_WordRun]:
    """Words that follow each other with one mask, and with rows at even distances, are one run."""
    masks: dict[tuple[int, int], int] = {}
    for place, rank in zip(places.tolist(), ranks.tolist(), strict=True):
        if place != NOWHERE:
            word, bit = divmod(place, per_word)
            masks[word, rank - bit] = masks.get((word, rank - bit), 0) | 1 << bit
    runs: list[_WordRun] = []
    for (word, row), mask in sorted(masks.items()):
        if runs and (last := runs[-1]).mask == mask and word == last.word + last.more + 1:
            step = last.row_step if last.more else row - last.row
            if row == last.row + (last.more + 1) * step:
                runs[-1] = last._replace(more=last.more + 1, row_step=step)
                continue
        runs.append(_WordRun(word, 0, mask, row, 0))
    return runs
