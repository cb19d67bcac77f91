"""Torch's global settings, as training code leaves them. None may change a result, and each is put back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_backends: Any = torch.backends
_HAS_FP32_PRECISION = hasattr(_backends, "fp32_precision")  # from torch 2.9, beside the older switches


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Tensors are made and computed in float32 on the CPU, and gradients are on. Also a decorator."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch._C._DisableAutocast())
        if torch.get_default_device().type != "cpu":  # the mode slows every call
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if _cpu_may_round():
            stack.enter_context(full_precision())
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """TF32 and bfloat16 inside products flip spikes, and cuDNN rounds so by default."""
    with ExitStack() as stack:
        if _HAS_FP32_PRECISION:
            _use_ieee(stack)
        else:
            switch(stack, _backends.cudnn, "allow_tf32", False)
        if (older := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")
        yield


def switch(stack: ExitStack, holder: object, name: str, value: object) -> None:
    """Set an attribute until `stack` closes."""
    stack.callback(setattr, holder, name, getattr(holder, name))
    setattr(holder, name, value)


def _use_ieee(stack: ExitStack) -> None:
    """A switch that is not set reads as its parent does, so it is set only if it does not follow that."""
    cudnn, products = _backends.cudnn, (_backends.cuda.matmul, _backends.mkldnn.matmul)
    before = [each.fp32_precision for each in products]
    for holder in (_backends, cudnn, cudnn.conv, cudnn.rnn, _backends.mkldnn, *_cpu_switches()[1:]):
        if holder.fp32_precision != "ieee":
            switch(stack, holder, "fp32_precision", "ieee")
    for holder, read in zip(products, before, strict=True):  # the older switch writes to these two
        if read != "ieee":
            follows = holder.fp32_precision == "ieee"
            stack.callback(setattr, holder, "fp32_precision", "none" if follows else read)
            holder.fp32_precision = "ieee"
        elif torch.get_float32_matmul_precision() != "highest":
            switch(stack, holder, "fp32_precision", "ieee")


def _cpu_switches() -> tuple[Any, ...]:
    return _backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn


def _cpu_may_round() -> bool:
    if not _HAS_FP32_PRECISION:
        return torch.get_float32_matmul_precision() != "highest"
    return any(each.fp32_precision in ("tf32", "bf16") for each in _cpu_switches())
