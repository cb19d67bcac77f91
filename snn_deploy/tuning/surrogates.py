"""Gradients for a model that was written only to be run: its spikes are plain comparisons or roundings."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snn_deploy.nn.surrogates import SURROGATES

_RISING = {"gt", "ge", "greater", "greater_equal", "__gt__", "__ge__"}
_FALLING = {"lt", "le", "less", "less_equal", "__lt__", "__le__"}
_NEGATIONS = {"__invert__", "logical_not", "bitwise_not"}
_STEPS = {"heaviside": 1, "sign": 2}  # and their heights
_ROUNDINGS = {"floor", "ceil", "round", "trunc"}


class OurSurrogates(TorchFunctionMode):
    """Every value stays as it is. A comparison gets the arctan surrogate once its result is made a number."""

    def __init__(self) -> None:
        super().__init__()
        self._masks: dict[int, tuple[Tensor, Tensor]] = {}  # each with a zero that has its slope

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        has_gradient = any(isinstance(each, Tensor) and each.requires_grad for each in args[:2])
        with torch.enable_grad():  # the model may fire under no_grad
            if has_gradient and name in _RISING | _FALLING and len(args) == 2:
                slope = _step(args[0] - args[1], args[1])
                self._masks[id(result)] = result, slope if name in _RISING else -slope
            elif has_gradient and name in _STEPS:
                return result.detach() + _STEPS[name] * _step(args[0], 0)
            elif has_gradient and name in _ROUNDINGS:
                return result.detach() + (args[0] - args[0].detach())
            elif (mask := next((each for each in args if id(each) in self._masks), None)) is not None:
                return self._through(mask, name, func, args, kwargs, result)
        return result

    def _through(self, mask: Tensor, name: str, func: Any, args: Any, kwargs: Any, result: Tensor) -> Tensor:
        """The slope of any call is the difference that the mask makes to it, element by element."""
        _, slope = self._masks[id(mask)]
        if name in _NEGATIONS:
            self._masks[id(result)] = result, -slope
        in_place = name.endswith("_") and not name.endswith("__")
        if not result.is_floating_point() or result.shape != mask.shape or in_place or name == "__getitem__":
            return result
        with torch.no_grad():
            high, low = (
                func(*(torch.full_like(mask, value) if each is mask else each for each in args), **kwargs)
                for value in (True, False)
            )
        return result + slope * (high - low).detach().nan_to_num(0, 0, 0)


def _step(excess: Tensor, threshold: Tensor | float) -> Tensor:
    """Zero, with the surrogate as its slope. That is as wide as the threshold or, without one, the excess."""
    excess = excess.nan_to_num(0, 0, 0)
    size, spread = torch.as_tensor(threshold).detach().abs().to(excess), excess.detach().abs().mean()
    unit = size.where(size > 0, spread).clamp(min=1e-12)
    return (excess - excess.detach()) * (SURROGATES["arctan"](excess.detach() / unit) / unit)
