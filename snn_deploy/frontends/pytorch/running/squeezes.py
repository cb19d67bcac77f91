"""`x.squeeze()` drops the batch axis of a single sample, and capture records a single sample."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Axes = tuple[int, ...]


class SqueezeGuard(TorchFunctionMode):
    """Notes the axes that each bare `squeeze()` drops. Given those of a larger batch, it drops no others."""

    def __init__(self, of_larger_batch: Sequence[Axes] = ()) -> None:
        super().__init__()
        self.dropped: list[Axes] = []
        self._wanted = of_larger_batch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.squeeze, torch.squeeze, Tensor.squeeze_) and len(args) == 1 and not kwargs:
            axes = tuple(axis for axis, length in enumerate(args[0].shape) if length == 1)
            if len(self.dropped) < len(self._wanted) and set(self._wanted[len(self.dropped)]) < set(axes):
                axes = self._wanted[len(self.dropped)]
                args = (args[0], axes)
            self.dropped.append(axes)
        return func(*args, **(kwargs or {}))
