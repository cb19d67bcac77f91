"""`snn-deploy check`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from snn_deploy.cli.config import as_toml, keys_of
from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions
from snn_deploy.cli.options import Force, Json, one_of, option, shape
from snn_deploy.cli.output import invocation, refuse_overwriting, show
from snn_deploy.files import write_text
from snn_deploy.messages.errors import DeployError, Refusal
from snn_deploy.messages.progress import log
from snn_deploy.plugins.options import files_among

_NOT_SHARED = ("target", "config", "save_config", "force", "json")


def check(
    model: ModelOptions,
    data: DataOptions,
    target: Annotated[
        str | None, option("NAME", "Check only this target, and exit 1 if it is blocked.", callback=one_of())
    ] = None,
    input_shape: Annotated[
        str | None, option("SIZES", "The shape of one sample, such as 3,32,32, in place of --data.")
    ] = None,
    save_config: Annotated[
        Path | None, option("FILE", "Write this command's flags to a TOML file, for --config.")
    ] = None,
    force: Force = False,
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
    refuse_overwriting([save_config], [*model.files, *data.files, *files_among(options)], force)

    from snn_deploy.api import checking
    from snn_deploy.report.deployment import check_report
    from snn_deploy.targets.target import working_targets

    # Said before the slow capture. The layers are still worth checking, for another machine.
    cannot_run = {
        name: each.unavailable
        for name, each in working_targets()
        if each.unavailable and target in (None, name)
    }
    for reason in dict.fromkeys(cannot_run.values()):
        log.warning("Not every target runs here: %s", reason)

    samples = data.open(model.steps) if data.data else None
    graph = replace(model, untrained=True).load(samples, data.temporal, sizes)
    result = checking.check(graph, target, data=samples, **options)
    show(
        json, result.to_dict(), lambda: check_report(result, with_reasons=target is None or bool(cannot_run))
    )
    if target in cannot_run:
        raise DeployError(f"{target} cannot run here: {cannot_run[target]}")
    if target and not result.ready:
        raise Refusal(f"run on {target}", result.blockers[target])
    if save_config:
        for_target = {"target": target, **options} if target else {}
        write_text(save_config, as_toml(_shared_flags(), {"check": for_target, "export": for_target}), force)
        log.info("Wrote %s", save_config)


def _shared_flags() -> dict[str, Any]:
    """What the user said of the model and the data, by its keys in a file."""
    context = invocation.get()
    return {
        keys_of(each)[0]: context.params[each.name]
        for each in context.command.params
        if each.name in context.params.keys() - _NOT_SHARED
        and context.get_parameter_source(each.name).name != "DEFAULT"
    }
