"""What stored numbers show of their meaning: events or a signal, and pixels or their own scale."""

from dataclasses import dataclass

import numpy as np

from snn_deploy.ir import Signal
from snn_deploy.reading import Ambiguous, Choice

BYTE = 255
FEW_EVENTS, MANY_LEVELS = 8, 16  # the middle value of a busy bin; one that only a measurement reaches


@dataclass(frozen=True)
class Values:
    """`zeros` is a share, and `typical` the median of the others."""

    low: float
    high: float
    whole: bool
    zeros: float
    typical: float

    @classmethod
    def of(cls, x: np.ndarray) -> "Values":
        whole = x.dtype.kind != "f" or bool((x == np.floor(x)).all())
        others = x[x != 0].astype(np.float64) if whole else x
        typical = float(np.median(others)) if whole and others.size else 0.0
        return cls(float(x.min()), float(x.max()), whole, 1 - others.size / x.size, typical)

    @property
    def binary(self) -> bool:
        return self.whole and self.low >= 0 and self.high <= 1

    @property
    def fills_a_byte(self) -> bool:
        """As the pixels of an image do, in whatever type they are stored."""
        return self.whole and self.low >= 0 and BYTE // 2 < self.high <= BYTE

    @property
    def signal(self) -> Signal | None:
        """Of a series. None if it may be either: events leave most bins empty, and put few in the rest."""
        if self.whole and self.low >= -1 and self.high <= 1:
            return Signal.SPIKES
        if not self.whole or self.low < 0 or self.typical > MANY_LEVELS:
            return Signal.ANALOG
        sparse, mostly_single = self.zeros >= 0.5, self.zeros >= 0.25 and self.typical == 1
        return Signal.SPIKES if (sparse and self.typical <= FEW_EVENTS) or mostly_single else None

    def which_signal(self) -> Ambiguous:
        return Ambiguous(
            f"the input is whole numbers from {self.low:g} to {self.high:g}, {self.zeros:.0%} of them zero",
            [
                Choice("counts of events, each of which costs an addition", {"input_kind": "spikes"}),
                Choice("a measured signal, whose values are multiplied", {"input_kind": "analog"}),
            ],
        )
