"""The two forms of ONNX model: a Scan over the lowered step, and that step alone."""

import json
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from snn_deploy import ir
from snn_exporters.onnx.builder import BATCH, INPUT, OUTPUT, OnnxBuilder, integers, port
from snn_exporters.onnx.step import StepBuilder, reads_valid

METADATA_KEY = "snn_deploy"
VERSION = 1
OPSET, IR_VERSION = 17, 8


def streaming_model(graph: ir.Graph, **facts: object) -> onnx.ModelProto:
    builder = OnnxBuilder()
    step = StepBuilder(graph, builder)
    step.feed(INPUT)
    step.compute(graph.nodes)
    builder.op("Identity", step.values[graph.output], name=OUTPUT)
    inputs, outputs = _state_ports(step)
    inputs.insert(0, port(INPUT, (BATCH, *graph.input.shape)))
    outputs.insert(0, port(OUTPUT, (BATCH, *graph[graph.output].shape)))
    body = helper.make_graph(builder.take_operators(), "step", inputs, outputs, builder.constants)
    state = {state.name: state.next_name for state in step.states}
    return _model(body, graph, step, streaming=True, state=state, **facts)


def sequence_model(graph: ir.Graph, **facts: object) -> onnx.ModelProto:
    builder, layout = OnnxBuilder(), _input_layout(graph)
    step, shape = StepBuilder(graph, builder), graph[graph.output].shape
    once = graph.static if layout is ir.Layout.BATCH and not reads_valid(graph) else frozenset()
    if once:
        sequences = _computed_once(builder, graph)
    else:
        sequences = {graph.input.name: _input_sequence(builder, graph, layout)}
    batch_size = builder.op("Shape", next(iter(sequences.values())), start=1, end=2)
    before = builder.take_operators()
    body = _scan_body(builder, graph, step, list(sequences), once)
    zeros = [
        builder.op("ConstantOfShape", builder.op("Concat", batch_size, integers(*state.shape), axis=0))
        for state in step.states
    ]
    given, results = [*zeros, *sequences.values()], [builder.fresh("Scan") for _ in body.output]
    builder.add(helper.make_node("Scan", given, results, "time", body=body, num_scan_inputs=len(sequences)))
    y = _read_out(builder, graph, results[-1])
    if graph.head:
        y, shape = _through_head(builder, graph.head, y), graph.output_shape
    builder.op("Identity", y, name=OUTPUT)
    inputs = [port(INPUT, _laid_out(layout, graph.steps, graph.input.shape))]
    outputs = [port(OUTPUT, _laid_out(_output_layout(graph), graph.steps, shape))]
    operators = [*before, *builder.take_operators()]
    whole = helper.make_graph(operators, "sample", inputs, outputs, builder.constants)
    return _model(
        whole, graph, step, streaming=False, layout=layout, output_layout=_output_layout(graph), **facts
    )


def _scan_body(
    builder: OnnxBuilder, graph: ir.Graph, step: StepBuilder, scanned: list[str], once: frozenset[str]
) -> onnx.GraphProto:
    """One step. It takes the states and the `scanned` nodes, and leaves out those that run `once`."""
    now = {name: builder.fresh("now") for name in scanned}
    step.values.update(now)
    if graph.input.name in now:
        step.feed(now[graph.input.name])
    step.compute(node for node in graph.nodes if node.name not in once)
    inputs, outputs = _state_ports(step)
    inputs += [port(value, (BATCH, *graph[name].shape)) for name, value in now.items()]
    y = builder.op("Identity", step.values[graph.output])
    outputs.append(port(y, (BATCH, *graph[graph.output].shape)))
    return helper.make_graph(builder.take_operators(), "step", inputs, outputs)


def _input_layout(graph: ir.Graph) -> ir.Layout:
    """A model that takes one step a call gets all its steps at once, sample axis first."""
    if graph.layout in (ir.Layout.STEP, ir.Layout.BATCH):
        return ir.Layout.BATCH_TIME if graph.temporal else ir.Layout.BATCH
    return graph.layout


