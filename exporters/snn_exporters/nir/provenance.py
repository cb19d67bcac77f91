"""The metadata of an export: how to run it, and the graph that it was made from."""

from dataclasses import replace

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import FOLD, foldable
from snn_exporters.hdf5 import Tree
from snn_exporters.nir.builder import NirBuilder
from snn_exporters.nir.reader import metadata, source


def file_metadata(builder: NirBuilder, facts: metadata.ExportMetadata, original: ir.Graph) -> Tree:
    text = facts.model_dump_json(exclude_none=True)
    nodes = {name: node.to_dict() for name, node in builder.nodes.items()}
    stored = source.packed(_with_folded_weights(original), nodes)
    stored["digest"] = source.digest(nodes, builder.edges, text, stored)
    return {metadata.KEY: text, source.KEY: stored}


def _with_folded_weights(graph: ir.Graph) -> ir.Graph:
    """The same layers with the weights that the NIR nodes hold, so that the file need not have them twice.

    What counting looks at stays as it was: batch norm as a layer, which layers have a bias, and which
    weights are zero.
    """
    nodes = {node.name: node for node in graph.nodes}
    folded = {node.name: node for node in FOLD.run(graph).nodes}
    for norm in foldable(graph):
        own, layer = graph[norm.inputs[0]], folded[norm.inputs[0]]
        assert isinstance(own, ir.Conv | ir.Linear) and isinstance(layer, ir.Conv | ir.Linear)
        more_to_fold = any(reader.name not in folded for reader in graph.readers[norm.name])
        if more_to_fold or np.count_nonzero(layer.weight) != np.count_nonzero(own.weight):
            continue
        zero = np.zeros(len(layer.weight), np.float32)
        total = zero if layer.bias is None else layer.bias
        bias, offset = (None, total) if own.bias is None else (total, zero)
        if isinstance(layer, ir.Conv):
            offset = offset.reshape(-1, *[1] * (len(layer.shape) - 1))
        shape = (1, *norm.shape)
        nodes[own.name] = replace(own, weight=layer.weight, bias=bias)
        nodes[norm.name] = replace(norm, scale=ir.per_element(1, shape), offset=ir.per_element(offset, shape))
    return graph.with_nodes(nodes.values())
