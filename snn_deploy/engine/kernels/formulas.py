"""One kernel for each distinct formula: LIF neurons, cells, sums and per-element functions.

A formula's names become numbers and its constants stay data, so no text of the user's reaches the code.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from math import ceil, prod
from typing import Any, Generic, NamedTuple

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.engine.kernels import native
from snn_deploy.engine.kernels.code import FLOAT, INT32, Array, Code, Value, Variable
from snn_deploy.engine.kernels.functions import COMPILED
from snn_deploy.engine.kernels.layout import FLOAT32, SPIKE_DTYPE, as_row
from snn_deploy.engine.kernels.native import Memory, Size

STRIP = 2048  # elements of one job, whose constants and states stay in the first-level cache over all steps

FormulaNode = ir.Dynamics | ir.Cell | ir.Elementwise | ir.Add | ir.Affine | ir.Product


class NumberedFormula(NamedTuple):
    """Values are numbered: the inputs, the constants, the states, and then each instruction's result."""

    uniform: tuple[bool, ...]  # for each constant, whether all elements share it
    instructions: tuple[tuple[str, tuple[int, ...]], ...]
    result: int
    updates: tuple[int, ...]  # for each state, its next value


class SpikeCounts(NamedTuple):
    by_frame: np.ndarray  # [steps, batch]
    by_neuron: np.ndarray


class _FormulaArguments(NamedTuple, Generic[Memory, Size]):
    """The kernel's arguments. The inputs follow them."""

    begin: Size  # the first step of the inputs and of `out`
    steps: Size
    samples: Size
    size: Size  # elements in a frame
    shares: Size  # into which the samples are divided
    first_row: Size  # of the constants, at step 0
    constants: Memory
    tables: Memory  # for each constant, where it starts and its last row
    strides: Memory  # for each input, between steps and between samples
    states: Memory  # [sample, state, element]
    keeps_states: Size  # if 0, all samples start from the first one's, and none are stored
    out: Memory
    by_frame: Memory  # [strip, step, sample]
    by_neuron: Memory  # [share, element]