def _output_layout(graph: ir.Graph) -> ir.Layout:
    if graph.head or graph.readout is not ir.Readout.STEPS:
        return ir.Layout.BATCH
    timeless = graph.output_layout in (ir.Layout.STEP, ir.Layout.BATCH)
    return ir.Layout.TIME_BATCH if timeless else graph.output_layout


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


def _computed_once(builder: OnnxBuilder, graph: ir.Graph) -> dict[str, str]:
    """The static nodes that the step reads, as inputs of the Scan.

    OpenVINO refuses a body that reads them from outside, and runs them wrongly as its state.
    """
    static = StepBuilder(graph, builder)
    static.feed(INPUT)
    static.compute(node for node in graph.nodes if node.name in graph.static)
    read = [name for node in graph.nodes if node.name not in graph.static for name in node.inputs]
    return {
        name: _at_every_step(builder, graph, static.values[name], graph[name].shape)
        for name in dict.fromkeys([*read, graph.output])
        if name in graph.static
    }


def _at_every_step(builder: OnnxBuilder, graph: ir.Graph, x: str, shape: ir.Shape) -> str:
    return builder.op("Expand", x, integers(graph.steps + graph.latency, 1, *shape))


def _input_sequence(builder: OnnxBuilder, graph: ir.Graph, layout: ir.Layout) -> str:
    """The input as [steps + latency, batch, ...]."""
    rank, x = len(graph.input.shape), INPUT
    match layout:
        case ir.Layout.BATCH:
            return _at_every_step(builder, graph, x, graph.input.shape)
        case ir.Layout.BATCH_TIME:
            x = _swapped(builder, x, rank)
        case ir.Layout.BATCH_MERGED:
            x = _swapped(builder, builder.reshape(x, -1, graph.steps, *graph.input.shape), rank)
        case ir.Layout.TIME_LAST:
            x = builder.op("Transpose", x, perm=[rank + 1, *range(rank + 1)])
        case ir.Layout.MERGED:
            x = builder.reshape(x, graph.steps, -1, *graph.input.shape)
    if not graph.latency:
        return x
    pads = np.zeros((2, rank + 2), np.int64)  # before and after each axis
    pads[1, 0] = graph.latency
    return builder.op("Pad", x, pads.ravel())


def _read_out(builder: OnnxBuilder, graph: ir.Graph, x: str) -> str:
    """From the Scan's [steps + latency, batch, ...] to the model's output, or to its head's input."""
    shape = graph[graph.output].shape
    x = builder.op("Slice", x, integers(graph.latency), integers(graph.latency + graph.steps), integers(0))
    layout = _output_layout(graph)
    if graph.head:  # it takes the sample axis first
        layout = ir.Layout.TIME_LAST if graph.output_layout is ir.Layout.TIME_LAST else ir.Layout.BATCH_TIME
    match graph.readout, layout:
        case ir.Readout.MEAN, _:
            return builder.op("ReduceMean", x, axes=[0], keepdims=0)
        case ir.Readout.SUM, _:
            return builder.op("ReduceSum", x, integers(0), keepdims=0)
        case ir.Readout.LAST, _:
            return builder.op("Gather", x, integers(graph.steps - 1).squeeze(), axis=0)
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


def _through_head(builder: OnnxBuilder, head: ir.Graph, readout: str) -> str:
    step = StepBuilder(head, builder)
    step.feed(readout)
    step.compute(head.nodes)
    return step.values[head.output]


def _state_ports(step: StepBuilder) -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
    return (
        [port(state.name, (BATCH, *state.shape)) for state in step.states],
        [port(state.next_name, (BATCH, *state.shape)) for state in step.states],
    )


def _model(body: onnx.GraphProto, graph: ir.Graph, step: StepBuilder, **facts: object) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION, producer_name="snn-deploy")
    metadata = {
        "version": VERSION,
        "steps": graph.steps,
        "latency": graph.latency,
        "readout": graph.readout,
        **facts,
        "spikes": {node.name: {"value": step.values[node.name], "lag": node.lag} for node in graph.spiking},
    }
    helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    return model
