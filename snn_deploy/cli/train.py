"""`snn-deploy train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.options import Device, Force, Json, UsageError, option
from snn_deploy.cli.output import show
from snn_deploy.files import check_output

if TYPE_CHECKING:
    from snn_deploy.api.training import TrainingResult

NETWORK = "Network"
RECIPE = "Recipe"


def train(
    arch: Annotated[
        str,
        typer.Argument(
            metavar="ARCH",
            help="demo, resnet18|19|20|34, sew-resnet18|19|20, sew-resnet19-rte, sew-resnet20-rte, "
            "vgg9 or spikformer.",
        ),
    ],
    data: DataOptions,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The .safetensors checkpoint to write.")
    ],
    test_data: Annotated[str | None, option("DATA", "Report the final accuracy on this data.")] = None,
    preset: Annotated[
        str | None,
        option(
            "NAME|FILE",
            "A paper's settings: ts-cifar, ts-cifar10-dvs, ts-imagenet, rte-cifar, rte-svhn or "
            "rte-tiny-imagenet; or a TOML file. Flags override it.",
        ),
    ] = None,
    steps: Annotated[
        int | None, option("T", "Time steps: by default 4 for images. For events, the bins.", NETWORK)
    ] = None,
    width: Annotated[
        float | None, option("FACTOR", "Multiply every layer's channels by this.", NETWORK)
    ] = None,
    shift: Annotated[
        Literal["none", "paper", "past"] | None,
        option(None, "TS-SNN's temporal shift: none, the paper's, or one that adds no latency.", NETWORK),
    ] = None,
    shift_on: Annotated[
        Literal["spikes", "currents"] | None,
        option(None, "What the shift moves. By default spikes.", NETWORK),
    ] = None,
    method: Annotated[
        Literal["ce", "tet", "at", "rat", "mppd", "trades", "rte"] | None,
        option(None, "The loss; the last five train against attacks. By default tet.", RECIPE),
    ] = None,
    epochs: Annotated[int | None, option("N", "Passes over the data. By default 10.", RECIPE)] = None,
    batch_size: Annotated[
        int | None, option("N", "Samples in a batch, over all processes. By default 64.", RECIPE)
    ] = None,
    lr: Annotated[float | None, option("RATE", "The first learning rate. By default 0.003.", RECIPE)] = None,
    eps: Annotated[
        str | None, option("RADIUS", "The most that an attack may change a value. By default 8/255.", RECIPE)
    ] = None,
    gamma: Annotated[
        float | None,
        option("WEIGHT", "The weight of the divergence in trades and rte. By default 6.", RECIPE),
    ] = None,
    sr: Annotated[
        float | None, option("WEIGHT", "The weight of sparse-gradient regularisation. By default 0.", RECIPE)
    ] = None,
    augment: Annotated[
        str | None, option("NAMES", "Augmentations, such as crop,flip,cutout. By default none.", RECIPE)
    ] = None,
    seed: Annotated[int | None, option("N", "The seed of every random draw. By default 0.", RECIPE)] = None,
    arg: Annotated[
        list[str] | None, option("KEY=VALUE", "Any other key of a preset. May be repeated.", RECIPE)
    ] = None,
    init: Annotated[Path | None, option("FILE", "Start from this checkpoint's weights.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue an interrupted run of the same command.")
    ] = False,
    device: Device = "cpu",
    force: Force = False,
    json: Json = False,
) -> None:
    """Train a network of the TS-SNN and RTE papers.

    The other commands take the checkpoint as their MODEL, with no more flags.

    \b
      snn-deploy train resnet20 --data train.npz --test-data test.npz --shift paper -o net.safetensors
    """
    if malformed := [pair for pair in arg or () if "=" not in pair]:
        raise UsageError(f"--arg takes key=value, not {malformed[0]!r}")
    check_output(output, [*data.files, test_data, preset, init], force=force, weights=True)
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
    raw = data.unnormalised()  # the network normalises, so eps is in raw units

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
        force=force,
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
        lines.append(f"Test accuracy: {result.accuracy:.2%}")
    return "\n".join([*lines, f"Wrote {result.checkpoint}"])
