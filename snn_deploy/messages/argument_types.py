"""Plain errors for arguments of the wrong type, read from a public function's own annotations."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np
from torch import Tensor

from snn_deploy.messages.errors import DeployError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _Accepted(NamedTuple):
    words: str
    kinds: tuple[type, ...]


# As lenient as the code behind: NumPy's scalars count, and a number may be one for each channel.
_ACCEPTED = {
    bool: _Accepted("True or False", (int, np.bool_, np.integer, NoneType)),
    int: _Accepted("a whole number", (int, np.integer)),
    float: _Accepted("a number", (int, float, np.number, np.ndarray, Tensor)),
    str: _Accepted("a string", (str,)),
    Path: _Accepted("a path", (PathLike, str)),
    Tensor: _Accepted("a tensor", (Tensor,)),
    NoneType: _Accepted("None", (NoneType,)),
}


def type_checked(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """An argument that may also have some other type than those above is left to `function`."""
    signature = inspect.signature(function)

    @wraps(function)
    def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for name, value in signature.bind_partial(*args, **kwargs).arguments.items():
            check_type(name, value, _hints(function).get(name))
        return function(*args, **kwargs)

    return checked


def check_type(name: str, value: object, hint: Any) -> None:
    kinds = _members(hint)
    if all(kind in _ACCEPTED for kind in kinds):
        accepted = [_ACCEPTED[kind] for kind in kinds]
        if not any(isinstance(value, each.kinds) for each in accepted):
            words = " or ".join(dict.fromkeys(each.words for each in accepted))
            raise DeployError(f"{name} must be {words}, not {described(value)}")


def described(value: object) -> str:
    """For a message that ends in "not ..."."""
    if isinstance(value, type):
        return f"the class {value.__name__}; make an instance of it"
    if value is None or isinstance(value, int | float) or (isinstance(value, str) and len(value) < 80):
        return repr(value)
    return type(value).__name__


_hints = cache(get_type_hints)


def _members(hint: Any) -> list[Any]:
    if get_origin(hint) in (Union, UnionType):
        return [kind for member in get_args(hint) for kind in _members(member)]
    return [type(value) for value in get_args(hint)] if get_origin(hint) is Literal else [hint]
