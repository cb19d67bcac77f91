"""What per-element operations make of spikes. Anything that is not here gives analog values."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_deploy.ir.signals import ROUNDINGS
from snn_deploy.profiler.live import measuring, spike_sums
from snn_deploy.profiler.live.batch_axis import BatchDim, shifted
from snn_deploy.profiler.live.records import LayerRecord, by_line
from snn_deploy.profiler.live.rules import joins
from snn_deploy.profiler.live.tagged_call import TaggedCall
from snn_deploy.profiler.live.tags import (
    Complement,
    Decays,
    Feedback,
    Lineage,
    Spikes,
    StraightThrough,
    TaggedTensor,
    TensorTag,
    WeightedOutput,
    mixture,
)
from snn_deploy.watch.aten import COPIES, THRESHOLDS

DECAYS_OF_A_STATE = 2  # a sum that one module scales and adds to this often is a trace, not a sum of spikes
GLANCE = 16  # values that are compared before all are


class ConstantRange(NamedTuple):
    """What matters of an operand that does not depend on the data."""

    low: float
    high: float
    whole: bool

    @classmethod
    def of(cls, x: Any) -> "ConstantRange":
        if not isinstance(x, Tensor) or x.numel() == 1:
            number = float(x.item() if isinstance(x, Tensor) else x)
            return cls(number, number, number.is_integer())
        low, high = map(float, x.float().aminmax())
        return cls(low, high, low.is_integer() if low == high else not x.float().frac().any())

    def all(self, number: float) -> bool:
        return self.low == self.high == number

    @property
    def selects(self) -> bool:
        return self.whole and self.low >= 0 and self.high <= 1


def copy(call: TaggedCall, source: TaggedTensor | None = None) -> None:
    source = source or call.value(call.args[0 if COPIES[call.name] == "self" else 1])
    if source is None:
        return call.tracker.tags.overwritten_by_constants(call.result)
    old, dtype = source.tag, call.result.dtype
    to_whole = source.tensor.is_floating_point() and not dtype.is_floating_point and not dtype.is_complex
    thresholds = dtype is torch.bool or (to_whole and not old.whole)  # `v.bool()` or `v.int()`
    if thresholds and not old.binary:
        return call.store_firing(binary=True) if dtype is torch.bool else call.store_rounding()
    terms = source.terms(counted=False) if old.spikes else []
    batch_dims = shifted(source.batch_dims, call.result.ndim - source.tensor.ndim)
    call.store(tag := old.copied(), terms, batch_dims)
    shape = call.result.shape
    return joins.keep_apart(call, tag, [(source.tensor, source)], lambda x: x.expand(shape))


def resizes_spikes(call: TaggedCall, value: TaggedTensor) -> bool:
    """A quantiser gives single spikes another size, and they stay spikes. True if the call was that."""
    old = value.tag.spikes
    if not old or not (old.binary or old.scaled_only) or value.tensor.shape != call.result.shape:
        return False
    fired = call.result != 0
    if (fired & (value.held == 0)).any():
        return False
    new = Spikes.mixed([old])
    new.is_sum, new.scaled_only, new.whole, new.counts_itself, new.binary = True, True, False, False, False
    terms = [spike_sums.mapped(partial(torch.mul, other=fired), term) for term in value.terms()]
    call.store(TensorTag(Lineage.of([value.tag]), new), terms)
    return True


def _is_resized(call: TaggedCall, values: list[TaggedTensor]) -> bool:
    """The same for a part of a quantiser that is written out, once it has divided by its scale."""
    spikes = values[0].tag.spikes if len(values) == 1 else None
    return bool(spikes and spikes.scaled_only and not spikes.binary and resizes_spikes(call, values[0]))


def round_off(call: TaggedCall) -> None:
    value = call.values[0]
    if _is_resized(call, call.values):
        return None
    if value.tag.whole and call.name in ROUNDINGS:
        return call.store(value.tag.copied(), value.terms(counted=False))
    divides = call.name not in ROUNDINGS
    if divides and len(call.values) == 1 and not ConstantRange.of(call.constant(call.args[1])).all(1):
        value.tag = replace(value.tag, scaled=True)
    return call.store_rounding()


def compare(call: TaggedCall) -> None:
    encodes = call.tracker.call.drew_noise and all(value.tag.lineage.is_data for value in call.values)
    below_threshold = (call.name in ("lt", "le")) == (call.values[0].tensor is call.args[0])  # v < 1, 1 > v
    binary = call.name in COMPARISONS
    if call.name == "heaviside" and not ConstantRange.of(call.args[1]).selects:
        call.store_analog()
    else:
        call.store_firing(binary, below_threshold and binary, encodes)


def encode(call: TaggedCall) -> None:
    call.store_firing(call.name == "bernoulli", encodes=call.values[0].tag.lineage.is_data)


def add(call: TaggedCall) -> None:
    """`first + factor * second`."""
    first, second = reversed(call.args[:2]) if call.name == "rsub" else call.args[:2]
    factor = call.kwargs.get("alpha", call.args[2] if len(call.args) > 2 else 1)
    factor = factor if call.name == "add" else -factor
    left, right = call.value(first), call.value(second)
    if right and right.tag.spikes and factor < 0 and not right.tag.binary:
        right.tag.lineage.reset_by |= right.tag.spikes.roundings
    if left and right:
        if left.tag.spikes and right.tag.spikes:
            return _sum(call, left, right, factor)
        if factor == -1 and _takes_off_excess(left, right, call.result):
            return call.store_firing(binary=False)
    elif (value := call.values[0]).tag.spikes:
        offset = ConstantRange.of(call.constant(second if left else first))
        if offset.all(0):  # 0 + s, as a running total begins
            return _scale(call, value, 1 if left else factor, begins_a_sum=True)
        if right and factor == -1 and offset.all(1):  # 1 - s
            return _complement(call, right)
        if factor == 1 and _lifts_a_sign(value, offset):
            return _store_lifted_sign(call)
    elif left and factor == 1 and (layer := _takes_as_bias(left.tag, second, call.result)):
        layer.linear_bias = len(second)
        layer.bias_adds = call.result.numel() // len(second) * int(torch.count_nonzero(second))
        return copy(call, left)
    return _analog_sum(call, [(value, sign) for value, sign in ((left, 1), (right, factor)) if value])


def _takes_off_excess(spikes: TaggedTensor, excess: TaggedTensor, result: Tensor) -> bool:
    """A limit on a neuron's count of spikes may be written as `n - (n - most) * (n > most)`."""
    own, lineage = spikes.tag.spikes, excess.tag.lineage
    if not (own and own.fresh and own.whole and not own.binary):
        return False
    return lineage.made_of_spikes and not lineage.is_state and not result.float().frac().any()


