"""A prepared graph as stock NIR nodes.

NIR's neurons cannot wait for their lag, so every wire is kept at zero until then: the bias of a lagged
layer comes from the delayed `valid` input, and a window on spikes is an AND with it.
"""

from dataclasses import replace
from math import prod

import nir
import numpy as np

from snn_deploy import ir
from snn_deploy.errors import Blocker
from snn_deploy.frontends.nir_reader.metadata import INPUT, OUTPUT, Role
from snn_exporters.nir import weights
from snn_exporters.nir.circuit import Circuit, Inexpressible, Wire
from snn_exporters.nir.loops import drop_implied_delays
from snn_exporters.nir.neurons import translate_dynamics
from snn_exporters.nir.valid import ValidLine
from snn_exporters.nir.wiring import translate_gather

_WIDEST_DIAGONAL = 1024


class Translation:
    """`circuit` is whole only if there are no `blockers`."""

    def __init__(self, graph: ir.Graph, dt: float) -> None:
        self._graph = graph
        self.circuit = Circuit(graph.input, dt)
        self.blockers: list[Blocker] = []
        self._valid = ValidLine(self.circuit)
        self._wires: dict[str, Wire] = {}
        self._open_loops: list[ir.Delay] = []
        self._read_until = _read_until(graph)
        self._has_delays = any(isinstance(node, ir.Delay | ir.Window) for node in graph.nodes)
        for node in graph.nodes:
            self._attempt(node)
        self._close_loops()
        self.circuit.layer, last = graph[graph.output], self._wires[graph.output]
        if not self.blockers:
            self.circuit.place(OUTPUT, nir.Output(np.array(last.shape)), last)
            steps = [self._wires[delay.name].terms[0] for delay in self._open_loops if delay.steps == 1]
            drop_implied_delays(self.circuit, steps)

    def _attempt(self, node: ir.Node) -> None:
        self.circuit.layer = node
        try:
            self._wires[node.name] = self._translate(node)
        except Inexpressible as reason:
            self.blockers.append(Blocker(node.path, str(reason)))
            self._wires[node.name] = Wire((), node.shape)

    def _close_loops(self) -> None:
        for delay in self._open_loops:
            self.circuit.layer = self._graph[delay.inputs[0]]
            fed_back = self.circuit.reshaped(self._wires[delay.inputs[0]], delay.shape)
            if fed_back.shape != delay.shape:
                reason = "feeds back a map that NIR, which can only flatten, cannot shape. Use --target onnx."
                self.blockers.append(Blocker(delay.path, reason))
            for name in self._wires[delay.name].terms:
                self.circuit.connect(fed_back, name)

    def _translate(self, node: ir.Node) -> Wire:
        circuit = self.circuit
        match node:
            case ir.Input():
                return self._input(node)
            case ir.Valid():
                return self._valid.ones(node.shape, 0)
            case ir.Delay():
                return self._delay(node)
        wire, *_ = wires = [self._wires[name] for name in node.inputs]
        match node:
            case ir.Conv() | ir.Linear():
                return self._weighted(node, wire)
            case ir.Affine():
                return self._affine(node, wire)
            case ir.AvgPool():
                return self._average(node, wire)
            case ir.MaxPool():
                self._require_spikes(
                    node, "takes the maximum of values that are not single spikes", "Pool spikes"
                )
                return circuit.threshold(self._sum_pool(node, wire), 0.5, Role.MAX)
            case ir.Product():
                self._require_spikes(node, "multiplies signals that are not both spikes", "Add them instead")
                return circuit.threshold(circuit.sum(wires), 1.5, Role.AND)
            case ir.Add():
                return circuit.sum(wires)
            case ir.Reshape():
                return circuit.reshaped(wire, node.shape)
            case ir.Gather():
                return translate_gather(circuit, node, wires)
            case ir.Window():
                return self._window(node, wire)
            case ir.Dynamics():
                return translate_dynamics(circuit, self._valid, node, wire)
        raise Inexpressible("multiplies two signals as matrices; no NIR node does that. Use --target onnx.")

    def _require_spikes(self, node: ir.Node, fault: str, cure: str) -> None:
        if not all(self._graph.bounds[name].binary for name in node.inputs):
            raise Inexpressible(f"{fault}; no NIR node does that. {cure}, or use --target onnx.")

    def _input(self, node: ir.Input) -> Wire:
        """No NIR node adds an axis, so an input that the model first gives more axes comes with them."""
        shape, readers = node.shape, self._graph.readers[node.name]
        while len(readers) == 1 and isinstance(readers[0], ir.Reshape | ir.Affine):
            shape = max(shape, readers[0].shape, key=len)
            readers = self._graph.readers[readers[0].name]
        self.circuit.place(INPUT, nir.Input(np.array(shape)), None, main=True)
        return Wire((INPUT,), shape)

    def _delay(self, node: ir.Delay) -> Wire:
        [source] = node.inputs
        self.circuit.layer = replace(node, lag=self._graph[source].lag)
        if source in self._wires:
            return self.circuit.delay(self._wires[source], self._wires[source].shape, node.steps)
        self._open_loops.append(node)
        return self.circuit.delay(None, node.shape, node.steps)

    def _window(self, node: ir.Window, wire: Wire) -> Wire:
        if node.start >= node.stop:
            return self.circuit.scale(wire, 0)
        source = self._graph[node.inputs[0]]
        zero_until = (
            self._graph[source.inputs[0]].lag + source.steps if isinstance(source, ir.Delay) else source.lag
        )
        starts = [node.start] * (zero_until < node.start)
        starts += [node.stop - self._graph.steps] * (node.stop < self._read_until[node.name])
        if not starts:
            return wire
        fault = "looks ahead on values that are not spikes, and needs them cut off at both ends"
        self._require_spikes(node, fault, "Put the shift after a neuron")
        return self._valid.gate(wire, starts)

    def _weighted(self, node: ir.Conv | ir.Linear, wire: Wire) -> Wire:
        circuit, given = self.circuit, self._graph[node.inputs[0]].shape
        own_bias = node.bias if node.bias is not None and not node.lag else None
        across = (-1, *[1] * (len(node.shape) - 1)) if isinstance(node, ir.Conv) else (-1,)
        wire = circuit.reshaped(wire, given) if isinstance(node, ir.Conv) else wire
        if isinstance(node, ir.Conv) and wire.shape == given:
            weight = weights.ungrouped(node.weight, node.groups)
            wire = weights.conv(
                circuit, wire, weights.Kernel(weight, node.padding, node.stride, node.dilation), own_bias
            )
        else:
            one_row = isinstance(node, ir.Linear) and prod(given[:-1]) == 1
            weight = node.weight if one_row else weights.as_matrix(node, given)
            bias = None if own_bias is None else np.broadcast_to(own_bias.reshape(across), node.shape).ravel()
            wire = weights.matrix(circuit, wire, weight, bias)
        if node.lag and node.bias is not None and node.bias.any():
            return self._valid.plus(wire, node.bias.reshape(across), node.lag)
        return wire

    def _affine(self, node: ir.Affine, wire: Wire) -> Wire:
        if (node.scale != node.scale[:1]).any():
            raise Inexpressible(
                "scales each time step differently; NIR's weights never change. Use --target onnx."
            )
        if (node.scale == 1).all() and not node.offset.any():
            return wire
        if diagonal := self._as_diagonal(node, wire):
            return diagonal
        wire = wire if (node.scale == 1).all() else self.circuit.scale(wire, node.scale[0], main=True)
        for step, change in enumerate(np.diff(node.offset, axis=0, prepend=0)):
            wire = self._valid.plus(wire, change, node.lag + step) if change.any() else wire
        return wire

    def _as_diagonal(self, node: ir.Affine, wire: Wire) -> Wire | None:
        """Importers run a 1x1 convolution but no Scale, which matters if they can run all the rest."""
        if self._has_delays or node.per_step or len(wire.shape) > 3 or wire.shape[0] > _WIDEST_DIAGONAL:
            return None
        scale, offset = (
            self.circuit.spread(v[0], wire).reshape(wire.shape[0], -1) for v in (node.scale, node.offset)
        )
        if (scale != scale[:, :1]).any() or (offset != offset[:, :1]).any():
            return None
        weight, bias = np.diag(scale[:, 0]), offset[:, 0].copy()
        if len(wire.shape) == 1:
            return weights.matrix(self.circuit, wire, weight, bias, Role.SCALE)
        kernel = weights.Kernel.plain(weight.reshape(*weight.shape, *[1] * (len(wire.shape) - 1)))
        return weights.conv(self.circuit, wire, kernel, bias, Role.SCALE)

    def _average(self, node: ir.AvgPool, wire: Wire) -> Wire:
        if (
            self._is_stock(node, wire)
            and (node.divisor == prod(node.kernel)).all()
            and not np.any(node.padding)
        ):
            return self.circuit.add(nir.AvgPool2d(*_geometry(node)), wire, node.shape, main=True)
        sums = self._sum_pool(node, wire)
        return sums if (node.divisor == 1).all() else self.circuit.scale(sums, 1 / node.divisor)

    def _is_stock(self, node: ir.Pool, wire: Wire) -> bool:
        even = all(
            before == after <= size // 2
            for (before, after), size in zip(node.padding, node.kernel, strict=True)
        )
        return even and len(node.kernel) == 2 and wire.shape == self._graph[node.inputs[0]].shape

    def _sum_pool(self, node: ir.Pool, wire: Wire) -> Wire:
        circuit, given = self.circuit, self._graph[node.inputs[0]].shape
        if self._is_stock(node, wire):
            return circuit.add(
                nir.SumPool2d(*_geometry(node)), wire, node.shape, main=isinstance(node, ir.AvgPool)
            )
        ones, gaps = np.ones((given[0], 1, *node.kernel), np.float32), (1,) * len(node.kernel)
        if wire.shape == given:
            kernel = weights.Kernel(weights.ungrouped(ones, given[0]), node.padding, node.stride, gaps)
            return weights.conv(circuit, wire, kernel, role=Role.POOL)
        window = {key: getattr(node, key) for key in ("name", "path", "shape", "stride", "padding")}
        depthwise = ir.Conv(**window, weight=ones, dilation=gaps, groups=given[0])
        return weights.matrix(circuit, wire, weights.as_matrix(depthwise, given))


def _geometry(node: ir.Pool) -> tuple[np.ndarray, ...]:
    return np.array(node.kernel), np.array(node.stride), np.array(node.padding)[:, 0].copy()


def _read_until(graph: ir.Graph) -> dict[str, int]:
    """The step from which on no layer heeds what each node gives."""
    until: dict[str, int] = {}
    for node in reversed(graph.nodes):
        passing = (
            reader for reader in graph.readers[node.name] if not isinstance(reader, ir.Delay | ir.Window)
        )
        ends = [r.lag + graph.steps if isinstance(r, ir.Dynamics) else until[r.name] for r in passing]
        until[node.name] = max([node.lag + graph.steps, *ends])
    return until
