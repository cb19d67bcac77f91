"""The flags that say how to read data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from snn_deploy.cli.options import UsageError, number, option, shape

if TYPE_CHECKING:
    from snn_deploy.data import Samples

DATA = "Data"
EVENTS = "Event recordings"


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    data: Annotated[
        str | None,
        option(
            "DATA",
            "Samples, and labels if there are any: an .npz with x and y, a .csv, .wav, .mat or .h5, "
            "a folder with a folder for each class, or file.py:function that gives a Dataset.",
            DATA,
        ),
    ] = None
    labels: Annotated[Path | None, option("FILE", "The labels, as an array or as text.", DATA)] = None
    classes: Annotated[
        str | None,
        option(
            "a,b,c|text|number",
            "The class folders in the order of the model's outputs; or text, to sort their names; "
            "or number, if a name is its class. With --labels, text and number say how files sort.",
            DATA,
        ),
    ] = None
    predict: Annotated[
        str | None,
        option("FILE.py:NAME", "A function from the model's output, samples first, to class scores.", DATA),
    ] = None
    temporal: Annotated[
        bool | None,
        typer.Option(
            "--temporal/--static",
            help="The data is [N,T,...], with a frame for each step; or it has no time axis. "
            "By default the model shows which.",
            rich_help_panel=DATA,
            show_default=False,
        ),
    ] = None
    divide_by: Annotated[
        float | None,
        option("N", "Divide the stored numbers by this. By default 8-bit images are divided by 255.", DATA),
    ] = None
    limit: Annotated[int | None, option("N", "Use only the first N samples.", DATA, min=1)] = None
    mean: Annotated[
        str | None,
        option(
            "NUMBERS",
            "Subtract this, after any division: one number, or one for each channel, as 0.49,0.48,0.45.",
            DATA,
        ),
    ] = None
    std: Annotated[str | None, option("NUMBERS", "Divide by this, after --mean.", DATA)] = None
    sensor: Annotated[
        str | None,
        option(
            "SIZES",
            "Read the data as raw events from this sensor: polarities,height,width (2,34,34) "
            "or channels (700). It needs --steps.",
            EVENTS,
        ),
    ] = None
    bin: Annotated[
        str | None,
        option(
            "TIME",
            "The duration of a step, such as 1ms. By default a recording is cut into --steps equal bins.",
            EVENTS,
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
    time_unit: Annotated[
        Literal["s", "ms", "us"] | None,
        option(None, "The unit of the stored times. By default integers are us, and floats s.", EVENTS),
    ] = None

    def __post_init__(self) -> None:
        if self.sensor is not None:
            object.__setattr__(self, "temporal", True)
        elif self.bin is not None or self.from_first_event or self.time_unit:
            raise UsageError(
                "--time-unit, --bin and --from-first-event are for events; add --sensor, as 2,34,34 or 700"
            )

    @property
    def files(self) -> tuple[str | Path | None, ...]:
        return self.data, self.labels, self.predict

    def normalisation(self) -> tuple[list[float] | None, list[float] | None]:
        """`--mean` and `--std`."""
        return _numbers(self.mean, "--mean"), _numbers(self.std, "--std")

    def unnormalised(self) -> "DataOptions":
        return replace(self, mean=None, std=None)

    def open(self, steps: int | None = None, source: str | Path | None = None) -> "Samples":
        """`steps` is for events. Another `source` is read in the same way, but whole, with its own labels."""
        if source is not None:
            return replace(self, data=str(source), labels=None, limit=None).open(steps)
        if self.data is None:
            raise UsageError("this command runs the network on samples; give them as --data test.npz")
        mean, std = self.normalisation()

        from snn_deploy.data import Events, open_samples

        if self.sensor is None:
            return open_samples(
                self.data,
                labels=self.labels,
                limit=self.limit,
                mean=mean,
                std=std,
                classes=self.classes,
                predict=self.predict,
                divide_by=self.divide_by,
            )
        if steps is None:
            raise UsageError("--sensor needs --steps, the number of bins to count the events into")
        return (
            Events(
                self.data,
                shape(self.sensor, "--sensor"),
                steps,
                bin=self.bin,
                from_first_event=self.from_first_event,
                time_unit=self.time_unit,
                labels=self.labels,
                limit=self.limit,
                mean=mean,
                std=std,
                classes=self.classes,
            )
            .scored_by(predict=self.predict)
            .divided_by(self.divide_by)
        )


def _numbers(text: str | None, flag: str) -> list[float] | None:
    return None if text is None else [number(part, flag) for part in text.strip("()[], ").split(",")]
