"""The two forms of ONNX model: Scans over the lowered step, and that step alone."""

import json
from collections.abc import Sequence

import onnx
from onnx import helper

from snn_deploy import ir
from snn_deploy.program import Phase, Program
from snn_exporters.onnx.builder import BATCH, INPUT, OUTPUT, OnnxBuilder, integers, port
from snn_exporters.onnx.scans import Scans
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
    inputs, outputs = step.state_ports()
    inputs.insert(0, port(INPUT, (BATCH, *program.input.shape)))
    outputs.insert(0, port(OUTPUT, (BATCH, *program.output.shape)))
    body = helper.make_graph(builder.take_operators(), "step", inputs, outputs, builder.constants)
    state = {state.name: state.next_name for state in step.states}
    return _model(body, program, streaming=True, state=state, **facts, spikes=step.recorded(program.recorded))


def sequence_model(program: Program, takes: ir.Layout, gives: ir.Layout, **facts: object) -> onnx.ModelProto:
    """`takes` and `gives` are the layouts of the model's `forward`."""
    builder, layout, output_layout = (
        OnnxBuilder(),
        _input_layout(program, takes),
        _output_layout(program, gives),
    )
    scans = Scans(program, builder, None if layout is ir.Layout.BATCH else _frames(builder, program, layout))
    steps = scans.during(program.output.name, program.collect.steps)
    end = StepBuilder(
        program, builder, {program.collect.name: _collected(builder, program, steps, output_layout)}
    )
    end.compute(program.during(Phase.END))
    builder.op("Identity", end.values[program.result.name], name=OUTPUT)
    last = program.result if output_layout is ir.Layout.BATCH else program.output
    inputs = [port(INPUT, _laid_out(layout, program.steps, program.input.shape))]
    outputs = [port(OUTPUT, _laid_out(output_layout, program.steps, last.shape))]
    whole = helper.make_graph(builder.take_operators(), "sample", inputs, outputs, builder.constants)
    layouts = {"layout": layout, "output_layout": output_layout}
    return _model(whole, program, streaming=False, **layouts, **facts, spikes=scans.recorded)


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


def _frames(builder: OnnxBuilder, program: Program, layout: ir.Layout) -> str:
    """The input as [steps, batch, ...]."""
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
    return x


def _collected(builder: OnnxBuilder, program: Program, x: str, layout: ir.Layout) -> str:
    """From [steps, batch, ...] to the readout. Steps go where `layout` has them."""
    collect, shape = program.collect, program.output.shape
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


def _model(body: onnx.GraphProto, program: Program, **facts: object) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION, producer_name="snn-deploy")
    metadata = {
        "version": VERSION,
        "steps": program.steps,
        "latency": program.latency,
        "readout": program.collect.how,
        **facts,
    }
    helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    return model
