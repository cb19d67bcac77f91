"""The state that the rules of live counting share while a model runs."""

import sys
from collections.abc import Callable, Hashable
from functools import partial
from itertools import chain
from types import FrameType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from snn_deploy import watch
from snn_deploy.profiler.live import fused, measuring, rules
from snn_deploy.profiler.live.batch_axis import BatchDims
from snn_deploy.profiler.live.records import LayerRecord, LayerSite, ModelCall
from snn_deploy.profiler.live.tag_table import TagTable
from snn_deploy.profiler.live.tags import TensorTag
from snn_deploy.profiler.live.unseen import UnseenWrites
from snn_deploy.watch.aten import operator_of
from snn_deploy.watch.carrying import Site, StateFollower
from snn_deploy.watch.compiled import script_lines
from snn_deploy.watch.sites import SourcePositions, buffers_of, parameters_of
from snn_deploy.watch.storage import has_storage

Derived = TypeVar("Derived")
_OUR_PACKAGES = (__package__, rules.__name__, watch.__name__)


class TagTracker:
    def __init__(self, follows_state: bool) -> None:
        self.state = StateFollower(self._where) if follows_state else None
        self.tags = TagTable()
        self.call, self.unseen = ModelCall(0), UnseenWrites()
        self.paths: list[str] = []  # of the running modules, the innermost last
        self.unjoined: dict[LayerSite, LayerRecord] = {}  # each threshold's latest, until a gate joins it
        self.fired_alone: dict[LayerSite, int] = {}  # those that no gate joined at some step, numbered
        self.last_weights = 0  # the hash of their site
        self.outermost: FrameType | None = None  # the frame that called the model
        # Those of the model, and its constant buffers, by address. Holding one keeps that address its own.
        self.parameters: dict[int, torch.UntypedStorage] = {}
        self.casts = WeakKeyDictionary[torch.UntypedStorage, int]()  # of those, by autocast
        self._derived: dict[int, dict[Hashable, Any]] = {}
        self._positions = SourcePositions(leaves_out=_is_ours)

    def follow_state(self) -> None:
        self.state = StateFollower(self._where)

    def follow(self, func: Any, args: Any, kwargs: Any, outputs: Any) -> None:
        if self.state:
            self.state.see(operator_of(func), args, kwargs, outputs)

    def _where(self) -> Site:
        return Site(tuple(self.paths), tuple(self._positions.chain(sys._getframe(1), self.outermost)))

    def find_parameters(self, model: nn.Module, unchanged: bool) -> None:
        """What was derived from their values is kept only for those that are still there, `unchanged`."""
        tensors = (x for x in chain(parameters_of(model), buffers_of(model)) if not nn.parameter.is_lazy(x))
        constants = (x for x in tensors if has_storage(x) and not self.tags.read(x))
        self.parameters = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in constants}
        self._derived = {
            at: each for at, each in self._derived.items() if unchanged and at in self.parameters
        }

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
        known = self._derived.setdefault(x.untyped_storage().data_ptr(), {})
        if key not in known:
            known[key] = compute()
        return known[key]

    def site(self, kind: str, weights: Tensor | None = None) -> LayerSite:
        """The layer that is running."""
        stack = [0 if weights is None else self.owner(weights)]
        if kind == "neuron":  # one spike function may serve the neurons of every layer
            stack.append(hash(tuple(self.paths)))
        if lines := script_lines():
            stack.append(hash((lines, self._feeder() if kind == "neuron" else None)))
        stack += self._positions.chain(sys._getframe(2), self.outermost)
        site = LayerSite(self.paths[-1], kind, tuple(stack))
        if weights is not None:
            self.last_weights = hash(site)
        return site

    def _feeder(self) -> int | None:
        """The weights in front of the last threshold. TorchScript does not say which module is running."""
        potential = self.state.seen.firings[-1].potential if self.state and self.state.seen.firings else None
        return potential.feeder.weights if potential and potential.feeder else None

    def add(self, record: LayerRecord) -> LayerRecord:
        self.call.records.append(record)
        return record

    def firings(self, site: LayerSite, spikes: Tensor, batch_dims: BatchDims) -> LayerRecord:
        fired = measuring.for_each_candidate(batch_dims, partial(measuring.firings, spikes))
        return LayerRecord(site, fired, dense=spikes.numel())

    def confirm_spikes(self, tag: TensorTag, used: bool = True) -> None:
        """The comparisons behind `tag` were spikes. They are `used` once something reads them."""
        if spikes := tag.spikes:
            for candidate in spikes.origins:
                if not candidate.confirmed:
                    candidate.confirmed = True
                    self.add(candidate.record)
                candidate.record.used |= used
            spikes.unread = not used


def _is_ours(frame: FrameType) -> bool:
    """The plain calls that stand in for a fused kernel count as the model's."""
    scope = frame.f_globals
    return scope.get("__package__") in _OUR_PACKAGES and scope is not vars(fused)
