"""An export of ours as the layers that it was made from, provided that its nodes still are those layers."""

from dataclasses import replace
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.doubts import warn
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.engine.verify import Mismatch, find_mismatch
from snn_deploy.errors import DeployError
from snn_deploy.frontends.nir_reader import source, version1
from snn_deploy.frontends.nir_reader.literal import Literal, Place
from snn_deploy.frontends.nir_reader.metadata import KEY
from snn_deploy.frontends.nir_reader.netlist import Netlist

MAX_VALUES = 2**30  # of one node over all steps of one sample
_MISFITS = (KeyError, ValueError, IndexError, RuntimeError, TypeError, AttributeError)


def restored(net: Netlist, literal: Literal) -> ir.Graph:
    graph = literal.graph
    if net.metadata is None or not literal.origins:
        return graph
    if net.metadata.version == 1:
        return _from_version_1(net, literal)
    if layers := _sealed_layers(net, literal):
        return layers
    if any(node["type"] in ("Threshold", "Delay", "Scale") for node in net.nodes.values()):
        warn(
            f"{net.path} has changed since it was exported, so it is read node by node: "
            "the gates and wiring that stand for a layer count as layers of their own."
        )
    return graph


def _sealed_layers(net: Netlist, literal: Literal) -> ir.Graph | None:
    try:
        stored, nodes = net.attachments[source.KEY], sorted(net.nodes.items())
        if stored["digest"] != source.digest(nodes, net.edges, net.attachments[KEY], stored):
            return None
        layers, output = source.unpacked(stored, net.nodes)
        given = literal.graph.input
        graph = replace(literal.graph, nodes=layers, output=output)
        graph = graph.with_input(signal=given.signal, static=given.static)
    except _MISFITS:
        return None
    notes = tuple(note for note in graph.notes if note not in literal.readings)
    return None if _mismatch(net, literal, graph) else replace(graph, notes=notes)


def _from_version_1(net: Netlist, literal: Literal) -> ir.Graph:
    if version1.is_plain(literal):
        return literal.graph
    try:
        graph = version1.restored(literal, _probe(net, literal.graph))
        mismatch = _mismatch(net, literal, graph)
    except _MISFITS as error:
        raise DeployError(f"{net.path} does not fit its own metadata; export it again") from error
    if mismatch:
        raise DeployError(f"{net.path} does not fit its own metadata ({mismatch}); export it again")
    return graph


def _mismatch(net: Netlist, literal: Literal, layers: ir.Graph) -> Mismatch | None:
    """Run both forms on one sample."""
    probe = _probe(net, literal.graph)
    places = {name: Place(name, origin.lag) for name, origin in literal.origins.items()}
    found = literal.trace(SequenceEngine(literal.graph), probe, layers, places)
    return find_mismatch(SequenceEngine(layers), probe, found)


def _probe(net: Netlist, graph: ir.Graph) -> np.ndarray:
    if (graph.steps + graph.latency) * max(prod(node.shape) for node in graph.nodes) > MAX_VALUES:
        raise DeployError(f"{net.path} has a node with over {MAX_VALUES:,} values a sample, the limit")
    probe = np.random.default_rng(0).random((1, *graph.sample_shape), np.float32)
    return probe.round() if graph.input.signal is ir.Signal.SPIKES else probe
