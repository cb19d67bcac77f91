"""Work that no ATen call shows, as in CUDA, C++ or NumPy. Its spikes are known by their values."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from snn_deploy.ir.signals import MOST_SPIKES
from snn_deploy.watch.aten import (
    Arguments,
    Operator,
    WatchingMode,
    can_open,
    is_dense,
    operator_of,
    tensors_in,
    written_by_numpy,
)
from snn_deploy.watch.storage import StorageView, storage_view

KERNEL = "kernel"  # the name of hidden work that is no operator

_BUFFER_MAKERS = frozenset({"empty_like", "zeros_like", "clone"})
_GLANCE = 64  # values of a copy that are kept, to see whether it has changed


class _Unused(NamedTuple):
    """A tensor that was made like the data in `source`, and that no call has used yet."""

    source: Tensor
    view: StorageView
    dtype: torch.dtype
    first_values: Tensor | None  # of a copy


class FollowingMode(WatchingMode):
    """A mode that knows which tensors depend on the data, and keeps knowing it behind hidden work."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers = WeakKeyDictionary[torch.UntypedStorage, _Unused]()

    @abstractmethod
    def holds_data(self, value: object) -> bool: ...

    @abstractmethod
    def see_hidden(self, name: str, given: Sequence[Any], results: Sequence[Tensor]) -> None:
        """The `results` were made from the arguments `given`, in some way."""

    @abstractmethod
    def see_copy(self, target: Tensor, source: Tensor) -> None:
        """As if `target.copy_(source)` had run."""

    def call_plain(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
        """Make an ATen call, and note a result that a kernel may go on to fill through its pointer."""
        result = func(*args, **kwargs)
        name = operator_of(func).name
        if name in _BUFFER_MAKERS and self.holds_data(args[0]) and is_dense(result) and result.numel():
            kept = _first_values(result).clone() if name == "clone" else None
            self._buffers[result.untyped_storage()] = _Unused(
                args[0], storage_view(result), result.dtype, kept
            )
        return result

    def see_arguments(self, operator: Operator, args: Sequence[Any], kwargs: Arguments) -> None:
        """Before a call. A buffer that holds spikes at its first use got them from hidden work."""
        if self._buffers and not operator.view and not operator.fills:
            self._see_filled(tensors_in(kwargs), overwritten=True)
            self._see_filled(tensors_in(args[:1]), overwritten=operator.in_place)
            self._see_filled(tensors_in(args[1:]))

    def _see_filled(self, tensors: Sequence[Tensor], overwritten: bool = False) -> None:
        for x in filter(is_dense, tensors):
            buffer = self._buffers.pop(x.untyped_storage(), None)
            if buffer is None or overwritten or x.dtype != buffer.dtype:
                continue
            whole, kept = x.as_strided(*buffer.view), buffer.first_values
            unchanged = not whole.any() if kept is None else torch.equal(kept, _first_values(whole))
            if not unchanged and _spike_size(whole):
                self._follow_spikes(KERNEL, [buffer.source], [whole])

    def call_custom(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
        given = tree_leaves((args, kwargs))
        reads_data, on_cpu = any(map(self.holds_data, given)), all(x.is_cpu for x in tensors_in(given))
        if not on_cpu:  # the copies below read what the kernel has yet to fill
            self._see_filled(results_of(func, args, kwargs, None), overwritten=True)
        twins = [] if on_cpu or not reads_data else self._on_the_cpu(func, args, kwargs)
        outputs = self.call_opened(func, args, kwargs) if on_cpu else func(*args, **kwargs)
        results = results_of(func, args, kwargs, outputs)
        for result, twin in zip(results, twins, strict=False):
            if self.holds_data(twin) and twin.shape == result.shape:
                with self:
                    moved = twin.to(result.device)
                self.see_copy(result, moved)
        if on_cpu:
            hidden = hidden_results(func, args, kwargs, outputs, self.holds_data)
        else:
            hidden = [] if any(map(self.holds_data, twins)) else results
        self._see_filled(hidden, overwritten=True)
        self._see_filled(results)
        if reads_data and hidden:
            self._follow_spikes(operator_of(func).name, given, hidden)
        return outputs

    def _on_the_cpu(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> list[Tensor]:
        """The results of the operator's CPU kernel on copies, since its own is a single launch."""
        if not can_open(func, args, kwargs):
            return []
        try:
            with self:
                args, kwargs = tree_map_only(Tensor, _on_cpu, (args, kwargs))
            with torch.random.fork_rng(devices=[]):
                return results_of(func, args, kwargs, self.call_opened(func, args, kwargs))
        except Exception:  # a kernel that is declared for all devices may serve only one
            return []

    def see_module(self, args: object, output: object) -> None:
        """A module has returned. Did it make spikes of its input with no operator at all, as by CuPy?"""
        first = output[0] if isinstance(output, tuple) and output else output
        if self._buffers and isinstance(first, Tensor):
            with _disable_current_modes():
                self._see_filled([first])
        if not isinstance(first, Tensor) or self.holds_data(first) or not is_dense(first):
            return
        given = [x for x in tensors_in(args) if x.shape == first.shape and self.holds_data(x)]
        if given:
            with _disable_current_modes():
                fired = first.count_nonzero()
                if (0 < fired < first.numel() or written_by_numpy(first)) and _spike_size(first):
                    self._follow_spikes(KERNEL, given, [first])

    def _follow_spikes(self, name: str, given: Sequence[Any], results: Sequence[Tensor]) -> None:
        """Plain calls make the spikes again from themselves, and are watched as a neuron's would be."""
        self.see_hidden(name, given, results)
        found = [(x, size) for x in results if x.numel() and (size := _spike_size(x))]
        if not found:
            return
        spikes, size = max(found, key=lambda each: bool(each[0].any()))  # a potential at rest is zero too
        low, high = (float(each) / size for each in spikes.float().aminmax())
        with self:
            if high > 1 or low < -1:
                plain = spikes.round().clamp(max=MOST_SPIKES)
            else:
                plain = (spikes > 0).float() - (spikes < 0).float() if low < 0 else (spikes > 0).float()
                plain = plain if size == 1 else plain * size
        self.see_copy(spikes, plain)


def results_of(func: Any, args: Sequence[Any], kwargs: Arguments, outputs: object) -> list[Tensor]:
    """What a call returns, and the arguments that it writes to."""
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in func._schema.arguments if each.is_write]
    return tensors_in([*tree_leaves(outputs), *written])


def hidden_results(
    func: Any, args: Sequence[Any], kwargs: Arguments, outputs: object, holds_data: Callable[[object], bool]
) -> list[Tensor]:
    """Those that an opened call made unseen. One that was seen at work may return constants too."""
    results, returned = results_of(func, args, kwargs, outputs), tensors_in(outputs)
    if not any(map(holds_data, returned or results)):
        return results
    return [x for x in results if written_by_numpy(x) and (holds_data(x) or any(x is y for y in returned))]


def _first_values(x: Tensor) -> Tensor:
    return x.as_strided((min(x.numel(), _GLANCE),), (1,))


def _on_cpu(x: Tensor) -> Tensor:
    return x.to("cpu", copy=True)


def _spike_size(x: Tensor) -> float | None:
    """If `x` holds spikes of one size, or a few whole ones in each element."""
    if not is_dense(x) or x.is_complex() or x.dtype in (torch.int64, torch.int32):  # those are indices
        return None
    sizes = x.detach().float().abs()
    largest = float(sizes.max())
    if ((sizes == 0) | (sizes == largest)).all():
        return largest or 1.0
    return 1.0 if largest <= MOST_SPIKES and not sizes.frac().any() else None
