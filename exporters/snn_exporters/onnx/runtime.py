"""Runs an exported model in onnxruntime. The layouts, ports and latency come from the file's metadata."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper

from snn_deploy import ir
from snn_deploy.targets import DeployError
from snn_exporters.onnx.builder import BATCH, INPUT, OUTPUT
from snn_exporters.onnx.model import METADATA_KEY, VERSION


class OnnxRunner:
    """With `record`, it adds the spikes of each layer of neurons to the outputs of the loaded model."""

    def __init__(self, path: Path, graph: ir.Graph, record: bool) -> None:
        model = onnx.load_model_from_string(path.read_bytes())
        self._graph = graph
        self._metadata = json.loads({entry.key: entry.value for entry in model.metadata_props}[METADATA_KEY])
        if self._metadata["version"] != VERSION:
            raise DeployError(f"{path} has version {self._metadata['version']}; upgrade snn-deploy")
        recorded = self._metadata["spikes"] if record else {}
        scans = _scans_by_value(model)
        self._recorded = {
            name: _expose(
                model,
                scans.get(spikes["value"]),
                spikes["value"],
                graph[name].shape,
                graph.bounds[name].binary,
            )
            for name, spikes in recorded.items()
        }
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def trace(self, batch: np.ndarray) -> ir.Trace:
        output, *trains = self._stream(batch) if self._metadata["streaming"] else self._run_whole(batch)
        spikes = {
            name: train[self._metadata["spikes"][name]["lag"] :][: self._metadata["steps"]]
            for name, train in zip(self._recorded, trains, strict=True)
        }
        return ir.Trace(np.ascontiguousarray(output), spikes)

    def _by_step(self, batch: np.ndarray) -> np.ndarray:
        if self._graph.temporal:
            return batch.swapaxes(0, 1)
        return np.broadcast_to(batch, (self._metadata["steps"], *batch.shape))

    def _run_whole(self, batch: np.ndarray) -> list[np.ndarray]:
        match self._metadata["layout"]:
            case ir.Layout.BATCH:
                x = batch
            case ir.Layout.TIME_BATCH:
                x = self._by_step(batch)
            case ir.Layout.MERGED:
                x = np.concatenate(self._by_step(batch))
            case ir.Layout.BATCH_MERGED:
                x = np.concatenate(self._by_step(batch).swapaxes(0, 1))
            case ir.Layout.TIME_LAST:
                x = np.moveaxis(self._by_step(batch), 0, -1)
            case _:
                x = self._by_step(batch).swapaxes(0, 1)
        output, *trains = self._session.run(
            [OUTPUT, *self._recorded.values()], {INPUT: np.ascontiguousarray(x)}
        )
        if self._metadata["output_layout"] == ir.Layout.BATCH_MERGED:
            output = output.reshape(len(batch), -1, *output.shape[1:])
        if self._metadata["output_layout"] == ir.Layout.MERGED:
            output = output.reshape(-1, len(batch), *output.shape[1:])
        if self._metadata["output_layout"] in (ir.Layout.TIME_BATCH, ir.Layout.MERGED):
            output = output.swapaxes(0, 1)
        return [output, *trains]

    def _stream(self, batch: np.ndarray) -> list[np.ndarray]:
        ports, latency = self._metadata["state"], self._metadata["latency"]
        shapes = {given.name: given.shape[1:] for given in self._session.get_inputs()}
        state = {name: np.zeros((len(batch), *shapes[name]), np.float32) for name in ports}
        steps, history = self._by_step(batch), []
        wanted = [*ports.values(), OUTPUT, *self._recorded.values()]
        for call in range(len(steps) + latency):
            x = steps[call] if call < len(steps) else np.zeros_like(steps[0])
            results = self._session.run(wanted, {INPUT: np.ascontiguousarray(x), **state})
            state = dict(zip(ports, results, strict=False))
            history.append(results[len(ports) :])
        output, *trains = map(np.stack, zip(*history, strict=True))
        return [self._graph.read_out(output[latency:]), *trains]


def _scans_by_value(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    """For each value that the body of a Scan takes or computes, that Scan."""
    found: dict[str, onnx.NodeProto] = {}
    for scan in (node for node in model.graph.node if node.op_type == "Scan"):
        body = helper.get_node_attr_value(scan, "body")
        found |= {value: scan for node in body.node for value in (*node.output, *node.input)}
        found |= {given.name: scan for given in body.input}
    return found


def _expose(
    model: onnx.ModelProto, scan: onnx.NodeProto | None, value: str, shape: ir.Shape, binary: bool
) -> str:
    """Make a value of the step an output of the model."""
    kind = TensorProto.BOOL if binary else TensorProto.FLOAT
    step = model.graph if scan is None else helper.get_node_attr_value(scan, "body")
    name = f"{value}/recorded"
    step.node.append(helper.make_node("Cast", [value], [name], to=kind))
    # onnxruntime before 1.24 fails on an output of a Scan's body that has no shape.
    step.output.append(helper.make_tensor_value_info(name, kind, (BATCH, *shape)))
    if scan is not None:
        name += "/all"
        scan.output.append(name)
        model.graph.output.append(helper.make_tensor_value_info(name, kind, None))
    return name
