"""The graph that an export was made from, stored in the file's metadata with a digest of the whole file.

One layer may be dozens of NIR nodes. Read node by node, its gates would count as neurons and its wiring as
synapses. Where a node holds one of the graph's arrays, the graph points to that node and has no copy.

The class and field names of `ir` are part of this format.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any, get_type_hints

import numpy as np
from pydantic import TypeAdapter

from snn_deploy import ir
from snn_exporters.hdf5 import Tree

KEY = "snn_deploy_source"

_KINDS = {kind.__name__: kind for kind in ir.OPERATIONS}
_field_types = cache(get_type_hints)
_validator = cache(TypeAdapter)


def packed(graph: ir.Graph, nodes: Mapping[str, Tree]) -> Tree:
    """The graph as JSON, and those of its arrays that are not the weights of one of the file's `nodes`."""
    keys = {
        _fingerprint(node["weight"]): f"{name}/weight" for name, node in nodes.items() if "weight" in node
    }
    arrays: dict[str, np.ndarray] = {}

    def encoded(value: Any) -> Any:
        """What JSON has no type for."""
        if isinstance(value, np.ndarray):
            if (fingerprint := _fingerprint(value)) not in keys:
                keys[fingerprint] = str(len(arrays))
                arrays[keys[fingerprint]] = value
            return keys[fingerprint]
        if isinstance(value, np.generic):
            return value.item()
        if is_dataclass(value):
            return {each.name: getattr(value, each.name) for each in fields(value)}
        return dict(value) if isinstance(value, Mapping) else sorted(value)

    layers = _layers(graph) | {"hints": graph.hints}
    if graph.head:
        layers["head"] = _layers(graph.head)
    return {"layers": json.dumps(layers, default=encoded), "arrays": arrays}


def _fingerprint(array: np.ndarray) -> tuple[ir.Shape, np.dtype, bytes]:
    return array.shape, array.dtype, hashlib.sha256(np.ascontiguousarray(array).data).digest()


def _layers(graph: ir.Graph) -> Tree:
    return {"nodes": [[type(node).__name__, node] for node in graph.nodes], "output": graph.output}


def unpacked(stored: Tree, nodes: Mapping[str, Tree], literal: ir.Graph) -> ir.Graph:
    """The stored graph, with the steps, readout and layouts of `literal`. `nodes` are the file's."""

    def decoded(kind: Any, value: Any) -> Any:
        if value is None:
            return None
        if kind in (np.ndarray, np.ndarray | None):
            node, _, key = value.rpartition("/")
            return nodes[node][key] if node else stored["arrays"][key]
        if kind == Mapping[str, np.ndarray]:
            return {key: decoded(np.ndarray, item) for key, item in value.items()}
        if isinstance(kind, type) and is_dataclass(kind):
            return kind(**{key: decoded(_field_types(kind)[key], item) for key, item in value.items()})
        return _validator(kind).validate_python(value)

    def nodes_of(layers: Tree) -> tuple[ir.Node, ...]:
        return tuple(decoded(_KINDS[kind], settings) for kind, settings in layers["nodes"])

    layers, head = json.loads(stored["layers"]), None
    if "head" in layers:
        head = ir.Graph(nodes=nodes_of(layers["head"]), output=layers["head"]["output"], steps=1)
    hints = decoded(ir.CountingHints, layers.get("hints", {}))
    return replace(literal, nodes=nodes_of(layers), output=layers["output"], head=head, hints=hints)


def digest(nodes: Mapping[str, Tree], edges: Iterable[tuple[str, str]], metadata: str, stored: Tree) -> str:
    """SHA-256 of the values, not of their encoding: `nir` may read the file and write it again."""
    total = hashlib.sha256(json.dumps([sorted(edges), metadata, stored["layers"]]).encode())
    for name, values in [("", stored["arrays"]), *sorted(nodes.items())]:
        for key in sorted(values.keys() - {"metadata"}):
            if isinstance(value := values[key], str):
                total.update(json.dumps([name, key, value]).encode())
            else:
                total.update(json.dumps([name, key, np.shape(value)]).encode())
                total.update(np.ascontiguousarray(value, "<f8").data)
    return total.hexdigest()
