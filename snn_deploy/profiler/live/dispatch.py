"""Hands each ATen call to its rule. The call itself always runs as it would have."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from snn_deploy.profiler.live.batch_axis import LOST
from snn_deploy.profiler.live.fused import FUSED
from snn_deploy.profiler.live.records import LayerRecord
from snn_deploy.profiler.live.rules import arithmetic, layers
from snn_deploy.profiler.live.rules.arithmetic import ARITHMETIC_RULES, COMPARISONS
from snn_deploy.profiler.live.rules.moves import MOVE_RULES
from snn_deploy.profiler.live.rules.weights import BROADCAST_RULES, WEIGHT_RULES, bias_initial_gates
from snn_deploy.profiler.live.tagged_call import TaggedCall
from snn_deploy.profiler.live.tags import Lineage, TaggedTensor, TensorTag, opaque
from snn_deploy.profiler.live.tracker import TagTracker
from snn_deploy.watch.aten import arguments_by_name, operator_of, tensors_in, written_by_numpy
from snn_deploy.watch.hidden import FollowingMode
from snn_deploy.watch.storage import has_storage

THROUGH_NUMPY = "NumPy"  # the name of that work under `unpriced`

_RULES = ARITHMETIC_RULES | MOVE_RULES | layers.LAYER_RULES | WEIGHT_RULES | BROADCAST_RULES
_NOISE = frozenset({"rand", "rand_like", "uniform", "randn", "randn_like", "normal"})
_OVERWRITES = frozenset({"copy", "fill"})
_TO_PYTHON = frozenset({"_local_scalar_dense", "equal", "allclose"})
_TELLING_VIEWS = frozenset({"detach", "lift_fresh"})
_SEQUENCES = (list, tuple)


class OpHandling(NamedTuple):
    name: str
    rule: Callable[[TaggedCall], object] | None  # None for a view, or values that do not depend on the data
    in_place: bool
    composite: bool
    custom: bool
    ignored: bool  # a view that says nothing about the model


@cache
def _handling(func: Any) -> OpHandling:
    operator = operator_of(func)
    name = operator.name
    rule: Callable[[TaggedCall], object] | None = _RULES.get(name, layers.unpriced)
    overwrites_with_noise = operator.in_place and operator.random  # x.uniform_()
    if operator.view or operator.fills or overwrites_with_noise:
        rule = None
    elif name not in _RULES and operator.pointwise:
        rule = TaggedCall.store_analog
    ignored = operator.view and not operator.composite and name not in _TELLING_VIEWS
    return OpHandling(name, rule, operator.in_place, operator.composite, operator.custom, ignored)


class TaggingMode(FollowingMode):
    def __init__(self, tracker: TagTracker) -> None:
        super().__init__()
        self.paused = False
        self._tracker = tracker
        self._last_detached: tuple[Tensor, str] | None = None  # with the path of the module that did it
        self._detached_weights: Tensor | None = None

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if not self._tracker.paths:
            self._last_detached = self._detached_weights = None
            self._buffers.clear()  # the caller may write to them between calls

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handling, kwargs, tracker = _handling(func), kwargs or {}, self._tracker
        name = handling.name
        if name == "_to_copy" and (owner := tracker.owner(args[0])) and not tracker.tags.read(args[0]):
            cast = func(*args, **kwargs)  # noted even when paused, since autocast keeps it for later calls
            tracker.casts[cast.untyped_storage()] = owner
            return cast
        if handling.ignored or self.paused:
            return func(*args, **kwargs)
        if handling.composite:
            return self.call_in_parts(func, args, kwargs)
        if handling.custom:
            return self.call_custom(func, args, kwargs)
        self.see_arguments(operator_of(func), args, kwargs)
        values = self._tagged(args) if handling.rule else []
        if not values and name not in WEIGHT_RULES:  # weights are recorded even if they meet a constant
            outputs = self.call_plain(func, args, kwargs)
            self._note(handling, args, outputs)
            if not operator_of(func).view:
                read = tensors_in(args) if handling.rule else []
                tracker.unseen.see(name, read, tensors_in(outputs))
            tracker.follow(func, args, kwargs, outputs)
            return outputs
        call = TaggedCall(tracker, func, name, args, kwargs, values, handling.in_place)
        if handling.in_place:
            _keep_target(call)
        outputs = call.outputs = self.call_plain(func, args, kwargs)
        tracker.follow(func, args, kwargs, outputs)
        result = outputs[0] if isinstance(outputs, _SEQUENCES) and outputs else outputs
        if not isinstance(result, Tensor):
            tracker.call.branches |= name in _TO_PYTHON
        elif result.numel():
            call.result = result
            try:
                self._apply(handling, call)
            except (RuntimeError, ValueError, TypeError, IndexError):
                # A form of the call that its rule does not know must not stop the user's model.
                layers.unpriced(call)
        return outputs

    def holds_data(self, value: object) -> bool:
        return self._tracker.tags.read(value) is not None

    def see_hidden(self, name: str, given: Sequence[Any], results: Sequence[Tensor]) -> None:
        tracker = self._tracker
        if tracker.state:
            tracker.state.see_hidden(given, results)
        call = TaggedCall(
            tracker, None, name, given, {}, self._tagged(given), in_place=False, outputs=results
        )
        call.result = results[0]
        layers.unpriced(call)

    def see_copy(self, target: Tensor, source: Tensor) -> None:
        tracker = self._tracker
        if tracker.state:
            tracker.state.see_copy(target, source)
        call = TaggedCall(tracker, None, "copy", (target, source), {}, self._tagged([source]), in_place=True)
        call.result = target
        arithmetic.copy(call)

    def _apply(self, handling: OpHandling, call: TaggedCall) -> None:
        assert handling.rule
        if not has_storage(call.result):
            layers.unpriced(call)
        elif call.name in FUSED:
            bias_initial_gates(call)
            named = arguments_by_name(call.func, call.args, call.kwargs)
            with self:
                twins = tree_leaves(FUSED[call.name](named))
            for call.result, twin in zip(tree_leaves(call.outputs), twins, strict=False):  # noqa: B020
                if plain := self._tracker.tags.read(twin):
                    call.store(opaque([plain]), batch_dims=plain.batch_dims)
                else:
                    call.store(TensorTag(Lineage()), batch_dims=LOST)
        else:
            handling.rule(call)

    def _tagged(self, args: Sequence[Any]) -> list[TaggedTensor]:
        """The arguments that depend on the data. Reading them shows which are spikes, and which are state."""
        tracker, values = self._tracker, []
        for argument in args:
            for each in argument if isinstance(argument, _SEQUENCES) else (argument,):
                if (value := tracker.tags.read(each)) and value.tensor.numel():
                    values.append(value)
                    tag = value.tag
                    if tag.spikes and tag.spikes.unread:
                        tracker.confirm_spikes(tag)
                    if tag.call != tracker.call.number:
                        is_statistic = not any(tag.batch_strides) and 1 not in tracker.call.samples
                        tracker.call.reads_state |= not is_statistic  # a running mean has no batch axis
        return values

    def _note(self, handling: OpHandling, args: Sequence[Any], result: Any) -> None:
        """What a view, or a call on constants, says about the model."""
        tracker, name = self._tracker, handling.name
        tracker.call.drew_noise |= name in _NOISE
        if name in COMPARISONS and isinstance(result, Tensor):
            tracker.call.idle_thresholds.add(tracker.paths[-1])
            idle = LayerRecord(
                tracker.site("neuron"), dense=result.numel(), fed_by=tracker.last_weights, used=False
            )
            tracker.call.comparisons.append((len(tracker.call.records), idle))
        leaves_only_constants = handling.rule is None or name in _OVERWRITES  # v.zero_(), v.copy_(v0)
        if handling.in_place and leaves_only_constants:
            tracker.tags.overwritten_by_constants(result)
        elif name == "detach" and tracker.tags.read(args[0]):
            self._last_detached = args[0], tracker.paths[-1]
        elif name == "detach" and args[0].ndim > 1 and tracker.is_parameter(args[0]):
            self._detached_weights = args[0]
        elif name == "lift_fresh" and self._last_detached and result.ndim:
            self._note_numpy(*self._last_detached, result)

    def _note_numpy(self, detached: Tensor, path: str, made: Tensor) -> None:
        """A tensor has just been `made` from an array or a list. Did data leave for NumPy before that?

        No ATen call says so, but `Tensor.numpy` detaches its tensor, and makes the storage unresizable.
        """
        if not written_by_numpy(detached):
            return
        call, weights = self._tracker.call, self._detached_weights
        call.unpriced[path, THROUGH_NUMPY] += detached.numel()
        self._last_detached = self._detached_weights = None
        has_samples = made.ndim > 1 and any(size in call.samples for size in made.shape[:2])
        # Neurons keep the shape, and a reduction some of its axes. Weights give an axis of their own.
        has_new_axis = made.numel() != detached.numel() and not set(made.shape) <= {1, *detached.shape}
        took_weights = weights is not None and written_by_numpy(weights)
        if has_samples and (has_new_axis or took_weights) and made.any():
            call.uncounted_weights.add((path, THROUGH_NUMPY))


def _keep_target(call: TaggedCall) -> None:
    """Copy what an in-place call is about to overwrite, where its rule may need that."""
    target = call.args[0]
    if call.name in _OVERWRITES or "out" in call.kwargs or not isinstance(target, Tensor):
        return
    if (value := call.value(target)) is None:
        call.old_target = target.clone()
    elif (spikes := value.tag.spikes) and (spikes.counts_itself or not spikes.is_sum):
        # `addends` reads these from their values; any other sum has its terms.
        held = target.clone()
        for each in call.values:
            if each.tensor is target:
                each.held = held
