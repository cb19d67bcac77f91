"""What the public functions take alike: a model or the graph of one, and a target's options."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from snn_deploy import ir
from snn_deploy.api.capturing import capture
from snn_deploy.api.source_models import read_with
from snn_deploy.data import Samples, open_samples
from snn_deploy.deployment.preparation import Prepared, prepare
from snn_deploy.deployment.request import LOIHI, Request, target_request
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.validation import described
from snn_deploy.plugins.registry import applicable, refuse_taken_names
from snn_deploy.targets import load_target


def graph_of(given: ir.Graph | nn.Module, samples: Samples | None) -> ir.Graph:
    """A model is captured as it shows itself; `capture` takes the options for one that needs them."""
    if isinstance(given, ir.Graph):
        return read_with(given, samples)
    if isinstance(given, str | Path):
        raise DeployError(f"expected a model or a graph, not the name {given}; open it with snn_deploy.load")
    if not isinstance(given, nn.Module):
        raise DeployError(f"expected a torch.nn.Module or a graph, not {described(given)}")
    if samples is None:
        raise DeployError("a model must be run to be understood; pass a few samples as `data`")
    return capture(given, samples)


def prepared_for(
    request: Request, given: ir.Graph | nn.Module, samples: Samples, calibration: Any, *, scored: bool
) -> Prepared:
    graph = graph_of(given, samples)
    return prepare(
        graph, samples, request, None if calibration is None else open_samples(calibration), scored
    )


def integer_request(
    precision: str, name: str | None, options: dict[str, Any], function: Callable[..., Any]
) -> Request | None:
    """Whose integers `function` is asked to judge; None in float."""
    if precision not in ("float", "fixed"):
        raise DeployError(f"there is no precision {precision!r}; choose float or fixed")
    if name is None and precision == "float":
        applicable(options, (), f"{function.__name__} in float")
        return None
    name = LOIHI if name is None else name
    if "fixed" not in load_target(name).precisions:
        raise DeployError(
            f"{name} has no integers; leave out --target and --precision to {function.__name__} it in float"
        )
    if precision != "fixed":
        raise DeployError(f"--target chooses whose integers are judged; add --precision fixed for {name}'s")
    refuse_hidden_options(name, function)
    return target_request(name, options, precision, runs=False)


def refuse_idle_calibration(calibration: Any, has_integers: bool) -> None:
    if calibration is not None and not has_integers:
        raise DeployError("--calibration scales integers; add --precision fixed, or leave it out")


def refuse_hidden_options(target: str, function: Callable[..., Any]) -> None:
    """A keyword that is `function`'s own would never reach the target."""
    parameters = inspect.signature(function).parameters.values()
    refuse_taken_names(target, [each.name for each in parameters if each.kind is not each.VAR_KEYWORD])
