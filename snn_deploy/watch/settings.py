"""Attributes of a built model that the user sets by path, such as the `T` that no checkpoint holds."""

import ast
from collections.abc import Mapping, MutableMapping, Sequence
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

from snn_deploy.files.user_code import running
from snn_deploy.messages.errors import DeployError

Settings = Mapping[str, Any] | Sequence[str]

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def literal(text: str) -> Any:
    """A Python literal, or else the text itself."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return _WORDS.get(text.lower(), text)


def parse_settings(settings: Settings, form: str = "--set takes path.to.attribute=value") -> dict[str, Any]:
    if isinstance(settings, Mapping):
        return dict(settings)
    parsed = {}
    for setting in [settings] if isinstance(settings, str) else settings:
        path, equals, text = (part.strip() for part in setting.partition("="))
        if not equals or not path:
            raise DeployError(f"{form}, not {setting!r}")
        parsed[path] = literal(text)
    return parsed


def set_attributes(model: nn.Module, settings: Mapping[str, Any]) -> None:
    """A path that starts with `*.` stands for every module that has the rest. Nothing new is made."""
    for path, value in settings.items():
        *parents, name = path.replace("[", ".").replace("]", "").split(".")
        if parents == ["*"]:
            holders = [module for module in nn.Module.modules(model) if hasattr(module, name)]
            if not holders:
                raise DeployError(f"cannot set {path}: no module of the model has an attribute {name}")
        else:
            parent: Any = model
            for step in parents:
                parent = _child(parent, step, path)
            holders = [parent]
        for holder in holders:
            _assign(holder, name, value, path)


def _child(holder: Any, name: str, path: str) -> Any:
    if isinstance(holder, Mapping) and name in holder:
        return holder[name]
    if isinstance(holder, list | tuple) and name.isdecimal() and int(name) < len(holder):
        return holder[int(name)]
    if hasattr(holder, name):
        return getattr(holder, name)
    known = list(map(str, holder)) if isinstance(holder, Mapping) else dir(holder)
    alike = [each for each in known if each.lower() == name.lower()] or get_close_matches(name, known, 1)
    if alike:
        hint = f"; did you mean {alike[0]}?"
    elif isinstance(holder, nn.Module) and any(hasattr(part, name) for part in nn.Module.modules(holder)):
        hint = f"; '*.{name}' sets it in every module that has it"
    else:
        hint = ""
    raise DeployError(f"cannot set {path}: {type(holder).__name__} has no {name}{hint}")


def _assign(holder: Any, name: str, value: Any, path: str) -> None:
    old = _child(holder, name, path)
    if isinstance(value, str) and isinstance(old, int | float | Tensor):
        raise DeployError(f"cannot set {path}: it holds a number, and {value!r} is none")
    with running(f"set {path}"):
        if isinstance(old, Tensor) and value is not None:
            given = torch.as_tensor(value, device=old.device)
            value = given.to(torch.result_type(old, given))
            if value.ndim == 0:
                value = value.expand(old.shape)
            value = nn.Parameter(value.clone()) if isinstance(old, nn.Parameter) else value.clone()
        if isinstance(holder, MutableMapping) and name in holder:
            holder[name] = value
        elif isinstance(holder, list):
            holder[int(name)] = value
        else:
            setattr(holder, name, value)
