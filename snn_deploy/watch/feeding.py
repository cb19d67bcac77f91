"""How samples reach `forward`: their layout, and what else a model of one step a call asks for."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from snn_deploy import ir
from snn_deploy.ir import Layout
from snn_deploy.watch.compiled import forward_signature

CALLS_ARE_STEPS = "the model keeps state between calls, and each call is one time step; give --steps"
ASK_FOR_STEPS = "If forward takes one step a call, or a time axis, give --steps and --layout."

_STEP = re.compile(r"t|ts|step|(time|cur|current)_?(step|t)?|(t|step|time)_(idx|index)")
_FIRST = re.compile(r"(is_)?(init|initial|first|first_step|reset|reset_state|start)")


@dataclass(frozen=True)
class Example:
    """A few of the user's samples, sample-first, and what they are taken to be."""

    batch: np.ndarray
    temporal: bool
    signal: ir.Signal

    @property
    def sample_shape(self) -> ir.Shape:
        return self.batch.shape[1:]

    @property
    def frame_shape(self) -> ir.Shape:
        """Of one sample at one step."""
        return self.batch.shape[2:] if self.temporal else self.batch.shape[1:]

    def batch_of(self, samples: int) -> np.ndarray:
        """They are used again where there are too few."""
        return self.batch[np.arange(samples) % len(self.batch)]


@dataclass(frozen=True)
class Feeding:
    """How samples reach `forward`, and the time that it finds in them.

    `steps` is the length of the time axis that it is given, or else its own T. `other_steps` is its T where
    that is not the number of frames. A static sample is `sliced` if each step reads its own part of it.
    """

    layout: ir.Layout
    temporal: bool
    steps: int | None
    axis: int = 1  # to which time is moved in the layout BATCH_TIME, as 2 for [B, C, T, H, W]
    whole: bool = False  # it takes int64, such as the ids of tokens
    other_steps: int | None = None
    sliced: bool = False

    @property
    def model_steps(self) -> int:
        return self.other_steps or self.steps or 1

    def tensor(self, batch: np.ndarray) -> Tensor:
        """A copy, with a static sample repeated for a model that wants a time axis."""
        if self.temporal or self.layout is ir.Layout.BATCH:
            return torch.tensor(batch)
        return torch.from_numpy(np.repeat(batch[:, None], self.steps or 1, axis=1))

    def shape(self, sample: ir.Shape) -> ir.Shape:
        """Of what `forward` is given for one sample."""
        x = self.tensor(np.zeros((1, *sample), np.float32))
        return tuple((x[:, 0] if self.layout is Layout.STEP else self.laid_out(x)).shape)

    def laid_out(self, batch: Tensor) -> Tensor:
        """From sample-first. A model of one step a call is given a slice of axis 1 at a time."""
        batch = batch.long() if self.whole else batch
        match self.layout:
            case Layout.TIME_BATCH:
                return batch.transpose(0, 1).contiguous()
            case Layout.MERGED:
                return batch.transpose(0, 1).flatten(0, 1).contiguous()
            case Layout.BATCH_MERGED:
                return batch.flatten(0, 1)
            case Layout.TIME_LAST:
                return batch.movedim(1, -1).contiguous()
        return batch if self.axis == 1 else batch.movedim(1, self.axis).contiguous()


class Way(NamedTuple):
    """One way to take the user's data, and to give it to the model."""

    example: Example
    feeding: Feeding


class Stepper:
    """Entries that follow the output in what `forward` returns are its state, and are passed back.

    A parameter such as `t` gets the number of the step. With `flags_first`, one such as `init` is true at
    step 0 alone. Those that the user has `given` keep their values.
    """

    def __init__(self, model: nn.Module, flags_first: bool, given: Mapping[str, Any]) -> None:
        _, *extra = forward_signature(model).parameters.values() or [None]
        named = [each for each in extra if each and each.kind is not each.VAR_KEYWORD and _is_open(each)]
        named = [each for each in named if each.name not in given]
        self._step = next((each.name for each in named if _STEP.fullmatch(each.name)), None)
        self._flag = first_step_flag(model) if flags_first else None
        self._carriers = [each for each in named if each.name not in (self._step, self._flag)]
        self._model, self._given = model, given
        self.state: tuple[Any, ...] = ()

    def call(self, frame: Tensor, step: int) -> object:
        keywords = dict(self._given)
        if self._step:
            keywords[self._step] = step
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
    nonzero_number = isinstance(default, int | float) and default != 0
    return not (isinstance(default, bool | str) or nonzero_number)


def first_step_flag(model: nn.Module) -> str | None:
    """The parameter that may tell `forward` that a sample begins. In `**kwargs` the custom is `init`."""
    parameters = forward_signature(model).parameters.values()
    named = next((each.name for each in parameters if _FIRST.fullmatch(each.name)), None)
    return named or ("init" if any(each.kind is each.VAR_KEYWORD for each in parameters) else None)
