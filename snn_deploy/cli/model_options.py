"""The flags that say how to build and call a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.options import Seed

if TYPE_CHECKING:
    from torch import nn

    from snn_deploy.data import Samples
    from snn_deploy.ir import Graph

MODEL = "Model"


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: Annotated[
        str, typer.Argument(help="file.py:name, package.module:name, a checkpoint of ours, .nir or .net.")
    ]
    weights: Annotated[
        Path | None, typer.Option(help="A checkpoint to load into the model.", rich_help_panel=MODEL)
    ] = None
    arg: Annotated[
        list[str] | None, typer.Option(help="key=value for the model's constructor.", rich_help_panel=MODEL)
    ] = None
    set: Annotated[
        list[str] | None,
        typer.Option(
            help="path.to.attribute=value on the built model; *.T=4 sets every T.", rich_help_panel=MODEL
        ),
    ] = None
    pick: Annotated[
        str | None,
        typer.Option(
            "--output",
            metavar="N|KEY",
            help="Which of the things that forward returns.",
            rich_help_panel=MODEL,
        ),
    ] = None
    steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Time steps, where the model does not tell; the bins of event recordings.",
            rich_help_panel=MODEL,
        ),
    ] = None
    layout: Annotated[
        Literal["b", "tb", "bt", "step", "merged", "batch_merged", "last"] | None,
        typer.Option(help="What forward takes, where that is ambiguous.", rich_help_panel=MODEL),
    ] = None
    input_kind: Annotated[
        Literal["spikes", "analog"] | None,
        typer.Option(
            help="By default images are analog, and event counts are spikes.", rich_help_panel=MODEL
        ),
    ] = None
    dt: Annotated[
        float | None, typer.Option(help="Seconds a step, for .nir files.", rich_help_panel=MODEL)
    ] = None
    nir_reset: Annotated[
        Literal["hard", "subtract", "subtract-next"] | None,
        typer.Option(help="The reset that another tool's .nir file was trained with.", rich_help_panel=MODEL),
    ] = None
    seed: Seed = 0

    @property
    def files(self) -> tuple[str | Path | None, ...]:
        return self.model, self.weights

    def build(self) -> "nn.Module":
        from snn_deploy.api.capturing import build_module

        return build_module(
            self.model, weights=self.weights, arguments=self.arg or (), settings=self.set or ()
        )

    def load(
        self, samples: "Samples | None", temporal: bool, input_shape: tuple[int, ...] | None = None
    ) -> "Graph":
        from snn_deploy.api.capturing import load

        return load(
            self.model,
            samples,
            weights=self.weights,
            arguments=self.arg or (),
            settings=self.set or (),
            steps=self.steps,
            layout=self.layout,
            temporal=temporal or None,
            input_kind=self.input_kind,
            input_shape=input_shape,
            dt=self.dt,
            nir_reset=self.nir_reset,
            seed=self.seed,
            output=self.pick,
        )


def load(model: ModelOptions, data: DataOptions) -> tuple["Graph", "Samples"]:
    samples = data.open(model.steps)
    return model.load(samples, data.temporal), samples
