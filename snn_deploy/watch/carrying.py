"""Follows how a running model carries state. It reads the calls, never their values.

Values that are computed from each other element by element form a `Strand`: a potential at all its steps,
with the currents that it takes in. Weights and thresholds end a strand. `steps` counts the time steps from
how often a threshold looks at one strand.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from snn_deploy.watch.aten import CONVOLUTIONS, MOVES, PRODUCTS, THRESHOLDS, Arguments, Operator, operator_of
from snn_deploy.watch.storage import has_storage, storage_size

PIXEL_SCALES = (127, 256)  # a model that divides its input by a number in this range takes raw bytes
SOUND_SCALES = (2**15 - 1, 2**15, 2**31 - 1, 2**31)
LARGEST_GAIN = 2  # of a model that takes raw bytes, as in (2 * x - 255) / 255

_ROUNDINGS = ("sign", "sgn", "floor", "ceil", "round", "trunc", "floor_divide")
_SCANS = ("cumsum", "cumprod", "cummax", "logcumsumexp")
_OVERWRITES = ("copy", "fill")


class Site(NamedTuple):
    """The modules that are running, and the lines of source."""

    modules: Hashable
    lines: Hashable


class Strand:
    """A set in a union-find."""

    __slots__ = ("_parent",)

    def __init__(self) -> None:
        self._parent: Strand | None = None

    @property
    def root(self) -> "Strand":
        root = self
        while root._parent:
            root = root._parent
        if self._parent:
            self._parent = root
        return root

    def join(self, other: "Strand") -> None:
        if (theirs := other.root) is not (ours := self.root):
            theirs._parent = ours


class WeightCall(NamedTuple):
    order: int
    site: Site
    weights: int  # their number, in the order of first use
    rows: int  # the vectors or images that they were applied to
    recurrent: bool  # they read what they gave earlier
    of_data: bool
    behind_neurons: bool


@dataclass(slots=True)
class Flow:
    """What is known of a tensor that the data or a weight layer made. Spikes have no `strand`."""

    strand: Strand | None
    version: object = field(default_factory=object)  # shared by those that differ only by constants
    of_data: bool = False
    behind_neurons: bool = False
    weights_passed: int = 0  # a bit for each
    feeder: WeightCall | None = None  # the last weights in front of it
    copies: int = 0  # how often the model has repeated it; 1 if along an axis that is not time
    across: int = 0  # the length of an axis along which all steps were integrated at once
    enlarged: bool = False  # the data was scaled up, as by a quantiser, so it is not as it was given
    joined: bool = False  # it was put together from parts, so its slices may be those again


class Firing(NamedTuple):
    """A threshold, and what it looked at. That is None if it is a constant, as an initial state is."""

    order: int
    site: Site
    potential: Flow | None
    shape: tuple[int, ...]
    compares: bool  # and does not round


@dataclass(slots=True)
class Walk:
    """The slices of one size that were read of the data, or of what layers made of it before any neuron."""

    length: int
    offsets: set[int] = field(default_factory=set)


@dataclass
class Carried:
    """What a run, or one call of it, has shown."""

    firings: list[Firing] = field(default_factory=list)
    frame_reads: list[Firing] = field(default_factory=list)  # the first look at each slice of a `Walk`
    weight_calls: list[WeightCall] = field(default_factory=list)
    walks: list[Walk] = field(default_factory=list)
    reads_earlier_call: bool = False
    takes_raw_values: bool = (
        False  # it divides its input by a full scale, such as 255, or takes it as indices
    )


@dataclass(slots=True)
class _Stored:
    whole: Flow | None
    size: int
    call: Carried
    parts: dict[int, Flow | None] = field(default_factory=dict)  # by offset
    walks: dict[int, Walk] | None = field(default_factory=dict)  # by size; None once a part is written


class StateFollower:
    """Give it the model's inputs and each ATen call. `site` says where the model is."""

    def __init__(self, site: Callable[[], Site]) -> None:
        self.seen, self.calls = Carried(), 0
        self._site = site
        self._stored = WeakKeyDictionary[torch.UntypedStorage, _Stored]()
        self._weights: defaultdict[Hashable, int] = defaultdict(lambda: len(self._weights))
        self._input_shape: Sequence[int] = ()

    def begin_call(self) -> Carried:
        self.seen = Carried()
        return self.seen

    def see_input(self, x: Tensor) -> None:
        known = self._stored.get(x.untyped_storage())
        handed_back = known is not None and not (known.whole and _is_raw(known.whole))
        if not handed_back:
            self._stored[x.untyped_storage()] = _Stored(Flow(Strand(), of_data=True), x.numel(), self.seen)
            self._input_shape = max(self._input_shape, x.shape, key=len)

    def holds_data(self, x: object) -> bool:
        stored = self._stored.get(x.untyped_storage()) if isinstance(x, Tensor) and has_storage(x) else None
        return bool(stored and stored.whole and stored.whole.of_data)

    def see(self, operator: Operator, args: Sequence[Any], kwargs: Arguments, outputs: Any) -> bool:
        """After the call was made. True if it may mark a step, as a threshold or a weight layer does."""
        if operator.view or not (results := list(_tensors([outputs]))):
            return False
        self.calls += 1
        name, result = operator.name, results[0]
        overwrites = name in _OVERWRITES or (operator.in_place and operator.random)
        operands = [] if operator.fills else _tensors(args[1:] if overwrites else args)
        read = [(x, known) for x in operands if (known := self._read(x))]
        flow: Flow | None = None
        weighs = name in CONVOLUTIONS or name in PRODUCTS
        fires = name in THRESHOLDS or name in _ROUNDINGS or bool(kwargs.get("rounding_mode"))
        if name == "_to_copy" and args[0].is_floating_point() and not result.is_floating_point():
            fires = bool(read) and read[0][1].feeder is not None  # as `v.int()` does
        if weighs:
            flow = self._weigh(name, args, read)
        elif fires:
            flow = self._fire(read, result, compares=name in THRESHOLDS)
        elif read and not _is_statistic(read, result):
            flow = self._combine(name, args, read, result)
        for each in results:
            if flow or operator.in_place:
                self._write(each, flow, operator.in_place)
        return weighs or fires or self._reads_frame()

    def see_hidden(self, given: Sequence[Any], results: Sequence[Tensor]) -> None:
        """Work that no call showed is taken to go element by element."""
        self.calls += 1
        if read := [(x, known) for x in _tensors(given) if (known := self._read(x))]:
            for result in _tensors(results):
                self._write(result, _element_wise(read, result), in_place=True)

    def see_copy(self, target: Tensor, source: Tensor) -> None:
        self.see(operator_of(torch.ops.aten.copy_.default), (target, source), {}, target)

    def _reads_frame(self) -> bool:
        return bool(self.seen.frame_reads) and self.seen.frame_reads[-1].order == self.calls

    def _read(self, x: Tensor) -> Flow | None:
        if (stored := self._stored.get(x.untyped_storage())) is None:
            return None
        whole, size = stored.whole, x.numel()
        if whole and whole.of_data and stored.call is not self.seen:
            self.seen.reads_earlier_call = True
        if whole is None or size >= stored.size:
            return whole
        offset = int(x.storage_offset())
        may_hold_frames = whole.of_data and not whole.behind_neurons and whole.copies < 2
        if may_hold_frames and stored.walks is not None:
            if size not in stored.walks:
                stored.walks[size] = Walk(stored.size // size)
                self.seen.walks.append(stored.walks[size])
            stored.walks[size].offsets.add(offset)
        if offset not in stored.parts:
            strand = whole.strand if whole.joined else Strand()
            part = stored.parts[offset] = replace(whole, strand=strand, version=object(), joined=False)
            if may_hold_frames and 2 * size <= stored.size and not self._reads_frame():
                self.seen.frame_reads.append(Firing(self.calls, self._site(), part, tuple(x.shape), False))
        return stored.parts[offset]

    def _write(self, x: Tensor, flow: Flow | None, in_place: bool) -> None:
        storage = x.untyped_storage()
        if not in_place or x.numel() >= storage_size(x):
            self._stored[storage] = _Stored(flow, x.numel(), self.seen)
            return
        stored = self._stored.setdefault(storage, _Stored(None, storage_size(x), self.seen))
        stored.parts[int(x.storage_offset())], stored.walks = flow, None
        if flow:
            stored.whole = _merged([flow, stored.whole or flow], Strand())

    def _fire(self, read: list[tuple[Tensor, Flow]], result: Tensor, compares: bool) -> Flow | None:
        potential = _element_wise(read, result) if read else None
        self.seen.firings.append(Firing(self.calls, self._site(), potential, tuple(result.shape), compares))
        if potential is None:
            return None
        behind_neurons = compares or potential.behind_neurons or potential.feeder is not None
        return replace(potential, strand=None, version=object(), behind_neurons=behind_neurons, across=0)

    def _weigh(self, name: str, args: Sequence[Any], read: list[tuple[Tensor, Flow]]) -> Flow | None:
        left, right = args[1:3] if "add" in name else args[:2]
        flows = {id(x): flow for x, flow in read}
        if id(left) in flows and id(right) in flows:  # attention
            return _merged(list(flows.values()), Strand())
        weights_first = id(right) in flows
        x, weights = (right, left) if weights_first else (left, right)
        if not has_storage(weights) or (not read and _is_parameter(x)):
            return _merged(list(flows.values()), Strand()) if read else None
        flow = _merged(list(flows.values()), Strand())
        # Weights that are worked out anew at each step, as masked ones are, have no address of their own.
        site = self._site()
        address = weights.data_ptr() if _is_parameter(weights) else 0
        number = self._weights[site.modules, address, weights.shape]
        axis = -2 if weights_first and x.ndim > 1 else -1
        rows = len(x) if name in CONVOLUTIONS else x.numel() // x.shape[axis]
        recurrent = bool(flow.weights_passed >> number & 1)
        flow.feeder = WeightCall(self.calls, site, number, rows, recurrent, flow.of_data, flow.behind_neurons)
        flow.weights_passed |= 1 << number
        self.seen.weight_calls.append(flow.feeder)
        # A parallel neuron multiplies [T, batch * neurons] by a T x T matrix.
        length = x.shape[axis]
        outermost = rows > 1 and has_storage(x) and x.stride(axis) * length == storage_size(x)
        flow.across = length if outermost and weights.shape == (length, length) else 0
        if "add" in name and (added := flows.get(id(args[0]))) and added.strand:
            flow.strand = added.strand
        return flow

    def _combine(
        self, name: str, args: Sequence[Any], read: list[tuple[Tensor, Flow]], result: Tensor
    ) -> Flow:
        x, first = read[0]
        if name in MOVES:
            flow = _merged([flow for _, flow in read], _joined([flow for _, flow in read]))
            flow.joined = True
        else:
            flow = _element_wise(read, result)
        if name in _SCANS and x.ndim:
            flow.across = x.shape[args[1]]
        if not flow.behind_neurons and flow.copies < 2:
            flow.copies = self._copies(name, read, result) or flow.copies
        if _is_raw(first) and not first.enlarged:
            divisor = _divisor(name, args)
            to_indices = x.is_floating_point() and result.dtype in (torch.int64, torch.int32)
            self.seen.takes_raw_values |= to_indices or _is_full_scale(divisor)
            flow.enlarged |= 0 < divisor < 1 / LARGEST_GAIN
        return flow

    def _copies(self, name: str, read: list[tuple[Tensor, Flow]], result: Tensor) -> int:
        """How many of its operand the result holds, be it by `repeat`, `expand` or a larger constant."""
        x = read[0][0]
        if name in MOVES:
            repeats = name == "repeat" or (len(read) > 1 and all(flow is read[0][1] for _, flow in read))
        else:
            repeats = len(read) == 1 and x.ndim <= result.ndim and name != "embedding"
        times, rest = divmod(result.numel(), min(x.numel(), storage_size(x)))
        if not repeats or times < 2 or rest:
            return 0
        shape = self._input_shape
        as_channels = result.ndim == len(shape) and result.shape[:1] == shape[:1]  # as grey becomes RGB
        return 1 if as_channels else times


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        for each in value if isinstance(value, list | tuple) else (value,):
            if isinstance(each, Tensor) and has_storage(each) and each.numel():
                yield each


def _is_parameter(x: Tensor) -> bool:
    base = x if x._base is None else x._base
    return isinstance(base, torch.nn.Parameter) or (base.requires_grad and base.is_leaf)  # as in TorchScript


def _is_statistic(read: list[tuple[Tensor, Flow]], result: Tensor) -> bool:
    """One number for the whole batch, as a quantiser's observer keeps, is no sample's state."""
    return not result.ndim and any(x.numel() > 1 for x, _ in read)


def _is_raw(flow: Flow) -> bool:
    return flow.of_data and not flow.feeder and not flow.behind_neurons


def _divisor(name: str, args: Sequence[Any]) -> float:
    """The one number by which a call divides, or 1."""
    if name not in ("div", "mul"):
        return 1
    factor = args[1]
    if isinstance(factor, Tensor):
        factor = factor.item() if factor.numel() == 1 else 0
    if not isinstance(factor, int | float) or not factor:
        return 1
    return factor if name == "div" else 1 / factor


def _is_full_scale(divisor: float) -> bool:
    whole = round(divisor, 0)
    return PIXEL_SCALES[0] <= whole <= PIXEL_SCALES[1] or whole in SOUND_SCALES


def _element_wise(read: list[tuple[Tensor, Flow]], result: Tensor) -> Flow:
    size = result.numel()
    if len(read) == 1 and read[0][0].numel() <= size:
        return replace(read[0][1])
    return _merged([flow for _, flow in read], _joined([flow for x, flow in read if x.numel() == size]))


def _joined(flows: list[Flow]) -> Strand:
    first, *others = [flow.strand for flow in flows if flow.strand] or [Strand()]
    for other in others:
        first.join(other)
    return first


def _merged(flows: list[Flow], strand: Strand) -> Flow:
    merged = Flow(strand)
    for flow in flows:
        merged.of_data |= flow.of_data
        merged.behind_neurons |= flow.behind_neurons
        merged.enlarged |= flow.enlarged
        merged.weights_passed |= flow.weights_passed
        merged.copies, merged.across = max(merged.copies, flow.copies), max(merged.across, flow.across)
        if flow.feeder and (merged.feeder is None or flow.feeder.order > merged.feeder.order):
            merged.feeder = flow.feeder
    return merged
