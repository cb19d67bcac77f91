"""Follows a model's calls, and counts inside them. The model's own hooks and attributes stay as they are."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from snn_deploy.profiler.live.dispatch import TaggingMode
from snn_deploy.profiler.live.inputs import InputSpec, InputTagger
from snn_deploy.profiler.live.records import ModelCall
from snn_deploy.profiler.live.tag_table import HeldState
from snn_deploy.profiler.live.tags import Lineage, TensorTag
from snn_deploy.profiler.live.tracker import TagTracker
from snn_deploy.profiler.live.unseen import UnseenWrites
from snn_deploy.watch.aten import tensors_in
from snn_deploy.watch.compiled import is_scripted, uncompiled
from snn_deploy.watch.module_calls import following_calls
from snn_deploy.watch.sites import modules_as_shown, modules_of, parameters_of

_installed: list["ModelHooks"] = []
_STOCK_RECURRENCE = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)


class ModelHooks:
    """Gives each finished call of a model to `receive`.

    A `private` model is our own copy: nothing changes its weights, or resets it, between the calls, and
    its time is settled.
    """

    def __init__(self, spec: InputSpec, receive: Callable[[ModelCall], None], private: bool = False) -> None:
        self.tracker = TagTracker(follows_state=not private)
        self.called_in_parts = False  # a layer ran outside the model's own call
        self._spec, self._receive, self._private = spec, receive, private
        self._mode = TaggingMode(self.tracker)
        self._running: list[nn.Module] = []
        self._beside: list[nn.Module] = []
        self._held: HeldState | None = None

    @contextmanager
    def on(self, model: nn.Module) -> Iterator[None]:
        self._model, self._thread = model, threading.get_ident()
        self._weights = len(parameters_of(model))
        if self._private:
            self.tracker.find_parameters(model, unchanged=True)
        self._paths = {id(module): path for path, module in modules_as_shown(model)}
        if not self.tracker.state and any(map(is_scripted, modules_of(model).values())):
            self.tracker.follow_state()
        with ExitStack() as stack:
            stack.callback(self._abandon_call)
            _installed.append(self)
            stack.callback(_installed.remove, self)
            stack.enter_context(following_calls(model, self._enter, self._leave))
            stack.enter_context(uncompiled())
            for module in modules_of(model).values():  # only a module's own hook is given keyword arguments
                if (module is model and not is_scripted(model)) or _is_stock_recurrence(module):
                    stack.enter_context(module.register_forward_pre_hook(_with_keywords, with_kwargs=True))
            yield

    def _abandon_call(self) -> None:
        """An interrupt skips the hooks that would end the call."""
        if self._running:
            self._running.clear()
            self.tracker.paths.clear()
            self._mode.__exit__(None, None, None)

    def _is_running(self, module: nn.Module) -> bool:
        return bool(self._running) and self._running[-1] is module and threading.get_ident() == self._thread

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if id(module) not in self._paths or threading.get_ident() != self._thread:
            return
        if not self._running:
            if torch._C._current_graph_task_id() != -1:  # a checkpoint runs its layers again in backward
                return
            if self._is_beside_the_network(module):
                return
            self._begin_call(module, args)
        self._running.append(module)
        self.tracker.paths.append(self._paths[id(module)])

    def _is_the_network(self, module: nn.Module) -> bool:
        """The part with all the weights, called as by a LightningModule's steps, and not by `forward`."""
        forward = getattr(self._model.forward, "__code__", None)
        in_forward = any(frame.f_code is forward for frame, _ in walk_stack(sys._getframe()))
        return not in_forward and 0 < len(parameters_of(module)) == self._weights

    def _is_beside_the_network(self, module: nn.Module) -> bool:
        """A part without weights that is called by itself. A loss or a metric gives one number."""
        if module is self._model or not self._weights or parameters_of(module):
            return False
        self._beside.append(module)
        return True

    def _begin_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        tracker = self.tracker
        self.called_in_parts |= module is not self._model and not self._is_the_network(module)
        if self._held:
            self._held.forget_if_reset()
        tracker.call, tracker.outermost = ModelCall(tracker.call.number + 1), sys._getframe(2)
        tracker.unseen = UnseenWrites()
        tracker.call.carried = tracker.state.begin_call() if tracker.state else None
        if not self._private:
            tracker.find_parameters(module, unchanged=False)
        self._inputs = InputTagger(tracker, self._spec)
        self._inputs.tag(args)
        self._mode.paused = False
        self._mode.__enter__()

    def see_keywords(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_running(module):
            return
        if all(each is module for each in self._running) and kwargs:
            with _disable_current_modes():
                self._inputs.tag(kwargs)
        if _is_stock_recurrence(module):
            self._mode.paused, self._recurrence_arguments = True, (args, kwargs)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._beside and self._beside[-1] is module:
            self._beside.pop()
            gives_values = any(x.numel() > 1 for x in tensors_in(output))
            self.called_in_parts |= gives_values and not self._beside
        if not self._is_running(module):
            return
        tracker = self.tracker
        try:
            if self._mode.paused and output is not None:
                self._mode.paused = False
                self._count_recurrence(module, output)
            self._mode.see_module(args, output)
            self._mode.paused = True
            self._see_output(module, output)
        finally:
            self._mode.paused = False
            self._running.pop()
            tracker.paths.pop()
            if not self._running:
                self._mode.__exit__(None, None, None)
                tracker.outermost = None
        failed = output is None and sys.exc_info()[1] is not None
        if not self._running and not failed:
            self._held = None if self._private else HeldState(self._model, tracker.tags)
            self._receive(tracker.call)

    def _see_output(self, module: nn.Module, output: Any) -> None:
        tracker = self.tracker
        for x in (output,) if isinstance(output, Tensor) else tree_leaves(output):
            if (value := tracker.tags.read(x)) and value.tag.spikes and value.tag.spikes.origins:
                tracker.confirm_spikes(value.tag, used=len(self._running) == 1)
        if len(self._running) == 1 and (returned := tensors_in(output)):
            tracker.call.returns_no_data = not any(map(self._mode.holds_data, returned))
        if isinstance(module, nn.Sigmoid) and output is not None:  # NeuroBench takes it as an activation
            tracker.call.activations += output.numel()
            tracker.call.active += int(torch.count_nonzero(output))

    def _count_recurrence(self, module: nn.Module, output: Any) -> None:
        """An RNN, LSTM or GRU runs as one kernel, so a second call, in plain layers, is counted."""
        (args, kwargs), tracker, backends = self._recurrence_arguments, self.tracker, torch.backends
        enabled, training = (backends.mkldnn.enabled, backends.cudnn.enabled), module.training
        try:
            backends.mkldnn.enabled = backends.cudnn.enabled = module.training = False  # type: ignore[assignment]
            with torch.no_grad():
                plain = module.forward(*args, **kwargs)
        finally:
            (backends.mkldnn.enabled, backends.cudnn.enabled), module.training = enabled, training
        for real, same in zip(tree_leaves(output), tree_leaves(plain), strict=True):
            if value := tracker.tags.read(same):
                tracker.tags.put(real, TensorTag(Lineage(), call=tracker.call.number), value.batch_dims)


def _with_keywords(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A plain function and no method, so that the model can be copied or saved while it has this hook."""
    for hooks in _installed:
        hooks.see_keywords(module, args, kwargs)


def _is_stock_recurrence(module: nn.Module) -> bool:
    return not is_scripted(module) and type(module).forward in _STOCK_RECURRENCE
