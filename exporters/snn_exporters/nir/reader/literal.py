"""A graph that does, step by step, just what the nodes and edges of a NIR file say."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.targets import Blocker, DeployError, Refusal, SequenceEngine
from snn_exporters.nir.reader import ordering
from snn_exporters.nir.reader.dialects import Assumptions, assumptions, check_time_step
from snn_exporters.nir.reader.layers import NodeExpansion, Unreadable, convert
from snn_exporters.nir.reader.metadata import VALID, ExportMetadata, NodeOrigin
from snn_exporters.nir.reader.netlist import Netlist


class ReadOptions(NamedTuple):
    """What the user says of a file and of the data."""

    steps: int | None = None
    temporal: bool | None = None
    dt: float | None = None
    reset: str | None = None
    sample_shape: ir.Shape | None = None


class LayerOutput(NamedTuple):
    """The node that gives a layer's step t at step t + `lag`."""

    node: str
    lag: int


@dataclass(frozen=True)
class LiteralGraph:
    """No node of `graph` has a lag but the last, so nothing is gated that the file does not gate."""

    graph: ir.Graph
    origins: dict[str, NodeOrigin]  # empty unless the file is an export of ours

    def trace(
        self, engine: SequenceEngine, batch: np.ndarray, layers: ir.Graph, outputs: Mapping[str, LayerOutput]
    ) -> ir.Trace:
        """Run a batch, and record the neurons of `layers` that `outputs` names, in the model's own steps."""
        wanted = {outputs[layer.name].node: layer for layer in layers.spiking if layer.name in outputs}
        spikes = {}

        def keep(node: ir.Node, inputs: object, output: torch.Tensor) -> None:
            if layer := wanted.get(node.name):
                own = engine.every_step(output)[outputs[layer.name].lag :][: layers.steps]
                if prod(own.shape[2:]) == prod(layer.shape):  # the file may hold a layer flattened
                    own = own.reshape(*own.shape[:2], *layer.shape)
                spikes[layer.name] = (own.bool() if layers.bounds[layer.name].binary else own).numpy()

        with torch.no_grad():
            steps = engine.run(torch.tensor(batch), observe=keep if wanted else None)
        return ir.Trace(self.graph.read_out(steps).contiguous().numpy(), spikes)


def read_literal(net: Netlist, options: ReadOptions) -> LiteralGraph:
    facts, assumed = _settings(net, options)
    reader = _GraphReader(net, facts, assumed)
    nodes, output = reader.nodes_and_output()
    graph = ir.Graph(
        nodes=nodes,
        output=output,
        steps=facts.steps,
        readout=facts.readout,
        layout=facts.layout or (ir.Layout.BATCH_TIME if facts.temporal else ir.Layout.BATCH),
        output_layout=facts.output_layout,
        notes=(*net.notes, *reader.notes),
    )
    return LiteralGraph(graph, reader.origins if facts.nodes else {})


def _settings(net: Netlist, options: ReadOptions) -> tuple[ExportMetadata, Assumptions]:
    """How to run the file: what it says itself, overridden by the user where that is possible."""
    check_time_step(options.dt)
    if net.metadata:
        _check_against_export(net, net.metadata, options)
        facts, assumed = net.metadata.model_copy(), Assumptions(net.metadata.dt)
    else:
        if options.steps is None:
            raise DeployError(
                f"{net.path} does not say how many time steps to run; "
                "give --steps, or data with a time axis and --temporal"
            )
        assumed = assumptions(net, options.dt, options.reset)
        if shape := options.sample_shape:
            _drop_batch_and_time(net, shape[1:] if options.temporal else shape)
        facts = ExportMetadata(dt=assumed.dt, steps=1, latency=0, readout=ir.Readout.STEPS)
    if options.steps is not None:
        facts.steps = options.steps
    if options.temporal not in (None, facts.temporal):
        facts.temporal, facts.layout, facts.input_kind = options.temporal, None, None
    return facts, assumed


