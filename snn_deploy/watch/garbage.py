"""What a long watched run leaves behind: objects for Python's garbage collector, and holes in the heap."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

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


def release_freed_memory() -> None:
    """glibc keeps the pages of freed tensors that lie between the notes of a run, and seldom reuses them."""
    if trim := getattr(ctypes.CDLL(torch._C.__file__), "malloc_trim", None):
        trim(0)
