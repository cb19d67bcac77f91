"""Read an snn-deploy export as the layers that it was made from, if its nodes still compute those layers."""

from dataclasses import replace
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import DeployError, Mismatch, SequenceEngine, find_mismatch, warn
from snn_exporters.nir.reader import metadata, source, version1
from snn_exporters.nir.reader.literal import LayerOutput, LiteralGraph
from snn_exporters.nir.reader.netlist import Netlist

MAX_VALUES = 2**30  # of one node over all steps of one sample

# What decoding raises where the metadata does not describe the nodes.
_DECODING_ERRORS = (KeyError, ValueError, IndexError, RuntimeError, TypeError, AttributeError)


def restored(net: Netlist, literal: LiteralGraph) -> ir.Graph:
    """The source layers if the file has them, and otherwise its nodes as they stand."""
    if net.metadata is None or not literal.origins:
        return literal.graph
    if net.metadata.version == 1:
        return _from_version_1(net, literal)
    if graph := _stored_source(net, literal, net.metadata.steps):
        return graph
    warn(
        f"{net.path} has changed since it was exported, so it is read node by node. It may not count as its "
        "source did: every Threshold counts as a layer of neurons. A readout left to the host is not applied."
    )
    return literal.graph


def _stored_source(net: Netlist, literal: LiteralGraph, steps: int) -> ir.Graph | None:
    """None if the file was edited. It was written for `steps` steps, and the user may ask for others."""
    try:
        stored = net.attachments[source.KEY]
        if stored["digest"] != source.digest(net.nodes, net.edges, net.attachments[metadata.KEY], stored):
            return None
        graph = source.unpacked(stored, net.nodes, replace(literal.graph, steps=steps))
    except _DECODING_ERRORS:
        return None
    if graph.head and literal.graph.steps != steps:
        raise DeployError(f"{net.path} has a readout for {steps} time steps, not {literal.graph.steps}")
    given = literal.graph.input
    graph = replace(graph, steps=literal.graph.steps).with_input(signal=given.signal, static=given.static)
    if _mismatch(net, literal, graph.without_head()):
        return None
    return replace(graph, notes=tuple(net.notes))


def _from_version_1(net: Netlist, literal: LiteralGraph) -> ir.Graph:
    if version1.is_plain(literal):
        return literal.graph
    try:
        graph = version1.restored(literal, _random_sample(net, literal.graph))
        mismatch = _mismatch(net, literal, graph)
    except _DECODING_ERRORS as error:
        raise DeployError(f"{net.path} does not fit its own metadata; export it again") from error
    if mismatch:
        raise DeployError(f"{net.path} does not fit its own metadata ({mismatch}); export it again")
    return graph


def _mismatch(net: Netlist, literal: LiteralGraph, layers: ir.Graph) -> Mismatch | None:
    """Where the file's nodes and `layers` first differ on one sample."""
    sample = _random_sample(net, literal.graph)
    outputs = {name: LayerOutput(name, origin.lag) for name, origin in literal.origins.items()}
    found = literal.trace(SequenceEngine(literal.graph), sample, layers, outputs)
    return find_mismatch(SequenceEngine(layers), sample, found)


def _random_sample(net: Netlist, graph: ir.Graph) -> np.ndarray:
    if (graph.steps + graph.latency) * max(prod(node.shape) for node in graph.nodes) > MAX_VALUES:
        raise DeployError(f"{net.path} has a node with over {MAX_VALUES:,} values a sample, the limit")
    sample = np.random.default_rng(0).random((1, *graph.sample_shape), np.float32)
    return sample.round() if graph.input.signal is ir.Signal.SPIKES else sample
