"""Run code that was written for a GPU on the CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

CPU = torch.device("cpu")


class OnCpu(TorchFunctionMode):
    """`.cuda()`, `.to("cuda")`, `.type(torch.cuda.FloatTensor)` and `device="cuda"` stay on the CPU.

    One that `fetches` also brings over what no copy of the model holds, such as a global tensor.
    """

    def __init__(self, fetches: bool = False) -> None:
        super().__init__()
        self._fetches = fetches

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._fetches:
            args, kwargs = tree_map_only(Tensor, _fetched, (args, kwargs))
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.to:
            args = (*map(_on_cpu, args[:2]), *args[2:])
        elif func is Tensor.type and len(args) > 1 and getattr(args[1], "is_cuda", "cuda" in str(args[1])):
            name = getattr(args[1], "__name__", args[1]).rpartition(".")[2]
            args = (args[0], f"torch.{name}", *args[2:])
        if "device" in kwargs:
            kwargs = kwargs | {"device": _on_cpu(kwargs["device"])}
        return func(*args, **kwargs)


def _fetched(x: Tensor) -> Tensor:
    return x if x.is_cpu or x.is_meta else x.cpu()


def _on_cpu(value: object) -> object:
    is_device = isinstance(value, str | torch.device) or type(value) is int
    return "cpu" if is_device and str(value) != "meta" else value
