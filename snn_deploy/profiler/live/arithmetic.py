"""What per-element operations make of spikes. Anything that is not here gives analog values."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_deploy.ir import Signal
from snn_deploy.profiler.live import measuring, spike_sums
from snn_deploy.profiler.live.batch_axis import BatchDim, shifted
from snn_deploy.profiler.live.records import LayerRecord
from snn_deploy.profiler.live.tagged_call import TaggedCall
from snn_deploy.profiler.live.tags import (
    Decays,
    Feedback,
    StraightThrough,
    TaggedTensor,
    TensorTag,
    analog,
    mixture,
)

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
    source = source or call.value(call.args[1 if call.name in ("copy", "fill") else 0])
    if source is None:
        return call.tracker.tags.overwritten_by_constants(call.result)
    old, dtype = source.tag, call.result.dtype
    to_whole = source.tensor.is_floating_point() and not dtype.is_floating_point and not dtype.is_complex
    if not old.binary and (dtype is torch.bool or (to_whole and not old.whole)):
        return call.store_firing(binary=dtype is torch.bool)
    terms = source.terms(counted=False) if old.spiking else []
    batch_dims = shifted(source.batch_dims, call.result.ndim - source.tensor.ndim)
    return call.store(replace(old, overwritten=None, padded=None), terms, batch_dims)


def compare(call: TaggedCall) -> None:
    encodes = call.tracker.call.drew_noise and all(value.tag.is_data for value in call.values)
    below_threshold = (call.name in ("lt", "le")) == (call.values[0].tensor is call.args[0])
    binary = call.name in COMPARISONS
    if call.name == "heaviside" and not ConstantRange.of(call.args[1]).selects:
        call.store_analog()
    else:
        call.store_firing(binary, below_threshold and binary, encodes)


def encode(call: TaggedCall) -> None:
    call.store_firing(call.name == "bernoulli", encodes=call.values[0].tag.is_data)


def add(call: TaggedCall) -> None:
    first, second = reversed(call.args[:2]) if call.name == "rsub" else call.args[:2]
    factor = call.kwargs.get("alpha", call.args[2] if len(call.args) > 2 else 1)
    factor = factor if call.name == "add" else -factor
    left, right = call.value(first), call.value(second)
    if left and right:
        if left.tag.spiking and right.tag.spiking:
            return _sum(call, left, right, factor)
    elif (value := call.values[0]).tag.spiking:
        offset = ConstantRange.of(call.constant(second if left else first))
        if offset.all(0):
            return _scale(call, value, 1 if left else factor)
        if right and factor == -1 and offset.all(1):
            return _complement(call, right)
        if _lifts_a_sign(value, offset if factor == 1 else None):
            return _store_lifted_sign(call)
    elif left and factor == 1 and (layer := _takes_as_bias(left.tag, second, call.result)):
        layer.linear_bias = len(second)
        layer.bias_adds = call.result.numel() // len(second) * int(torch.count_nonzero(second))
        return copy(call, left)
    return _analog_sum(call, [(value, sign) for value, sign in ((left, 1), (right, factor)) if value])


def _lifts_a_sign(value: TaggedTensor, added: ConstantRange | None) -> bool:
    """Whether the sum is a step function, as in `(sign(v) + 1) / 2` or `0.5 * sign(v) + 0.5`."""
    origins = value.tag.origins
    if added is None or not origins or not all(each.is_sign and not each.confirmed for each in origins):
        return False
    return added.all(float(value.held.abs().max()))


def _store_lifted_sign(call: TaggedCall) -> None:
    fired = call.result != 0
    tag = TensorTag(Signal.SPIKE_SUM, made_of_spikes=True, origins=call.spike_candidate(fired))
    call.store(tag, [spike_sums.fresh(call.result, fired.float())])


def _takes_as_bias(tag: TensorTag, added: Any, result: Tensor) -> LayerRecord | None:
    """A linear layer adds its bias in a call of its own where its input is not contiguous."""
    if tag.weighted_output is None or not isinstance(added, Tensor) or added.shape != result.shape[-1:]:
        return None
    layer = tag.weighted_output.record
    return layer if added.ndim and layer.site.kind == "linear" and not layer.linear_bias else None


def _sum(call: TaggedCall, left: TaggedTensor, right: TaggedTensor, factor: float) -> None:
    tags, path = [left.tag, right.tag], call.tracker.paths[-1]
    if call.result.dtype is torch.bool or (factor == -1 and all(map(_is_fresh, tags))):
        return _whole(call)  # an OR, or a ternary spike
    decays = max((each.decays.times if each.decays.path == path else 0) + each.scaled for each in tags)
    if decays >= DECAYS_OF_A_STATE:
        call.store_analog().is_state = True
        return None
    first, second = left.terms(), right.terms()
    tag = mixture(tags)
    tag.signal, tag.binary, tag.decays = Signal.SPIKE_SUM, False, Decays(path, decays)
    tag.whole &= float(factor).is_integer()
    tag.counts_itself &= factor == 1 and all(a.trains.isdisjoint(b.trains) for a in first for b in second)
    return call.store(tag, spike_sums.joined(first, second, call.result))


def _analog_sum(call: TaggedCall, parts: list[tuple[TaggedTensor, float]]) -> None:
    """A straight-through estimator adds an analog value to spikes, and takes it away again."""
    hidden, result = None, call.result
    for value, sign in parts:
        tag = value.tag
        if tag.feedback and tag.feedback.path == call.tracker.paths[-1]:
            tag.feedback.record()
        if len(parts) < 2 or abs(sign) != 1 or value.tensor.shape != result.shape:
            continue
        if (earlier := tag.straight_through) and earlier.sums_left:
            hidden = earlier._replace(sign=earlier.sign * int(sign), sums_left=earlier.sums_left - 1)
        elif tag.signal is Signal.SPIKES:
            hidden = StraightThrough(value.held, tag, int(sign), 1)
            if call.name == "add" and sign == 1 and tag.binary:
                call.tracker.confirm_spikes(tag)
    if hidden and hidden.sign == 1 and _agree(result, hidden.spikes):
        recovered = mixture([hidden.tag])
        recovered.inexact = True
        call.store(recovered)
    else:
        call.store_analog().straight_through = hidden


def _agree(found: Tensor, spikes: Tensor) -> bool:
    def close(a: Tensor, b: Tensor) -> bool:
        return float((a.float() - b.float()).abs_().max()) <= max(1e-4, 2 * torch.finfo(found.dtype).eps)

    if not found.is_floating_point() or found.shape != spikes.shape:
        return False
    return close(found.reshape(-1)[:GLANCE], spikes.reshape(-1)[:GLANCE]) and close(found, spikes)


def _complement(call: TaggedCall, value: TaggedTensor) -> None:
    if _is_fresh(value.tag) and all(each.record.below_threshold for each in value.tag.origins):
        return call.store_firing(binary=True)
    tag = analog([value.tag])
    tag.negates = value.tag
    return call.store(tag)


def invert(call: TaggedCall) -> None:
    [value] = call.values
    if value.tag.spiking:
        _complement(call, value)
    else:
        call.store_analog()


def multiply(call: TaggedCall) -> None:
    if call.kwargs.get("rounding_mode"):
        return call.store_firing(binary=False)
    if len(call.values) == 2:
        return _to_analog(call) if call.name == "div" else _whole(call)
    [value] = call.values
    if not value.tag.spiking:
        return _to_analog(call)
    if call.name == "neg":
        return _scale(call, value, -1)
    other = call.constant(call.other_operand(value))
    if call.name != "div":
        return _scale(call, value, other)
    if value.tensor is not call.args[0]:
        return _to_analog(call)
    return _scale(call, value, 1 / other)


def _scale(call: TaggedCall, value: TaggedTensor, factor: Any) -> None:
    old, scale, paths = value.tag, ConstantRange.of(factor), call.tracker.paths
    tag = mixture([old])
    tag.decays, tag.scaled = old.decays, old.scaled
    if not scale.selects:
        tag.signal, tag.scaled, tag.counts_itself, tag.binary = Signal.SPIKE_SUM, True, False, False
        tag.whole &= scale.whole
    terms = value.terms(counted=not scale.selects)
    if isinstance(factor, Tensor) and scale.low <= 0 <= scale.high:
        terms = [spike_sums.mapped(partial(torch.mul, other=factor != 0), term) for term in terms]
    elif scale.all(0):
        terms = [spike_sums.zeros(call.result)]
    if isinstance(factor, Tensor) and len(paths) > 1:
        parent = paths[-2]
        if any(each.record.site.path == parent for each in old.origins):
            tag.feedback = Feedback(parent, _self_synapse(call, value, factor))
    call.store(tag, terms)


def _self_synapse(call: TaggedCall, value: TaggedTensor, weights: Tensor) -> Callable[[], None]:
    """A neuron's child module scales its spikes. Added to its potential, that is recurrence."""
    tracker, site = call.tracker, call.tracker.site("self_synapse")

    def measure(batch: BatchDim) -> np.ndarray:
        counts = measuring.nothing(batch)
        counts[0, measuring.WEIGHTED] = measuring.sums(value.addends() * (weights != 0), batch)
        return counts

    def count() -> None:
        if any(each.fed_back for each in value.tag.origins):
            return  # a neuron may work out its potential twice
        for each in value.tag.origins:
            each.fed_back = True
        record = LayerRecord(site, measuring.for_each_candidate(value.batch_dims, measure), (value.facts(),))
        record.synapses = int(torch.count_nonzero(weights)) * value.tensor.numel() // weights.numel()
        tracker.add(record)
        tracker.call.self_weights[tracker.paths[-1]] = torch.atleast_1d(weights != 0).cpu().numpy()

    return count


