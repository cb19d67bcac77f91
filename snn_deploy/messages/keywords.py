"""Messages are written with the command's flags. A caller in Python reads them with keywords."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass, replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from snn_deploy.messages.diagnostics import collecting
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import log

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_RENAMED = {"arg": "arguments", "set": "settings", "range": "valid_range", "init": "warm_start"}
_LISTS = ("arguments", "settings", "call")
_SWITCHES = re.compile("approximate|force|from_first_event|live|resume|stock|streaming|temporal|untrained")
# After a flag, any other plain word goes on with the sentence.
_CHOICES = re.compile(
    "analog|spikes|fixed|float|hard|subtract|text|number|all|last|step|merged|b|tb|bt|once|events|sop|paper|"
    "neurobench|reference|stream|lava|netx|nir|onnx|c|verilog|s|ms|us|inf"
)
_FLAG = re.compile(
    r"(?P<command>`[^`\n]*`|\bpip install .*)"
    r"|(?<![^\s(])--(?P<name>[a-z]+(?:-[a-z]+)*)(?![\w=/-])(?: (?P<next>[\w./*~'\"](?:\S*[\w*/'\"])?))?"
)

_flags_are_typed: ContextVar[bool] = ContextVar("flags_are_typed", default=False)


@contextmanager
def on_the_command_line() -> Iterator[None]:
    token = _flags_are_typed.set(True)
    try:
        yield
    finally:
        _flags_are_typed.reset(token)


def public(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Its errors and its result name keywords, and its result lists every warning of the call."""

    @wraps(function)
    def called(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            with collecting() as warnings:
                result = function(*args, **kwargs)
        except DeployError as error:
            if not _flags_are_typed.get():
                error.args = (as_keywords(error.for_python()),)
            raise
        return _with_messages(result, warnings)

    return called


def as_keywords(text: str) -> str:
    """`--steps 4` becomes `steps=4`. A command that the text quotes stays as it is."""
    return _FLAG.sub(_keyword, text)


def _keyword(found: re.Match[str]) -> str:
    if found["command"]:
        return found[0]
    name, word = _RENAMED.get(found["name"], found["name"].replace("-", "_")), found["next"]
    rest = f" {word}" if word else ""
    if word in ("is", "does", "cannot", "must"):  # the sentence is about the keyword itself
        return f"`{name}`{rest}"
    if name == "static":
        return f"temporal=False{rest}"
    if _SWITCHES.fullmatch(name):
        return f"{name}=True{rest}"
    if not word or (word.isalpha() and not word.isupper() and not _CHOICES.fullmatch(word)):
        return f"`{name}`{rest}"
    return f"{name}=[{_literal(word)}]" if name in _LISTS else f"{name}={_literal(word)}"


def _literal(word: str) -> str:
    if word == "inf":
        return "math.inf"
    is_placeholder, is_number = word.isalpha() and word.isupper(), re.fullmatch(r"[\d./]+(e[-+]?\d+)?", word)
    if is_placeholder or is_number or word[0] in "'\"":
        return word
    return f"({word})" if re.fullmatch(r"[\d.,]+", word) else repr(word)


def _for_the_caller(text: str) -> str:
    return text if _flags_are_typed.get() else as_keywords(text)


def _with_messages(result: Any, warnings: list[str]) -> Any:
    if not is_dataclass(result) or isinstance(result, type):
        return result
    changes: dict[str, Any] = {}
    for name, more in (("warnings", warnings), ("notes", []), ("assumptions", [])):
        if isinstance(held := getattr(result, name, None), list | tuple):
            texts = type(held)(dict.fromkeys(map(_for_the_caller, (*held, *more))))
            changes |= {} if texts == held else {name: texts}
    return replace(result, **changes) if changes else result


def _reworded(record: logging.LogRecord) -> bool:
    if not _flags_are_typed.get():
        record.msg, record.args = as_keywords(record.getMessage()), ()
    return True


log.addFilter(_reworded)
