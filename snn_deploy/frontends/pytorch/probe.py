"""Keep the spikes of a plain run of the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils._python_dispatch import TorchDispatchMode

from snn_deploy.frontends.pytorch.aten_arithmetic import (
    COMPARISONS,
)


def call_name(function: Any) -> str:
    """The same for every overload, in place or not."""
    return str(function.overloadpacket.__name__).removesuffix("_")


class EagerMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and importing Dynamo takes seconds


class SpikeProbe(EagerMode):
    """Keeps the result of each comparison, numbered as the recorder numbers them."""

    def __init__(self) -> None:
        super().__init__()
        self.results: dict[int, np.ndarray] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if call_name(func) in COMPARISONS:
            self.results[len(self.results) + 1] = np.asarray(result.detach().numpy() > 0)
        return result
