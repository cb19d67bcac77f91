"""From an integer program to layers that run in turn. Each walks its elements, and writes one frame."""

from collections import Counter, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.program import ALWAYS, Collect, Phase, Pointwise, Program, Synapses, copy_of
from snn_exporters.verilog.plan.frames import NOWHERE, Frame, Order, PastFrame, Term, overlap
from snn_exporters.verilog.plan.scans import Scan, Sum, can_slide, groups_of, scan_of
from snn_exporters.verilog.plan.selections import is_selection, selected, taps

MOST_TERMS = 8  # a value with more is stored before others are added to it, or reading would grow and grow


class Reads(NamedTuple):
    """An argument that is read element by element: the sum of its terms, or else their `max` or `min`."""

    terms: list[Term]
    bounds: ir.Bounds
    combine: str = "add"


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerPlan:
    """Computes `node` in each of `steps`, from its `operands` and the sums of its `scan`.

    `bounds` hold for the names in its formula. The last layer has no `frame`: it sends what it computes.
    """

    node: Pointwise
    order: Order
    steps: range
    bounds: Mapping[str, ir.Bounds]
    operands: Mapping[str, Reads]
    scan: Scan | None = None
    frame: Frame | None = None

    @property
    def beats(self) -> int:
        """The cycles of one element: a frame gives one value a cycle."""
        reads = Counter(term.source.frame for each in self.operands.values() for term in each.terms)
        return max(reads.values(), default=1)

    @property
    def most_cycles(self) -> int:
        """Of one step, without the repeats of a count."""
        return self.order.rows * self.order.channels * self.beats + (
            self.scan.most_cycles if self.scan else 0
        )


class DesignPlan(NamedTuple):
    input: Frame
    layers: list[LayerPlan]
    steps: int  # of the clock: the model's, and the latency


def planned(program: Program, lanes: int, counts: Collection[str]) -> DesignPlan:
    """The nodes named in `counts` give numbers of spikes, which need no multiplier."""
    return _Planner(program, lanes, counts).run()


