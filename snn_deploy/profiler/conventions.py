"""The conventions, for a graph and for a running model alike.

Each rule yields columns of a tally, with integers that broadcast to [steps, batch].
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from snn_deploy.engine.kernels.census import Census
from snn_deploy.ir import Signal

Counts = Iterator[tuple[str, np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class LayerInput:
    """What a layer reads. `elements` is its size for one sample, over all steps.

    It is `made_of_spikes` if no weights, potentials or analog data stand between it and spikes, and
    `is_data` if none stand between it and the input.
    """

    signal: Signal
    seen: Census
    elements: int
    made_of_spikes: bool
    is_data: bool = False
    static: bool = False

    @property
    def spiking(self) -> bool:
        return self.signal is not Signal.ANALOG

    def binary(self) -> np.ndarray:
        """Which samples hold only 0 and 1. A silent one is judged by what produces it."""
        evidence = (self.seen.nonzero.sum(0) > 0) | (self.signal is Signal.SPIKES)
        return evidence & ((self.seen.graded + self.seen.negative).sum(0) == 0) & self.made_of_spikes

    def ternary(self, each_step: bool) -> np.ndarray:
        """Which samples, or steps of them, hold only -1, 0 and 1. A black and white image is not spikes."""
        graded = self.seen.graded if each_step else self.seen.graded.sum(0)
        signed = self.seen.negative.sum(0) > 0
        may_be_events = self.is_data & (signed | (not self.static))
        return (graded == 0) & (self.made_of_spikes | may_be_events)


def events(operands: list[LayerInput], products: np.ndarray) -> Counts:
    """`products` pairs each addend of a spiking operand, or each non-zero value, with non-zero weights."""
    yield "events_ac" if any(operand.spiking for operand in operands) else "events_mac", products


def neurobench(operands: list[LayerInput], products: np.ndarray, each_step: bool) -> Counts:
    """`products` are those of non-zero values. NeuroBench decides for each call, which may be `each_step`."""
    spiking = np.logical_or.reduce(np.broadcast_arrays(*(each.ternary(each_step) for each in operands)))
    yield from _split("neurobench", spiking, products, products)


def paper(operands: list[LayerInput], dense: np.ndarray) -> Counts:
    """`dense` operations at each step, as ACs at the firing rate of the first binary operand."""
    spiking, as_ac = np.False_, np.zeros((), np.int64)
    for operand in reversed(operands):
        if not operand.made_of_spikes:
            continue
        spikes = np.broadcast_to(operand.seen.nonzero, (len(dense), operand.seen.nonzero.shape[1]))
        # Rounded once for each sample, and shared out between its steps.
        so_far = np.rint(spikes.cumsum(0) / operand.elements * dense.sum()).astype(np.int64)
        binary = operand.binary()
        spiking, as_ac = spiking | binary, np.where(binary, np.diff(so_far, axis=0, prepend=0), as_ac)
    yield from _split("paper", spiking, as_ac, dense[:, None])


def sop(operands: list[np.ndarray], operations: float) -> tuple[np.ndarray, np.ndarray]:
    """The firing rate [batch] of a layer's input, and its ACs [steps, batch].

    Each spiking operand is its firing rate, shared out between the steps. Of two, the sparser counts.
    """
    so_far = np.cumsum(operands, axis=1)
    so_far = np.take_along_axis(so_far, so_far[:, -1:].argmin(0)[None], 0)[0]
    # Rounded twice, so that the order of a sum cannot decide on which side of a half it falls.
    whole = np.rint(np.round(so_far * operations, 4)).astype(np.int64)
    return so_far[-1], np.diff(whole, axis=0, prepend=0)


def pairs(left: Tensor, right: Tensor) -> Tensor:
    """The sum of the elements of each matrix of `left @ right`, for whole numbers."""
    return (left.sum(-2).round().long() * right.sum(-1).round().long()).sum(-1)


def _split(convention: str, spiking: np.ndarray | np.bool_, as_ac: np.ndarray, as_mac: np.ndarray) -> Counts:
    yield f"{convention}_ac", as_ac * spiking
    yield f"{convention}_mac", as_mac * ~spiking
