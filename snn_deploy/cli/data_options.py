"""The flags that say how to read data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from snn_deploy.cli.options import number

if TYPE_CHECKING:
    from snn_deploy.data import Samples

DATA = "Data"
EVENTS = "Event recordings"


def _numbers(text: str | None) -> list[float] | None:
    return None if text is None else [number(part) for part in text.split(",")]


def _sizes(text: str) -> list[int]:
    try:
        return [int(part) for part in text.strip("()[] ").lower().replace("x", ",").split(",")]
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not such as 2,34,34 or 700", param_hint="--sensor") from None


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    data: Annotated[
        str | None,
        typer.Option(
            help="A data file, a folder of images by class, or file.py:function.", rich_help_panel=DATA
        ),
    ] = None
    labels: Annotated[
        Path | None, typer.Option(help="Labels, where the data holds none.", rich_help_panel=DATA)
    ] = None
    temporal: Annotated[
        bool,
        typer.Option(
            "--temporal", help="Axis 1 is time; values are taken as they are.", rich_help_panel=DATA
        ),
    ] = False
    limit: Annotated[
        int | None, typer.Option(min=1, help="Use only the first N samples.", rich_help_panel=DATA)
    ] = None
    mean: Annotated[
        str | None,
        typer.Option(help="Subtract this from each channel: 0.49,0.48,0.45.", rich_help_panel=DATA),
    ] = None
    std: Annotated[str | None, typer.Option(help="Then divide by this.", rich_help_panel=DATA)] = None
    sensor: Annotated[
        str | None,
        typer.Option(
            help="The data is events, from polarities,height,width (2,34,34) or channels (700).",
            rich_help_panel=EVENTS,
        ),
    ] = None
    bin: Annotated[
        str | None,
        typer.Option(
            help="The time of a step, such as 1ms; by default a recording is cut into --steps equal bins.",
            rich_help_panel=EVENTS,
        ),
    ] = None
    from_first_event: Annotated[
        bool,
        typer.Option(
            "--from-first-event",
            help="Count time from each recording's first event, not from 0.",
            rich_help_panel=EVENTS,
        ),
    ] = False

    def __post_init__(self) -> None:
        if self.sensor is not None:
            object.__setattr__(self, "temporal", True)
        elif self.bin is not None or self.from_first_event:
            raise typer.BadParameter("events need it, such as 2,34,34 or 700", param_hint="--sensor")

    @property
    def files(self) -> tuple[str | Path | None, ...]:
        return self.data, self.labels

    def open(self, steps: int | None = None, source: str | Path | None = None) -> "Samples":
        """`steps` is for events. Another `source` is read in the same way, but whole, with its own labels."""
        if source is not None:
            return replace(self, data=str(source), labels=None, limit=None).open(steps)
        if self.data is None:
            raise typer.BadParameter("this command needs data", param_hint="--data")
        if self.sensor is not None and steps is None:
            raise typer.BadParameter(
                "events need the number of steps to count them into", param_hint="--steps"
            )
        from snn_deploy.data import Events, open_samples

        mean, std = _numbers(self.mean), _numbers(self.std)
        if self.sensor is None or steps is None:
            return open_samples(self.data, labels=self.labels, limit=self.limit, mean=mean, std=std)
        return Events(
            self.data,
            _sizes(self.sensor),
            steps,
            bin=self.bin,
            from_first_event=self.from_first_event,
            labels=self.labels,
            limit=self.limit,
            mean=mean,
            std=std,
        )
