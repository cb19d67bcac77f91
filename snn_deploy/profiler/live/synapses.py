"""Convolutions and matrix products."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from snn_deploy.ir import Shape
from snn_deploy.ir.windows import window_sources
from snn_deploy.profiler import rules
from snn_deploy.profiler.live import measuring
from snn_deploy.profiler.live.batch_axis import LOST, BatchDim, BatchDims, before, either
from snn_deploy.profiler.live.records import CountRow, LayerRecord, LayerSite, RowHashes
from snn_deploy.profiler.live.tags import TaggedTensor, TensorTag
from snn_deploy.profiler.live.tracker import TaggedCall
from snn_deploy.profiler.weights import sliding_fan_out


class FanOut(NamedTuple):
    """`fan_out` is as `measuring.weighed` takes it; `synapses` is its sum for one row of the input."""

    fan_out: Tensor
    synapses: float

    @classmethod
    def of(cls, reached: Tensor, batched: bool = False) -> "FanOut":
        reached = reached.double()
        if batched:
            return cls(reached[:, None], float(reached.sum(1).mean()))
        return cls(torch.stack([torch.ones_like(reached), reached], -1).view(-1, 2), float(reached.sum()))


Recount = Callable[[FanOut], None]


class ConvGeometry(NamedTuple):
    """All that a convolution's connections depend on, but the weights."""

    given: Shape
    shape: Shape
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool
    groups: int

    def weights(self, weight: Tensor) -> FanOut:
        in_numpy = weight.is_cpu and weight.dtype is torch.float32  # several times faster there
        if not ((weight.detach().numpy() if in_numpy else weight) == 0).any():
            return _all_connected(self, weight.shape, weight.device)
        return self.reached(weight != 0)

    def reached(self, used: Tensor) -> FanOut:
        if self.transposed:  # each input reaches the outputs that an ordinary convolution would read
            convolve, ones = (
                getattr(F, f"conv{len(self.kernel)}d"),
                torch.ones(1, self.groups, *self.shape[1:]),
            )
            by_tap = used.sum(1, keepdim=True).cpu().double()
            sums = convolve(
                ones.double(), by_tap, None, self.stride, self.padding, self.dilation, self.groups
            )
            return FanOut.of(sums[(0, *map(slice, self.given))].to(used.device))
        sources = window_sources(self.given[1:], self.shape[1:], *self[2:6])
        reached = sliding_fan_out(used.cpu().numpy(), self.groups, sources, self.given)
        return FanOut.of(torch.tensor(reached, device=used.device))


@lru_cache(maxsize=256)
def _all_connected(window: ConvGeometry, shape: Shape, device: torch.device) -> FanOut:
    return window.reached(torch.ones(shape, dtype=torch.bool, device=device))