def _lifts_a_sign(value: TaggedTensor, added: ConstantRange) -> bool:
    """Whether the sum is a step function, as in `(sign(v) + 1) / 2` or `0.5 * sign(v) + 0.5`."""
    origins = value.known_spikes.origins
    if not origins or not all(each.is_sign and not each.confirmed for each in origins):
        return False
    return added.all(float(value.held.abs().max()))


def _store_lifted_sign(call: TaggedCall) -> None:
    fired = call.result != 0
    call.add_candidate(spikes := Spikes(is_sum=True), fired)
    call.store(
        TensorTag(Lineage(made_of_spikes=True), spikes), [spike_sums.fresh(call.result, fired.float())]
    )


def _takes_as_bias(tag: TensorTag, added: Any, result: Tensor) -> LayerRecord | None:
    """A linear layer adds its bias in a call of its own where its input is not contiguous."""
    if not isinstance(tag.pattern, WeightedOutput) or not isinstance(added, Tensor):
        return None
    layer, one_for_each_output = tag.pattern.record, added.ndim == 1 and added.shape == result.shape[-1:]
    return layer if one_for_each_output and layer.site.kind == "linear" and not layer.linear_bias else None


def _sum(call: TaggedCall, left: TaggedTensor, right: TaggedTensor, factor: float) -> None:
    parts, path = [left.known_spikes, right.known_spikes], call.tracker.paths[-1]
    ternary = factor == -1 and all(part.fresh for part in parts)  # (v > 1) - (v < -1)
    if ternary or call.result.dtype is torch.bool:  # a sum of booleans is an OR
        return _whole(call)
    decays = max(part.decays.after_adding(path) for part in parts)
    begun = [part.decays.begun_at for part in parts if part.decays.scaled and part.decays.begun_at]
    feeds_its_own_line = begun and call.tracker.site("sum") in begun  # `trace = 0.5 * trace + s`, at step 1
    if decays >= DECAYS_OF_A_STATE or feeds_its_own_line:
        call.store_analog().lineage.is_state = True
        return None
    first, second, total = left.terms(), right.terms(), Spikes.mixed(parts)
    total.is_sum, total.binary, total.decays = True, False, Decays(path, decays)
    if by_line(parts[0].sources) == by_line(parts[1].sources):
        total.addends = sum(part.addends for part in parts)
    total.whole &= float(factor).is_integer()
    total.counts_itself &= factor == 1 and all(a.trains.isdisjoint(b.trains) for a in first for b in second)
    tag = TensorTag(Lineage.of([left.tag, right.tag]), total)
    return call.store(tag, spike_sums.joined(first, second, call.result))


