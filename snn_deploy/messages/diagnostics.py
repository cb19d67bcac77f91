"""Warnings: what makes a figure doubtful. Any layer of the code may raise one, and each result lists them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from snn_deploy.messages.progress import log

_lists: ContextVar[tuple[list[str], ...]] = ContextVar("lists", default=())
_held_back: ContextVar[bool] = ContextVar("held_back", default=False)


def warn(text: str) -> None:
    """`text` is a whole sentence that names its layer, if it has one. A result gets it once."""
    lists = _lists.get()
    if not _held_back.get() and not any(text in each for each in lists):
        log.warning("warning: %s", text)
    for each in lists:
        if text not in each:
            each.append(text)


@contextmanager
def collecting(earlier: Iterable[str] = ()) -> Iterator[list[str]]:
    """A list that starts with `earlier`, such as a graph's warnings, and gains those raised in the block."""
    found = list(dict.fromkeys(earlier))
    token = _lists.set((*_lists.get(), found))
    try:
        yield found
    finally:
        _lists.reset(token)


@contextmanager
def holding_back() -> Iterator[None]:
    """Log none in the block: its caller shows them together."""
    token = _held_back.set(True)
    try:
        yield
    finally:
        _held_back.reset(token)


@contextmanager
def apart() -> Iterator[None]:
    """For one run of several: the block is the outermost, and neither logs nor passes on its warnings."""
    token = _lists.set(([],))
    try:
        with holding_back():
            yield
    finally:
        _lists.reset(token)


def raised() -> list[str]:
    """All that the outermost `collecting` block has so far."""
    return list(next(iter(_lists.get()), ()))
