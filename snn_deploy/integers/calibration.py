"""One float pass over the calibration data: how large values get, and a few samples to measure errors on."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.batching import default_batch_size
from snn_deploy.engine.kernels.engine import KernelEngine
from snn_deploy.messages.errors import DeployError

REFERENCE_UPDATES = 2**24  # of neurons: enough to count flipped spikes, and few enough to repeat
LEAST_REFERENCE_SAMPLES = 8


@dataclass(frozen=True, eq=False)
class ReferenceRun:
    """Samples, with the float graph's `spikes` on them and the steps [T, B, *shape] of its `output`."""

    samples: np.ndarray
    spikes: ir.Spikes
    output: np.ndarray


@dataclass(frozen=True, eq=False)
class Peaks:
    """The largest magnitude of each element, flat. `currents` and `potentials` are by node."""

    currents: dict[str, np.ndarray]
    potentials: dict[str, np.ndarray]
    output: np.ndarray


def chunks(graph: ir.Graph, samples: np.ndarray) -> Iterator[np.ndarray]:
    size = default_batch_size(graph)
    return (samples[first : first + size] for first in range(0, len(samples), size))


def calibrate(
    graph: ir.Graph,
    samples: np.ndarray,
    potentials: Collection[str] = (),
    fewest: int = LEAST_REFERENCE_SAMPLES,
) -> tuple[Peaks, ReferenceRun]:
    """Peaks are over all the samples, and the reference run is of the `fewest` or more, spread through them.

    `potentials` names the neurons whose potentials are wanted, among those that subtract or do not reset.
    """
    updates = graph.steps * sum(prod(node.shape) for node in (*graph.spiking, graph[graph.output]))
    count = min(max(REFERENCE_UPDATES // updates, fewest), len(samples))
    kept = np.isin(np.arange(len(samples)), np.linspace(0, len(samples) - 1, count).round())
    recorder = _PeakRecorder(graph, potentials)
    with torch.no_grad():
        outputs = [recorder.run(chunk, record=True) for chunk in chunks(graph, samples[kept])]
        for chunk in chunks(graph, samples[~kept]):
            recorder.run(chunk, record=False)
    spikes = {name: np.concatenate(parts, axis=1) for name, parts in recorder.spikes.items()}
    return recorder.peaks(), ReferenceRun(samples[kept], spikes, np.concatenate(outputs, axis=1))


class _PeakRecorder:
    def __init__(self, graph: ir.Graph, potentials: Collection[str]) -> None:
        self._graph, self._engine, self._wanted = graph, KernelEngine(graph), potentials
        self._currents: dict[str, Tensor] = {}
        self._potentials: dict[str, Tensor] = {}
        self._output: dict[str, Tensor] = {}
        self.spikes: dict[str, list[np.ndarray]] = {node.name: [] for node in graph.spiking}

    def run(self, batch: np.ndarray, record: bool) -> np.ndarray:
        graph = self._graph

        def observe(node: ir.Node, inputs: Sequence[Tensor], output: Tensor) -> None:
            if isinstance(node, ir.Dynamics):
                self._measure(node, inputs[0], output)
            if record and node.name in self.spikes:
                own = output[node.lag : node.lag + graph.steps]
                own = own.bool() if graph.bounds[node.name].binary else own
                self.spikes[node.name].append(own.contiguous().numpy())

        steps = self._engine.run(torch.tensor(batch), observe=observe)
        keep_largest(self._output, graph.output, _largest(steps))
        return steps.numpy()

    def peaks(self) -> Peaks:
        currents, potentials = self._flat(self._currents), self._flat(self._potentials)
        return Peaks(currents, potentials, self._flat(self._output)[self._graph.output])

    def _flat(self, table: dict[str, Tensor]) -> dict[str, np.ndarray]:
        for name, values in table.items():
            require_finite(self._graph[name], float(values.max()))
        return {name: values.flatten().double().numpy() for name, values in table.items()}

    def _measure(self, node: ir.Dynamics, x: Tensor, spikes: Tensor) -> None:
        parameters, x = self._engine.parameters[node.name], x.float()
        if node.synapse_decay is not None:
            x = _leaked(self._engine.every_step(x).clone(), parameters["synapse_decay"])
        keep_largest(self._currents, node.name, _largest(x) * parameters["gain"].abs())
        if node.name in self._wanted:
            assert isinstance(node, ir.Neuron)
            x = self._engine.every_step(x) * parameters["gain"]
            if node.reset is not ir.Reset.NONE:
                decay = parameters["decay"] if node.reset is ir.Reset.SUBTRACT else 1
                x[1:] -= spikes[:-1].float() * (parameters["reset_value"] * decay)
            keep_largest(self._potentials, node.name, _largest(_leaked(x, parameters["decay"])))


def _leaked(x: Tensor, decay: Tensor) -> Tensor:
    """x[t] += decay x[t - 1], in place."""
    for step in range(1, len(x)):
        x[step].addcmul_(x[step - 1], decay)
    return x


def _largest(x: Tensor) -> Tensor:
    """The largest magnitude of each element. Torch is ten times slower at this on channels-last memory."""
    values = (x[:1] if x.stride(0) == 0 else x).numpy()
    return torch.from_numpy(np.maximum(values.max((0, 1)), -values.min((0, 1)))).float()


def keep_largest(table: dict[str, Tensor], name: str, values: Tensor) -> None:
    table[name] = torch.maximum(table.get(name, values), values)


def require_finite(node: ir.Node, peak: float) -> None:
    if not np.isfinite(peak):
        raise DeployError(f"layer {node.path} gets NaN or infinite input from the calibration data")
