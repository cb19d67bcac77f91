"""Follows a model's calls, and counts inside them. The model's own hooks and attributes stay as they are."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from snn_deploy.ir import Layout, Signal
from snn_deploy.profiler.live import spike_sums
from snn_deploy.profiler.live.batch_axis import BatchDim, BatchDims
from snn_deploy.profiler.live.dispatch import CountingMode
from snn_deploy.profiler.live.records import ModelCall
from snn_deploy.profiler.live.resets import HeldState
from snn_deploy.profiler.live.tags import TensorTag
from snn_deploy.profiler.live.tracker import TagTracker

_watching: list["ModelHooks"] = []
_STOCK_RECURRENCE = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """What is known of how the model is called. The rest is worked out from what it does."""

    layout: Layout | None = None
    steps: int | None = None
    temporal: bool | None = None
    signal: Signal | None = None

    def batch_dims(self, x: Tensor) -> BatchDims:
        """The candidates for the batch axis of the first input."""
        if self.layout is None:
            second = BatchDim(1, 1, x.shape[1]) if x.ndim > 2 else None
            return BatchDim(0, 1, len(x) if x.ndim > 1 else 1), second
        if self.layout in (Layout.MERGED, Layout.BATCH_MERGED):
            steps = self.steps or 1
            return BatchDim(0, 1 if self.layout is Layout.MERGED else steps, max(len(x) // steps, 1)), None
        dim = int(self.layout is Layout.TIME_BATCH)
        return BatchDim(dim, 1, x.shape[dim]), None


class ModelHooks:
    """Gives each finished call of `model` to `receive`. With `fixed_weights`, fan-outs are found once."""

    def __init__(
        self, spec: InputSpec, receive: Callable[[ModelCall], None], fixed_weights: bool = False
    ) -> None:
        self.tracker, self.called_in_parts = TagTracker(), False
        self._spec, self._receive, self._fixed_weights = spec, receive, fixed_weights
        self._counting, self._hooks = CountingMode(self.tracker), ExitStack()
        self._running: list[nn.Module] = []
        self._paths: dict[int, str] = {}
        self._held: HeldState | None = None

    def watch(self, model: nn.Module) -> Self:
        self._model = model
        self._paths = {id(module): path or type(model).__name__ for path, module in model.named_modules()}
        return self

    def __enter__(self) -> None:
        self._thread = threading.get_ident()
        _watching.append(self)
        self._hooks.callback(_watching.remove, self)
        self._hooks.enter_context(register_module_forward_pre_hook(self._enter))
        self._hooks.enter_context(register_module_forward_hook(self._leave, always_call=True))
        for module in self._model.modules():  # only a module's own hook is given keyword arguments
            if module is self._model or _is_stock_recurrence(module):
                self._hooks.enter_context(module.register_forward_pre_hook(_given, with_kwargs=True))

    def __exit__(self, *_: object) -> None:
        self._hooks.close()
        if self._running:  # an interrupt skips the hooks
            self._running.clear()
            self.tracker.paths.clear()
            self._counting.__exit__(None, None, None)

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if id(module) not in self._paths or threading.get_ident() != self._thread:
            return
        if not self._running:
            if torch._C._current_graph_task_id() != -1:  # a checkpoint runs its layers again in backward
                return
            self._begin(module, args)
        self._running.append(module)
        self.tracker.paths.append(self._paths[id(module)])

    def _begin(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        tracker = self.tracker
        self.called_in_parts |= module is not self._model
        if self._held:
            self._held.forget_if_reset()
        tracker.call, tracker.outermost = ModelCall(tracker.call.number + 1), sys._getframe(2)
        owned = (x for x in chain(module.parameters(), module.buffers()) if not nn.parameter.is_lazy(x))
        if not (self._fixed_weights and tracker.fixed):
            tracker.fixed = {
                x.untyped_storage().data_ptr()
                for x in owned
                if x.layout is torch.strided and not tracker.tags.read(x)
            }
            tracker.fan_outs.clear()
        self._batch_dims: BatchDims = ()
        self._tag_inputs(args)
        self._counting.paused = False
        self._counting.__enter__()

    def given(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._running or self._running[-1] is not module or threading.get_ident() != self._thread:
            return
        if len(self._running) == 1 and kwargs:
            with _disable_current_modes():
                self._tag_inputs(kwargs)
        if _is_stock_recurrence(module):
            self._counting.paused, self._recurrence_given = True, (args, kwargs)

    def _tag_inputs(self, inputs: Any) -> None:
        tracker, call, signal = self.tracker, self.tracker.call, self._spec.signal
        tensors = (each.detach() for each in tree_leaves(inputs) if isinstance(each, Tensor) and each.ndim)
        for x in sorted(tensors, key=lambda each: each.ndim == 1):  # lengths or labels show no batch axis
            if x.layout is not torch.strided or not x.numel():
                continue
            first = not self._batch_dims
            if first:
                self._batch_dims = self._spec.batch_dims(x)
                call.samples = tuple(batch_dim.samples if batch_dim else 0 for batch_dim in self._batch_dims)
                call.input_shape = tuple(x.shape)
            if (known := tracker.tags.read(x)) and not known.tag.is_data:
                continue  # a state that the caller hands back
            analog = x.is_complex() or (signal is Signal.ANALOG and first)
            low, high = (0.0, 0.0) if analog else map(float, x.float().aminmax())
            spiking = not analog and not x.float().frac().any() and (low >= 0 or signal is Signal.SPIKES)
            spiking &= known is None or known.tag.call != call.number or known.tag.spiking
            tag = TensorTag(
                Signal.SPIKES if spiking else Signal.ANALOG, spiking, True, not self._spec.temporal
            )
            tag.holds_events = tag.whole = spiking
            tag.counts_itself, tag.binary = spiking and low >= 0, spiking and low >= 0 and high <= 1
            tag.call = call.number
            call.spiking_input |= spiking and first
            call.inputs += first or (x.ndim > 1 and bool(low or high))
            batch_dims = tuple(batch_dim and _matched(batch_dim, x) for batch_dim in self._batch_dims)
            tracker.tags.put(x, tag, batch_dims, [spike_sums.fresh(x)] if spiking else [])

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._running or self._running[-1] is not module or threading.get_ident() != self._thread:
            return
        tracker = self.tracker
        try:
            if self._counting.paused:
                self._counting.paused = False
                self._count_recurrence(module, output)
            self._counting.paused = True
            for x in (output,) if isinstance(output, Tensor) else tree_leaves(output):
                if (value := tracker.tags.read(x)) and value.tag.origins:
                    tracker.confirm_spikes(value.tag, used=len(self._running) == 1)
            if isinstance(module, nn.Sigmoid) and output is not None:
                tracker.call.activations += output.numel()
                tracker.call.active += int(torch.count_nonzero(output))
        finally:
            self._counting.paused = False
            self._running.pop()
            tracker.paths.pop()
            if not self._running:
                self._counting.__exit__(None, None, None)
                tracker.outermost = None
        if not self._running and (output is not None or sys.exc_info()[1] is None):
            self._held = None if self._fixed_weights else HeldState(self._model, tracker.tags)
            self._receive(tracker.call)

    def _count_recurrence(self, module: nn.Module, output: Any) -> None:
        """Its real call was one kernel, so it is counted on a second one, made of plain layers."""
        (args, kwargs), tracker, backends = self._recurrence_given, self.tracker, torch.backends
        if output is None:
            return
        enabled, training = (backends.mkldnn.enabled, backends.cudnn.enabled), module.training
        try:
            backends.mkldnn.enabled = backends.cudnn.enabled = module.training = False  # type: ignore[assignment]
            with torch.no_grad():
                plain = module.forward(*args, **kwargs)
        finally:
            (backends.mkldnn.enabled, backends.cudnn.enabled), module.training = enabled, training
        for real, same in zip(tree_leaves(output), tree_leaves(plain), strict=True):
            if value := tracker.tags.read(same):
                tracker.tags.put(real, TensorTag(call=tracker.call.number), value.batch_dims)


def _given(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A plain function, so that the model can be copied or saved while it is watched."""
    for watcher in _watching:
        watcher.given(module, args, kwargs)


def _is_stock_recurrence(module: nn.Module) -> bool:
    return type(module).forward in _STOCK_RECURRENCE


def _matched(batch_dim: BatchDim, x: Tensor) -> BatchDim | None:
    """Where a candidate for the batch axis lies in any of the inputs. One sample needs no following."""
    if batch_dim.samples == 1:
        return None
    if batch_dim.dim < x.ndim and x.shape[batch_dim.dim] % (batch_dim.samples * batch_dim.inner) == 0:
        return batch_dim
    return (
        BatchDim(x.shape.index(batch_dim.samples), 1, batch_dim.samples)
        if batch_dim.samples in x.shape
        else None
    )
