"""The addends of a sum of spike trains, worked out only when weights or another sum ask for them.

A sum is a few terms. Each holds, for every element, a number of spikes and the identity of the value that
they came from. The identity finds the same spike in two terms, as in `x + alpha * shift(x)` on the channels
that stay in place: that is one addend, with a factor of 1 + alpha.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

MOST_TERMS = 32  # more are added up, and lose their identities
_IDENTITIES = 2**24 - 3  # float32 holds them; a prime, so that no usual stride is a multiple
_serials = count()

StorageView = tuple[Sequence[int], Sequence[int], int]


class SumTerm(NamedTuple):
    """A term in the shape of a tensor. `values(True)` gives identities, and `values(False)` counts."""

    sources: frozenset[int]
    values: Callable[[bool], Tensor]


class StoredTerm:
    """A term laid out like a storage: zero, but for the pieces that were written into it."""

    __slots__ = ("_flat", "_writes", "sources")

    def __init__(self, sources: frozenset[int], writes: tuple[tuple[StorageView, SumTerm], ...]) -> None:
        self.sources, self._writes = sources, writes
        self._flat: dict[bool, Tensor] = {}

    def written(self, x: Tensor, term: SumTerm) -> "StoredTerm":
        return StoredTerm(self.sources | term.sources, (*self._writes, (storage_view(x), term)))

    def read(self, x: Tensor) -> SumTerm:
        view = storage_view(x)
        if len(self._writes) == 1 and self._writes[0][0] == view:
            return self._writes[0][1]
        size, device = storage_size(x), x.device
        return SumTerm(
            self.sources, lambda identities: self._laid_out(identities, size, device).as_strided(*view)
        )

    def _laid_out(self, identities: bool, size: int, device: torch.device) -> Tensor:
        if identities not in self._flat:
            flat = self._flat[identities] = torch.zeros(size, dtype=torch.float32, device=device)
            for view, term in self._writes:
                flat.as_strided(*view).copy_(term.values(identities))
        return self._flat[identities]


EMPTY = StoredTerm(frozenset(), ())


def storage_view(x: Tensor) -> StorageView:
    return x.shape, x.stride(), int(x.storage_offset())


def storage_size(x: Tensor) -> int:
    return x.untyped_storage().nbytes() // x.element_size()


def fresh(like: Tensor, counts: Tensor | None = None) -> SumTerm:
    """Values that are no copies of earlier ones. Plain spikes need no `counts`: they are their own."""
    serial, shape, device = next(_serials), like.shape, like.device

    def values(identities: bool) -> Tensor:
        if not identities:
            assert counts is not None
            return counts
        numbers = torch.arange(shape.numel(), dtype=torch.int32, device=device)
        return (
            numbers.add_(serial * 7_368_787 % _IDENTITIES).remainder_(_IDENTITIES).add_(1).float().view(shape)
        )

    return SumTerm(frozenset((serial,)), values)


def with_counts(term: SumTerm, counts: Tensor) -> SumTerm:
    return SumTerm(term.sources, lambda identities: term.values(True) if identities else counts)


def mapped(function: Callable[..., Tensor], *terms: SumTerm) -> SumTerm:
    """`function` only moves or masks elements, so it serves counts and identities alike."""
    sources = frozenset().union(*(term.sources for term in terms))
    return SumTerm(sources, cache(lambda identities: function(*(term.values(identities) for term in terms))))


def zeros(like: Tensor) -> SumTerm:
    shape, device = like.shape, like.device
    return SumTerm(frozenset(), lambda _: torch.zeros((), dtype=torch.float32, device=device).expand(shape))


def joined(first: list[SumTerm], second: list[SumTerm], like: Tensor) -> list[SumTerm]:
    """The terms of a sum of both. What `second` shares with `first` stays only there."""
    terms = list(first)
    for term in second:
        related = [other for other in first if not other.sources.isdisjoint(term.sources)]
        terms.append(_without(term, related) if related else term)
    return terms if len(terms) <= MOST_TERMS else [fresh(like, total(terms, like))]


def _without(term: SumTerm, others: list[SumTerm]) -> SumTerm:
    @cache
    def unshared() -> Tensor:
        own = term.values(True)
        return reduce(torch.logical_and, (own != other.values(True) for other in others))

    return SumTerm(term.sources, cache(lambda identities: term.values(identities) * unshared()))


def total(terms: list[SumTerm], like: Tensor) -> Tensor:
    """The number of addends of each element."""
    return reduce(torch.add, (term.values(False) for term in terms or [zeros(like)])).expand(like.shape)
