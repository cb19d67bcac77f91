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
from snn_deploy.profiler.live import fused, measuring, terms
from snn_deploy.profiler.live.axes import LOST, Place, Places, either, shifted
from snn_deploy.profiler.live.tags import Firing, Tag, Tags, Value, analog
from snn_deploy.profiler.live.terms import Piece
from snn_deploy.profiler.live.visits import ModelCall, Row, Site, Visit


class Flow:
    """`paths` are the running modules, the innermost last; `outermost` is the frame that began them."""

    def __init__(self) -> None:
        self.tags = Tags()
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

    def site(self, kind: str, weights: int = 0) -> Site:
        code, frame = [weights], sys._getframe(1).f_back
        while frame is not None and frame is not self.outermost:
            if frame.f_globals.get("__package__") != __package__ or frame.f_globals is vars(fused):
                code.append(self._standing(frame))
            frame = frame.f_back
        return Site(self.paths[-1], kind, tuple(code))

    def _standing(self, frame: FrameType) -> int:
        """By its place in the source: a call moves to another instruction once Python has specialised it."""
        code = frame.f_code
        if id(code) not in self._places_in_code:
            first: dict[object, int] = {}
            places = [first.setdefault(each, index) for index, each in enumerate(code.co_positions())]
            self._places_in_code[id(code)] = code, places
        return self._places_in_code[id(code)][1][frame.f_lasti // 2]

    def record(self, visit: Visit) -> Visit:
        self.call.visits.append(visit)
        return visit

    def travels(self, tag: Tag, used: bool = True) -> None:
        """The comparisons behind `tag` were spikes. They are `used` once something reads them."""
        for firing in tag.origins:
            if firing.visit is None:
                firing.visit = self.record(_fired(firing))
            firing.visit.used |= used
        tag.left_module = not used


def _fired(firing: Firing) -> Visit:
    spikes, firing.spikes = firing.spikes, None
    assert spikes is not None

    def measure(place: Place, counts: np.ndarray) -> None:
        counts[Row.NONZERO] = counts[Row.PRODUCTS] = measuring.totals(spikes.bool(), place)
        if spikes.dtype is not torch.bool:
            counts[Row.PRODUCTS] = measuring.totals(spikes.abs(), place)

    return Visit(
        firing.site, measuring.for_each_candidate(firing.places, measure), dense=spikes.numel(), used=False
    )


class Call:
    """`values` are its tagged arguments. `before` is what an in-place call found in an untagged target."""

    __slots__ = (
        "args",
        "before",
        "flow",
        "func",
        "in_place",
        "kwargs",
        "name",
        "outputs",
        "result",
        "values",
    )

    def __init__(
        self,
        flow: Flow,
        func: Any,
        name: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        values: list[Value],
    ) -> None:
        self.flow, self.func, self.name, self.args, self.kwargs, self.values = (
            flow,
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

    def value(self, argument: object) -> Value | None:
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

    def broadcast_places(self) -> Places:
        places, rank = None, self.result.ndim
        for value in self.values:
            own = (
                value.places if value.tensor.ndim == rank else shifted(value.places, rank - value.tensor.ndim)
            )
            places = own if places is None else either(places, own)
        return places or LOST

    def kept_places(self, output: Tensor) -> Places:
        """For any operation: the batch axis stays where the leading or the trailing axes do."""
        if not self.values or self.values[0].tensor.is_nested or output.is_nested:
            return LOST
        given, shape = self.values[0].tensor.shape, output.shape

        def kept(place: Place) -> Place | None:
            if shape[: place.dim + 1] == given[: place.dim + 1]:
                return place
            dim = place.dim + len(shape) - len(given)
            return place.at(dim) if dim >= 0 and shape[dim] == given[place.dim] else None

        return tuple(place and kept(place) for place in self.values[0].places)

    def store(self, tag: Tag, pieces: Iterable[Piece] = (), places: Places | None = None) -> None:
        """Tag the result. Spikes without `pieces` are new values; by default, `places` broadcast."""
        flow, result = self.flow, self.result
        tag.call, places = flow.call.number, self.broadcast_places() if places is None else places
        if tag.before_neurons:
            tag.repeated |= any(value.repeated for value in self.values)
        if tag.spiking:
            pieces = [_broadcast(piece, result) for piece in pieces] or [terms.fresh(result)]
        if self.in_place and result.numel() < terms.storage_size(result):
            flow.travels(tag)
            flow.tags.put_part(result, tag, places, list(pieces))
        else:
            flow.tags.put(result, tag, places, pieces)

    def store_analog(self) -> Tag:
        """The result is some per-element function of the arguments."""
        self.flow.call.elementwise[self.flow.paths[-1]] += self.result.numel()
        self.store(tag := analog(value.tag for value in self.values))
        return tag

    def store_firing(self, binary: bool, falling: bool = False, encodes: bool = False) -> None:
        """The result is whole numbers from a threshold. An encoder's are the input, not a layer's."""
        tag = Tag(Signal.SPIKES, made_of_spikes=True, whole=True, counts_itself=binary, binary=binary)
        tag.holds_events = encodes
        if not encodes:
            spikes = self.result.clone()  # a tag that held its own tensor would keep it alive
            tag.origins = frozenset(
                [Firing(self.flow.site("neuron"), spikes, self.broadcast_places(), falling)]
            )
        self.store(tag)


def _broadcast(piece: Piece, result: Tensor) -> Piece:
    shape = result.shape
    return Piece(piece.sources, lambda identities: piece.values(identities).expand(shape))
