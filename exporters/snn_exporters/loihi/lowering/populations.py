"""Find the populations of a graph, and the input of each."""

from dataclasses import replace
from functools import cached_property
from itertools import groupby
from math import prod

import numpy as np
from scipy.sparse import csr_array

from snn_deploy import ir
from snn_deploy.targets import Blocker, LogicNeuron, Rewritten, SpikesOnly
from snn_exporters.loihi.circuit import ZERO, Host, Kernel, Population, Role, flat
from snn_exporters.loihi.lowering import cells, neurons
from snn_exporters.synapses import sums
from snn_exporters.synapses.layers import as_map
from snn_exporters.synapses.maps import ELSEWHERE, Inexpressible
from snn_exporters.synapses.sums import SpikeSum, WeightedTrain

# A population takes cores of its own, and NetX holds one chain of them, so thresholds are stacked.
SPIKES_ONLY = SpikesOnly(most_neurons=255, whole_numbers=True, stacked=True)
NEEDS_MICROCODE = (
    "is a neuron outside the LIF family, for which Loihi 2 would need microcode. "
    "Use --backend lava in float to simulate it, or --target c or onnx."
)


class PopulationFinder:
    """Walks the graph once. Its `populations` have no projections yet; `terms` holds the inputs of each.

    With `generate`, what stock processes cannot hold becomes a population with a cell.
    A layer that cannot be expressed is added to `blockers`, and counts as zero from there on.
    """

    def __init__(self, graph: ir.Graph, generate: bool) -> None:
        rewritten = _rewritten(graph if graph.input.levels else graph.with_input(levels=(0, 1)), generate)
        self.graph, self._refused = rewritten.graph, rewritten.refused
        self._generate, self._recorded = generate, {node.name for node in graph.spiking}
        self.steps = graph.steps + graph.latency
        self.populations: list[Population] = []
        self.terms: dict[str, list[tuple[WeightedTrain, ...]]] = {}
        self.blockers: list[Blocker] = []
        self.input_levels = self.graph.input.levels if rewritten.levels.relies_on_input else None
        self._sums: dict[str, SpikeSum] = {}
        self._in_progress: set[str] = set()
        self._names = ir.Names(node.name for node in self.graph.nodes)
        last = cells.last_layer(graph)
        self._last, self.output = self.graph[last.name], last.name
        for node in self.graph.nodes:
            try:
                self._visit(node)
            except Inexpressible as reason:
                self.blockers.append(Blocker(node.path, str(reason)))

    def _visit(self, node: ir.Node) -> None:
        if isinstance(node, ir.Cell) and self._generate:
            self._add_cell(node)
        elif self._has_population(node):
            assert isinstance(node, ir.Dynamics)
            blank = self._blank(node, node.name, node.shape)
            self._add(*neurons.as_population(node, blank, self._sum(node.inputs[0]), self.steps))
        elif node is self._last:
            value = self._sum(node.name)
            newest = self.populations[-1] if self.populations else None
            if newest and newest.node == node.name and sums.is_source(value, newest.name):
                self.output = newest.name  # logic neurons give the output as it is
            else:
                self.output = self._names.fresh("readout")
                self._add(self._blank(node, self.output, node.shape), value)
        else:
            self._sum(node.name)

    def _has_population(self, node: ir.Node) -> bool:
        is_readout = isinstance(node, ir.Integrator) and node is self._last and not self._is_fed_back(node)
        return is_readout or _is_the_models_neuron(node)

    def _sum(self, name: str) -> SpikeSum:
        """Computed on demand, since a delay in a loop reads a later node."""
        if name not in self._sums:
            node = self.graph[name]
            try:
                self._sums[name] = self._computed(node)
            except Inexpressible as reason:
                self.blockers.append(Blocker(node.path, str(reason)))
                self._sums[name] = sums.zero(node.shape)
        return self._sums[name]

    def _computed(self, node: ir.Node) -> SpikeSum:
        if isinstance(node, ir.Input):
            return sums.spikes_of(Host.INPUT, node.shape, range(self.graph.steps))
        if isinstance(node, ir.Valid):
            valid = np.arange(self.steps) < self.graph.steps
            return SpikeSum((), np.multiply.outer(valid, np.ones(node.shape, np.float32)))
        if isinstance(node, ir.Cell) and not self._generate:
            raise Inexpressible(NEEDS_MICROCODE)
        if _is_the_models_neuron(node) or isinstance(node, ir.Cell):
            return sums.spikes_of(node.name, node.shape, range(node.lag, self.steps))
        if node.name in self._in_progress:
            raise Inexpressible(f"is in a loop with no neuron, and only spikes travel in Lava. {ELSEWHERE}")
        self._in_progress.add(node.name)
        if isinstance(node, ir.AvgPool) and (crop := self._crop(node)):
            return sums.through(node, [crop], self.steps)
        given = [*map(self._sum, node.inputs)]
        if node.name in self._refused:
            raise Inexpressible(f"{self._refused[node.name]} {ELSEWHERE}")
        match node:
            case ir.MatMul():
                products = prod(node.shape) * self.graph[node.inputs[0]].shape[-1]
                raise Inexpressible(
                    "multiplies two activations as matrices; a synapse's weight is fixed, so each of the "
                    f"{products:,} products would need neurons of its own. {ELSEWHERE}"
                )
            case LogicNeuron():  # a whole number is above 2.5 where it is above 2, which integers can hold
                excess = replace(given[0], constant=given[0].constant - np.floor(node.threshold))
                return self._fire(self.graph[node.part_of], node.name, excess)
            case ir.Integrator():
                return neurons.unrolled(node, given[0], self.steps)
        return sums.through(node, given, self.steps)

    def _fire(self, layer: ir.Node, name: str, value: SpikeSum) -> SpikeSum:
        """Add logic neurons that fire where `value` is above zero, and give their spikes."""
        if any(term.source is Host.INPUT for term in value.terms):
            self.input_levels = self.graph.input.levels
        self._add(replace(self._blank(layer, name, value.shape), role=Role.LOGIC, threshold=ZERO), value)
        return sums.spikes_of(name, value.shape, range(self.steps))

    def _crop(self, pool: ir.AvgPool) -> SpikeSum | None:
        """Neurons that repeat only the spikes that the pool reads, if it drops some before a padded conv.

        Folded into one kernel with the pool, the convolution's padding would read the dropped ones.
        """
        source = self.graph[pool.inputs[0]]
        kept = (np.array(pool.shape[1:]) - 1) * pool.stride + pool.kernel
        dropped = source.shape[1:] - kept
        padded = any(isinstance(n, ir.Conv) and np.any(n.padding) for n in self.graph.readers[pool.name])
        needed = isinstance(source, ir.Neuron) and padded and dropped.any() and not np.any(pool.padding)
        if not needed or self._is_fed_back(pool):
            return None
        shape = (source.shape[0], *kept.tolist())
        weight = np.zeros((shape[0], 1, *as_map((1, *dropped + 1))[1:]), np.float32)
        weight[:, :, 0, 0] = 1
        corner = Kernel(
            weight=weight,
            input_shape=as_map(source.shape),
            output_shape=as_map(shape),
            groups=shape[0],
        )
        terms = tuple(sums.weighted(self._sum(source.name).terms, corner))
        name = self._names.fresh(f"{pool.name}.logic")
        return self._fire(pool, name, SpikeSum(terms, sums.zero(shape).constant))

    def _blank(self, node: ir.Node, name: str, shape: ir.Shape) -> Population:
        """A readout without memory."""
        return Population(
            name=name,
            node=node.name,
            path=node.path,
            shape=as_map(shape),
            role=Role.READOUT,
            projections=(),
            bias=ZERO,
            decay=ZERO,
            synapse_decay=ZERO,
            threshold=np.full(1, np.inf),
        )

    def _is_fed_back(self, node: ir.Node) -> bool:
        return any(len(stage) > 1 and node in stage for stage in self.graph.stages)

    @cached_property
    def _bounds_for_any_input(self) -> dict[str, ir.Bounds]:
        return self.graph.with_input(levels=None).bounds

    def _add_cell(self, node: ir.Cell) -> None:
        given = [self._sum(name) for name in node.inputs]
        bounds = self._bounds_for_any_input.get(node.name)
        population = replace(
            self._blank(node, node.name, node.shape),
            role=Role.NEURON if node.name in self._recorded else Role.FUNCTION,
            cell=cells.with_offsets(node, [value.constant for value in given]),
            graded=not (bounds and bounds.binary),
        )
        self.populations.append(population)
        self.terms[node.name] = [value.terms for value in given]

    def _add(self, population: Population, value: SpikeSum) -> None:
        """Lava's bias is constant and goes straight to v. Any other constant comes from the clock."""
        constant = value.constant.reshape(len(value.constant), -1).astype(float)
        bias = np.where(population.synapse_decay == 0, constant[len(constant) // 2], 0)
        rows, terms = constant - bias, list(value.terms)
        for _, run in groupby(range(len(rows)), key=lambda step: rows[step].tobytes()):
            steps = list(run)
            window = range(steps[0], steps[-1] + 1 if len(rows) > 1 else self.steps)
            if rows[steps[0]].any():
                terms.append(
                    WeightedTrain(Host.CLOCK, 0, window, csr_array(rows[steps[0], :, None].astype("f")))
                )
        self.populations.append(replace(population, bias=flat(population.bias + bias, bias.shape)))
        self.terms[population.name] = [tuple(terms)]


def _rewritten(graph: ir.Graph, generate: bool) -> Rewritten:
    """Thresholds stand for what they can, which keeps it in stock processes. They build no cell."""
    graph = cells.with_states_as_cells(graph) if generate else graph
    rewritten = SPIKES_ONLY.rewrite(graph, {node.name for node in graph.nodes if isinstance(node, ir.Cell)})
    return cells.with_functions_as_cells(rewritten) if generate else rewritten


def _is_the_models_neuron(node: ir.Node) -> bool:
    return isinstance(node, ir.Neuron) and not isinstance(node, LogicNeuron)
