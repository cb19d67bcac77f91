"""The flags that say how to read data."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from snn_deploy.cli.options import number

if TYPE_CHECKING:
    from snn_deploy.data import Samples

DATA = "Data"


def _numbers(text: str | None) -> list[float] | None:
    return None if text is None else [number(part) for part in text.split(",")]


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

    @property
    def files(self) -> tuple[str | Path | None, ...]:
        return self.data, self.labels

    def open(self) -> "Samples":
        if self.data is None:
            raise typer.BadParameter("this command needs data", param_hint="--data")
        from snn_deploy.data import open_samples

        mean, std = _numbers(self.mean), _numbers(self.std)
        return open_samples(self.data, labels=self.labels, limit=self.limit, mean=mean, std=std)