def _is_fresh(tag: TensorTag) -> bool:
    """Whether it is a comparison's result that has gone nowhere yet, and so may be only part of a spike."""
    return tag.signal is Signal.SPIKES and bool(tag.origins) and not any(o.confirmed for o in tag.origins)


def _whole(call: TaggedCall, binary: bool = True) -> None:
    """A product, a choice or a limit of whole numbers of spikes is again such a number."""
    own = [value.tag for value in call.values]
    tags = [tag.negates or tag for tag in own]
    if not all(tag.whole for tag in tags) or all(tag.negates for tag in own):
        return _to_analog(call)
    binary &= all(tag.binary for tag in tags) and call.name not in ("sub", "rsub")
    encoded = any(tag.holds_events and not tag.origins and not tag.is_data for tag in tags)
    if encoded and call.tracker.call.drew_noise:
        return call.store_firing(binary, encodes=True)  # a random encoder's sign
    if all(map(_is_fresh, tags)):
        return call.store_firing(binary)
    tag = mixture(tags)
    tag.signal, tag.binary, tag.counts_itself = Signal.SPIKES, binary, binary
    return call.store(tag)


def limit(call: TaggedCall) -> None:
    """Also what NeuroBench takes as an activation."""
    if call.name == "relu":
        call.tracker.call.activations += call.result.numel()
        call.tracker.call.active += int(torch.count_nonzero(call.result))
    if not all(value.tag.spiking for value in call.values):
        return _to_analog(call)
    given = (each for each in call.args if each is not None and not call.value(each))
    limits = [ConstantRange.of(call.constant(each)) for each in given]
    if not all(each.whole for each in limits):
        return _to_analog(call)
    return _whole(call, all(each.selects for each in limits))