class CompiledFormula:
    """Works on [steps, batch, elements], with the elements channels last or as the node has them.

    It computes in float32. `dtype` is the smallest that holds the result.
    """

    def __init__(self, node: FormulaNode, channels_last: bool) -> None:
        if isinstance(node, ir.Dynamics):
            node = node.cell
        initial, updates = (node.initial, node.updates) if isinstance(node, ir.Cell) else ({}, {})
        self.numbered = _numbered(node.formula, updates)
        functions = {each.result: each.function for each in node.formula.instructions}
        self.dtype = SPIKE_DTYPE if functions.get(node.formula.result) in ir.COMPARISONS else FLOAT32
        constants, tables = [np.zeros(0)], []
        for values, uniform in zip(node.formula.constants.values(), self.numbered.uniform, strict=True):
            tables.append((sum(map(len, constants)), len(values) - 1))
            constants += [
                row.ravel() if uniform else as_row(row, node.shape, channels_last) for row in values
            ]
        self.constants, self.tables = np.concatenate(constants, dtype=FLOAT32), np.array(tables, np.int64)
        rows = [as_row(initial[state], node.shape, channels_last) for state in updates]
        self.initial = np.array(rows, FLOAT32).reshape(1, len(rows), prod(node.shape))

    def __call__(self, inputs: Sequence[np.ndarray], out: np.ndarray, first: int = 0) -> SpikeCounts:
        """Fill `out` with its own steps from `first` on. A static input has one step.

        The counts are zero unless `out` holds `SPIKE_DTYPE`.
        """
        call, counts = self._call(inputs, out, len(out), first, None)
        call.run()
        return SpikeCounts(counts.by_frame.sum(0), counts.by_neuron.sum(0))

    def stepper(self, inputs: Sequence[np.ndarray], out: np.ndarray) -> Callable[[int], None]:
        """A function that fills the step of `out` that it is given, and keeps the states for the next."""
        call, _ = self._call(inputs, out, 1, 0, self.initial.repeat(out.shape[1], axis=0))
        return call.run_with

    def _call(
        self, inputs: Sequence[np.ndarray], out: np.ndarray, steps: int, first: int, states: np.ndarray | None
    ) -> tuple[native.Call, SpikeCounts]:
        _, samples, size = out.shape
        strips = ceil(size / STRIP)
        shares = min(samples, ceil(4 * torch.get_num_threads() / strips))
        inputs = [x if size == 1 or x.strides[2] == x.itemsize else x.copy() for x in inputs]
        strides = [
            (x.strides[0] // x.itemsize if len(x) > 1 else 0, x.strides[1] // x.itemsize) for x in inputs
        ]
        counts = SpikeCounts(np.zeros((strips, steps, samples), np.int64), np.zeros((shares, size), np.int32))
        arguments = _FormulaArguments(
            begin=0,
            steps=steps,
            samples=samples,
            size=size,
            shares=shares,
            first_row=first,
            constants=self.constants,
            tables=self.tables,
            strides=np.array(strides, np.int64),
            states=self.initial if states is None else states,
            keeps_states=int(states is not None),
            out=out,
            by_frame=counts.by_frame,
            by_neuron=counts.by_neuron,
        )
        work = steps * samples * size
        return native.Call(
            _advance, (self.numbered,), strips * shares, *arguments, *inputs, work=work
        ), counts


def _numbered(formula: ir.Formula, updates: Mapping[str, str]) -> NumberedFormula:
    numbers, instructions = count(), []
    known = {name: next(numbers) for name in (*formula.arguments, *formula.constants, *updates)}
    twos = {known[name] for name, values in formula.constants.items() if (values == 2).all()}

    def add(function: str, operands: list[int]) -> int:
        if function == "pow" and operands[1] in twos:  # the C library's is many times slower
            function, operands = "mul", [operands[0]] * 2
        instructions.append((function, tuple(operands)))
        return next(numbers)

    values = formula.run(known, add)
    return NumberedFormula(
        uniform=tuple(constant[0].size == 1 for constant in formula.constants.values()),
        instructions=tuple(instructions),
        result=values[formula.result],
        updates=tuple(values[name] for name in updates.values()),
    )


def _advance(code: Code, formula: NumberedFormula, job: Value, *arguments: Any) -> None:
    """One strip of elements, for one share of the samples, through all the steps."""
    fields = len(_FormulaArguments._fields)
    given: _FormulaArguments[Array, Value] = _FormulaArguments(*arguments[:fields])
    samples, size = given.samples, given.size
    strip, share = job // given.shares, job % given.shares
    start = strip * STRIP
    length, by_neuron = (size - start).at_most(STRIP), given.by_neuron + share * size + start
    states = [code.scratch(FLOAT, STRIP) for _ in formula.updates]
    with code.loop(share * samples // given.shares, (share + 1) * samples // given.shares) as sample:
        first_state = sample * given.keeps_states * len(states)
        stored = [given.states + (first_state + index) * size + start for index in range(len(states))]
        _copy(code, stored, states, length)
        with code.loop(given.begin, given.begin + given.steps) as step:
            known: list[Array | Value] = []
            for index, x in enumerate(arguments[fields:]):
                known.append(
                    x + step * given.strides[2 * index] + sample * given.strides[2 * index + 1] + start
                )
            known += constants_at(formula, given.constants, given.tables, given.first_row + step, size, start)
            out = given.out + (step * samples + sample) * size + start
            spikes = write_step(code, formula, known, states, out, by_neuron, length)
            given.by_frame[(strip * given.steps + step - given.begin) * samples + sample] = spikes
        with code.when(given.keeps_states > 0):
            _copy(code, states, stored, length)


def constants_at(
    formula: NumberedFormula, constants: Array, tables: Array, step: Value, size: Value, start: Value | int
) -> Iterator[Array | Value]:
    """Each one at the node's own `step`, from element `start` on. Beyond the ends the nearest row serves."""
    for index, uniform in enumerate(formula.uniform):
        table, row = constants + tables[2 * index], step.at_most(tables[2 * index + 1]).at_least(0)
        yield table[row] if uniform else table + row * size + start


def write_step(
    code: Code,
    formula: NumberedFormula,
    known: Sequence[Array | Value],
    states: Sequence[Array],
    out: Array,
    by_neuron: Array,
    length: Value,
) -> Value:
    """`known` are the inputs and the constants. Gives the number of spikes."""
    spikes = Variable(code.number(0))
    for at, width in code.in_lanes(length):
        values = [
            each.load(at, width).to(FLOAT) if isinstance(each, Array) else each.spread(width)
            for each in (*known, *states)
        ]
        for function, operands in formula.instructions:
            values.append(COMPILED[function](*(values[number] for number in operands)))
        for state, number in zip(states, formula.updates, strict=True):
            state[at] = values[number]
        if out.element == FLOAT:
            out[at] = values[formula.result]
        else:
            fires = values[formula.result].differs(0.0)
            out[at] = fires.to(out.element)
            by_neuron[at] = by_neuron.load(at, width) + fires.to(INT32)
            spikes.value += fires.as_mask().intrinsic("ctpop")
    return spikes.value


def _copy(code: Code, sources: Sequence[Array], targets: Sequence[Array], length: Value) -> None:
    for at, width in code.in_lanes(length):
        for source, target in zip(sources, targets, strict=True):
            target[at] = source.load(at, width)