def _analog_sum(call: TaggedCall, parts: list[tuple[TaggedTensor, float]]) -> None:
    """A straight-through estimator adds an analog value to spikes, and takes it away again."""
    hidden, result = None, call.result
    for value, sign in parts:
        spikes, earlier = value.tag.spikes, value.tag.pattern
        if spikes and spikes.feedback and spikes.feedback.path == call.tracker.paths[-1]:
            spikes.feedback.record()
        may_cancel_later = len(parts) == 2 and abs(sign) == 1 and value.tensor.shape == result.shape
        if not may_cancel_later:
            continue
        if isinstance(earlier, StraightThrough) and earlier.sums_left:
            hidden = earlier._replace(sign=earlier.sign * int(sign), sums_left=earlier.sums_left - 1)
        elif spikes and not spikes.is_sum:
            hidden = StraightThrough(value.held, value.tag, int(sign), 1)
            is_reset = call.name != "add" or sign != 1 or spikes.zeroed
            if spikes.binary and not is_reset:  # a shortcut
                call.tracker.confirm_spikes(value.tag)
    if hidden and hidden.sign == 1 and _agree(result, hidden.spikes):
        recovered = mixture([hidden.tag])
        recovered.lineage.inexact = True
        call.store(recovered)
    else:
        call.store_analog().pattern = hidden


def _agree(found: Tensor, spikes: Tensor) -> bool:
    def close(a: Tensor, b: Tensor) -> bool:
        return float((a.float() - b.float()).abs_().max()) <= max(1e-4, 2 * torch.finfo(found.dtype).eps)

    if not found.is_floating_point() or found.shape != spikes.shape:
        return False
    return close(found.reshape(-1)[:GLANCE], spikes.reshape(-1)[:GLANCE]) and close(found, spikes)


def _complement(call: TaggedCall, value: TaggedTensor) -> None:
    spikes = value.tag.spikes
    if spikes and spikes.fresh and all(each.record.below_threshold for each in spikes.origins):  # ~(v < 1)
        return call.store_firing(binary=True)
    return call.store(TensorTag(Lineage.of([value.tag]), pattern=Complement(value.tag)))


def invert(call: TaggedCall) -> None:
    [value] = call.values
    if value.tag.spikes:
        _complement(call, value)
    else:
        call.store_analog()


def multiply(call: TaggedCall) -> None:
    if call.kwargs.get("rounding_mode"):
        return round_off(call)
    if len(call.values) == 2:
        return _to_analog(call) if call.name == "div" else _whole(call)
    [value] = call.values
    if not value.tag.spikes:
        return _to_analog(call)
    if call.name == "neg":
        return _scale(call, value, -1)
    other = call.constant(call.other_operand(value))
    if call.name != "div":
        return _scale(call, value, other)
    if value.tensor is not call.args[0]:
        return _to_analog(call)
    return _scale(call, value, 1 / other)