def choose(call: TaggedCall) -> None:
    """`where`, and assignment through a mask."""
    if call.name == "where":
        mask, chosen, other = call.args
    else:
        other, mask, chosen = call.args[:3]
        mask = mask[0] if isinstance(mask, list | tuple) else mask
    condition, values = call.value(mask), [value for value in call.values if value.tensor is not mask]
    if not all(value.tag.spiking for value in values):
        return _to_analog(call)
    constants = [
        (each, ConstantRange.of(call.constant(each))) for each in (chosen, other) if not call.value(each)
    ]
    if condition is None and len(values) == 1 and constants[0][1].all(0):
        return _scale(call, values[0], mask if values[0].tensor is chosen else ~mask)
    if condition and not values and constants[1][1].all(0) and call.constant(chosen) is not None:
        uniform = constants[0][1].low == constants[0][1].high
        if condition.tag.spiking and (uniform or call.name == "where"):
            return _scale(call, condition, constants[0][1].low if uniform else chosen)
    if condition and not values and constants[0][1].all(0) and constants[1][1].all(1):
        return _complement(call, condition)
    if all(constant.whole for _, constant in constants):
        return _whole(call, all(constant.selects for _, constant in constants))
    return _to_analog(call)


def _to_analog(call: TaggedCall) -> None:
    call.store_analog()


def _rules(rule: Callable[[TaggedCall], None], names: str) -> dict[str, Callable[[TaggedCall], None]]:
    return dict.fromkeys(names.split(), rule)


COMPARISONS = _rules(compare, "gt ge lt le eq ne heaviside")
ARITHMETIC = {
    **COMPARISONS,
    **_rules(compare, "sign sgn floor ceil round trunc floor_divide"),
    **_rules(encode, "bernoulli poisson"),
    **_rules(copy, "clone _to_copy copy fill"),
    **_rules(add, "add sub rsub"),
    **_rules(multiply, "mul div neg logical_and bitwise_and"),
    **_rules(invert, "logical_not bitwise_not"),
    **_rules(limit, "relu abs clamp clamp_min clamp_max hardtanh maximum minimum"),
    **_rules(limit, "logical_or logical_xor bitwise_or bitwise_xor"),
    **_rules(choose, "where masked_fill"),
}
