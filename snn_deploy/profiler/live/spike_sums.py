"""How many spikes make up each value of a sum of spike trains, worked out only when weights ask for it.

A sum is a few terms. For every element, a term has a number of spikes, and an identity that says which
element of which train they are. The identity finds the same spike in two terms, as in `x + alpha * shift(x)`
on the channels that the shift leaves in place: that is one addend, with a factor of 1 + alpha.
"""

from collections.abc import Callable
from functools import cache, reduce
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from snn_deploy.watch.storage import StorageView, storage_size, storage_view

MOST_TERMS = 32  # more are added up, and lose their identities
_IDENTITIES = 2**24 - 3  # float32 holds them; a prime, so that no usual stride is a multiple
_SPACING = 7_368_787  # between the first identities of successive trains; a prime too
_trains = count()


class SumTerm(NamedTuple):
    """A term in the shape of a tensor. `values(True)` gives its identities, `values(False)` its counts."""

    trains: frozenset[int]  # those that it copies from; terms that share none share no spike
    values: Callable[[bool], Tensor]


class StoredTerm:
    """A term laid out like a storage, so that any view can read it. It is zero where nothing was written."""

    __slots__ = ("_flat", "_trains", "_writes")

    def __init__(self, trains: frozenset[int], writes: tuple[tuple[StorageView, SumTerm], ...]) -> None:
        self._trains, self._writes = trains, writes
        self._flat: dict[bool, Tensor] = {}

    def written(self, x: Tensor, term: SumTerm) -> "StoredTerm":
        return StoredTerm(self._trains | term.trains, (*self._writes, (storage_view(x), term)))

    def read(self, x: Tensor) -> SumTerm:
        view, size, device = storage_view(x), storage_size(x), x.device
        if len(self._writes) == 1 and self._writes[0][0] == view:
            return self._writes[0][1]

        def values(identities: bool) -> Tensor:
            if identities not in self._flat:
                flat = self._flat[identities] = torch.zeros(size, dtype=torch.float32, device=device)
                for part, term in self._writes:
                    flat.as_strided(*part).copy_(term.values(identities))
            return self._flat[identities].as_strided(*view)

        return SumTerm(self._trains, values)


EMPTY = StoredTerm(frozenset(), ())


def fresh(like: Tensor, counts: Tensor | None = None) -> SumTerm:
    """A new spike train. Plain spikes need no `counts`, since their values are those."""
    train, shape, device = next(_trains), like.shape, like.device

    def values(identities: bool) -> Tensor:
        if not identities:
            assert counts is not None
            return counts
        numbers = torch.arange(shape.numel(), dtype=torch.int32, device=device)
        numbers.add_(train * _SPACING % _IDENTITIES).remainder_(_IDENTITIES)
        return numbers.add_(1).float().view(shape)  # 0 is the identity of padding

    return SumTerm(frozenset((train,)), values)


def with_counts(term: SumTerm, counts: Tensor) -> SumTerm:
    return SumTerm(term.trains, lambda identities: term.values(True) if identities else counts)


def expanded(term: SumTerm, like: Tensor) -> SumTerm:
    shape = like.shape
    return SumTerm(term.trains, lambda identities: term.values(identities).expand(shape))


def mapped(function: Callable[..., Tensor], *terms: SumTerm) -> SumTerm:
    """`function` only moves or masks elements, so it serves counts and identities alike."""
    trains = frozenset().union(*(term.trains for term in terms))
    return SumTerm(trains, cache(lambda identities: function(*(term.values(identities) for term in terms))))


def moved(function: Callable[..., Tensor], each: list[list[SumTerm]], sources: list[Tensor]) -> list[SumTerm]:
    """The terms of what `function` copies from several `sources`, which have these terms `each`."""
    columns = (
        [terms[k] if k < len(terms) else zeros(x) for terms, x in zip(each, sources, strict=True)]
        for k in range(max(map(len, each)))
    )
    return [mapped(function, *column) for column in columns]


def zeros(like: Tensor) -> SumTerm:
    shape, device = like.shape, like.device
    return SumTerm(frozenset(), lambda _: torch.zeros((), dtype=torch.float32, device=device).expand(shape))


def joined(first: list[SumTerm], second: list[SumTerm], like: Tensor) -> list[SumTerm]:
    """The terms of a sum of both. A spike that is in both stays only in `first`."""
    terms = list(first)
    for term in second:
        related = [other for other in first if not other.trains.isdisjoint(term.trains)]
        terms.append(_without(term, related) if related else term)
    return terms if len(terms) <= MOST_TERMS else [fresh(like, total(terms, like))]


def _without(term: SumTerm, others: list[SumTerm]) -> SumTerm:
    @cache
    def unshared() -> Tensor:
        own = term.values(True)
        return reduce(torch.logical_and, (own != other.values(True) for other in others))

    return SumTerm(term.trains, cache(lambda identities: term.values(identities) * unshared()))


def total(terms: list[SumTerm], like: Tensor) -> Tensor:
    """The number of addends of each element."""
    return reduce(torch.add, (term.values(False) for term in terms or [zeros(like)])).expand(like.shape)
