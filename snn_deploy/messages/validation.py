"""Plain errors for arguments of the wrong type, which pydantic finds from a function's own annotations."""

import inspect
from collections.abc import Callable
from functools import cache, reduce, wraps
from operator import or_
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import ConfigDict, InstanceOf, TypeAdapter, ValidationError, validate_call
from torch import Tensor

from snn_deploy.messages.errors import DeployError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True)  # else "false" and "8" would pass

# Each type's words, and what may stand for it: NumPy's scalars do, and a number may be one for each channel.
_PLAIN: dict[Any, tuple[str, Any]] = {
    bool: ("True or False", bool | int | np.bool_ | np.integer | None),
    int: ("a whole number", int | bool | np.integer),
    float: ("a number", float | bool | np.number | np.ndarray | Tensor),
    str: ("a string", str),
    Path: ("a path", InstanceOf[PathLike] | str),
    Tensor: ("a tensor", Tensor),
    NoneType: ("None", NoneType),
}


def type_checked(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """An argument that may have some other type than those above, such as data, is left to `function`."""
    signature = inspect.signature(function)

    @wraps(function)
    def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            _validator(function)(*args, **kwargs)
        except ValidationError as error:
            given = signature.bind(*args, **kwargs).arguments  # a TypeError if one is missing or unknown
            place = error.errors()[0]["loc"][0]
            name = list(given)[place] if isinstance(place, int) else place
            raise _wrong_type(name, given[name], get_type_hints(function)[name]) from None
        return function(*args, **kwargs)

    return checked


def check_type(name: str, value: object, hint: Any) -> None:
    try:
        TypeAdapter(_accepted(hint), config=_STRICT).validate_python(value)
    except ValidationError:
        raise _wrong_type(name, value, hint) from None


def described(value: object) -> str:
    """For a message that ends in "not ..."."""
    if isinstance(value, type):
        return f"the class {value.__name__}; make an instance of it"
    if value is None or isinstance(value, int | float) or (isinstance(value, str) and len(value) < 80):
        return repr(value)
    return type(value).__name__


@cache
def _validator(function: Callable[..., Any]) -> Callable[..., None]:
    """It takes what `function` takes and does nothing, so `function` gets its arguments unconverted."""

    def stand_in(*args: object, **kwargs: object) -> None: ...

    signature, hints = inspect.signature(function), get_type_hints(function)
    stand_in.__signature__ = signature  # type: ignore[attr-defined]
    stand_in.__annotations__ = {name: _accepted(hints.get(name)) for name in signature.parameters}
    return validate_call(config=_STRICT)(stand_in)


def _accepted(hint: Any) -> Any:
    kinds = _members(hint)
    return reduce(or_, (_PLAIN[kind][1] for kind in kinds)) if all(kind in _PLAIN for kind in kinds) else Any


def _wrong_type(name: str, value: object, hint: Any) -> DeployError:
    words = " or ".join(dict.fromkeys(_PLAIN[kind][0] for kind in _members(hint)))
    return DeployError(f"{name} must be {words}, not {described(value)}")


def _members(hint: Any) -> list[Any]:
    """A literal counts as its type: the function itself names the choices."""
    if get_origin(hint) in (Union, UnionType):
        return [kind for member in get_args(hint) for kind in _members(member)]
    return [type(value) for value in get_args(hint)] if get_origin(hint) is Literal else [hint]
