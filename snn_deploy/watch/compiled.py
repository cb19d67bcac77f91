"""Models and parts that `torch.compile` or TorchScript has compiled. They are watched as plain calls."""

import inspect
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._profiler import gather_traceback, symbolize_tracebacks

WRAPPED = "_orig_mod"  # the child that `torch.compile` was given


@contextmanager
def uncompiled() -> Iterator[None]:
    """Both compilers fuse calls into kernels, which no dispatch mode sees."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and importing it takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))
        yield


def unwrapped(module: nn.Module) -> nn.Module:
    children: Any = module._modules
    return children[WRAPPED] if WRAPPED in children else module  # noqa: SIM401 (a script's has no `get`)


def is_scripted(module: object) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def forward_signature(model: nn.Module) -> inspect.Signature:
    if not isinstance(model.forward, torch.ScriptMethod):
        return inspect.signature(model.forward)
    plain, arguments = inspect.Parameter, model.forward.schema.arguments[1:]
    defaults = {
        each.name: each.default_value if each.has_default_value() else plain.empty for each in arguments
    }
    return inspect.Signature(
        [plain(name, plain.POSITIONAL_OR_KEYWORD, default=v) for name, v in defaults.items()]
    )


def script_lines() -> tuple[tuple[str, int], ...]:
    """Where TorchScript is in its source, if it is running. It leaves no frames on Python's stack."""
    [frames] = symbolize_tracebacks([gather_traceback(False, True, False)])
    return tuple([(frame["filename"], int(frame["line"])) for frame in frames])


class ScriptAttributes(MutableMapping[str, Any]):
    """What `vars` is to a Python module: a scripted one keeps its attributes and buffers in C++."""

    def __init__(self, module: Any) -> None:
        self._held = module._c
        named = dict(torch._C._jit_debug_module_iterators(self._held)["named_attributes"])  # type: ignore[attr-defined]
        self._names = [
            name for name in named if name not in module._parameters and name not in module._modules
        ]

    def __getitem__(self, name: str) -> Any:
        return self._held.getattr(name)

    def __setitem__(self, name: str, value: Any) -> None:
        keeps_its_type = isinstance(self[name], Tensor) and not isinstance(value, Tensor)
        self._held.setattr(name, torch.tensor(value or 0.0) if keeps_its_type else value)

    def __delitem__(self, name: str) -> None:
        raise TypeError("a scripted module keeps its attributes")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
