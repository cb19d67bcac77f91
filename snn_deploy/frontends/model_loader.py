"""Build the model that `file.py:name` or `package.module:name` names."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from snn_deploy.files.user_code import resolve, running
from snn_deploy.frontends.weights import load_weights
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.watch.devices import OnCpu
from snn_deploy.watch.settings import Settings, literal, parse_settings, set_attributes


def build_model(
    spec: str, arguments: Sequence[str] = (), weights: Path | None = None, settings: Settings = ()
) -> nn.Module:
    """`spec` names a model, or a class or function that gives one from `key=value` arguments.

    `settings`, each `path.to.attribute=value`, are made after the weights are loaded.
    """
    keywords, attributes = dict(map(_keyword, arguments)), parse_settings(settings)
    with nullcontext() if torch.cuda.is_available() else OnCpu():
        model = resolve(spec)
        if isinstance(model, nn.Module):
            if keywords:
                raise DeployError(f"{spec} is a model that is already built, so it takes no --arg")
        elif callable(model):
            model = _call(model, keywords, spec)
    if not isinstance(model, nn.Module):
        raise DeployError(f"{spec} gives a {type(model).__name__}, not a torch.nn.Module")
    if weights is None:
        warn(f"With no --weights given, {spec} has the weights that it was built with.")
    else:
        load_weights(model, Path(weights))
    set_attributes(model, attributes)
    return model


def _call(factory: Any, keywords: dict[str, Any], spec: str) -> Any:
    with running(f"build {spec}"):
        try:
            return factory(**keywords)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            raise DeployError(f"cannot build {spec}: {error}; give arguments as --arg key=value") from error


def _keyword(argument: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in argument.partition("="))
    if not equals or not key.isidentifier():
        raise DeployError(f"--arg takes key=value, not {argument!r}")
    return key, literal(text)
