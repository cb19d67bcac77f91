"""Hands each ATen call to its rule. The call itself always runs as it would have."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from snn_deploy.ir import Signal
from snn_deploy.profiler.live import layers
from snn_deploy.profiler.live.arithmetic import ARITHMETIC
from snn_deploy.profiler.live.batch_axis import LOST
from snn_deploy.profiler.live.broadcasts import BROADCASTS
from snn_deploy.profiler.live.fused import FUSED
from snn_deploy.profiler.live.moves import MOVES, note_copies
from snn_deploy.profiler.live.synapses import SYNAPSES
from snn_deploy.profiler.live.tags import TaggedTensor, TensorTag
from snn_deploy.profiler.live.tracker import TaggedCall, TagTracker

_RULES = ARITHMETIC | MOVES | SYNAPSES | layers.LAYERS | BROADCASTS
_NOISE = frozenset({"rand", "rand_like", "uniform", "randn", "randn_like", "normal"})
_UNSAFE_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


class OpHandling(NamedTuple):
    """A call without a `rule` gives a view, or values that do not depend on the data."""

    name: str
    rule: Callable[[TaggedCall], object] | None
    in_place: bool
    composite: bool
    unseen: bool


@cache
def _handling(func: Any) -> OpHandling:
    name = str(func.overloadpacket.__name__).removesuffix("_")
    composite = (
        torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd")
        if func.namespace == "aten"
        else False
    )
    view = func.is_view or name in _UNSAFE_VIEWS or torch.Tag.inplace_view in func.tags
    in_place = func._schema.is_mutable and not view and "batch_norm" not in name
    overwrites = in_place and (name == "zero" or torch.Tag.nondeterministic_seeded in func.tags)
    rule: Callable[[TaggedCall], object] | None = _RULES.get(name, layers.unpriced)
    if view or overwrites or name.endswith("_like") or name.startswith("new_"):
        rule = None
    elif name not in _RULES and torch.Tag.pointwise in func.tags:
        rule = TaggedCall.store_analog
    return OpHandling(name, rule, in_place, composite, view and name != "expand" and not composite)


class CountingMode(TorchDispatchMode):
    def __init__(self, tracker: TagTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self.paused = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and importing Dynamo takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handling, kwargs, tracker = _handling(func), kwargs or {}, self._tracker
        if (
            handling.name == "_to_copy"
            and (owner := tracker.owner(args[0]))
            and not tracker.tags.read(args[0])
        ):
            cast = func(*args, **kwargs)  # also when paused: autocast keeps it for later calls
            tracker.casts[cast.untyped_storage()] = owner
            return cast
        if handling.unseen or self.paused:
            return func(*args, **kwargs)
        if handling.composite:  # they arrive whole under inference_mode
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if handling.rule is None:
            return self._without_rule(handling, func(*args, **kwargs), args)
        values = self._read(args)
        if not values and handling.name not in SYNAPSES:
            outputs = func(*args, **kwargs)
            return (
                self._without_rule(handling, outputs, args)
                if handling.name in (*_NOISE, "copy", "fill")
                else outputs
            )
        call = TaggedCall(tracker, func, handling.name, args, kwargs, values)
        if handling.in_place:
            _hold(call)
        outputs = call.outputs = func(*args, **kwargs)
        result = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
        if not isinstance(result, Tensor):
            tracker.call.branches |= handling.name in ("_local_scalar_dense", "equal", "allclose")
        elif result.numel():
            call.result = result
            try:
                self._apply(handling, call)
            except (RuntimeError, ValueError, TypeError, IndexError):
                layers.unpriced(
                    call
                )  # a form of the call that its rule does not know must not stop the model
        return outputs

    def _apply(self, handling: OpHandling, call: TaggedCall) -> None:
        assert handling.rule
        if handling.name in FUSED and not call.result.is_nested:
            named = {each.name: call.argument(each.name) for each in call.func._schema.arguments}
            with self:
                plain = self._tracker.tags.read(FUSED[handling.name](named))
            call.store(
                TensorTag(before_neurons=bool(plain and plain.tag.before_neurons)),
                batch_dims=plain.batch_dims if plain else LOST,
            )
        elif call.result.is_nested or call.result.layout is not torch.strided:
            layers.unpriced(call)
        else:
            handling.rule(call)

    def _read(self, args: Sequence[Any]) -> list[TaggedTensor]:
        tracker, values = self._tracker, []
        for argument in args:
            for each in argument if isinstance(argument, list | tuple) else (argument,):
                if (value := tracker.tags.read(each)) and value.tensor.numel():
                    values.append(value)
                    if value.tag.left_module:
                        tracker.confirm_spikes(value.tag)
                    if value.tag.call != tracker.call.number and (
                        any(value.tag.batch_strides) or 1 in tracker.call.samples
                    ):
                        tracker.call.reads_state = True
        return values

    def _without_rule(self, handling: OpHandling, result: Any, args: Sequence[Any]) -> Any:
        tracker = self._tracker
        tracker.call.drew_noise |= handling.name in _NOISE
        if handling.in_place:
            tracker.tags.forget(result)
        elif handling.name == "expand" and (value := tracker.tags.read(args[0])):
            note_copies(tracker.call, value, result)
        return result


def _hold(call: TaggedCall) -> None:
    """Keep what an in-place call is about to overwrite, where its rule may need that."""
    call.in_place, target = True, call.args[0]
    if call.name in ("copy", "fill") or "out" in call.kwargs or not isinstance(target, Tensor):
        return
    if (value := call.value(target)) is None:
        call.before = target.clone()
    elif value.tag.signal is Signal.SPIKES or value.tag.counts_itself:
        held = target.clone()
        for each in call.values:
            if each.tensor is target:
                each.held = held
