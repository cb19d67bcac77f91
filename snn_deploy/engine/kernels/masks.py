"""One bit for each element of an array, set where it is not zero. The event-driven kernel reads these."""

from math import ceil
from typing import NamedTuple

import numpy as np

from snn_deploy.engine.kernels import native
from snn_deploy.engine.kernels.code import Array, Code, Value, Variable

WORD = 64  # bits
WORDS_IN_A_JOB = 512


class Masks(NamedTuple):
    words: np.ndarray
    nonzero: int
    binary: bool  # every element is 0 or 1


def masks_of(x: np.ndarray) -> Masks:
    """For a contiguous array, in the order of its memory."""
    words = np.empty(x.size // WORD + 2, np.int64)  # `bits_from` reads two words, wherever it starts
    jobs = ceil(len(words) / WORDS_IN_A_JOB)
    counts = np.empty((jobs, 2), np.int64)
    native.Call(_mark, (), jobs, x, x.size, words, counts, work=x.size).run()
    nonzero, ones = counts.sum(0).tolist()
    return Masks(words, nonzero, nonzero == ones)


def bits_from(words: Array, element: Value) -> Value:
    """The bits of `element` and of the 63 that follow it."""
    word = element // WORD
    return words[word + 1].intrinsic("fshr", words[word], element)


def _mark(code: Code, job: Value, x: Array, size: Value, words: Array, counts: Array) -> None:
    nonzero, ones = Variable(code.number(0)), Variable(code.number(0))
    start = job * WORDS_IN_A_JOB * WORD
    length = (size - start).at_most(WORDS_IN_A_JOB * WORD)
    last = Variable(code.number(0))  # the word that is not full
    for at, width in code.in_lanes(length.at_least(0), WORD):
        values = x.load(start + at, width)
        bits = values.differs(0).as_mask()
        nonzero.value += bits.intrinsic("ctpop")
        ones.value += values.equals(1).as_mask().intrinsic("ctpop")
        if width == 1:
            last.value |= bits << at % WORD
            bits = last.value
        words[(start + at) // WORD] = bits
    counts[job * 2], counts[job * 2 + 1] = nonzero.value, ones.value
