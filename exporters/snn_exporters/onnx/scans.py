"""The steps of a whole sample as Scans, each of which reads the sequences of those before it."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from snn_deploy.program import Phase, Program
from snn_exporters.onnx.builder import BATCH, INPUT, OnnxBuilder, integers, port
from snn_exporters.onnx.step import SpikeValue, StatePort, StepBuilder
from snn_exporters.onnx.stretches import Stretch, stretches_of


class _HeldSteps(NamedTuple):
    value: str  # [steps, batch, ...]
    steps: range


class Scans:
    """Making one adds them to `builder`. `frames` is the input as [T, batch, ...], unless it is static."""

    def __init__(self, program: Program, builder: OnnxBuilder, frames: str | None) -> None:
        self._program, self._builder = program, builder
        self._sequences: dict[str, _HeldSteps] = {}
        self._once = StepBuilder(program, builder, {program.input.name: INPUT})
        if frames is None:
            self._once.compute(program.during(Phase.ONCE))
            statements = program.during(Phase.STEP)
        else:
            self._sequences[program.input.name] = _HeldSteps(frames, range(program.steps))
            statements = program.during(Phase.ONCE, Phase.STEP)[1:]
        self.recorded: dict[str, SpikeValue] = {}
        stretches = stretches_of(program, statements)
        passed_on = {program.output.name, *(name for stretch in stretches for name in stretch.reads)}
        for stretch in stretches:
            self._scan(stretch, passed_on)

    def during(self, name: str, steps: range) -> str:
        """A node's values as [steps, batch, ...], with zeros where nothing has computed them."""
        op, shape = self._builder.op, self._program[name].shape
        if name not in self._sequences:
            # OpenVINO refuses a body that reads it from outside, and runs it wrongly as its state.
            return op("Expand", self._once.values[name], integers(len(steps), 1, *shape))
        x, held = self._sequences[name]
        pads = np.zeros((2, len(shape) + 2), np.int64)  # before and after each axis
        before, after = max(held.start - steps.start, 0), max(steps.stop - held.stop, 0)
        if before or after:
            pads[:, 0] = before, after
            x = op("Pad", x, pads.ravel())
        if before + len(held) + after == len(steps):
            return x
        first = steps.start - (held.start - before)
        return op("Slice", x, integers(first), integers(first + len(steps)), integers(0))

    def _scan(self, stretch: Stretch, passed_on: Collection[str]) -> None:
        program, builder = self._program, self._builder
        read = stretch.reads or [program.input.name]  # a Scan needs a sequence
        sequences = [self.during(name, stretch.steps) for name in read]
        batch_size = builder.op("Shape", sequences[0], start=1, end=2)
        own = [each.node.name for each in stretch.statements]
        given = [name for name in own if name in passed_on]
        now = {name: builder.fresh("now") for name in read}
        step = StepBuilder(program, builder, now, first_step=stretch.steps.start)
        with builder.apart() as operators:
            step.compute(stretch.statements)
            results = {name: builder.op("Identity", step.values[name]) for name in given}
        inputs, outputs = step.state_ports()
        inputs += [port(value, (BATCH, *program[name].shape)) for name, value in now.items()]
        outputs += [port(value, (BATCH, *program[name].shape)) for name, value in results.items()]
        body = helper.make_graph(operators, "step", inputs, outputs)
        starts = [self._at_first(state, batch_size) for state in step.states]
        ends = [builder.fresh("Scan") for _ in outputs]
        name = builder.names.fresh("time")
        builder.add(
            helper.make_node("Scan", [*starts, *sequences], ends, name, body=body, num_scan_inputs=len(read))
        )
        for name, value in zip(given, ends[len(starts) :], strict=True):
            self._sequences[name] = _HeldSteps(value, stretch.steps)
        self.recorded |= step.recorded(own)

    def _at_first(self, state: StatePort, batch_size: str) -> str:
        shape = self._builder.op("Concat", batch_size, integers(*state.shape), axis=0)
        value = numpy_helper.from_array(np.array([state.start], np.float32))
        return self._builder.op("ConstantOfShape", shape, value=value)
