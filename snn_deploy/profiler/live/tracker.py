"""One ATen call on tagged tensors, and the state that its rule works on."""

import sys
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from snn_deploy.ir import Signal
from snn_deploy.profiler.live import fused, measuring, spike_sums
from snn_deploy.profiler.live.batch_axis import LOST, BatchDim, BatchDims, either, shifted
from snn_deploy.profiler.live.records import CountRow, LayerRecord, LayerSite, ModelCall
from snn_deploy.profiler.live.spike_sums import SumTerm
from snn_deploy.profiler.live.tags import SpikeCandidate, TaggedTensor, TagTable, TensorTag, analog


class TagTracker:
    """`paths` are the running modules, the innermost last; `outermost` is the frame that began them."""

    def __init__(self) -> None:
        self.tags = TagTable()
        self.call = ModelCall(0)
        self.paths: list[str] = []
        self.outermost: FrameType | None = None
        self.fan_outs: dict[object, Any] = {}  # of weights that are in `fixed`
        self.fixed: set[int] = set()  # the addresses of the model's parameters and buffers
        self.casts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # of those, as autocast makes them
        self._places_in_code: dict[int, tuple[CodeType, list[int]]] = {}

    def owner(self, x: Tensor) -> int:
        """The address of the parameter or buffer that `x` is a view or a cast of, or 0."""
        if x.layout is not torch.strided or x.is_nested:
            return 0
        storage = x.untyped_storage()
        return storage.data_ptr() if storage.data_ptr() in self.fixed else self.casts.get(storage, 0)

    def site(self, kind: str, weights: int = 0) -> LayerSite:
        code, frame = [weights], sys._getframe(1).f_back
        while frame is not None and frame is not self.outermost:
            if frame.f_globals.get("__package__") != __package__ or frame.f_globals is vars(fused):
                code.append(self._standing(frame))
            frame = frame.f_back
        return LayerSite(self.paths[-1], kind, tuple(code))

    def _standing(self, frame: FrameType) -> int:
        """By its place in the source: a call moves to another instruction once Python has specialised it."""
        code = frame.f_code
        if id(code) not in self._places_in_code:
            first: dict[object, int] = {}
            batch_dims = [first.setdefault(each, index) for index, each in enumerate(code.co_positions())]
            self._places_in_code[id(code)] = code, batch_dims
        return self._places_in_code[id(code)][1][frame.f_lasti // 2]

    def add(self, record: LayerRecord) -> LayerRecord:
        self.call.records.append(record)
        return record

    def confirm_spikes(self, tag: TensorTag, used: bool = True) -> None:
        """The comparisons behind `tag` were spikes. They are `used` once something reads them."""
        for firing in tag.origins:
            if firing.record is None:
                firing.record = self.add(_fired(firing))
            firing.record.used |= used
        tag.left_module = not used


def _fired(firing: SpikeCandidate) -> LayerRecord:
    spikes, firing.spikes = firing.spikes, None
    assert spikes is not None

    def measure(batch_dim: BatchDim, counts: np.ndarray) -> None:
        counts[CountRow.NONZERO] = counts[CountRow.PRODUCTS] = measuring.totals(spikes.bool(), batch_dim)
        if spikes.dtype is not torch.bool:
            counts[CountRow.PRODUCTS] = measuring.totals(spikes.abs(), batch_dim)

    return LayerRecord(
        firing.site,
        measuring.for_each_candidate(firing.batch_dims, measure),
        dense=spikes.numel(),
        used=False,
    )


class TaggedCall:
    """`values` are its tagged arguments. `before` is what an in-place call found in an untagged target."""

    __slots__ = (
        "args",
        "before",
        "func",
        "in_place",
        "kwargs",
        "name",
        "outputs",
        "result",
        "tracker",
        "values",
    )

    def __init__(
        self,
        tracker: TagTracker,
        func: Any,
        name: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        values: list[TaggedTensor],
    ) -> None:
        self.tracker, self.func, self.name, self.args, self.kwargs, self.values = (
            tracker,
            func,
            name,
            args,
            kwargs,
            values,
        )
        self.in_place = False
        self.before: Tensor | None = None
        self.outputs: Any = None
        self.result: Tensor  # the first output

    def value(self, argument: object) -> TaggedTensor | None:
        for value in self.values:
            if value.tensor is argument:
                return value
        return None

    def constant(self, argument: Any) -> Any:
        return self.before if self.before is not None and argument is self.args[0] else argument

    def argument(self, name: str, default: Any = None) -> Any:
        for position, declared in enumerate(self.func._schema.arguments):
            if declared.name == name:
                given = position < len(self.args)
                return self.args[position] if given else self.kwargs.get(name, declared.default_value)
        return default

    def broadcast_batch_dims(self) -> BatchDims:
        batch_dims, rank = None, self.result.ndim
        for value in self.values:
            own = (
                value.batch_dims
                if value.tensor.ndim == rank
                else shifted(value.batch_dims, rank - value.tensor.ndim)
            )
            batch_dims = own if batch_dims is None else either(batch_dims, own)
        return batch_dims or LOST

    def kept_batch_dims(self, output: Tensor) -> BatchDims:
        """For any operation: the batch axis stays where the leading or the trailing axes do."""
        if not self.values or self.values[0].tensor.is_nested or output.is_nested:
            return LOST
        given, shape = self.values[0].tensor.shape, output.shape

        def kept(batch_dim: BatchDim) -> BatchDim | None:
            if shape[: batch_dim.dim + 1] == given[: batch_dim.dim + 1]:
                return batch_dim
            dim = batch_dim.dim + len(shape) - len(given)
            return batch_dim.at(dim) if dim >= 0 and shape[dim] == given[batch_dim.dim] else None

        return tuple(batch_dim and kept(batch_dim) for batch_dim in self.values[0].batch_dims)

    def store(
        self, tag: TensorTag, terms: Iterable[SumTerm] = (), batch_dims: BatchDims | None = None
    ) -> None:
        """TensorTag the result. Spikes without `pieces` are new values; by default, `places` broadcast."""
        tracker, result = self.tracker, self.result
        tag.call, batch_dims = (
            tracker.call.number,
            self.broadcast_batch_dims() if batch_dims is None else batch_dims,
        )
        if tag.before_neurons:
            tag.repeated |= any(value.repeated for value in self.values)
        if tag.spiking:
            terms = [_broadcast(term, result) for term in terms] or [spike_sums.fresh(result)]
        if self.in_place and result.numel() < spike_sums.storage_size(result):
            tracker.confirm_spikes(tag)
            tracker.tags.put_part(result, tag, batch_dims, list(terms))
        else:
            tracker.tags.put(result, tag, batch_dims, terms)

    def store_analog(self) -> TensorTag:
        """The result is some per-element function of the arguments."""
        self.tracker.call.elementwise[self.tracker.paths[-1]] += self.result.numel()
        self.store(tag := analog(value.tag for value in self.values))
        return tag

    def store_firing(self, binary: bool, falling: bool = False, encodes: bool = False) -> None:
        """The result is whole numbers from a threshold. An encoder's are the input, not a layer's."""
        tag = TensorTag(Signal.SPIKES, made_of_spikes=True, whole=True, counts_itself=binary, binary=binary)
        tag.holds_events = encodes
        if not encodes:
            spikes = self.result.clone()  # a tag that held its own tensor would keep it alive
            tag.origins = frozenset(
                [SpikeCandidate(self.tracker.site("neuron"), spikes, self.broadcast_batch_dims(), falling)]
            )
        self.store(tag)


def _broadcast(term: SumTerm, result: Tensor) -> SumTerm:
    shape = result.shape
    return SumTerm(term.sources, lambda identities: term.values(identities).expand(shape))
