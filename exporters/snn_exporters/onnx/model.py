"""The two forms of ONNX model: a Scan over the lowered step, and that step alone."""

import json
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from snn_deploy import ir
from snn_deploy.program import Phase, Program
from snn_exporters.onnx.builder import BATCH, INPUT, OUTPUT, OnnxBuilder, integers, port
from snn_exporters.onnx.step import StepBuilder

METADATA_KEY = "snn_deploy"
VERSION = 1
OPSET, IR_VERSION = 17, 8


def streaming_model(program: Program, **facts: object) -> onnx.ModelProto:
    """The end of the program is left to the host."""
    builder = OnnxBuilder()
    step = StepBuilder(program, builder, {program.input.name: INPUT})
    step.compute(program.during(Phase.ONCE, Phase.STEP))
    builder.op("Identity", step.values[program.output.name], name=OUTPUT)
    inputs, outputs = _state_ports(step)
    inputs.insert(0, port(INPUT, (BATCH, *program.input.shape)))
    outputs.insert(0, port(OUTPUT, (BATCH, *program.output.shape)))
    body = helper.make_graph(builder.take_operators(), "step", inputs, outputs, builder.constants)
    state = {state.name: state.next_name for state in step.states}
    return _model(body, program, step, streaming=True, state=state, **facts)


def sequence_model(program: Program, takes: ir.Layout, gives: ir.Layout, **facts: object) -> onnx.ModelProto:
    """`takes` and `gives` are the layouts of the model's `forward`."""
    builder, layout, output_layout = (
        OnnxBuilder(),
        _input_layout(program, takes),
        _output_layout(program, gives),
    )
    if layout is ir.Layout.BATCH:
        sequences, scanned = _computed_once(builder, program), program.during(Phase.STEP)
    else:
        sequences = {program.input.name: _input_sequence(builder, program, layout)}
        scanned = program.during(Phase.ONCE, Phase.STEP)
    batch_size = builder.op("Shape", next(iter(sequences.values())), start=1, end=2)
    before = builder.take_operators()
    now = {name: builder.fresh("now") for name in sequences}
    step = StepBuilder(program, builder, now)
    step.compute(scanned)
    body = _scan_body(builder, program, step, now)
    zeros = [
        builder.op("ConstantOfShape", builder.op("Concat", batch_size, integers(*state.shape), axis=0))
        for state in step.states
    ]
    given, results = [*zeros, *sequences.values()], [builder.fresh("Scan") for _ in body.output]
    builder.add(helper.make_node("Scan", given, results, "time", body=body, num_scan_inputs=len(sequences)))
    end = StepBuilder(
        program, builder, {program.collect.name: _collected(builder, program, results[-1], output_layout)}
    )
    end.compute(program.during(Phase.END))
    builder.op("Identity", end.values[program.result.name], name=OUTPUT)
    last = program.result if output_layout is ir.Layout.BATCH else program.output
    inputs = [port(INPUT, _laid_out(layout, program.steps, program.input.shape))]
    outputs = [port(OUTPUT, _laid_out(output_layout, program.steps, last.shape))]
    operators = [*before, *builder.take_operators()]
    whole = helper.make_graph(operators, "sample", inputs, outputs, builder.constants)
    return _model(whole, program, step, streaming=False, layout=layout, output_layout=output_layout, **facts)


def _scan_body(
    builder: OnnxBuilder, program: Program, step: StepBuilder, now: dict[str, str]
) -> onnx.GraphProto:
    """It takes the states, and `now`: by node, the present step of a sequence that is scanned."""
    inputs, outputs = _state_ports(step)
    inputs += [port(value, (BATCH, *program[name].shape)) for name, value in now.items()]
    y = builder.op("Identity", step.values[program.output.name])
    outputs.append(port(y, (BATCH, *program.output.shape)))
    return helper.make_graph(builder.take_operators(), "step", inputs, outputs)


def _input_layout(program: Program, takes: ir.Layout) -> ir.Layout:
    """A model that takes one step a call gets all its steps at once, sample axis first."""
    if takes in (ir.Layout.STEP, ir.Layout.BATCH):
        return ir.Layout.BATCH_TIME if program.temporal else ir.Layout.BATCH
    return takes


def _output_layout(program: Program, gives: ir.Layout) -> ir.Layout:
    gives_the_steps = program.result is program.collect and program.collect.how is ir.Readout.STEPS
    if not gives_the_steps:
        return ir.Layout.BATCH
    return ir.Layout.TIME_BATCH if gives in (ir.Layout.STEP, ir.Layout.BATCH) else gives


