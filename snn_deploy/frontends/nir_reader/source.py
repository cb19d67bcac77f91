"""The layers that an export was made from, kept beside its nodes and sealed to them by a digest.

One layer may be dozens of nodes. Read node by node, its gates would count as neurons and its wiring as
synapses. Weights are not stored twice: where a node holds a layer's array, the layer points to it.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, get_type_hints

import numpy as np
from pydantic import TypeAdapter

from snn_deploy import ir
from snn_deploy.frontends.nir_reader.hdf5 import Tree
from snn_deploy.ir.nodes import OPERATIONS

KEY = "snn_deploy_source"


def packed(graph: ir.Graph, held: Mapping[str, np.ndarray]) -> Tree:
    """`held` are the arrays of the NIR nodes, by `node/field`."""
    places, arrays = {id(array): place for place, array in held.items()}, dict[str, np.ndarray]()

    def encoded(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if id(value) not in places:
                places[id(value)] = str(len(arrays))
                arrays[places[id(value)]] = value
            return places[id(value)]
        if is_dataclass(value):
            return {each.name: encoded(getattr(value, each.name)) for each in fields(value)}
        return {key: encoded(item) for key, item in value.items()} if isinstance(value, Mapping) else value

    nodes = [[type(node).__name__, encoded(node)] for node in graph.nodes]
    layers = json.dumps({"nodes": nodes, "output": graph.output}, default=lambda number: number.item())
    return {"layers": layers, "arrays": arrays}


def unpacked(source: Tree, nodes: Mapping[str, Tree]) -> tuple[tuple[ir.Node, ...], str]:
    """The layers and the name of the last."""

    def decoded(kind: Any, value: Any) -> Any:
        if kind in (np.ndarray, np.ndarray | None) and value is not None:
            node, _, key = value.rpartition("/")
            return (nodes[node] if node else source["arrays"])[key]
        if kind == Mapping[str, np.ndarray]:
            return {key: decoded(np.ndarray, item) for key, item in value.items()}
        if isinstance(kind, type) and is_dataclass(kind):
            return kind(**{key: decoded(_hints(kind)[key], item) for key, item in value.items()})
        return value if value is None else _adapter(kind).validate_python(value)

    layers, kinds = json.loads(source["layers"]), {kind.__name__: kind for kind in OPERATIONS}
    return tuple(decoded(kinds[kind], settings) for kind, settings in layers["nodes"]), layers["output"]


_hints, _adapter = cache(get_type_hints), cache(TypeAdapter)


def digest(
    nodes: Iterable[tuple[str, Tree]], edges: Iterable[tuple[str, str]], facts: str, source: Tree
) -> str:
    """It is the same for a file that `nir` has read and written again. `nodes` are in order of name."""
    total = hashlib.sha256(json.dumps([sorted(edges), facts, source["layers"]]).encode())

    def include(name: str, values: Tree) -> None:
        for key in sorted(values.keys() - {"metadata"}):
            text = isinstance(values[key], str)
            total.update(json.dumps([name, key, values[key] if text else np.shape(values[key])]).encode())
            if not text:
                total.update(np.ascontiguousarray(values[key], "<f8").data)

    include("", source["arrays"])
    for name, node in nodes:
        include(name, node)
    return total.hexdigest()
