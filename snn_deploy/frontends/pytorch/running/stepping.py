"""Call a model once for each time step, with whatever else its `forward` asks for."""

import inspect
import re
from typing import Any

from torch import Tensor, nn

_STEP = re.compile(r"t|ts|step|(time|cur|current)_?(step|t)?|(t|step|time)_(idx|index)")
_FIRST = re.compile(r"(is_)?(init|initial|first|first_step|reset|reset_state|start)")


class Stepper:
    """Entries that follow the output in what `forward` returns are its state, and are passed back.

    A parameter such as `t` gets the number of the step. With `flags_first`, one such as `init` is true at
    step 0 alone.
    """

    def __init__(self, model: nn.Module, flags_first: bool) -> None:
        _, *extra = inspect.signature(model.forward).parameters.values() or [None]
        named = [each for each in extra if each and each.kind is not each.VAR_KEYWORD and _is_open(each)]
        self._step = next((each.name for each in named if _STEP.fullmatch(each.name)), None)
        self._flag = first_step_flag(model) if flags_first else None
        self._carriers = [each for each in named if each.name not in (self._step, self._flag)]
        self._model = model
        self.state: tuple[Any, ...] = ()

    def call(self, frame: Tensor, step: int) -> object:
        keywords: dict[str, Any] = {self._step: step} if self._step else {}
        if self._flag:
            keywords[self._flag] = step == 0
        if self._carriers and self._carriers[0].kind is inspect.Parameter.VAR_POSITIONAL:
            result = self._model(frame, *self.state, **keywords)
            room = 1
        else:
            names = [each.name for each in self._carriers]
            needed = {each.name: None for each in self._carriers if each.default is each.empty}
            result = self._model(frame, **needed | dict(zip(names, self.state, strict=False)), **keywords)
            room = len(names)
        self.state = tuple(result[1:]) if isinstance(result, tuple) and len(result) - 1 <= room else ()
        return result


def _is_open(parameter: inspect.Parameter) -> bool:
    """One whose default is a flag, a word or a number other than zero is a setting."""
    default = parameter.default
    return not isinstance(default, bool | str) and not (isinstance(default, int | float) and default)


def first_step_flag(model: nn.Module) -> str | None:
    """The parameter that may tell `forward` that a sample begins. In `**kwargs` the custom is `init`."""
    parameters = inspect.signature(model.forward).parameters.values()
    named = next((each.name for each in parameters if _FIRST.fullmatch(each.name)), None)
    return named or ("init" if any(each.kind is each.VAR_KEYWORD for each in parameters) else None)