def convolution(call: TaggedCall) -> None:
    x, weight, bias, *spatial, transposed, _, groups = call.args[:9]
    value, rank = call.value(x), weight.ndim - 2
    spatial = [tuple(each) * (rank // len(each)) for each in spatial]
    if value and value.tag.pads and not transposed and x.is_contiguous():
        unpadded, widths = value.tag.pads  # zeros that were added just before are padding too
        added = [*[0] * x.ndim, *widths[-2::-2]][-x.ndim :]
        spread = [*[0] * x.ndim, *map(sum, zip(widths[-2::-2], widths[::-2], strict=True))][-x.ndim :]
        if not any(spread[:2]) and unpadded.tensor.shape == tuple(np.subtract(x.shape, spread)):
            value, x = unpadded, unpadded.tensor
            spatial[1] = tuple(np.add(spatial[1], added[2:]).tolist())
    window = ConvGeometry(x.shape[1:], call.result.shape[1:], weight.shape[2:], *spatial, transposed, groups)  # type: ignore[call-arg]
    weights = _remembered(call, weight, window, lambda: window.weights(weight))
    record, recount = record_synapses(
        call,
        _site(call, "conv", weight),
        value,
        lambda each: each,
        before(value.batch_dims, 1) if value else LOST,
        weights,
    )
    record.unfollowed = not value and not _is_fixed(call, x) and bool(x.any())
    outputs, channels = call.result.numel(), call.result.shape[1]
    record.dense = outputs * (weight.numel() // channels + (bias is not None))
    record.connections = len(x) * int(_all_connected(window, weight.shape, weight.device).synapses)
    record.synapses = len(x) * int(weights.synapses)
    record.bias_adds = 0 if bias is None else outputs // channels * int(torch.count_nonzero(bias))

    def pruned(kept: Tensor) -> FanOut | None:
        fits = not transposed and len(kept) == len(weight)
        return window.reached((weight != 0) & kept.view(-1, *[1] * (rank + 1))) if fits else None

    _finish(call, record, recount, before(value.batch_dims, 1) if value else LOST, pruned)


def product(call: TaggedCall) -> None:
    """mm, bmm, mv and dot, and their forms that add a first argument."""
    adds = "add" in call.name
    left, right = call.args[adds : adds + 2]
    first, second = call.value(left), call.value(right)
    if first and second:
        return _between_signals(call, first, second)
    # A state before its first step is a constant. Of two constants, the weights are the one the model owns.
    flipped = bool(second) or (not first and _is_fixed(call, left))
    value, x, weight = (second, right, left) if flipped else (first, left, right)
    if not value and _is_fixed(call, x):
        return _unless_constant(call)

    def arranged(each: Tensor) -> Tensor:
        return each.mT if flipped and each.ndim > 1 else each

    def matrix() -> Tensor:
        """[inputs, outputs], behind an axis of matrices if they differ."""
        dense = arranged(weight.to_dense())
        return (
            dense[:, None]
            if dense.ndim == 1
            else dense[0]
            if dense.ndim > 2 and not dense.stride(0)
            else dense
        )

    def counted() -> FanOut:
        return FanOut.of((used := matrix() != 0).sum(-1), batched=used.ndim > 2)

    inputs, batch_dims = x.shape[-2 if flipped and x.ndim > 1 else -1], value.batch_dims if value else LOST
    if flipped and x.ndim > 1:
        batch_dims = tuple(
            p.at(2 * x.ndim - 3 - p.dim) if p and p.dim >= x.ndim - 2 else p for p in batch_dims
        )
    batch_dims, weights = before(batch_dims, x.ndim - 1), _remembered(call, weight, flipped, counted)
    record, recount = record_synapses(
        call, _site(call, "linear", weight), value, arranged, batch_dims, weights
    )
    if not value and min(weight.ndim, x.ndim) > 1 and call.tracker.owner(weight):
        record.unfollowed = bool(x.any())
    record.dense = record.connections = call.result.numel() * inputs
    record.synapses = round(weights.synapses * (x.numel() // inputs))
    if adds and not flipped and not call.value(bias := call.args[0]) and bias.shape == call.result.shape[1:]:
        record.bias_once, record.bias_adds = len(bias), len(call.result) * int(torch.count_nonzero(bias))
    elif adds:
        record.elementwise = call.result.numel()
    if flipped:
        batch_dims = tuple(p.at(call.result.ndim - 1) if p and p.dim == x.ndim - 2 else p for p in batch_dims)

    def pruned(kept: Tensor) -> FanOut | None:
        used = matrix() != 0
        return FanOut.of((used & kept).sum(-1)) if used.shape[1:] == kept.shape else None

    return _finish(call, record, recount, batch_dims, pruned)


def _is_fixed(call: TaggedCall, x: Tensor) -> bool:
    return x.layout is not torch.strided or x.untyped_storage().data_ptr() in call.tracker.fixed


def _site(call: TaggedCall, kind: str, weight: Tensor) -> LayerSite:
    return call.tracker.site(kind, call.tracker.owner(weight))


def _remembered(call: TaggedCall, weight: Tensor, use: object, count: Callable[[], FanOut]) -> FanOut:
    if weight.layout is not torch.strided or not _is_fixed(call, weight):
        return count()
    key, known = (weight.data_ptr(), weight.shape, weight.stride(), use), call.tracker.fan_outs
    return known[key] if key in known else known.setdefault(key, count())


def record_synapses(
    call: TaggedCall,
    site: LayerSite,
    value: TaggedTensor | None,
    arranged: Callable[[Tensor], Tensor],
    batch_dims: BatchDims,
    weights: FanOut,
) -> tuple[LayerRecord, Recount | None]:
    """Also gives a function that counts the `events` of the visit again, with fewer weights."""
    tracker = call.tracker
    if value is None:
        return tracker.add(LayerRecord(site, [])), None
    tracker.confirm_spikes(value.tag)
    x, tag = arranged(value.held), value.tag

    def measure(batch_dim: BatchDim, counts: np.ndarray, weights: FanOut = weights) -> None:
        found = measuring.weighed(measuring.nonzero(value, x), batch_dim, weights.fan_out)
        counts[CountRow.NONZERO], counts[CountRow.REACHED], counts[CountRow.PRODUCTS] = (
            found[0],
            found[1],
            found[1],
        )
        measuring.grade(value, x, batch_dim, counts)
        if tag.spiking and not tag.binary:
            counts[CountRow.PRODUCTS] = measuring.weighed(
                arranged(value.addends()), batch_dim, weights.fan_out
            )[1]

    def recount(pruned: FanOut) -> None:
        again = measuring.for_each_candidate(
            batch_dims, lambda batch_dim, counts: measure(batch_dim, counts, pruned)
        )
        for counts, fewer in zip(record.counts, again, strict=True):
            if counts is not None and fewer is not None:
                counts[CountRow.PRODUCTS] = fewer[CountRow.PRODUCTS]
        record.synapses = round(record.synapses * pruned.synapses / max(weights.synapses, 1))

    record = tracker.add(
        LayerRecord(site, measuring.for_each_candidate(batch_dims, measure), (value.facts(),))
    )
    if tag.before_neurons:
        rows = x.flatten(1) if site.kind == "conv" else x
        rows = rows.float()
        numbers = rows @ _signature(rows.shape[-1], x.device)
        record.frames = RowHashes(numbers, batch_dims, float(torch.linalg.vector_norm(rows, dim=-1).max()))
    return record, recount


@lru_cache(maxsize=64)
def _signature(size: int, device: torch.device) -> Tensor:
    return torch.arange(size, device=device, dtype=torch.float32).cos()


def _finish(
    call: TaggedCall,
    record: LayerRecord,
    recount: Recount | None,
    batch_dims: BatchDims,
    pruned: Callable[[Tensor], FanOut | None],
) -> None:
    if recount is None:
        return _unless_constant(call)
    outputs = call.result.numel()

    def fold(kept: Tensor) -> None:
        """Batch norm joins the weights: it gives each output a bias, and a scale of zero prunes."""
        record.bias_adds = outputs
        if not kept.all() and (weights := pruned(kept)):
            recount(weights)

    tag = TensorTag(
        before_neurons=all(each.tag.before_neurons for each in call.values), made_by=record, prune=fold
    )
    return call.store(tag, batch_dims=batch_dims)


def _unless_constant(call: TaggedCall) -> None:
    """The result depends on the data all the same if the bias or the kernel does."""
    if call.values:
        call.store(TensorTag(), batch_dims=call.kept_batch_dims(call.result))


def _between_signals(call: TaggedCall, first: TaggedTensor, second: TaggedTensor) -> None:
    """Attention: each operand serves as the other's weights."""
    tracker, values = call.tracker, (first, second)
    batched = first.tensor.ndim - 2
    batch_dims = before(either(first.batch_dims, second.batch_dims), batched)

    def pairs(left: Tensor, right: Tensor) -> Tensor:
        return rules.pairs(
            torch.atleast_2d(left).float(), (right[:, None] if right.ndim == 1 else right).float()
        )

    def measure(batch_dim: BatchDim, counts: np.ndarray) -> None:
        for value, census in zip(values, (counts, counts[CountRow.SECOND :]), strict=True):
            measuring.census(value, batch_dim, census)
        nonzero = [measuring.nonzero(value, value.held) for value in values]
        addends = [v.addends() if v.tag.spiking else each for v, each in zip(values, nonzero, strict=True)]
        counts[CountRow.REACHED] = measuring.totals(pairs(*nonzero).view(-1), batch_dim)
        counts[CountRow.PRODUCTS] = measuring.totals(pairs(*addends).view(-1), batch_dim)

    for value in values:
        tracker.confirm_spikes(value.tag)
    record = LayerRecord(tracker.site("mat_mul"), measuring.for_each_candidate(batch_dims, measure))
    record.inputs = first.facts(), second.facts()
    record.dense = record.connections = record.synapses = prod(call.result.shape) * first.tensor.shape[-1]
    tracker.add(record)
    call.store(
        TensorTag(before_neurons=first.tag.before_neurons and second.tag.before_neurons),
        batch_dims=batch_dims,
    )


SYNAPSES = dict.fromkeys(("convolution", "_convolution"), convolution) | dict.fromkeys(
    ("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "_addmm_activation", "_sparse_addmm"), product
)
