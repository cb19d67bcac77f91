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
from snn_deploy.errors import DeployError
from snn_deploy.integers.network import Spikes

PROBE_VALUES = 2**24  # neuron updates: enough to count flipped spikes, and few enough to repeat
LEAST_PROBES = 8


@dataclass(frozen=True, eq=False)
class Probe:
    """Samples, with the float graph's `spikes` on them and the steps [T, B, *shape] of its `output`."""

    samples: np.ndarray
    spikes: Spikes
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


def calibrate(graph: ir.Graph, samples: np.ndarray, potentials: Collection[str] = ()) -> tuple[Peaks, Probe]:
    """Peaks are over all the samples, and the probe is spread through them.

    `potentials` names the neurons whose potentials are wanted, among those that subtract or do not reset.
    """
    updates = graph.steps * sum(prod(node.shape) for node in (*graph.spiking, graph[graph.output]))
    count = min(max(PROBE_VALUES // updates, LEAST_PROBES), len(samples))
    probed = np.isin(np.arange(len(samples)), np.linspace(0, len(samples) - 1, count).round())
    meter = _Meter(graph, potentials)
    with torch.no_grad():
        outputs = [meter.run(chunk, record=True) for chunk in chunks(graph, samples[probed])]
        for chunk in chunks(graph, samples[~probed]):
            meter.run(chunk, record=False)
    spikes = {name: np.concatenate(parts, axis=1) for name, parts in meter.spikes.items()}
    return meter.peaks(), Probe(samples[probed], spikes, np.concatenate(outputs, axis=1))


class _Meter:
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
        _note(self._output, graph.output, _largest(steps))
        return steps.numpy()

    def peaks(self) -> Peaks:
        tables = []
        for table in (self._currents, self._potentials, self._output):
            for name, values in table.items():
                if not values.isfinite().all():
                    path = self._graph[name].path
                    raise DeployError(f"layer {path} gets NaN or infinite input from the calibration data")
            tables.append({name: values.flatten().double().numpy() for name, values in table.items()})
        return Peaks(tables[0], tables[1], tables[2][self._graph.output])

    def _measure(self, node: ir.Dynamics, x: Tensor, spikes: Tensor) -> None:
        parameters, x = self._engine.parameters[node.name], x.float()
        if node.synapse_decay is not None:
            x = _leaked(self._engine.every_step(x).clone(), parameters["synapse_decay"])
        _note(self._currents, node.name, _largest(x) * parameters["gain"].abs())
        if node.name in self._wanted:
            assert isinstance(node, ir.Neuron)
            x = self._engine.every_step(x) * parameters["gain"]
            if node.reset is not ir.Reset.NONE:
                decay = parameters["decay"] if node.reset is ir.Reset.SUBTRACT else 1
                x[1:] -= spikes[:-1].float() * (parameters["reset_value"] * decay)
            _note(self._potentials, node.name, _largest(_leaked(x, parameters["decay"])))


def _leaked(x: Tensor, decay: Tensor) -> Tensor:
    for step in range(1, len(x)):
        x[step].addcmul_(x[step - 1], decay)
    return x


def _largest(x: Tensor) -> Tensor:
    """The largest magnitude of each element. Torch is ten times slower at this on channels-last memory."""
    values = (x[:1] if x.stride(0) == 0 else x).numpy()
    return torch.from_numpy(np.maximum(values.max((0, 1)), -values.min((0, 1)))).float()


def _note(table: dict[str, Tensor], name: str, values: Tensor) -> None:
    table[name] = torch.maximum(table.get(name, values), values)