def _scale(call: TaggedCall, value: TaggedTensor, factor: Any, begins_a_sum: bool = False) -> None:
    old, scale, paths = value.known_spikes, ConstantRange.of(factor), call.tracker.paths
    new = Spikes.mixed([old])
    new.scaled_only = old.binary or old.scaled_only
    new.decays = old.decays._replace(begun_at=call.tracker.site("sum")) if begins_a_sum else old.decays
    if not scale.selects:
        new.is_sum, new.counts_itself, new.binary = True, False, False
        new.whole &= scale.whole
        new.decays = new.decays._replace(scaled=True)
    terms = value.terms(counted=not scale.selects)
    if isinstance(factor, Tensor) and scale.low <= 0 <= scale.high:
        terms = [spike_sums.mapped(partial(torch.mul, other=factor != 0), term) for term in terms]
    elif scale.all(0):
        terms = [spike_sums.zeros(call.result)]
    new.zeroed = scale.all(0)
    if isinstance(factor, Tensor) and len(paths) > 1:
        parent = paths[-2]
        if any(each.record.site.path == parent for each in old.origins):
            new.feedback = Feedback(parent, _self_synapse(call, value, factor))
    call.store(TensorTag(Lineage.of([value.tag]), new), terms)


def _self_synapse(call: TaggedCall, value: TaggedTensor, weights: Tensor) -> Callable[[], None]:
    """A neuron's child module scales its spikes. Added to its potential, that is recurrence."""
    tracker, site = call.tracker, call.tracker.site("self_synapse")
    origins = value.known_spikes.origins

    def measure(batch: BatchDim) -> np.ndarray:
        counts = measuring.nothing(batch)
        counts[0, measuring.WEIGHTED] = measuring.sums(value.addends() * (weights != 0), batch)
        return counts

    def count() -> None:
        if any(each.fed_back for each in origins):
            return  # a neuron may work out its potential twice
        for each in origins:
            each.fed_back = True
        record = LayerRecord(site, measuring.for_each_candidate(value.batch_dims, measure), (value.facts(),))
        record.synapses = int(torch.count_nonzero(weights)) * value.tensor.numel() // weights.numel()
        tracker.add(record)
        tracker.call.self_weights[tracker.paths[-1]] = torch.atleast_1d(weights != 0).cpu().numpy()

    return count


def _whole(call: TaggedCall, binary: bool = True, limit: float = inf) -> None:
    """A product, a choice or a limit of whole numbers of spikes is again such a number. So is s * (1 - r)."""
    own = [value.tag for value in call.values]
    tags = [tag.pattern.tag if isinstance(tag.pattern, Complement) else tag for tag in own]
    parts = [tag.spikes for tag in tags if tag.spikes and tag.spikes.whole]
    only_complements = all(isinstance(tag.pattern, Complement) for tag in own)  # (1 - s) * (1 - r)
    if len(parts) < len(tags) or only_complements:
        return _to_analog(call)
    binary &= all(part.binary for part in parts) and call.name not in ("sub", "rsub")
    if call.tracker.call.drew_noise and any(map(_is_encoded, tags)):
        return call.store_firing(binary, encodes=True)  # a random encoder's sign
    if all(part.fresh for part in parts) or _pauses_after_a_spike(own):
        rounded = len(parts) == 1 and parts[0].roundings
        if rounded:
            return call.store_rounding(min(parts[0].roundings), limit)
        return call.store_firing(binary, joins=parts)
    spikes = Spikes.mixed(parts)
    spikes.sources, spikes.addends = call.own_train(parts), 1
    spikes.is_sum, spikes.binary, spikes.counts_itself = False, binary, binary
    return call.store(TensorTag(Lineage.of(tags), spikes))


def _pauses_after_a_spike(tags: list[TensorTag]) -> bool:
    """`(v > 1) * (1 - s)`, where `s` is what that threshold fired a step ago."""
    new = [tag.spikes for tag in tags if tag.spikes and tag.spikes.fresh]
    old = [tag.pattern.tag.spikes for tag in tags if isinstance(tag.pattern, Complement)]
    sites = [{each.record.site for each in spikes.origins} for spikes in (*new, *old) if spikes]
    return len(new) == len(old) == 1 and len(tags) == len(sites) and sites[0] == sites[1]


