"""`snn-deploy check`."""

from typing import Annotated

import typer

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions
from snn_deploy.cli.options import Json, one_of
from snn_deploy.cli.output import show
from snn_deploy.errors import Refusal


def check(
    model: ModelOptions,
    data: DataOptions,
    target: Annotated[
        str | None, typer.Option(help="Check one target, and exit 1 if it is blocked.", callback=one_of())
    ] = None,
    input_shape: Annotated[
        str | None, typer.Option(help="The shape of one sample, such as 3,32,32, in place of --data.")
    ] = None,
    json: Json = False,
) -> None:
    """Show the captured layers, the latency and buffers that shifts add, and every blocker."""
    shape = None if input_shape is None else _shape(input_shape)

    from snn_deploy.api import checking
    from snn_deploy.report.deployment import check_report

    samples = data.open(model.steps) if data.data else None
    result = checking.check(model.load(samples, data.temporal, shape), target, data=samples)
    show(json, result.to_dict(), lambda: check_report(result, with_reasons=target is None))
    if target and not result.ready:
        raise Refusal(f"run on {target}", result.blockers[target])


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(size) for size in text.replace("x", ",").split(","))
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not a shape such as 3,32,32", param_hint="--input-shape"
        ) from None
