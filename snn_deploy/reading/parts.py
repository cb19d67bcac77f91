"""The reading that every command works from, with the evidence for each part of it."""

from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Generic, TypeVar

Value = TypeVar("Value", covariant=True)


class Evidence(StrEnum):
    """In the order in which evidence counts."""

    GIVEN = "given"
    FILE = "file"
    MODEL = "model"
    LABELS = "labels"
    CONVENTION = "convention"


@dataclass(frozen=True)
class Part(Generic[Value]):
    """`why` is a clause that names the evidence, where `source` alone does not."""

    value: Value
    source: Evidence
    why: str = ""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The parts are in the order in which they apply to the data.

    `stored_as` is the data's type. `time_axis` counts the samples as axis 0, and is None for static data.
    `shape` is that of one sample as the model takes it, with any time first. `output` is the entry that is
    taken, if the model returns a tuple or a dict.
    """

    stored_as: Part[str | None]
    time_axis: Part[int | None]
    divide_by: Part[float]
    mean: Part[tuple[float, ...] | None]
    std: Part[tuple[float, ...] | None]
    shape: Part[tuple[int, ...]]
    input_kind: Part[str | None]
    layout: Part[str | None]
    steps: Part[int | None]
    output: Part[str] | None = None
    scoring: Part[str | None] | None = None

    def parts(self) -> dict[str, Part[object]]:
        found = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: part for name, part in found.items() if part is not None}
