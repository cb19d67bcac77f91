"""Find the populations of a graph, and the flow into each."""

from dataclasses import replace
from itertools import groupby

import numpy as np
from scipy.sparse import csr_array

from snn_deploy import ir
from snn_deploy.errors import Blocker
from snn_exporters.loihi.form import Host, Kernel, Population, Role
from snn_exporters.synapses import flows, maps
from snn_exporters.synapses.flows import Flow, Term
from snn_exporters.synapses.maps import Inexpressible

ELSEWHERE = "Use --target onnx."
ZERO = np.zeros(1)


class Survey:
    """`populations` have no projections yet; `terms` holds what flows into each."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph = graph if graph.input.levels else graph.with_input(levels=(0, 1))
        self.steps = graph.steps + graph.latency
        self.populations: list[Population] = []
        self.terms: dict[str, tuple[Term, ...]] = {}
        self.blockers: list[Blocker] = []
        self.binary_input = False
        self._flows: dict[str, Flow] = {}
        self._open: set[str] = set()
        self._names = ir.Names(node.name for node in graph.nodes)
        self._last = graph[graph.output]
        while isinstance(self._last, ir.Reshape):
            self._last = graph[self._last.inputs[0]]
        self.output = self._last.name
        for node in graph.nodes:
            try:
                self._visit(node)
            except Inexpressible as reason:
                self.blockers.append(Blocker(node.path, str(reason)))

    def _visit(self, node: ir.Node) -> None:
        if isinstance(node, ir.Dynamics):
            self._add_dynamics(node, self._flow(node.inputs[0]))
        elif isinstance(node, ir.MaxPool | ir.Product):
            self._add_logic(node)
        elif isinstance(node, ir.MatMul):
            raise Inexpressible(f"multiplies two activations as matrices; no Lava process does. {ELSEWHERE}")
        elif node is self._last:
            self.output = self._names.fresh("readout")
            self._add(self._blank(node, Role.READOUT, np.inf, self.output), self._flow(node.name))
        else:
            self._flow(node.name)

    def _flow(self, name: str) -> Flow:
        """Computed on demand, since a delay in a loop reads a later node."""
        if name not in self._flows:
            node = self.graph[name]
            try:
                self._flows[name] = self._computed(node)
            except Inexpressible as reason:
                self.blockers.append(Blocker(node.path, str(reason)))
                self._flows[name] = flows.constant_flow(node.shape)
        return self._flows[name]

    def _computed(self, node: ir.Node) -> Flow:
        if isinstance(node, ir.Input):
            return flows.source_flow(Host.INPUT, node.shape, range(self.graph.steps))
        if isinstance(node, ir.Valid):
            valid = np.arange(self.steps) < self.graph.steps
            return Flow((), np.multiply.outer(valid, np.ones(node.shape, np.float32)))
        if isinstance(node, ir.Dynamics):
            return flows.source_flow(node.name, node.shape, range(node.lag, self.steps))
        if isinstance(node, ir.MaxPool | ir.Product | ir.MatMul):
            return flows.source_flow(node.name, node.shape, range(self.steps))
        if node.name in self._open:
            raise Inexpressible(f"is in a loop with no neuron, and only spikes travel in Lava. {ELSEWHERE}")
        self._open.add(node.name)
        if isinstance(node, ir.AvgPool) and (crop := self._crop(node)):
            return flows.through(node, [crop], self.steps)
        return flows.through(node, [self._flow(name) for name in node.inputs], self.steps)

    def _crop(self, pool: ir.AvgPool) -> Flow | None:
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
        name, shape = self._names.fresh(f"{pool.name}.crop"), (source.shape[0], *kept.tolist())
        weight = np.zeros((shape[0], 1, *flows.as_map((1, *dropped + 1))[1:]), np.float32)
        weight[:, :, 0, 0] = 1
        corner = Kernel(
            weight=weight,
            input_shape=flows.as_map(source.shape),
            output_shape=flows.as_map(shape),
            groups=shape[0],
        )
        population = replace(self._blank(pool, Role.LOGIC, 0, name), shape=corner.output_shape)
        self._add(population, Flow(tuple(flows.weighted(self._flow(source.name).terms, corner)), ZERO[None]))
        return flows.source_flow(name, shape, range(self.steps))

    def _blank(self, node: ir.Node, role: Role, threshold: float, name: str | None = None) -> Population:
        return Population(
            name=name or node.name,
            node=node.name,
            path=node.path,
            shape=flows.as_map(node.shape),
            role=role,
            projections=(),
            bias=ZERO,
            decay=ZERO,
            synapse_decay=ZERO,
            threshold=np.full(1, threshold, float),
        )

    def _add_logic(self, node: ir.MaxPool | ir.Product) -> None:
        if not all(self.graph.bounds[name].binary for name in node.inputs):
            if isinstance(node, ir.MaxPool):
                raise Inexpressible(
                    "takes the maximum of values that are not spikes; LIF neurons can do that for spikes "
                    "only. Pool right after a neuron, use average pooling, or use --target onnx."
                )
            raise Inexpressible(f"multiplies values that are not spikes; no Lava process does. {ELSEWHERE}")
        given = [self._flow(name) for name in node.inputs]
        if isinstance(node, ir.MaxPool):
            count: ir.Node = ir.AvgPool(**vars(node), divisor=np.ones(1, np.float32))
        else:
            count = ir.Add(**vars(node))
        flow = flows.through(count, given, self.steps)
        self.binary_input |= any(term.source is Host.INPUT for term in flow.terms)
        self._add(self._blank(node, Role.LOGIC, len(given) - 1), flow)

    def _add_dynamics(self, node: ir.Dynamics, flow: Flow) -> None:
        terms = tuple(flows.weighted(flows.within(flow.terms, node.lag, self.steps), _gain(node)))
        constant = (flow.constant * node.gain.astype(float)).reshape(len(flow.constant), -1)
        if node.lag:
            constant = constant * (np.arange(self.steps) >= node.lag)[:, None]
        population = replace(
            self._blank(node, Role.READOUT, np.inf),
            decay=_flat(node.decay, node.shape),
            synapse_decay=ZERO if node.synapse_decay is None else _flat(node.synapse_decay, node.shape),
        )
        if not isinstance(node, ir.Neuron):
            if node is not self._last or self._is_fed_back(node):
                raise Inexpressible(
                    "passes its potential on to other layers, and only spikes travel in Lava. Make it the "
                    "last layer, or use --target onnx."
                )
            return self._add(population, Flow(terms, constant))
        _check_reset(node)
        # Lava resets to zero, so potentials are counted from the reset value.
        rest = _flat(node.reset_value, node.shape) if node.reset is ir.Reset.TO_VALUE else ZERO
        if (kick := population.decay * rest).any():
            first = np.eye(self.steps + 1, 2, -node.lag)[:-1, :, None]
            constant = constant - kick * (first[:, 0] - population.synapse_decay * first[:, 1])
        threshold = _flat(node.threshold, node.shape) - rest
        changes = {"role": Role.NEURON, "bias": kick - rest, "threshold": threshold}
        return self._add(replace(population, inclusive=node.inclusive, **changes), Flow(terms, constant))

    def _is_fed_back(self, node: ir.Node) -> bool:
        return any(len(stage) > 1 and node in stage for stage in self.graph.stages)

    def _add(self, population: Population, flow: Flow) -> None:
        """Lava's bias is the same at each step and skips the synapse; the clock brings any other."""
        constant = flow.constant.reshape(len(flow.constant), -1).astype(float)
        bias = np.where(population.synapse_decay == 0, constant[len(constant) // 2], 0)
        rows, terms = constant - bias, list(flow.terms)
        for _, run in groupby(range(len(rows)), key=lambda step: rows[step].tobytes()):
            steps = list(run)
            window = range(steps[0], steps[-1] + 1 if len(rows) > 1 else self.steps)
            if rows[steps[0]].any():
                terms.append(Term(Host.CLOCK, 0, window, csr_array(rows[steps[0], :, None].astype("f"))))
        self.populations.append(replace(population, bias=_flat(population.bias + bias, bias.shape)))
        self.terms[population.name] = tuple(terms)


def _gain(node: ir.Dynamics) -> maps.Scale:
    return maps.scale(node.gain, node.shape)


def _flat(values: np.ndarray, shape: ir.Shape) -> np.ndarray:
    uniform = (values == values.flat[0]).all()
    return (values.flat[:1] if uniform else np.broadcast_to(values, shape).ravel()).astype(float)


def _check_reset(node: ir.Neuron) -> None:
    forgets = not node.decay.any() and node.reset is not ir.Reset.SUBTRACT_NEXT
    if node.reset is not ir.Reset.TO_VALUE and not forgets:
        does = "does not reset" if node.reset is ir.Reset.NONE else "resets by subtraction"
        also = "" if node.reset is ir.Reset.NONE else " pass --approximate,"
        raise Inexpressible(
            f"{does}; Lava's LIF resets to zero. Retrain with a hard reset,{also} or use --target onnx."
        )
