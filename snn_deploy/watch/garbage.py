"""Keeps Python's garbage collector from slowing a long watched run."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

OBJECTS_BETWEEN_COLLECTIONS = 50_000  # Python's own is 700


@contextmanager
def few_collections() -> Iterator[None]:
    """What is noted of each call stays to the end, and the collector would walk all of it over and over."""
    youngest, *others = gc.get_threshold()  # zero if the user has switched it off
    gc.set_threshold(youngest and max(youngest, OBJECTS_BETWEEN_COLLECTIONS), *others)
    try:
        yield
    finally:
        gc.set_threshold(youngest, *others)
