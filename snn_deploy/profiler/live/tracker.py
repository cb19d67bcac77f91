"""The state that the rules of live counting share while a model runs."""

import sys
from collections.abc import Callable, Hashable
from itertools import chain
from types import CodeType, FrameType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from snn_deploy.profiler.live import fused
from snn_deploy.profiler.live.records import LayerRecord, LayerSite, ModelCall
from snn_deploy.profiler.live.tags import TagTable, TensorTag, has_storage

Derived = TypeVar("Derived")


class TagTracker:
    def __init__(self) -> None:
        self.tags = TagTable()
        self.call = ModelCall(0)
        self.paths: list[str] = []  # of the running modules, the innermost last
        self.outermost: FrameType | None = None  # the frame that called the model
        self.parameters: set[int] = set()  # the addresses of the model's parameters and constant buffers
        self.casts = WeakKeyDictionary[torch.UntypedStorage, int]()  # of those, by autocast
        self._derived: dict[Hashable, Any] = {}
        self._source_positions: dict[int, tuple[CodeType, list[int]]] = {}

    def find_parameters(self, model: nn.Module) -> None:
        """This also forgets all that was derived from their values."""
        tensors = (x for x in chain(model.parameters(), model.buffers()) if not nn.parameter.is_lazy(x))
        constants = (x for x in tensors if has_storage(x) and not self.tags.read(x))
        self.parameters = {x.untyped_storage().data_ptr() for x in constants}
        self._derived.clear()

    def is_parameter(self, x: Tensor) -> bool:
        return has_storage(x) and x.untyped_storage().data_ptr() in self.parameters

    def owner(self, x: Tensor) -> int:
        """The address of the parameter or buffer that `x` is a view or a cast of, or 0."""
        if not has_storage(x):
            return 0
        storage = x.untyped_storage()
        return storage.data_ptr() if storage.data_ptr() in self.parameters else self.casts.get(storage, 0)

    def derived(self, x: Tensor, purpose: Hashable, compute: Callable[[], Derived]) -> Derived:
        """`compute()`, which is kept for later steps if `x` is a parameter."""
        if not self.is_parameter(x):
            return compute()
        key = x.data_ptr(), x.shape, x.stride(), purpose
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]

    def site(self, kind: str, weights: Tensor | None = None) -> LayerSite:
        """The layer that is running."""
        stack, frame = [0 if weights is None else self.owner(weights)], sys._getframe(1).f_back
        if kind == "neuron":  # one spike function may serve the neurons of every layer
            stack.append(hash(tuple(self.paths)))
        known, outermost = self._source_positions, self.outermost
        while frame is not None and frame is not outermost:
            _, positions = known.get(id(frame.f_code)) or self._read_source_positions(frame)
            if positions:
                stack.append(positions[frame.f_lasti // 2])
            frame = frame.f_back
        return LayerSite(self.paths[-1], kind, tuple(stack))

    def _read_source_positions(self, frame: FrameType) -> tuple[CodeType, list[int]]:
        """Not `f_lasti` alone: a call moves to another instruction once Python has specialised it.

        Our own frames have none, except those that stand in for a kernel.
        """
        code, first = frame.f_code, dict[object, int]()
        ours = frame.f_globals.get("__package__") == __package__ and frame.f_globals is not vars(fused)
        positions = [] if ours else [first.setdefault(at, i) for i, at in enumerate(code.co_positions())]
        self._source_positions[id(code)] = code, positions  # holding the code keeps its id its own
        return code, positions

    def add(self, record: LayerRecord) -> LayerRecord:
        self.call.records.append(record)
        return record

    def confirm_spikes(self, tag: TensorTag, used: bool = True) -> None:
        """The comparisons behind `tag` were spikes. They are `used` once something reads them."""
        for candidate in tag.origins:
            if not candidate.confirmed:
                candidate.confirmed = True
                self.add(candidate.record)
            candidate.record.used |= used
        tag.unread = not used
