"""One kernel for each distinct formula: LIF neurons, cells and per-element functions.

A formula's names become numbers and its constants stay data, so no text of the user's reaches the code.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from math import ceil, prod
from typing import NamedTuple

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.engine.kernels import native
from snn_deploy.engine.kernels.code import FLOAT, INT32, LANES, Array, Code, Value, Variable
from snn_deploy.engine.kernels.functions import COMPILED
from snn_deploy.engine.kernels.layout import as_row

RUN = 2048  # elements whose constants and states stay in the first-level cache over all steps


class Program(NamedTuple):
    """Values are numbered: the inputs, the constants, the states, and then each instruction's result."""

    inputs: int
    uniform: tuple[bool, ...]  # for each constant, whether all elements share it
    instructions: tuple[tuple[str, tuple[int, ...]], ...]
    result: int
    updates: tuple[int, ...]


class Fired(NamedTuple):
    """The outputs that were not zero."""

    by_frame: np.ndarray  # [steps, batch]
    by_neuron: np.ndarray


class CompiledFormula:
    """Works on float32 [steps, batch, elements], with the elements channels last or as the node has them."""

    def __init__(self, node: ir.Cell | ir.Elementwise, channels_last: bool) -> None:
        initial, updates = (node.initial, node.updates) if isinstance(node, ir.Cell) else ({}, {})
        self._program, self._size = _numbered(node.formula, updates), prod(node.shape)
        tables = [
            values.reshape(-1, 1)
            if uniform
            else np.stack([as_row(v, node.shape, channels_last) for v in values])
            for values, uniform in zip(node.formula.constants.values(), self._program.uniform, strict=True)
        ]
        starts = np.cumsum([0, *(table.size for table in tables)])
        self._constants = np.concatenate([np.zeros(0), *map(np.ravel, tables)], dtype=np.float32)
        self._places = np.array(
            [(at, len(table) - 1) for at, table in zip(starts, tables, strict=False)], int
        )
        rows = [as_row(initial[state], node.shape, channels_last) for state in updates]
        self._initial = np.array(rows, np.float32).reshape(1, len(rows), self._size)

    def __call__(self, inputs: Sequence[np.ndarray], out: np.ndarray, first: int = 0) -> Fired:
        """Fill `out` with its own steps from `first` on. Inputs may be static."""
        call, by_frame, by_neuron = self._call(inputs, out, len(out), first, None)
        call.run()
        return Fired(by_frame.sum(0), by_neuron.sum(0))

    def stepper(self, inputs: Sequence[np.ndarray], out: np.ndarray) -> Callable[[int], None]:
        """A function that fills the step of `out` that it is given, and keeps the states for the next."""
        return self._call(inputs, out, 1, 0, self._initial.repeat(out.shape[1], axis=0))[0].run_with

    def _call(
        self, inputs: Sequence[np.ndarray], out: np.ndarray, steps: int, first: int, states: np.ndarray | None
    ) -> tuple[native.Call, np.ndarray, np.ndarray]:
        _, samples, size = out.shape
        runs = ceil(size / RUN)
        groups = min(samples, ceil(4 * torch.get_num_threads() / runs))
        by_frame, by_neuron = np.empty((runs, steps, samples), np.int64), np.zeros((groups, size), np.int32)
        inputs = [x if size == 1 or x.strides[2] == x.itemsize else x.copy() for x in inputs]
        strides = [
            stride // x.itemsize for x in inputs for stride in np.broadcast_to(x, out.shape).strides[:2]
        ]
        call = native.Call(
            _advance,
            (self._program,),
            runs * groups,
            *(0, steps, samples, size, groups, first),
            *(self._constants, self._places),
            self._initial if states is None else states,
            int(states is not None),
            *(out, by_frame, by_neuron, *inputs),
            *strides,
            work=steps * samples * size,
        )
        return call, by_frame, by_neuron


def _numbered(formula: ir.Formula, updates: Mapping[str, str]) -> Program:
    numbers, instructions = count(), []
    known = {name: next(numbers) for name in (*formula.arguments, *formula.constants, *updates)}
    twos = {known[name] for name, values in formula.constants.items() if (values == 2).all()}

    def add(function: str, operands: list[int]) -> int:
        if function == "pow" and operands[1] in twos:  # the C library's is many times slower
            function, operands = "mul", [operands[0]] * 2
        instructions.append((function, tuple(operands)))
        return next(numbers)

    values = formula.run(known, add)
    return Program(
        inputs=len(formula.arguments),
        uniform=tuple(constant[0].size == 1 for constant in formula.constants.values()),
        instructions=tuple(instructions),
        result=values[formula.result],
        updates=tuple(values[name] for name in updates.values()),
    )


def _advance(
    code: Code,
    program: Program,
    job: Value,
    begin: Value,
    steps: Value,
    samples: Value,
    size: Value,
    groups: Value,
    first: Value,
    constants: Array,
    places: Array,
    states: Array,
    kept: Value,
    out: Array,
    by_frame: Array,
    by_neuron: Array,
    *given: Array | Value,
) -> None:
    """One run of elements, for one group of samples. `given` are the inputs, then two strides for each."""
    inputs = [each for each in given if isinstance(each, Array)]
    strides = [each for each in given if isinstance(each, Value)]
    run, group = job // groups, job % groups
    start = run * RUN
    length, fired = (size - start).at_most(RUN), by_neuron + group * size + start
    held = [code.scratch(FLOAT, RUN) for _ in program.updates]
    with code.loop(group * samples // groups, (group + 1) * samples // groups) as sample:
        stored = [states + (sample * kept * len(held) + index) * size + start for index in range(len(held))]
        _copy(code, stored, held, length)
        with code.loop(begin, begin + steps) as step:
            rows = [
                x + step * by_step + sample * by_sample + start
                for x, by_step, by_sample in zip(inputs, strides[::2], strides[1::2], strict=True)
            ]
            now: list[Array | Value] = []
            for index, uniform in enumerate(program.uniform):
                table, row = constants + places[2 * index], (first + step).at_most(places[2 * index + 1])
                now.append(table[row.at_least(0)] if uniform else table + row.at_least(0) * size + start)
            target = out + (step * samples + sample) * size + start
            total = _step(code, program, [*rows, *now, *held], held, target, fired, length)
            by_frame[(run * steps + step - begin) * samples + sample] = total
        with code.when(kept > 0):
            _copy(code, held, stored, length)


def _step(
    code: Code,
    program: Program,
    known: Sequence[Array | Value],
    states: Sequence[Array],
    out: Array,
    fired: Array,
    length: Value,
) -> Value:
    """Gives the number of outputs that are not zero."""
    counts = {width: Variable(code.number(0, INT32).spread(width)) for width in (LANES, 1)}
    for at, width in code.in_lanes(length):
        values = [each.load(at, width) if isinstance(each, Array) else each.spread(width) for each in known]
        for function, operands in program.instructions:
            values.append(COMPILED[function](*(values[number] for number in operands)))
        for state, number in zip(states, program.updates, strict=True):
            state[at] = values[number]
        out[at] = values[program.result]
        events = values[program.result].differs(0.0).to(INT32)
        fired[at] = fired.load(at, width) + events
        counts[width].value += events
    return counts[LANES].value.total() + counts[1].value.total()


def _copy(code: Code, sources: Sequence[Array], targets: Sequence[Array], length: Value) -> None:
    for at, width in code.in_lanes(length):
        for source, target in zip(sources, targets, strict=True):
            target[at] = source.load(at, width)
