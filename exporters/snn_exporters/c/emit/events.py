"""Lists of the inputs that are not zero, for each position of a layer of weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from snn_deploy import ir
from snn_deploy.program import Synapses
from snn_exporters.c.costs import InputKind, WeightLayout
from snn_exporters.c.emit.function import CFunction
from snn_exporters.c.emit.memory import ArrayView, strides_of
from snn_exporters.c.emit.text import TYPES, offset
from snn_exporters.c.emit.weights import Weights

MOST_SPIKES = 256  # in one list: that many 8-bit weights add up within half a word
MOST_VALUES = 64
SILENT_RUN = 8  # values that are tested at once
MOSTLY_SILENT = 0.05  # the density below which that test pays


class EventList(NamedTuple):
    """C expressions: a list of at `most` so many events from `first` to `end`, and where in the layer it is.

    The `position` of a convolution has one index for each axis. That of a linear layer is its sums' offset.
    """

    kind: InputKind
    first: str
    end: str
    most: int
    position: Sequence[str]
    group: str = "0"


class _Channels(NamedTuple):
    """The `size` inputs of one list, which lie `stride` apart from `start` on."""

    start: str
    stride: int
    size: int


@contextmanager
def scanned_events(code: CFunction, node: Synapses) -> Iterator[EventList]:
    """Runs the body for each list that is not empty."""
    source, weights = code.source(node.inputs[0]), code.memory.weights[node.name]
    with ExitStack() as loops:
        position, group, channels = loops.enter_context(_positions(code, node, source))
        kind = InputKind.VALUES if weights.inputs is InputKind.ANALOG else weights.inputs
        most = MOST_VALUES if kind is InputKind.VALUES else MOST_SPIKES // _largest(code, node)
        most = min(most, channels.size)
        events = EventList(kind, code.event_list(kind, most), "end", most, position, group)
        if source.packed and kind is InputKind.SPIKES and (channels.stride == 1 or channels.size == 1):
            loops.enter_context(_listed_bits(code, source, channels, events))
        else:
            loops.enter_context(_listed_values(code, source, channels, events, weights))
        with code.block(f"if (end > {events.first})"):
            yield events


@contextmanager
def given_events(code: CFunction, node: Synapses) -> Iterator[EventList]:
    """The same from the caller's list, whose items are row-major indices of the frame."""
    code.parameters |= {"active": f"const {code.prefix}_index *active", "count": "int count"}
    shape = code.program[node.inputs[0]].shape
    if len(shape) == 1:  # the list is already what the kernels take
        with code.block(f"for (int i = 0; i < count; i += {MOST_SPIKES})"):
            end = f"active + (count - i < {MOST_SPIKES} ? count : i + {MOST_SPIKES})"
            code.line(f"const {code.prefix}_index *const end = {end};")
            yield EventList(InputKind.SPIKES, "active + i", "end", MOST_SPIKES, ["0"])
        return
    with code.block("for (int i = 0; i < count; i++)"):

        def declared(name: str, stride: int, length: int) -> str:
            if length == 1:
                return "0"
            code.line(f"const int {name} = (int)(active[i]{f' / {stride}' * (stride > 1)} % {length});")
            return name

        inputs, groups = _inputs_and_groups(code, node)
        if isinstance(node, ir.Conv):
            stride, *strides = strides_of(shape)
            position = list(map(declared, "zyx"[-len(strides) :], strides, shape[1:]))
            group = declared("group", stride * inputs, groups)
        else:
            stride, group = 1, "0"
            position = [f"active[i] / {inputs} * {node.shape[-1]}"]
        row = declared("c", stride, inputs)
        code.line(f"const {code.prefix}_index row[1] = {{({code.prefix}_index){row}}};")
        yield EventList(InputKind.SPIKES, "row", "row + 1", 1, position, group)


def _largest(code: CFunction, node: Synapses) -> int:
    return max(int(code.program.bounds[node.inputs[0]].high), 1)


def _inputs_and_groups(code: CFunction, node: Synapses) -> tuple[int, int]:
    """Of the lists at one position. A depthwise layer has all its channels in one."""
    if not isinstance(node, ir.Conv):
        return node.weight.shape[1], 1
    is_depthwise = code.memory.weights[node.name].layout is WeightLayout.DEPTHWISE
    return (node.groups, 1) if is_depthwise else (node.weight.shape[1], node.groups)


@contextmanager
def _positions(
    code: CFunction, node: Synapses, source: ArrayView
) -> Iterator[tuple[list[str], str, _Channels]]:
    inputs, groups = _inputs_and_groups(code, node)
    if isinstance(node, ir.Linear):
        sums = strides_of(node.shape)[:-1]
        with code.each_element(node.shape[:-1], sums, source.strides[:-1]) as (to, start):
            yield [to], "0", _Channels(start, source.strides[-1], inputs)
        return
    with ExitStack() as loops:
        size = code.program[node.inputs[0]].shape[1:]
        position = [loops.enter_context(loop) for loop in map(code.loop, "zyx"[-len(size) :], size)]
        group = loops.enter_context(code.loop("group", groups))
        start = offset(*zip(position, source.strides[1:], strict=True), (group, inputs * source.strides[0]))
        yield position, group, _Channels(start, source.strides[0], inputs)


@contextmanager
def _listed_bits(
    code: CFunction, source: ArrayView, channels: _Channels, events: EventList
) -> Iterator[None]:
    count, most = channels.size, events.most
    with ExitStack() as blocks:
        first, stop = "0", str(count)
        if count > most:
            blocks.enter_context(code.block(f"for (int c = 0; c < {count}; c += {most})"))
            first, stop = "c", f"c + {most} < {count} ? c + {most} : {count}"
        listed = (
            f"{code.helper('list_bits')}({events.first}, {source.pointer}, {channels.start}, {first}, {stop})"
        )
        code.line(f"const {code.prefix}_index *const end = {listed};")
        yield


@contextmanager
def _listed_values(
    code: CFunction, source: ArrayView, channels: _Channels, events: EventList, weights: Weights
) -> Iterator[None]:
    count, index = channels.size, offset((channels.start, 1), ("c", channels.stride))
    with ExitStack() as blocks:
        scan = f"for (int c = 0; c < {count}; c++)"
        if count > events.most:
            blocks.enter_context(code.block(f"for (int c = 0; c < {count};)"))
            scan = f"for (; c < {count} && end < {events.first} + {events.most}; c++)"
        code.line(f"{code.event_type(events.kind)} *end = {events.first};")
        with code.block(scan):
            if weights.density < MOSTLY_SILENT and channels.stride == 1 and count > SILENT_RUN:
                run = f"{code.helper('silent')}(&{code.read(source, index)})"
                code.line(
                    f"while (c % {SILENT_RUN} == 0 && c < {count - SILENT_RUN} && {run}) c += {SILENT_RUN};"
                )
            code.line(f"const {TYPES[source.dtype]} value = {code.read(source, index)};")
            code.line("if (value == 0) continue;")
            if weights.limits:
                code.line(f"end->row = ({code.prefix}_index)c;")
                code.line(f"end->value = (int16_t){code.helper('clamp')}(value, %d, %d);" % weights.limits)
                code.line("state->saturated |= end++->value ^ value;")
            elif events.kind is InputKind.SPIKES:
                code.line(f"*end++ = ({code.prefix}_index)c;")
            else:
                code.line(f"end->row = ({code.prefix}_index)c;")
                code.line(f"end++->value = {'(int16_t)' if code.program.integer else ''}value;")
        yield
