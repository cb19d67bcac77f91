"""Convert between a circuit's arrays and the model's, for graphs in which a node runs `lag` steps late.

A circuit has [steps + latency, batch, elements]. The model has [T, batch, *shape].
"""

from collections.abc import Mapping

import numpy as np

from snn_deploy import ir


def in_model_steps(graph: ir.Graph, name: str, values: np.ndarray) -> np.ndarray:
    node = graph[name]
    return values[node.lag : node.lag + graph.steps].reshape(graph.steps, -1, *node.shape)


def in_chip_steps(graph: ir.Graph, spikes: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    def padded(lag: int, train: np.ndarray) -> np.ndarray:
        frames = train.reshape(*train.shape[:2], -1).astype(bool, copy=False)
        return np.pad(frames, ((lag, graph.latency - lag), (0, 0), (0, 0)))

    return {name: padded(graph[name].lag, train) for name, train in spikes.items()}


def trace_of(graph: ir.Graph, output: np.ndarray, scale: float, spikes: Mapping[str, np.ndarray]) -> ir.Trace:
    """A circuit's run in the model's terms. Its `output` is `scale` times the model's."""
    result = graph.read_out(in_model_steps(graph, graph.output, output).astype(np.float64)) / scale
    recorded = {
        name: in_model_steps(graph, name, values).astype(bool, copy=False) for name, values in spikes.items()
    }
    return ir.Trace(np.ascontiguousarray(result, np.float32), recorded)
