"""A graph that does, step by step, just what the nodes and edges of a NIR file say."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isfinite, prod
from typing import NamedTuple

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.errors import Blocker, DeployError, Refusal
from snn_deploy.frontends.nir_reader import ordering
from snn_deploy.frontends.nir_reader.habits import Assumptions, assumptions
from snn_deploy.frontends.nir_reader.layers import Chain, Unreadable, convert
from snn_deploy.frontends.nir_reader.metadata import VALID, Metadata, Origin
from snn_deploy.frontends.nir_reader.netlist import Netlist
from snn_deploy.ir.graph import reachable


class Request(NamedTuple):
    """What the user says of a file and of the data."""

    steps: int | None = None
    temporal: bool | None = None
    dt: float | None = None
    reset: str | None = None
    sample_shape: ir.Shape | None = None


class Place(NamedTuple):
    """The node that gives a layer's step t at step t + `lag`."""

    node: str
    lag: int


@dataclass(frozen=True)
class Literal:
    """No node of `graph` has a lag but the last, so nothing is gated that the file does not gate."""

    graph: ir.Graph
    origins: dict[str, Origin]  # empty unless the file is an export of ours
    readings: tuple[str, ...]  # those notes that say how nodes were read

    def trace(
        self, engine: SequenceEngine, batch: np.ndarray, layers: ir.Graph, places: Mapping[str, Place]
    ) -> ir.Trace:
        """Run a batch, keeping what each neuron of `layers` that has a place gives in its own steps."""
        wanted = {places[layer.name].node: layer for layer in layers.spiking if layer.name in places}
        spikes = {}

        def keep(node: ir.Node, inputs: object, output: torch.Tensor) -> None:
            if layer := wanted.get(node.name):
                own = engine.every_step(output)[places[layer.name].lag :][: layers.steps]
                if prod(own.shape[2:]) == prod(layer.shape):  # the file may hold a layer flattened
                    own = own.reshape(*own.shape[:2], *layer.shape)
                spikes[layer.name] = (own.bool() if layers.bounds[layer.name].binary else own).numpy()

        with torch.no_grad():
            steps = engine.run(torch.tensor(batch), observe=keep if wanted else None)
        return ir.Trace(self.graph.read_out(steps).contiguous().numpy(), spikes)


def read_literal(net: Netlist, request: Request) -> Literal:
    facts, assumed = _settings(net, request)
    assembly = _Assembly(net, facts, assumed)
    nodes, output = assembly.nodes_and_output()
    graph = ir.Graph(
        nodes=nodes,
        output=output,
        steps=facts.steps,
        readout=facts.readout,
        layout=facts.layout or (ir.Layout.BATCH_TIME if facts.temporal else ir.Layout.BATCH),
        output_layout=facts.output_layout,
        notes=(*net.notes, *assembly.readings),
    )
    return Literal(graph, assembly.origins if facts.nodes else {}, tuple(assembly.readings))


def _settings(net: Netlist, request: Request) -> tuple[Metadata, Assumptions]:
    steps, temporal, dt, reset, sample_shape = request
    if dt is not None and not (isfinite(dt) and dt > 0):
        raise DeployError(f"--dt must be a number of seconds above zero, not {dt}")
    if (own := net.metadata) is None:
        if steps is None:
            raise DeployError(
                f"{net.path} does not say how many time steps to run; "
                "give --steps, or data with a time axis and --temporal"
            )
        assumed = assumptions(net, dt, reset)
        if sample_shape:
            _drop_batch_and_time(net, sample_shape[1:] if temporal else sample_shape)
        own = Metadata(dt=assumed.dt, steps=1, latency=0, readout=ir.Readout.STEPS)
    elif reset is None:
        assumed = Assumptions(own.dt)
    else:
        raise DeployError(
            f"{net.path} was written by snn-deploy, and holds its own resets; leave out --nir-reset"
        )
    if dt not in (None, own.dt):
        raise DeployError(f"{net.path} was written for steps of {own.dt:g} s; leave out --dt")
    if VALID in net.inputs and net.metadata and steps not in (None, own.steps):
        raise DeployError(f"{net.path} was written for {own.steps} time steps, not {steps}")
    changes = {"steps": own.steps if steps is None else steps}
    if temporal not in (None, own.temporal):
        changes |= {"temporal": temporal, "layout": None, "input_kind": None}  # type: ignore[dict-item]
    return own.model_copy(update=changes), assumed


def _drop_batch_and_time(net: Netlist, step: ir.Shape) -> None:
    """Some exporters give the input the whole shape of their example batch."""
    for name in net.inputs:
        declared = tuple(np.ravel(net.nodes[name].get("shape", ())).tolist())
        if step and declared[-len(step) :] == step and set(extra := declared[: -len(step)]) - {1}:
            net.notes.append(f"The input's first axes, {extra}, are taken for batch and time, and dropped.")
            net.nodes[name]["shape"] = np.array(step)


class _Assembly:
    """Each NIR node becomes a sum of its incoming edges, followed by a chain."""

    def __init__(self, net: Netlist, facts: Metadata, assumed: Assumptions) -> None:
        self._net, self._facts, self._assumed = net, facts, assumed
        self._names = ir.Names()
        known = {name: facts.nodes.get(name, Origin(path=name)) for name in net.nodes}
        # The model's own layers have the first pick of names.
        by_rank = sorted(known, key=lambda name: known[name].name is None)
        self._name_of = {name: self._names.fresh(known[name].name or name) for name in by_rank}
        self._origin_of = known
        self._nodes: ordering.Nodes = {}
        self._entries: dict[str, ir.Node] = {}
        self._exits: dict[str, ir.Node] = {}
        self.origins: dict[str, Origin] = {}
        self.readings: list[str] = []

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
            self.readings.append("Spikes take one step to go round each loop that has no Delay node.")
        if any(np.any(node.get("v_leak", 0)) for node in net.nodes.values()):
            self.readings.append("Each potential starts at its v_leak.")
        return reachable(ordering.in_order(self._nodes), output), output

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
        chain = Chain(entry, own_name, self._names, self._assumed)
        chain.reshape(arriving or declared)
        convert(chain, node)
        self._exits[name] = chain.last
        self._keep([entry, *chain.nodes], origin)

    def _source(self, name: str, shape: ir.Shape) -> ir.Node:
        facts, own_name, path = self._facts, self._name_of[name], self._origin_of[name].path
        if name == VALID and self._net.metadata:
            return ir.Valid(name=own_name, path=path, shape=shape)
        signal = facts.input_kind or (ir.Signal.SPIKES if facts.temporal else ir.Signal.ANALOG)
        shape = facts.input_shape or shape
        return ir.Input(name=own_name, path=path, shape=shape, signal=signal, static=not facts.temporal)

    def _keep(self, nodes: list[ir.Node], origin: Origin) -> None:
        self._nodes |= {node.name: node for node in nodes}
        self.origins |= {node.name: origin for node in nodes}

    def _finish(self, output: str) -> str:
        if output not in self._exits:
            raise DeployError(f"{self._net.path} has no path from its input to its output")
        last, facts = self._exits[output], self._facts
        if not facts.latency and facts.output_shape in (None, last.shape):
            return last.name
        shape, name = facts.output_shape or last.shape, self._name_of[output]
        final = ir.Reshape(name=name, path=last.path, shape=shape, inputs=(last.name,), lag=facts.latency)
        self._keep([final], Origin(path=last.path, lag=facts.latency))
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
