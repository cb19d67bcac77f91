"""What a circuit does with a batch, for the profiler: its synaptic operations, and the neurons it adds."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import AddedNeurons, Job, SynapticWork
from snn_exporters.lava.wiring import HOP
from snn_exporters.loihi.circuit import Circuit, Host, Population, Projection, Role, Signals, in_chip_steps
from snn_exporters.loihi.float_engine import FloatCircuit, FloatProjection, host_signals, tapped
from snn_exporters.loihi.lowering import to_circuit
from snn_exporters.loihi.network import LoihiNetwork


def circuit_work(job: Job) -> "CircuitWork":
    if isinstance(job.fixed, LoihiNetwork):
        return CircuitWork(job.fixed.graph, job.fixed.circuit, job.fixed)
    return CircuitWork(job.graph, to_circuit(job.graph), None)


class CircuitWork:
    """Counts a sample's own steps. The clock's spikes, and the idle steps between samples, are left out."""

    def __init__(self, graph: ir.Graph, circuit: Circuit, integers: LoihiNetwork | None) -> None:
        self._graph, self._circuit, self._integers = graph, circuit, integers
        self._form = FloatCircuit(graph, (integers and integers.exact) or circuit)
        self._steps = range(circuit.steps)
        self._connections = {
            part: FloatProjection(replace(part.with_weights((part.weights != 0).astype("f4")), exponent=0))
            for population in circuit.populations
            for part in population.projections
            if part.source is not Host.CLOCK
        }

    def __call__(self, batch: np.ndarray, spikes: ir.Spikes) -> Iterator[AddedNeurons | SynapticWork]:
        graph, own = self._graph, {node.name for node in self._graph.spiking}
        signals = self._form.signals(batch, in_chip_steps(graph, {n: spikes[n] for n in own & spikes.keys()}))
        sent = self._integers.encode(batch) if self._integers else batch
        signals |= host_signals(graph, sent != 0 if graph.input.signal is ir.Signal.ANALOG else abs(sent))
        with_state = {node.name for node in graph.nodes if isinstance(node, ir.Stateful)}
        for population in self._circuit.populations:
            synapses = list(self._synapses(population, signals))
            if population.role is Role.LOGIC:
                arriving, fired = sum(each.operations for each in synapses), signals[population.name].sum(2)
                yield AddedNeurons(population.path, "logic", population.size, arriving, fired)
            else:
                yield from synapses
            if population.role is Role.READOUT and population.node not in with_state:
                yield AddedNeurons(population.path, "readout", population.size, 0, 0)
            for part in population.projections:
                if part.relayed:
                    yield self._relays(population, part, signals[part.source])
        yield from self._repeaters(signals)

    def _synapses(self, population: Population, signals: Signals) -> Iterator[SynapticWork]:
        target = self._graph.output if population.role is Role.READOUT else population.node
        for part in filter(self._connections.__contains__, population.projections):
            sender = part.source
            source = self._graph.input.name if isinstance(sender, Host) else self._circuit[sender].node
            reached = self._connections[part](signals[part.source], self._steps).sum(2, dtype=np.int64)
            once_if_static = np.pad(reached, ((0, len(self._steps) - len(reached)), (0, 0)))
            yield SynapticWork(source, target, once_if_static)
        for weights in population.feedback:
            own_spikes = signals[population.name] * (weights != 0)
            yield SynapticWork(target, target, own_spikes.sum(2))

    def _relays(self, population: Population, part: Projection, source: np.ndarray) -> AddedNeurons:
        """Every spike reaches them. They pass on those that fall within their taps' steps."""
        always_open = replace(part, taps=tuple(replace(t, offset=0, steps=self._steps) for t in part.taps))
        arriving, passed = (
            tapped(each, source, self._steps).reshape(*source.shape[:2], -1).sum(2)
            for each in (always_open, part)
        )
        return AddedNeurons(population.path, "relay", prod(part.input_shape), arriving, passed)

    def _repeaters(self, signals: Signals) -> Iterator[AddedNeurons]:
        """The chains that make a delay longer than a synapse's."""
        hops = Counter[str]()
        for population in self._circuit.populations:
            for part in population.projections:
                longest = max(self._circuit.delay(population, part, tap) for tap in part.taps)
                hops[str(part.source)] = max(hops[str(part.source)], longest // HOP)
        for name, count in (+hops).items():
            source, repeated = self._circuit[name], signals[name].sum(2) * count
            yield AddedNeurons(source.path, "relay", source.size * count, repeated, repeated)
