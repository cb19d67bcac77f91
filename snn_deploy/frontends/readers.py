"""Readers of network files. A package registers one under the suffix that it reads, without the dot."""

from importlib.metadata import entry_points
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from snn_deploy import ir

if TYPE_CHECKING:
    from snn_deploy.data import Samples

ENTRY_POINTS = "snn_deploy.readers"


class Reader(Protocol):
    def __call__(
        self,
        path: Path,
        samples: "Samples | None",
        *,
        steps: int | None,
        temporal: bool | None,
        signal: ir.Signal | None,
    ) -> ir.Graph:
        """What is None, the user has not said. A reader that has a keyword `dt` is also given `--dt`."""


def reader_of(suffix: str) -> Reader | None:
    found = entry_points(group=ENTRY_POINTS, name=suffix.lower().removeprefix("."))
    return next((each.load() for each in found), None)


def options_taken(reader: Reader, **options: Any) -> dict[str, Any]:
    """Those of the `options` that the reader has a keyword for."""
    return {name: value for name, value in options.items() if name in signature(reader).parameters}