def _laid_out(layout: ir.Layout, steps: int, shape: ir.Shape) -> Sequence[int | str]:
    match layout:
        case ir.Layout.TIME_BATCH:
            return (steps, BATCH, *shape)
        case ir.Layout.BATCH_TIME:
            return (BATCH, steps, *shape)
        case ir.Layout.MERGED:
            return ("steps_times_batch", *shape)
        case ir.Layout.BATCH_MERGED:
            return ("batch_times_steps", *shape)
        case ir.Layout.TIME_LAST:
            return (BATCH, *shape, steps)
    return (BATCH, *shape)


def _computed_once(builder: OnnxBuilder, program: Program) -> dict[str, str]:
    """The nodes that run once and that the step reads, as inputs of the Scan. It needs at least one.

    OpenVINO refuses a body that reads them from outside, and runs them wrongly as its state.
    """
    once = StepBuilder(program, builder, {program.input.name: INPUT})
    once.compute(program.during(Phase.ONCE))
    read = [name for each in program.during(Phase.STEP) for name in each.node.inputs if name in once.values]
    return {
        name: builder.op(
            "Expand", once.values[name], integers(program.collect.steps.stop, 1, *program[name].shape)
        )
        for name in dict.fromkeys(read or [program.input.name])
    }


def _input_sequence(builder: OnnxBuilder, program: Program, layout: ir.Layout) -> str:
    """The input as [steps + latency, batch, ...]."""
    rank, x = len(program.input.shape), INPUT
    match layout:
        case ir.Layout.BATCH_TIME:
            x = _swapped(builder, x, rank)
        case ir.Layout.BATCH_MERGED:
            x = _swapped(builder, builder.reshape(x, -1, program.steps, *program.input.shape), rank)
        case ir.Layout.TIME_LAST:
            x = builder.op("Transpose", x, perm=[rank + 1, *range(rank + 1)])
        case ir.Layout.MERGED:
            x = builder.reshape(x, program.steps, -1, *program.input.shape)
    if not program.latency:
        return x
    pads = np.zeros((2, rank + 2), np.int64)  # before and after each axis
    pads[1, 0] = program.latency
    return builder.op("Pad", x, pads.ravel())


def _collected(builder: OnnxBuilder, program: Program, x: str, layout: ir.Layout) -> str:
    """From the Scan's [steps + latency, batch, ...] to the readout. Steps go where `layout` has them."""
    collect, shape = program.collect, program.output.shape
    x = builder.op("Slice", x, integers(collect.steps.start), integers(collect.steps.stop), integers(0))
    if layout is ir.Layout.BATCH:  # the end of the program takes the sample axis first
        layout = ir.Layout.TIME_LAST if collect.time_last else ir.Layout.BATCH_TIME
    match collect.how, layout:
        case ir.Readout.MEAN, _:
            return builder.op("ReduceMean", x, axes=[0], keepdims=0)
        case ir.Readout.SUM, _:
            return builder.op("ReduceSum", x, integers(0), keepdims=0)
        case ir.Readout.LAST, _:
            return builder.op("Gather", x, integers(program.steps - 1).squeeze(), axis=0)
        case _, ir.Layout.BATCH_TIME:
            return _swapped(builder, x, len(shape))
        case _, ir.Layout.BATCH_MERGED:
            return builder.reshape(_swapped(builder, x, len(shape)), -1, *shape)
        case _, ir.Layout.TIME_LAST:
            return builder.op("Transpose", x, perm=[*range(1, len(shape) + 2), 0])
        case _, ir.Layout.MERGED:
            return builder.reshape(x, -1, *shape)
    return x


def _swapped(builder: OnnxBuilder, x: str, rank: int) -> str:
    """With the axes of time and batch exchanged."""
    return builder.op("Transpose", x, perm=[1, 0, *range(2, rank + 2)])


def _state_ports(step: StepBuilder) -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
    return (
        [port(state.name, (BATCH, *state.shape)) for state in step.states],
        [port(state.next_name, (BATCH, *state.shape)) for state in step.states],
    )


def _model(body: onnx.GraphProto, program: Program, step: StepBuilder, **facts: object) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION, producer_name="snn-deploy")
    metadata = {
        "version": VERSION,
        "steps": program.steps,
        "latency": program.latency,
        "readout": program.collect.how,
        **facts,
        "spikes": {
            name: {"value": step.values[name], "lag": steps.start} for name, steps in program.recorded.items()
        },
    }
    helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    return model
