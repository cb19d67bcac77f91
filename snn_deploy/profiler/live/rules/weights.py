"""The rules for convolutions and matrix products, however they are written."""

from collections.abc import Callable
from functools import lru_cache
from math import prod

import numpy as np
import torch
from torch import Tensor

from snn_deploy.profiler import conventions
from snn_deploy.profiler.fan_outs import ConvGeometry, FanOut
from snn_deploy.profiler.live import measuring
from snn_deploy.profiler.live.batch_axis import BatchDim, BatchDims, before, either, shifted
from snn_deploy.profiler.live.records import LayerRecord, LayerSite, Measurement, RowHashes, SpikingPart
from snn_deploy.profiler.live.rules import arithmetic, layers
from snn_deploy.profiler.live.tagged_call import TaggedCall
from snn_deploy.profiler.live.tags import (
    BroadcastProduct,
    Joined,
    Lineage,
    Padded,
    TaggedTensor,
    TensorTag,
    WeightedOutput,
    opaque,
)
from snn_deploy.profiler.tally import Words
from snn_deploy.watch.aten import CONVOLUTIONS, PRODUCTS, each_axis
from snn_deploy.watch.storage import has_storage


class WeightedInput:
    """A tagged input of weights, which joins the call's records at once.

    `arranged` puts the axes that the weights mix last. `batch_dims` are those after it.
    """

    def __init__(
        self,
        call: TaggedCall,
        site: LayerSite,
        value: TaggedTensor,
        batch_dims: BatchDims,
        fan_out: FanOut,
        arranged: measuring.Arrangement = lambda x: x,
    ) -> None:
        self._call, self._value, self._arranged = call, value, arranged
        self._batch_dims, self._fan_out = batch_dims, fan_out
        call.tracker.confirm_spikes(value.tag)
        self.record = call.tracker.add(LayerRecord(site, self._measure(fan_out), (value.facts(),)))
        analog = value.held
        if joined := value.tag.joined:
            self.record.spiking_part = self._measure_spikes(joined, fan_out)
            analog = value.held * (1 - joined.where.read(value.tensor).values(False))
            self.record.inputs = (TaggedTensor(value.tensor, joined.analog).facts()._replace(is_data=False),)
        if self.record.inputs[0].before_neurons:
            x = arranged(analog)
            self.record.row_hashes = _row_hashes(x.flatten(1) if site.kind == "conv" else x, batch_dims)

    def _measure(self, fan_out: FanOut) -> Measurement:
        return measuring.for_each_candidate(
            self._batch_dims,
            lambda batch: measuring.layer_input(self._value, batch, fan_out.reach, self._arranged),
        )

    def _measure_spikes(self, joined: Joined, fan_out: FanOut) -> SpikingPart:
        """`reached` is their part of the whole layer's."""
        x, where = self._value.held, joined.where.read(self._value.tensor).values(False)
        spikes = TaggedTensor(self._value.tensor, joined.spikes)
        values, addends = self._arranged(x * where), self._arranged(spikes.addends().round() * where)
        measured = measuring.for_each_candidate(
            self._batch_dims, lambda batch: measuring.spike_input(values, addends, batch, fan_out.reach)
        )
        return SpikingPart(measured, spikes.facts(), int(where.sum(dtype=torch.int64)) / where.numel())

    def tag_output(self, batch_dims: BatchDims, pruned: Callable[[Tensor], FanOut | None]) -> None:
        """`pruned` gives the fan-out that is left if a batch norm keeps only some of the outputs."""
        call, outputs = self._call, self._call.result.numel()
        del self._call  # the tag of the result must not keep the result alive

        def fold_norm(kept: Tensor) -> None:
            self.record.bias_adds = outputs
            if not kept.all() and (fewer := pruned(kept)):
                self._prune(fewer)

        tag = opaque(call.values)
        tag.pattern = WeightedOutput(self.record, fold_norm)
        call.store(tag, batch_dims=batch_dims)

    def _prune(self, fewer: FanOut) -> None:
        """Only `events` folds batch norm, so only its products change."""
        record, again = self.record, self._measure(fewer)
        assert record.measured
        old, new = ((*each.by_candidate, each.any_split) for each in (record.measured, again))
        for counts, pruned in zip(old, new, strict=True):
            if counts is not None and pruned is not None:
                counts[0, measuring.WEIGHTED] = pruned[0, measuring.WEIGHTED]
        if joined := self._value.tag.joined:
            record.spiking_part = self._measure_spikes(joined, fewer)
        record.synapses = round(record.synapses * fewer.synapses / max(self._fan_out.synapses, 1))


