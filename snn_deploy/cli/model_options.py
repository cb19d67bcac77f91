"""The flags that say how to build and call a model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from snn_deploy.cli.config import values_of
from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.options import UsageError, option
from snn_deploy.cli.output import invocation

if TYPE_CHECKING:
    from torch import nn

    from snn_deploy.data import Samples
    from snn_deploy.ir import Graph

MODEL = "Model"


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A class or function that gives the nn.Module, as file.py:name or package.module:name; "
            "a .safetensors file from snn-deploy train; or a .nir or .net file.",
            rich_help_panel=MODEL,
        ),
    ]
    weights: Annotated[
        Path | None, option("FILE", "The trained weights, from torch.save or in .safetensors.", MODEL)
    ] = None
    weights_key: Annotated[
        str | None, option("KEY", "Which network to take, if the checkpoint holds several.", MODEL)
    ] = None
    ignore_keys: Annotated[
        list[str] | None,
        option("PATTERN", "Pass over these keys of the checkpoint, as 'aux_head.*'. May be repeated.", MODEL),
    ] = None
    untrained: Annotated[
        bool,
        typer.Option("--untrained", help="Go on with weights that are random.", rich_help_panel=MODEL),
    ] = False
    arg: Annotated[
        list[str] | None,
        option("KEY=VALUE", "An argument for the class or function. May be repeated.", MODEL),
    ] = None
    set: Annotated[
        list[str] | None,
        option(
            "PATH=VALUE",
            "Change an attribute of the built model, as head.lif.decay=0.5; '*.T=4' sets every T. "
            "May be repeated.",
            MODEL,
        ),
    ] = None
    call: Annotated[
        list[str] | None,
        option("KEY=VALUE", "A further argument for forward, beside the data. May be repeated.", MODEL),
    ] = None
    pick: Annotated[
        str | None,
        typer.Option(
            "--output",
            metavar="N|KEY",
            help="Which entry to take, if forward returns a tuple or a dict. By default the first.",
            rich_help_panel=MODEL,
        ),
    ] = None
    steps: Annotated[
        int | None,
        option(
            "T",
            "The number of time steps, if neither the model nor the data tells it. "
            "Event recordings are counted into this many bins.",
            MODEL,
            min=1,
        ),
    ] = None
    layout: Annotated[
        Literal["b", "tb", "bt", "step", "merged", "batch_merged", "last"] | None,
        option(
            None,
            "What forward takes, if you are asked. In that order: [B,...], [T,B,...], [B,T,...], "
            "one step a call, [T*B,...], [B*T,...] or [B,...,T].",
            MODEL,
        ),
    ] = None
    input_kind: Annotated[
        Literal["spikes", "analog"] | None,
        option(None, "What the input is. By default its values show it.", MODEL),
    ] = None
    dt: Annotated[
        float | None, option("SECONDS", "The time step of a .nir file that is read or written.", MODEL)
    ] = None
    nir_reset: Annotated[
        Literal["hard", "hard-at", "subtract", "subtract-next", "hard-next", "subtract-again", "subtract-all"]
        | None,
        option(None, "The reset that another tool's .nir file was trained with; NIR cannot store it.", MODEL),
    ] = None
    seed: Annotated[int, option("N", "The seed of every random draw.", MODEL, min=0, max=2**32 - 1)] = 0

    @property
    def files(self) -> tuple[str | Path | None, ...]:
        return self.model, self.weights

    @property
    def checkpoint(self) -> str | None:
        if self.weights:
            return str(self.weights)
        return self.model if self.model.lower().endswith(".safetensors") else None

    def build(self) -> "nn.Module":
        from snn_deploy.api.capturing import build_module

        return build_module(self.model, **self._building())

    def _building(self) -> dict[str, Any]:
        import torch

        torch.manual_seed(self.seed)  # for weights that stay random
        return {
            "weights": self.weights,
            "arguments": self.arg or (),
            "settings": self.set or (),
            "untrained": self.untrained,
            "weights_key": self.weights_key,
            "ignore_keys": self.ignore_keys or (),
        }

    def load(
        self, samples: "Samples | None", temporal: bool | None, input_shape: tuple[int, ...] | None = None
    ) -> "Graph":
        from snn_deploy.api.capturing import load

        return load(
            self.model,
            samples,
            **self._building(),
            steps=self.steps,
            layout=self.layout,
            temporal=temporal,
            call=self.call or (),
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


def output_path(given: Path | None, model: ModelOptions, request: str) -> tuple[Path, ModelOptions]:
    """Without -o, `--output` is the path, and so picks nothing from what the model returns."""
    if given is not None:
        return given, model
    if model.pick is None or _config_picks_an_output():
        raise UsageError(request)
    return Path(model.pick), replace(model, pick=None)


def _config_picks_an_output() -> bool:
    """Then `--output` cannot also be the path: the file's is a number, or a typed one would hide it."""
    meta = invocation.get().meta
    stored = [str(config.values["output"]) for config in meta["configs"] if "output" in config.values]
    return bool(stored) and (stored[-1].isdecimal() or bool(values_of(["--output"], meta["typed"])))
