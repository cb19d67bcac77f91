"""`snn-deploy check`."""

from typing import Annotated, Any

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions
from snn_deploy.cli.options import Json, one_of, option, shape
from snn_deploy.cli.output import show
from snn_deploy.messages.errors import Refusal


def check(
    model: ModelOptions,
    data: DataOptions,
    target: Annotated[
        str | None, option("NAME", "Check only this target, and exit 1 if it is blocked.", callback=one_of())
    ] = None,
    input_shape: Annotated[
        str | None, option("SIZES", "The shape of one sample, such as 3,32,32, in place of --data.")
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Show the layers of a model, and which targets can run it.

    Read the table first: every other command works on these layers. A blocked target names each layer in
    its way, with the reason and a way out.

    \b
      snn-deploy check model.py:Net --weights best.pth --data test.npz
    """
    sizes = None if input_shape is None else shape(input_shape, "--input-shape")

    from snn_deploy.api import checking
    from snn_deploy.report.deployment import check_report

    samples = data.open(model.steps) if data.data else None
    graph = model.load(samples, data.temporal, sizes)
    result = checking.check(graph, target, data=samples, **options)
    show(json, result.to_dict(), lambda: check_report(result, with_reasons=target is None))
    if target and not result.ready:
        raise Refusal(f"run on {target}", result.blockers[target])
