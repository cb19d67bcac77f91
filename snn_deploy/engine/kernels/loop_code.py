"""The kernel of a whole recurrent loop. Each node rounds as it does in its own kernel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import ceil
from typing import NamedTuple

from snn_deploy.engine.kernels.code import BYTE, FLOAT, INDEX, Array, Code, Value, Variable
from snn_deploy.engine.kernels.formulas import NumberedFormula, constants_at, write_step
from snn_deploy.engine.kernels.masks import WORD


@dataclass(frozen=True)
class MoveInTime:
    """What its input was `late` steps ago, and zero outside `steps`."""

    late: int
    steps: range


@dataclass(frozen=True)
class Rearrange:
    """Takes an index into its joined inputs, where -1 stands for zero."""

    in_order: bool


@dataclass(frozen=True)
class Weigh:
    """Takes the weights and the bias of a `PackedWeights`."""

    features: int
    channels: int
    tile: int


@dataclass(frozen=True)
class Calculate:
    """Takes the arrays of a `CompiledFormula`, and spike counts by [sample, step] and [share, element]."""

    formula: NumberedFormula
    lag: int
    first_step: int  # before it the node gives zero


Action = MoveInTime | Rearrange | Weigh | Calculate


class LoopNode(NamedTuple):
    """Values are numbered. The first are in arrays over all steps; the others last for one step."""

    action: Action
    number: int
    size: int
    in_bytes: bool
    sources: tuple[tuple[int, int], ...]  # the number and the size of each


def run_samples(
    code: Code,
    nodes: Sequence[LoopNode],
    arrays: int,
    share: Value,
    samples: Value,
    shares: Value,
    steps: Value,
    strides: Array,
    *memory: Array,
) -> None:
    """`memory` is so many `arrays` of values, and then what each action takes."""
    passing = {
        n.number: code.scratch(BYTE if n.in_bytes else FLOAT, n.size) for n in nodes if n.number >= arrays
    }
    with code.loop(share * samples // shares, (share + 1) * samples // shares) as sample:

        def row(number: int, step: Value) -> Array:
            if number in passing:
                return passing[number]
            return memory[number] + step * strides[2 * number] + sample * strides[2 * number + 1]

        writer = _SampleWriter(code, row, iter(memory[arrays:]), share, sample * steps)
        writes = [writer.started(node) for node in nodes]
        with code.loop(0, steps) as step:
            for write in writes:
                write(step)


@dataclass(frozen=True)
class _SampleWriter:
    code: Code
    row: Callable[[int, Value], Array]  # from a value's number and a step
    tables: Iterator[Array]
    share: Value
    first_frame: Value

    def started(self, node: LoopNode) -> Callable[[Value], None]:
        """Writes what comes before the first step. The result writes a step."""
        match action := node.action:
            case MoveInTime():
                return lambda step: self._move(node, action, step)
            case Rearrange():
                index = next(self.tables)
                return lambda step: self._rearrange(node, action, index, step)
            case Weigh():
                weights, bias = next(self.tables), next(self.tables)
                return lambda step: self._weigh(node, action, weights, bias, step)
            case Calculate():
                return self._started_formula(node, action)

    def _started_formula(self, node: LoopNode, action: Calculate) -> Callable[[Value], None]:
        code, size = self.code, self.code.number(node.size)
        constants, tables, initial, by_frame, by_neuron = (next(self.tables) for _ in range(5))
        states = [code.scratch(FLOAT, node.size) for _ in action.formula.updates]
        for index, state in enumerate(states):
            self._copy(initial + index * node.size, state, node.size)

        def write(step: Value) -> None:
            out = self.row(node.number, step)
            with code.when(step < action.first_step):
                self._clear(out, node.size)
            with code.when(step >= action.first_step):
                inputs = [self.row(number, step) for number, _ in node.sources]
                known = *inputs, *constants_at(action.formula, constants, tables, step - action.lag, size, 0)
                spikes = write_step(
                    code, action.formula, known, states, out, by_neuron + self.share * size, size
                )
                if node.in_bytes:
                    by_frame[self.first_frame + step] = spikes

        return write

    def _move(self, node: LoopNode, action: MoveInTime, step: Value) -> None:
        out, before, after = self.row(node.number, step), step < action.steps.start, step >= action.steps.stop
        with self.code.when(before | after):
            self._clear(out, node.size)
        with self.code.when((before | after).equals(0)):
            self._copy(self.row(node.sources[0][0], step - action.late), out, node.size)

    def _rearrange(self, node: LoopNode, action: Rearrange, index: Array, step: Value) -> None:
        code, out = self.code, self.row(node.number, step)
        *starts, total = accumulate((size for _, size in node.sources), initial=0)
        joined = code.scratch(FLOAT, 1 + total) + 1
        joined[-1] = code.number(0, FLOAT)
        for (number, size), start in zip(node.sources, starts, strict=True):
            self._copy(self.row(number, step), joined + start, size)
        if action.in_order:
            self._copy(joined, out, node.size)
        else:
            with code.loop(0, node.size) as at:
                out[at] = joined[index[at]]

    def _weigh(self, node: LoopNode, action: Weigh, weights: Array, bias: Array, step: Value) -> None:
        code, tile, channels = self.code, action.tile, action.channels
        tiles = ceil(action.features / tile)
        sums = code.scratch(FLOAT, tiles * tile)
        with code.loop(0, node.size // action.features) as vector:
            x = self.row(node.sources[0][0], step) + vector * channels
            events, count = self._events(x, channels)
            with code.loop(0, tiles * tile, tile) as first:
                total = Variable(bias.load(first, tile))
                with code.loop(0, count) as event:
                    row = (weights + first * channels + events[event] * tile).in_a_register().load(0, tile)
                    if x.element == BYTE:
                        total.value += row
                    else:
                        total.value = x[events[event]].spread(tile).times_plus(row, total.value)
                sums[first] = total.value
            self._copy(sums, self.row(node.number, step) + vector * action.features, action.features)

    def _events(self, x: Array, size: int) -> tuple[Array, Value]:
        """The places of the elements that are not zero, and how many they are."""
        code = self.code
        events, count = code.scratch(INDEX, size), Variable(code.number(0))
        for at, width in code.in_lanes(code.number(size), WORD):
            bits = Variable(x.load(at, width).differs(0).as_mask())
            with code.as_long_as(lambda: bits.value.differs(0)):  # noqa: B023 (it is called at once)
                events[count.value] = at + bits.value.lowest_bit()
                count.value += 1
                bits.value &= bits.value - 1
        return events, count.value

    def _copy(self, source: Array, target: Array, size: int) -> None:
        for at, width in self.code.in_lanes(self.code.number(size)):
            target[at] = source.load(at, width).to(target.element)

    def _clear(self, target: Array, size: int) -> None:
        for at, width in self.code.in_lanes(self.code.number(size)):
            target[at] = self.code.number(0, target.element).spread(width)