class _Planner:
    """Works back from the result and the recorded neurons. Asking for a node's frame schedules its layer."""

    def __init__(self, program: Program, lanes: int, counts: Collection[str]) -> None:
        self._program, self._lanes, self._count_names = program, lanes, counts
        self._clock = range(program.steps + program.latency)
        self._position = {node.name: place for place, node in enumerate(program.nodes)}
        self._reads = Counter(name for node in program.nodes for name in node.inputs)
        sliding = [node for node in program.nodes if isinstance(node, ir.Conv | ir.MaxPool | ir.AvgPool)]
        self._map_shapes = {program[name].shape for node in sliding for name in (node.name, *node.inputs)}
        closing_a_loop = {
            name
            for node in program.nodes
            for name in node.inputs
            if self._position[name] >= self._position[node.name]
        }
        self._stored = {node.name for node in program.nodes if not is_selection(node)}
        self._stored |= closing_a_loop | program.recorded.keys()
        self._frames: dict[tuple[str, Order], Frame] = {}
        self._counts: set[Frame] = set()
        self._terms: dict[str, list[Term]] = {}
        self._waiting: deque[tuple[ir.Node, Frame]] = deque()

    def run(self) -> DesignPlan:
        program = self._program
        given = self._frame(program.input)
        self._waiting.clear()
        for name in program.recorded:
            self._frame(program[name])
        result, last_step = program.result, self._clock[-1:]
        sender = self._copying(
            result, self._order_of(result.shape).as_the_model, last_step, self._operand(result.name)
        )
        layers: dict[LayerPlan, tuple[int, bool]] = {}  # with its turn: a copy comes after its original
        while self._waiting:
            node, frame = self._waiting.popleft()
            is_copy = frame.order != self._order(node)
            layers[self._layer(node, frame, is_copy)] = self._position[node.name], is_copy
        ordered = [*sorted(layers, key=layers.__getitem__), sender]
        for layer in ordered:
            _deepen_lines(layer)
        return DesignPlan(given, ordered, len(self._clock))

    def _order(self, node: ir.Node) -> Order:
        """The one that its own layer has."""
        if isinstance(node, Collect):
            return self._order(self._program.output)
        if fused := self._fused(node):
            node = next(iter(fused.values()))
        return Order.of_vectors(node.shape) if isinstance(node, ir.Linear) else self._order_of(node.shape)

    def _order_of(self, shape: ir.Shape) -> Order:
        return Order.of_map(shape) if shape in self._map_shapes else Order.of_vectors(shape)

    def _steps(self, node: ir.Node) -> range:
        _, phase, steps = self._program.statements[node.name]
        if isinstance(node, Collect):
            return node.steps
        if node is self._program.input and phase is Phase.STEP:
            return range(self._program.steps)  # also those that nothing reads
        if phase is Phase.STEP:
            return overlap(steps, self._clock)
        return self._clock[:1] if phase is Phase.ONCE else self._clock[-1:]

    def _frame(self, node: ir.Node, order: Order | None = None) -> Frame:
        key = node.name, order or self._order(node)
        if key not in self._frames:
            bounds, is_input = self._program.bounds[node.name], node is self._program.input
            steps = self._steps(node)
            if isinstance(node, Collect) and key[1] != self._order(node):
                steps = self._clock[-1:]
            packed = bounds.binary and not is_input
            frame = Frame(path=node.path, order=key[1], bounds=bounds, steps=steps, packed=packed)
            self._frames[key] = frame
            self._waiting.append((node, frame))
            if packed or node.name in self._count_names:
                self._counts.add(frame)
        return self._frames[key]

    def _kept(self, node: ir.Node, order: Order | None = None) -> list[Term]:
        """The node as one term, in a frame of its own."""
        frame = self._frame(node, order)
        if self._program.statements[node.name].phase is Phase.STEP:
            return [Term(PastFrame(frame, 0, frame.steps), frame.places)] if frame.steps else []
        places = frame.places
        if isinstance(node, Collect) and node.how is ir.Readout.STEPS and frame.order == self._order(node):
            frame.slots, slot = len(node.steps), frame.words * frame.values_a_word
            places = np.stack(
                [places + step * slot for step in range(frame.slots)], -1 if node.time_last else 0
            )
        return [Term(PastFrame(frame, None, self._clock), places)]

    def _value(self, name: str) -> list[Term]:
        if name not in self._terms:
            node = self._program[name]
            self._terms[name] = self._kept(node) if name in self._stored else self._selected(node)
        return self._terms[name]

    def _selected(self, node: ir.Node) -> list[Term]:
        adds_terms = len(node.inputs) > 1 or isinstance(node, ir.AvgPool | ir.Reduce)
        given = [self._at_most(MOST_TERMS, name) if adds_terms else self._value(name) for name in node.inputs]
        return selected(node, given, [self._program[name].shape for name in node.inputs])

    def _at_most(self, count: int, name: str) -> list[Term]:
        terms = self._value(name)
        return terms if len(terms) <= count else self._kept(self._program[name])

    def _operand(self, name: str, steps: range = ALWAYS) -> Reads:
        return Reads(_during(self._value(name), steps), self._program.bounds[name])

    def _fused(self, node: ir.Node) -> dict[str, Synapses]:
        """By argument, the sums that go from the lanes straight into the formula, and need no frame."""
        if not isinstance(node, Pointwise):
            return {}
        program, phase = self._program, self._program.statements[node.name].phase
        sums = {
            argument: source
            for argument, name in node.sources()
            if isinstance(source := program[name], Synapses)
            and self._reads[name] == 1
            and program.statements[name].phase is phase
        }
        kinds = [(type(each), groups_of(each)) for each in sums.values()]
        return {
            argument: each for argument, each in sums.items() if (type(each), groups_of(each)) == kinds[0]
        }

    def _layer(self, node: ir.Node, frame: Frame, is_copy: bool) -> LayerPlan:
        bounds = self._program.bounds[node.name]
        if is_copy:
            operand = self._operand(node.name)
        elif isinstance(node, Collect):
            return self._collecting(node, frame)
        elif isinstance(node, Synapses):
            copy = copy_of(node, node.name)
            return self._computing(copy, frame, {copy.formula.result: node})
        elif isinstance(node, Pointwise):
            return self._computing(node, frame, self._fused(node))
        elif is_selection(node):
            operand = Reads(self._selected(node), bounds)
        else:
            operand = self._extreme(node)
        return self._copying(node, frame.order, frame.steps, operand, frame)

    def _copying(
        self, node: ir.Node, order: Order, steps: range, operand: Reads, frame: Frame | None = None
    ) -> LayerPlan:
        copy = copy_of(node, node.name)
        operands = {copy.formula.result: operand._replace(terms=_during(operand.terms, steps))}
        return LayerPlan(node=copy, order=order, steps=steps, bounds={}, operands=operands, frame=frame)

    def _computing(self, node: Pointwise, frame: Frame, fused: Mapping[str, Synapses]) -> LayerPlan:
        operands, sums = {}, []
        for argument, name in node.sources():
            steps = overlap(frame.steps, node.windows.get(argument, ALWAYS))
            if argument not in fused:
                operands[argument] = self._operand(name, steps)
            elif terms := _during(self._sliding(fused[argument]), steps):
                sums.append(Sum(argument, fused[argument], terms))
            else:
                operands[argument] = Reads([], self._program.bounds[name])
        return LayerPlan(
            node=node,
            order=frame.order,
            steps=frame.steps,
            bounds=self._program.bounds,
            operands=operands,
            scan=scan_of(sums, self._lanes, self._counts) if sums else None,
            frame=frame,
        )

    def _sliding(self, node: Synapses) -> list[Term]:
        """Its input, which is copied first if it lies so that no window can slide over it."""
        source, terms = self._program[node.inputs[0]], self._value(node.inputs[0])
        if all(can_slide(node, term) for term in terms):
            return terms
        return self._kept(
            source, (Order.of_map if isinstance(node, ir.Conv) else Order.of_vectors)(source.shape)
        )

    def _extreme(self, node: ir.Node) -> Reads:
        """Of a max pool or a reduction. Padding never wins, so another tap of the window stands in for it."""
        [name] = node.inputs
        index = taps(node, self._program[name].shape)
        index = np.where(index == NOWHERE, index.max(0), index)
        terms = [term.picked(tap) for term in self._at_most(1, name) for tap in index]
        combine = node.reduction.value if isinstance(node, ir.Reduce) else "max"
        return Reads(terms, self._program.bounds[name], combine)

    def _collecting(self, node: Collect, frame: Frame) -> LayerPlan:
        output = self._program.output
        operand = self._operand(output.name, frame.steps)
        if node.how is not ir.Readout.SUM:
            return self._copying(output, frame.order, frame.steps, operand, frame)
        adding = ir.Instruction("total", "add", ("so_far", "output"))
        summing = Pointwise(
            name=node.name,
            path=node.path,
            shape=node.shape,
            inputs=node.inputs,
            formula=ir.Formula(arguments=("output",), constants={}, instructions=(adding,), result="total"),
            initial={"so_far": np.zeros((), int)},
            updates={"so_far": "total"},
        )
        return LayerPlan(
            node=summing,
            order=frame.order,
            steps=frame.steps,
            bounds=dict.fromkeys(("so_far", "total"), frame.bounds),
            operands={"output": operand},
            frame=frame,
        )


def _during(terms: list[Term], steps: range) -> list[Term]:
    return [term.during(steps) for term in terms if overlap(term.source.steps, steps)]


def _deepen_lines(layer: LayerPlan) -> None:
    """A frame keeps as many past steps as its readers look back."""
    sources = [term.source for each in layer.operands.values() for term in each.terms]
    for frame, age, _ in sources + [track.source for track in (layer.scan.tracks if layer.scan else ())]:
        frame.slots = max(frame.slots, (age or 0) + 1)