def _is_encoded(tag: TensorTag) -> bool:
    """Whether it holds events that the model made of its data, and no neuron's spikes."""
    spikes = tag.spikes
    return spikes is not None and spikes.holds_events and not spikes.origins and not tag.lineage.is_data


def limit(call: TaggedCall) -> None:
    """Also what NeuroBench takes as an activation."""
    if call.name == "relu":
        call.tracker.call.activations += call.result.numel()
        call.tracker.call.active += int(torch.count_nonzero(call.result))
    if _is_resized(call, call.values):
        return None
    if not all(value.tag.spikes for value in call.values):
        tag = call.store_analog()
        tag.limit = min(tag.limit, _upper_limit(call))
        return None
    given = (each for each in call.args if each is not None and not call.value(each))
    limits = [ConstantRange.of(call.constant(each)) for each in given]
    if not all(each.whole for each in limits):
        return _to_analog(call)
    return _whole(call, all(each.selects for each in limits), _upper_limit(call))


def _upper_limit(call: TaggedCall) -> float:
    limit = call.argument({"hardtanh": "max_val", "minimum": "other"}.get(call.name, "max"))
    return inf if limit is None or call.value(limit) else ConstantRange.of(call.constant(limit)).high


def choose(call: TaggedCall) -> None:
    """`where`, and assignment through a mask."""
    if call.name == "where":
        mask, chosen, other = call.args
    else:
        other, mask, chosen = call.args[:3]
        mask = mask[0] if isinstance(mask, list | tuple) else mask
    condition, values = call.value(mask), [value for value in call.values if value.tensor is not mask]
    if not all(value.tag.spikes for value in values):
        return _to_analog(call)
    constants = [ConstantRange.of(call.constant(each)) for each in (chosen, other) if not call.value(each)]
    if condition is None and len(values) == 1 and constants[0].all(0):  # where(fixed_mask, s, 0)
        return _scale(call, values[0], mask if values[0].tensor is chosen else ~mask)
    if _is_limit(condition, values) and not values[0].tag.binary:  # where(x > top, top, x)
        call.values = values
        if _is_resized(call, values):
            return None
        if constants[0].whole:
            return _whole(call, False, constants[0].high if constants[0].high > 0 else inf)
    if condition and not values:
        if_true, if_false = constants
        uniform = if_true.low == if_true.high
        if if_false.all(0) and condition.tag.spikes and (uniform or call.name == "where"):  # where(s, c, 0)
            return _scale(call, condition, if_true.low if uniform else chosen)
        if if_true.all(0) and if_false.all(1):  # where(s, 0, 1)
            return _complement(call, condition)
    if all(constant.whole for constant in constants):
        return _whole(call, all(constant.selects for constant in constants))
    return _to_analog(call)


def _is_limit(condition: TaggedTensor | None, values: list[TaggedTensor]) -> bool:
    """Whether the condition is a comparison of the one tensor that it chooses from."""
    origins = condition.tag.spikes.origins if condition and condition.tag.spikes else ()
    return len(values) == 1 and any(each.record.potential == values[0].potential() for each in origins)


def _to_analog(call: TaggedCall) -> None:
    call.store_analog()


def _rules(rule: Callable[[TaggedCall], None], names: str) -> dict[str, Callable[[TaggedCall], None]]:
    return dict.fromkeys(names.split(), rule)


COMPARISONS = dict.fromkeys((*THRESHOLDS, "eq", "ne"), compare)
ARITHMETIC_RULES = {
    **COMPARISONS,
    **_rules(compare, "sign sgn"),
    **dict.fromkeys((*ROUNDINGS, "floor_divide"), round_off),
    **_rules(encode, "bernoulli poisson"),
    **dict.fromkeys(COPIES, copy),
    **_rules(add, "add sub rsub"),
    **_rules(multiply, "mul div neg logical_and bitwise_and"),
    **_rules(invert, "logical_not bitwise_not"),
    **_rules(limit, "relu abs clamp clamp_min clamp_max hardtanh maximum minimum"),
    **_rules(limit, "logical_or logical_xor bitwise_or bitwise_xor"),
    **_rules(choose, "where masked_fill"),
}