def _row_hashes(rows: Tensor, batch_dims: BatchDims) -> RowHashes:
    rows = rows.float()
    numbers = rows @ _hash_vector(rows.shape[-1], rows.device)
    return RowHashes(numbers, batch_dims, float(torch.linalg.vector_norm(rows, dim=-1).max()))


@lru_cache(maxsize=64)
def _hash_vector(size: int, device: torch.device) -> Tensor:
    return torch.arange(size, device=device, dtype=torch.float32).cos()


def convolution(call: TaggedCall) -> None:
    x, weight, bias, *spatial, transposed, _, groups = call.args[:9]
    tracker, value, rank = call.tracker, call.value(x), weight.ndim - 2
    stride, padding, dilation = (each_axis(each, rank) for each in spatial)
    if value and not transposed and (added := _zeros_added(value)):
        value, leading = added
        x, padding = value.tensor, tuple(own + more for own, more in zip(padding, leading, strict=True))
    geometry = ConvGeometry(
        x.shape[1:], call.result.shape[1:], weight.shape, stride, padding, dilation, transposed, groups
    )
    fan_out = tracker.derived(weight, geometry, lambda: geometry.fan_out(weight))
    site = tracker.site("conv", weight)

    def pruned(kept: Tensor) -> FanOut | None:
        if transposed or len(kept) != len(weight):
            return None
        return geometry.fan_out_of_used((weight != 0) & kept.view(-1, *[1] * (rank + 1)))

    if value:
        batch_dims = before(value.batch_dims, 1)
        measured = WeightedInput(call, site, value, batch_dims, fan_out)
        measured.tag_output(batch_dims, pruned)
        record = measured.record
    else:
        record = _record_constant_input(call, site, x, may_be_data=not tracker.is_parameter(x))
    outputs, channels = call.result.numel(), call.result.shape[1]
    record.rows = len(x)
    record.dense = record.operations = outputs * (weight.numel() // channels)
    parameters, reach = (
        weight.numel() + (0 if bias is None else channels),
        weight[0, 0].numel() * channels // groups,
    )
    record.words = Words(x.numel(), outputs, parameters, reach, convolves=True, biased=bias is not None)
    record.connections = len(x) * int(geometry.fully_connected(weight.device).synapses)
    record.synapses = len(x) * int(fan_out.synapses)
    if bias is not None:
        record.dense += outputs
        record.bias_adds = outputs // channels * _nonzero_biases(call, bias)


def _zeros_added(value: TaggedTensor) -> tuple[TaggedTensor, list[int]] | None:
    """Zeros that `F.pad` has just added are padding too: its input, and its leading zeros on each axis."""
    x = value.tensor
    if not isinstance(value.tag.pattern, Padded) or not x.is_contiguous():
        return None
    source, widths = value.tag.pattern
    unpadded_axes = [0] * (x.ndim - len(widths) // 2)
    leading, trailing = [*unpadded_axes, *widths[-2::-2]], [*unpadded_axes, *widths[::-2]]
    added = np.add(leading, trailing)[-x.ndim :]
    if added[:2].any() or source.tensor.shape != tuple(np.subtract(x.shape, added)):
        return None
    return source, leading[2 - x.ndim :]


def product(call: TaggedCall) -> None:
    """mm, bmm, mv and dot, and their forms that add a first argument."""
    left, right = call.args[1:3] if "add" in call.name else call.args[:2]
    first, second = call.value(left), call.value(right)
    if first and second:
        _attention(call, first, second)
    elif first:
        _linear(call, left, right, weights_first=False)
    elif second:
        _linear(call, right, left, weights_first=True)
    # An initial state is a constant. Of two constants, the weights are the one that the model owns.
    elif not _is_weights(call, left):
        _linear(call, left, right, weights_first=False)
    elif not _is_weights(call, right):
        _linear(call, right, left, weights_first=True)
    else:
        _tag_if_dependent(call)


def _is_weights(call: TaggedCall, x: Tensor) -> bool:
    return not has_storage(x) or call.tracker.is_parameter(x)


def _linear(call: TaggedCall, x: Tensor, weight: Tensor, weights_first: bool) -> None:
    """`x @ weight`. With `weights_first` it is `weight @ x`, and is counted as its transpose."""
    tracker, value = call.tracker, call.value(x)

    def arranged(each: Tensor) -> Tensor:
        return each.mT if weights_first and each.ndim > 1 else each

    def used() -> Tensor:
        """[inputs, outputs], behind an axis of matrices if they differ."""
        matrix = arranged(weight.to_dense())
        if matrix.ndim == 1:
            matrix = matrix[:, None]
        elif matrix.ndim > 2 and not matrix.stride(0):
            matrix = matrix[0]
        return matrix != 0

    def pruned(kept: Tensor) -> FanOut | None:
        mask = used()
        return FanOut.of_matrix(mask & kept) if mask.shape[1:] == kept.shape else None

    fan_out = tracker.derived(weight, weights_first, lambda: FanOut.of_matrix(used()))
    site, transposed = tracker.site("linear", weight), weights_first and x.ndim > 1
    if value:
        batch_dims = before(
            _transposed(value.batch_dims, x.ndim) if transposed else value.batch_dims, x.ndim - 1
        )
        measured = WeightedInput(call, site, value, batch_dims, fan_out, arranged)
        measured.tag_output(
            _transposed(batch_dims, x.ndim, call.result.ndim) if transposed else batch_dims, pruned
        )
        record = measured.record
    else:
        may_be_data = min(weight.ndim, x.ndim) > 1 and tracker.owner(weight) != 0
        record = _record_constant_input(call, site, x, may_be_data)
    inputs = x.shape[-2 if transposed else -1]
    record.rows = x.numel() // inputs
    record.dense = record.operations = record.connections = call.result.numel() * inputs
    reach = call.result.numel() // record.rows
    record.words = Words(x.numel(), call.result.numel(), inputs * reach, reach, convolves=False, biased=False)
    record.synapses = round(fan_out.synapses * record.rows)
    if "add" not in call.name:
        return
    added = call.args[0]
    is_bias = not weights_first and not call.value(added) and added.shape == call.result.shape[1:]
    if is_bias:
        record.linear_bias, record.bias_adds = len(added), len(call.result) * _nonzero_biases(call, added)
    else:
        record.elementwise = call.result.numel()


def _transposed(batch_dims: BatchDims, rank: int, new_rank: int | None = None) -> BatchDims:
    """After the last two axes are swapped. A product with a vector has a lower `new_rank`."""
    swapped = {rank - 2: (new_rank or rank) - 1, rank - 1: rank - 2}
    return tuple(batch and batch.at(swapped.get(batch.dim, batch.dim)) for batch in batch_dims)


def _nonzero_biases(call: TaggedCall, bias: Tensor) -> int:
    return call.tracker.derived(bias, "nonzero", lambda: int(torch.count_nonzero(bias)))


def _record_constant_input(call: TaggedCall, site: LayerSite, x: Tensor, may_be_data: bool) -> LayerRecord:
    """An input without a tag is an initial state, or data that has been outside PyTorch."""
    _tag_if_dependent(call)
    if may_be_data and call.tracker.unseen.reach(x):
        call.tracker.call.behind_kernels.add(site.path)
    samples = call.tracker.call.samples
    # In [B * T, ...], the samples are only a divisor of the rows.
    has_samples = x.ndim > 1 and any(size and size % len(x) == 0 for size in samples)
    if not call.values and has_samples and call.result.any() and not x.any():
        # Before the data arrives, a bias may drive the next neurons, and their spikes count like any other.
        batch_dims = tuple(BatchDim(0, 1, size) if size == len(x) > 1 else None for size in samples)
        call.store(TensorTag(Lineage()), batch_dims=batch_dims)
    return call.tracker.add(LayerRecord(site, untraced=x.numel() if may_be_data and x.any() else 0))


def bias_initial_gates(call: TaggedCall) -> None:
    """A fused cell adds the bias of the weights that have just read its state, even if that is constant."""
    gates, bias = call.argument("hidden_gates"), call.argument("hidden_bias")
    if bias is not None and not call.value(gates) and (records := call.tracker.call.records):
        records[-1].linear_bias, records[-1].bias_adds = len(bias), len(gates) * _nonzero_biases(call, bias)


def _tag_if_dependent(call: TaggedCall) -> None:
    """With a constant input, the result still depends on the data if the bias or the kernel does."""
    if call.values:
        call.store(TensorTag(Lineage()), batch_dims=call.kept_batch_dims(call.result))


def _attention(call: TaggedCall, first: TaggedTensor, second: TaggedTensor) -> None:
    """A product of two signals: each serves as the other's weights."""
    tracker, values = call.tracker, (first, second)
    batch_dims = before(either(first.batch_dims, second.batch_dims), first.tensor.ndim - 2)

    def pairs(left: Tensor, right: Tensor) -> Tensor:
        right = right[:, None] if right.ndim == 1 else right
        return conventions.pairs(torch.atleast_2d(left).float(), right.float()).view(-1)

    nonzero = [value.held if value.tag.binary else value.held != 0 for value in values]
    addends = [
        value.addends() if value.tag.spikes else each for value, each in zip(values, nonzero, strict=True)
    ]
    reached, weighted = pairs(*nonzero), pairs(*addends)

    def measure(batch: BatchDim) -> np.ndarray:
        counts = np.concatenate([measuring.layer_input(value, batch) for value in values])
        counts[0, measuring.REACHED] = measuring.sums(reached, batch)
        counts[0, measuring.WEIGHTED] = measuring.sums(weighted, batch)
        return counts

    for value in values:
        tracker.confirm_spikes(value.tag)
    measured = measuring.for_each_candidate(batch_dims, measure)
    record = tracker.add(LayerRecord(tracker.site("mat_mul"), measured, (first.facts(), second.facts())))
    record.operations = prod(call.result.shape) * first.tensor.shape[-1]
    record.dense = record.connections = record.synapses = record.operations
    call.store(opaque(values), batch_dims=batch_dims)


def multiply(call: TaggedCall) -> None:
    """The first half of a matrix product that is written as `(x[:, None] * weights).sum(-1)`."""
    arithmetic.multiply(call)
    value = call.values[0]
    spread = len(call.values) == 1 and call.result.numel() > value.tensor.numel()
    if spread and (product := call.tracker.tags.read(call.result)):
        product.tag.pattern = BroadcastProduct(value, call.other_operand(value))


def add_up(call: TaggedCall) -> None:
    """The second half. Any other sum is a reduction."""
    product = call.values[0]
    shape, (dims, batch_dims) = product.tensor.shape, layers.reduced(call)
    if not isinstance(product.tag.pattern, BroadcastProduct):
        return layers.reduce(call)
    value, weight = product.tag.pattern
    if torch.broadcast_shapes(value.tensor.shape, weight.shape) != shape:
        return layers.reduce(call)

    def arranged(each: Tensor) -> Tensor:
        """With one axis more than the product, so that it is a batch of matrices."""
        return each[(None,) * (len(shape) + 1 - each.ndim)]

    given, used = arranged(value.tensor).shape, arranged(weight != 0)
    spread = [dim for dim, size in enumerate(shape) if given[dim + 1] < size]
    keeps_outputs = not set(spread) <= set(dims)
    sums_inputs = any(given[dim + 1] == used.shape[dim + 1] > 1 for dim in dims)
    if not (keeps_outputs and sums_inputs):
        return layers.reduce(call)
    fan_out = used.sum([dim + 1 for dim in spread], keepdim=True)
    own = shifted(value.batch_dims, len(given) - value.tensor.ndim)
    site = call.tracker.site("linear")
    record = WeightedInput(call, site, value, own, FanOut(fan_out, 0), arranged).record
    record.dense = record.operations = record.connections = product.tensor.numel()
    record.synapses = int(fan_out.expand(given).sum())
    return call.store(opaque([value]), batch_dims=batch_dims)


WEIGHT_RULES = dict.fromkeys(CONVOLUTIONS, convolution) | dict.fromkeys(PRODUCTS, product)
BROADCAST_RULES = {"mul": multiply, "sum": add_up, "mean": add_up}