def _check_against_export(net: Netlist, facts: ExportMetadata, options: ReadOptions) -> None:
    if options.reset is not None:
        raise DeployError(
            f"{net.path} was written by snn-deploy, and holds its own resets; leave out --nir-reset"
        )
    if options.dt not in (None, facts.dt):
        raise DeployError(f"{net.path} was written for steps of {facts.dt:g} s; leave out --dt")
    if VALID in net.inputs and options.steps not in (None, facts.steps):
        raise DeployError(f"{net.path} was written for {facts.steps} time steps, not {options.steps}")


def _drop_batch_and_time(net: Netlist, step: ir.Shape) -> None:
    """Some exporters give the input the whole shape of their example batch."""
    for name in net.inputs:
        declared = tuple(np.ravel(net.nodes[name].get("shape", ())).tolist())
        extra, last = declared[: -len(step)], declared[-len(step) :]  # (32, 10) and (2, 34, 34), say
        if step and last == step and any(size != 1 for size in extra):
            net.notes.append(f"The input's first axes, {extra}, are taken for batch and time, and dropped.")
            net.nodes[name]["shape"] = np.array(step)


class _GraphReader:
    """Each NIR node becomes a sum of its incoming edges, followed by the nodes that compute it."""

    def __init__(self, net: Netlist, facts: ExportMetadata, assumed: Assumptions) -> None:
        self._net, self._facts, self._assumed = net, facts, assumed
        self._names = ir.Names()
        known = {name: facts.nodes.get(name, NodeOrigin(path=name)) for name in net.nodes}
        # The model's own layers have the first pick of names.
        by_rank = sorted(known, key=lambda name: known[name].name is None)
        self._name_of = {name: self._names.fresh(known[name].name or name) for name in by_rank}
        self._origin_of = known
        self._nodes: ordering.Nodes = {}
        self._entries: dict[str, ir.Node] = {}  # by NIR node: the sum of what arrives
        self._exits: dict[str, ir.Node] = {}  # by NIR node: what it gives
        self.origins: dict[str, NodeOrigin] = {}
        self.notes: list[str] = []

    def nodes_and_output(self) -> tuple[tuple[ir.Node, ...], str]:
        net = self._net
        data = [name for name in net.inputs if not (name == VALID and net.metadata)]
        if len(data) != 1 or len(net.outputs) != 1:
            raise DeployError(
                f"{net.path} has {len(data)} inputs and {len(net.outputs)} outputs; it needs one of each"
            )
        self._convert_all()
        output = self._connect(self._finish(net.outputs[0]))
        if delays := ordering.delay_loops(self._nodes, self._names):
            self.origins |= {delay.name: self.origins[delay.inputs[0]] for delay in delays}
            self.notes.append("Spikes take one step to go round each loop that has no Delay node.")
        if any(np.any(node.get("v_leak", 0)) for node in net.nodes.values()):
            self.notes.append("Each potential starts at its v_leak.")
        return ir.reachable(ordering.in_order(self._nodes), output), output

    def _convert_all(self) -> None:
        """Breadth first from the inputs, so that the shape arriving at each node is known."""
        readers = defaultdict(list)
        for source, reader in self._net.edges:
            readers[source].append(reader)
        waiting: deque[tuple[str, ir.Shape | None]] = deque((name, None) for name in self._net.inputs)
        blockers, seen = [], set(self._net.inputs)
        while waiting:
            name, shape = waiting.popleft()
            try:
                with np.errstate(all="ignore"):
                    self._convert(name, shape)
            except Unreadable as reason:
                blockers.append(Blocker(name, str(reason)))
            except KeyError as error:
                blockers.append(Blocker(name, f"is damaged: it has no {error}."))
            except (ValueError, TypeError, AttributeError, ArithmeticError, IndexError):
                blockers.append(Blocker(name, "is damaged: one of its fields has the wrong type or size."))
            else:
                fresh = [reader for reader in dict.fromkeys(readers[name]) if reader not in seen]
                seen.update(fresh)
                waiting.extend((reader, self._exits[name].shape) for reader in fresh)
        if blockers:
            raise Refusal(f"be read from {self._net.path}", blockers)

    def _convert(self, name: str, arriving: ir.Shape | None) -> None:
        node, origin, own_name = self._net.nodes[name], self._origin_of[name], self._name_of[name]
        if arriving is None:
            declared = tuple(map(int, np.ravel(node["shape"]))) or (1,)
            entry = self._source(name, declared)
        else:
            entry = ir.Add(name=self._names.fresh(f"{own_name}.sum"), path=origin.path, shape=arriving)
            self._entries[name] = entry
        expansion = NodeExpansion(entry, own_name, self._names, self._assumed)
        expansion.reshape(arriving or declared)
        convert(expansion, node)
        self._exits[name] = expansion.last
        self._keep([entry, *expansion.nodes], origin)

    def _source(self, name: str, shape: ir.Shape) -> ir.Node:
        facts, own_name, path = self._facts, self._name_of[name], self._origin_of[name].path
        if name == VALID and self._net.metadata:
            return ir.Valid(name=own_name, path=path, shape=shape)
        signal = facts.input_kind or (ir.Signal.SPIKES if facts.temporal else ir.Signal.ANALOG)
        shape = facts.input_shape or shape
        return ir.Input(name=own_name, path=path, shape=shape, signal=signal, static=not facts.temporal)

    def _keep(self, nodes: list[ir.Node], origin: NodeOrigin) -> None:
        self._nodes |= {node.name: node for node in nodes}
        self.origins |= {node.name: origin for node in nodes}

    def _finish(self, output: str) -> str:
        """The name of the last node, which has the model's shape and the file's latency."""
        if output not in self._exits:
            raise DeployError(f"{self._net.path} has no path from its input to its output")
        last, facts = self._exits[output], self._facts
        if not facts.latency and facts.output_shape in (None, last.shape):
            return last.name
        shape, name = facts.output_shape or last.shape, self._name_of[output]
        final = ir.Reshape(name=name, path=last.path, shape=shape, inputs=(last.name,), lag=facts.latency)
        self._keep([final], NodeOrigin(path=last.path, lag=facts.latency))
        return name

    def _connect(self, output: str) -> str:
        """Give each sum its terms, then drop the sums of one term and those that repeat another."""
        terms = defaultdict(list)
        for source, reader in dict.fromkeys(self._net.edges):
            if reader in self._exits:
                terms[reader].append(self._arriving(source, reader))
        same_as: dict[str, str] = {}
        sums: dict[tuple[object, ...], str] = {}

        def resolved(name: str) -> str:
            while name in same_as:
                name = same_as[name]
            return name

        for reader, entry in self._entries.items():
            inputs = tuple(terms[reader])
            key = (self._origin_of[reader].lag, *inputs)
            first = resolved(inputs[0]) if len(inputs) == 1 else sums.setdefault(key, entry.name)
            self._nodes[entry.name] = replace(entry, inputs=inputs)
            if first != entry.name:
                same_as[entry.name] = first
        kept = (node for node in self._nodes.values() if node.name not in same_as)
        self._nodes = {node.name: replace(node, inputs=tuple(map(resolved, node.inputs))) for node in kept}
        return resolved(output)

    def _arriving(self, source: str, reader: str) -> str:
        """The node that gives what an edge carries, in the shape that its reader takes."""
        path = self._net.path
        if source not in self._exits or reader not in self._entries:
            raise DeployError(f"{path}: the edge from {source} to {reader} does not lead on from the input")
        given, wanted = self._exits[source], self._entries[reader].shape
        if given.shape == wanted:
            return given.name
        if prod(given.shape) != prod(wanted):
            raise DeployError(f"{path}: edges of shapes {wanted} and {given.shape} meet at {reader}")
        name = self._names.fresh(f"{given.name}.reshape")
        self._keep(
            [ir.Reshape(name=name, path=given.path, shape=wanted, inputs=(given.name,))],
            self.origins[given.name],
        )
        return name
