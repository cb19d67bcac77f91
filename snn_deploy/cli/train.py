"""`snn-deploy train`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from snn_deploy.cli.data_options import DATA, DataOptions
from snn_deploy.cli.model_options import MODEL
from snn_deploy.cli.options import Device, Json
from snn_deploy.cli.output import refuse_overwriting, show

if TYPE_CHECKING:
    from snn_deploy.api.training import TrainingResult

RECIPE = "Recipe (each overrides the preset)"


def _option(text: str, panel: str = RECIPE) -> Any:
    return typer.Option(help=text, rich_help_panel=panel)


def train(
    arch: Annotated[
        str,
        typer.Argument(
            help="demo, resnet18|19|20|34, sew-resnet18|19|20, sew-resnet19-rte, sew-resnet20-rte, "
            "vgg9 or spikformer."
        ),
    ],
    data: DataOptions,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .safetensors checkpoint to write.")],
    test_data: Annotated[str | None, _option("Report the final accuracy on this data.", DATA)] = None,
    preset: Annotated[
        str | None,
        typer.Option(
            help="A TOML file, ts-cifar, ts-cifar10-dvs, ts-imagenet, "
            "rte-cifar, rte-svhn or rte-tiny-imagenet."
        ),
    ] = None,
    steps: Annotated[
        int | None, _option("Time steps: 4 by default for images; the bins of events.", MODEL)
    ] = None,
    width: Annotated[float | None, _option("Multiplies every layer's channels.", MODEL)] = None,
    shift: Annotated[
        Literal["none", "paper", "past"] | None, _option("The temporal shift; past adds no latency.", MODEL)
    ] = None,
    shift_on: Annotated[
        Literal["spikes", "currents"] | None, _option("What the shift moves; spikes by default.", MODEL)
    ] = None,
    method: Annotated[
        Literal["ce", "tet", "at", "rat", "trades", "rte"] | None, _option("tet by default.")
    ] = None,
    epochs: Annotated[int | None, _option("10 by default.")] = None,
    batch_size: Annotated[int | None, _option("Over all ranks; 64 by default.")] = None,
    lr: Annotated[float | None, _option("The first learning rate; 0.003 by default.")] = None,
    eps: Annotated[str | None, _option("The attack's L-infinity radius; 8/255 by default.")] = None,
    gamma: Annotated[float | None, _option("Weight of the trades and rte divergence; 6 by default.")] = None,
    sr: Annotated[float | None, _option("Weight of sparse-gradient regularisation; 0 by default.")] = None,
    augment: Annotated[str | None, _option("Such as crop,flip,cutout; none by default.")] = None,
    seed: Annotated[int | None, _option("Seed of every random draw; 0 by default.")] = None,
    arg: Annotated[list[str] | None, _option("key=value for any other key of a preset.")] = None,
    init: Annotated[Path | None, typer.Option(help="Start from this checkpoint's weights.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue an interrupted run.")] = False,
    device: Device = "cpu",
    json: Json = False,
) -> None:
    """Train a network of the zoo, and write a checkpoint that the other commands take as MODEL."""
    if malformed := [pair for pair in arg or () if "=" not in pair]:
        raise typer.BadParameter(f"expected key=value, not {malformed[0]!r}", param_hint="--arg")
    refuse_overwriting([output], [*data.files, test_data, preset, init])
    flags = {
        "steps": steps,
        "width": width,
        "shift": shift,
        "shift_on": shift_on,
        "temporal": data.temporal or None,
        "mean": data.mean,
        "std": data.std,
        "method": method,
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": lr,
        "eps": eps,
        "gamma": gamma,
        "sr": sr,
        "augment": augment,
        "seed": seed,
    }
    options: dict[str, Any] = dict(pair.split("=", 1) for pair in arg or ())
    options |= {key: value for key, value in flags.items() if value is not None}
    raw = replace(data, mean=None, std=None)  # the network normalises, so eps is in raw units

    from snn_deploy.api import training

    result = training.train(
        arch,
        raw.open(steps),
        output,
        options,
        preset=preset,
        test_data=None if test_data is None else raw.open(steps, test_data),
        warm_start=init,
        device=device,
        resume=resume,
    )
    show(json, result.to_dict(), lambda: _summary(result))


def _summary(result: "TrainingResult") -> str:
    network, recipe = result.architecture, result.recipe
    shift = "none" if network["shift"] == "none" else f"{network['shift']}, on {network['shift_on']}"
    lines = [
        f"{network['name']}: {result.parameters:,} parameters, T={network['steps']}, shift: {shift}",
        f"{recipe['method']} on {result.samples:,} samples; last epoch's loss {result.losses[-1]:.4f}",
    ]
    if result.accuracy is not None:
        lines.append(f"test accuracy {result.accuracy:.2%}")
    return "\n".join([*lines, f"wrote {result.checkpoint}"])
