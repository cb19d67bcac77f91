"""Follow data that leaves PyTorch, by `.item()`, `.tolist()`, `.numpy()`, `float()` or `if`.

Logging a firing rate is harmless, and must not refuse a model. Anything that steers it is refused, since
the trace would hold for one sample only.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from snn_deploy.frontends.pytorch.tracing.sites import OpSite
from snn_deploy.frontends.pytorch.tracing.statements import Place, StatementUse, current_use
from snn_deploy.messages.errors import Blocker

BRANCHES = "branches on the data"
_CURE = "a graph must do the same for every sample. Write it with tensor operations, such as torch.where."

_FOLLOWED = {Tensor.item: ".item()", Tensor.tolist: ".tolist()", Tensor.numpy: ".numpy()"}
_CONVERSIONS = {
    Tensor.__float__: "float()",
    Tensor.__int__: "int()",
    Tensor.__array__: "NumPy",
    Tensor.__dlpack__: "DLPack",
    Tensor.apply_: ".apply_()",
    Tensor.map_: ".map_()",
}
_PRINTING = {Tensor.__repr__, Tensor.__format__}
_SIZES = {Tensor.size, Tensor.numel, torch.numel, Tensor.__len__, Tensor.shape.__get__}  # type: ignore[attr-defined]
_FROM_LISTS = {torch.tensor, torch.as_tensor, Tensor.new_tensor}


class TracerHooks(Protocol):
    """What `EscapeTracker` needs of the tracer."""

    def holds_data(self, value: object) -> bool: ...
    def has_data_dependent_size(self, value: object) -> bool: ...
    def site(self, function: str) -> OpSite: ...
    def opaque(self, tensor: Tensor, reason: str) -> Tensor: ...
    def function_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...


class EscapeTracker(TorchFunctionMode):
    """Unless `following`, no value is wrapped, and so any that leaves PyTorch counts as steering."""

    def __init__(self, tracer: TracerHooks, following: bool) -> None:
        super().__init__()
        self.blockers: list[Blocker] = []
        self.kept: dict[Place, OpSite] = {}  # where a value was stored that could not be followed
        self.followed = False
        self._tracer, self._following, self._accounted = tracer, following, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.followed:
            args, kwargs = tree_map_only(Escaped, self._returned, (args, kwargs))
        first = args[0] if args else None
        if func in _SIZES and self._tracer.has_data_dependent_size(first):
            return self._escape(
                func(*args, **kwargs),
                "counts elements that the data picked",
                can_follow=func is not Tensor.__len__,
            )
        if (how := _FOLLOWED.get(func) or _CONVERSIONS.get(func)) and self._tracer.holds_data(first):
            with self._accounting():
                value = func(*args, **kwargs)
            return self._escape(value, f"takes data out of PyTorch with {how}", can_follow=func in _FOLLOWED)
        if func in _PRINTING:
            with self._accounting():
                return func(*args, **kwargs)
        if func in _FROM_LISTS and any(
            self._holds_data(each) for each in args if not isinstance(each, Tensor)
        ):
            with self._accounting():
                return self._tracer.opaque(
                    func(*args, **kwargs), "makes a tensor from a list of data; use torch.stack."
                )
        return self._tracer.function_call(func, args, kwargs)

    def number_taken(self, value: object) -> None:
        """An ATen call has given Python a number that depends on the data."""
        if not self._accounted:
            self.lose(
                BRANCHES if isinstance(value, bool) else "turns data into a Python number", may_keep=False
            )

    def lose(self, what: str, may_keep: bool) -> None:
        """A value goes where it cannot be followed, so judge by the statement that takes it there.

        If `may_keep`, a statement that only stores the value is noted in `kept`, to be judged after the run.
        """
        (use, place), site = current_use(), self._tracer.site("")
        if use is StatementUse.KEEPS and may_keep:
            self.kept[place] = site
        elif use is not StatementUse.REPORTS:
            self.blockers.append(Blocker(site.path, f"{what}{site.where}; {_CURE}"))

    def _escape(self, value: object, what: str, can_follow: bool) -> object:
        if can_follow and self._following:
            self.followed = True
            if isinstance(value, np.ndarray):
                value.flags.writeable = False  # a write would change the tensor unseen
            return Escaped(value, what, self)
        self.lose(what, may_keep=not can_follow)
        return value

    def _returned(self, escaped: "Escaped") -> Tensor:
        """It comes back into PyTorch, and blocks capture only if the output needs it."""
        return self._tracer.opaque(
            torch.tensor(escaped.value), f"{escaped.what}, and computes with it; keep it a tensor."
        )

    def _holds_data(self, value: object) -> bool:
        return any(map(self._tracer.holds_data, tree_leaves(value)))

    @contextmanager
    def _accounting(self) -> Iterator[None]:
        """The ATen calls inside belong to an escape that is already known."""
        self._accounted = True
        try:
            yield
        finally:
            self._accounted = False


class Escaped:
    """Stands for a Python or NumPy value that came from the data. So does all that is computed from it."""

    def __init__(self, value: Any, what: str, escapes: EscapeTracker) -> None:
        vars(self).update(value=value, what=what, _escapes=escapes)

    value: Any
    what: str
    _escapes: EscapeTracker

    def derived(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> "Escaped":
        args, kwargs = tree_map_only(Escaped, lambda each: each.value, (args, kwargs))
        return Escaped(function(*args, **kwargs), self.what, self._escapes)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.derived(getattr, self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> "Escaped":
        return self.derived(self.value, *args, **kwargs)

    def __iter__(self) -> Iterator["Escaped"]:
        return (Escaped(each, self.what, self._escapes) for each in self._lost(self.value))

    def __len__(self) -> int:
        return len(self._lost(self.value))

    def __bool__(self) -> bool:
        self._escapes.lose(BRANCHES, may_keep=False)
        return bool(self.value)

    def __float__(self) -> float:
        return float(self._lost(self.value))

    def __int__(self) -> int:
        return int(self._lost(self.value))

    def __index__(self) -> int:
        self._escapes.lose(self.what, may_keep=False)
        return operator.index(self.value)

    def __hash__(self) -> int:
        self._escapes.lose(BRANCHES, may_keep=False)
        return hash(self.value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._lost(self.value), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> "Escaped":
        if "out" in kwargs:
            self._lost(None)
        return self.derived(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> "Escaped":
        return self.derived(func, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Makes torch take it for an operand. `EscapeTracker` then sees the call first."""
        args, kwargs = tree_map_only(Escaped, lambda each: each._lost(each.value), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __format__(self, style: str) -> str:
        return format(self.value, style)

    def __repr__(self) -> str:
        return repr(self.value)

    def _lost(self, value: Any) -> Any:
        self._escapes.lose(self.what, may_keep=True)
        return value


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Escaped, *others: Any) -> Any:
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented
        return self.derived(function, *others, self) if reflected else self.derived(function, self, *others)

    return apply


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(Escaped, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(Escaped, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Escaped, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__")))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "getitem"):
    setattr(Escaped, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
Escaped.__round__ = _operator(round)  # type: ignore[attr-defined]
