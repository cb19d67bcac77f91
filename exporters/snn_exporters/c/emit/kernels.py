"""The inner loops. Each is a template in `templates/kernels`, and is written once for each set of fields."""

from dataclasses import dataclass
from math import ceil
from typing import ClassVar

from snn_exporters.c.costs import BLOCK, InputKind
from snn_exporters.c.emit.weights import Packing


@dataclass(frozen=True)
class CKernel:
    """A field that names a C type holds it as text."""

    estimated_bytes: ClassVar[int] = 64  # of Thumb-2 code

    @property
    def template(self) -> str:
        raise NotImplementedError

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def helpers(self) -> tuple[str, ...]:
        return ()


def _named(*parts: object) -> str:
    return "_".join(str(part).removesuffix("_t") for part in parts if part)


@dataclass(frozen=True)
class AddRows(CKernel):
    """For each event, adds a row of `width` packed weights to as many sums."""

    events: InputKind
    width: int
    bits: int
    sums: str

    estimated_bytes = 18 * BLOCK

    @property
    def packing(self) -> Packing:
        return Packing(self.bits, ceil(self.width / 2))

    @property
    def template(self) -> str:
        return "add_values" if self.events is InputKind.VALUES else "add_counts"

    @property
    def name(self) -> str:
        return _named("add", self.events, self.width, f"{self.bits}bit", self.sums)

    @property
    def helpers(self) -> tuple[str, ...]:
        return ("pairs",) if self.events is InputKind.SPIKES else ("pairs", "total")


@dataclass(frozen=True)
class AddPlainRows(CKernel):
    """The same from rows of bytes or floats. For `few` events the sums stay in memory."""

    events: InputKind
    width: int
    sums: str
    few: bool

    estimated_bytes = 14 * BLOCK

    @property
    def template(self) -> str:
        return "add_few" if self.few else "add_plain"

    @property
    def name(self) -> str:
        return _named(self.template, self.events, self.width, self.sums)


@dataclass(frozen=True)
class AddSignedBytes(CKernel):
    """`AddRows` in its most common case: spikes, whole blocks of 8-bit weights, and 16-bit sums."""

    template = name = "add_signed_bytes"
    helpers = ("pairs",)


@dataclass(frozen=True)
class KeepEvents(CKernel):
    """Lists the events that have a row in a block."""

    events: InputKind
    slots: str

    template = "keep_events"

    @property
    def name(self) -> str:
        return _named("keep", self.events, self.slots)


@dataclass(frozen=True)
class AddSingly(CKernel):
    events: InputKind
    sums: str
    starts: str
    columns: str

    template = "add_singly"

    @property
    def name(self) -> str:
        return _named("add_singly", self.events, self.sums, self.starts, self.columns)


@dataclass(frozen=True)
class AddDepthwise(CKernel):
    """Each of `taps` is an offset into the sums and one into the weights. A channel has `width` outputs."""

    events: InputKind
    sums: str
    width: int
    taps: tuple[tuple[int, int], ...] = ((0, 0),)
    label: str = ""

    template = "add_depthwise"

    @property
    def name(self) -> str:
        return _named("add_depthwise", self.events, self.width, self.sums, self.label)


@dataclass(frozen=True)
class WeighWindow(CKernel):
    """Gives `width` sums over all the values of a window, which are so many `pairs`."""

    pairs: int
    width: int
    bits: int
    sums: str

    template = "weigh_window"
    helpers = ("pairs",)
    estimated_bytes = 260

    @property
    def packing(self) -> Packing:
        return Packing(self.bits, self.width)

    @property
    def name(self) -> str:
        return _named("weigh_window", self.pairs, self.width, f"{self.bits}bit", self.sums)


@dataclass(frozen=True)
class Saturate(CKernel):
    """Limits a value to the range of a signed integer of so many `bits`."""

    bits: int

    template = "saturate"
    estimated_bytes = 0

    @property
    def name(self) -> str:
        return _named("saturate", self.bits)
