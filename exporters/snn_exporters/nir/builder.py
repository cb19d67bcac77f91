"""A NIR graph under construction."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import combinations
from math import prod

import networkx as nx
import nir
import numpy as np

from snn_deploy import ir
from snn_deploy.targets import Blocker, Refusal
from snn_exporters.hdf5 import MAX_ARRAY_ELEMENTS, MAX_BYTES
from snn_exporters.nir.reader.metadata import INPUT, OUTPUT, VALID, NodeOrigin, NodeRole

OTHER_TARGETS = "Use --target c or onnx."  # the way out of every refusal

_MOST_TERMS = 8  # a longer sum gets a node of its own, so that edges grow in step with depth


def spiking_names(graph: ir.Graph) -> dict[str, str]:
    """The NIR node that gives each neuron layer's output. It follows from the graph, whatever is written."""
    uses = Counter([INPUT, VALID, OUTPUT])
    return {node.name: _fresh(node.name, uses) for node in graph.spiking}


def _fresh(wanted: str, uses: Counter[str]) -> str:
    # A slash would break the file, and importers turn names into Python identifiers.
    stem = name = re.sub(r"\W", "_", wanted, flags=re.ASCII)[-200:] or "layer"
    while name in uses:
        uses[stem] += 1
        name = f"{stem}_{uses[stem]}"
    uses[name] = 1
    return name


@dataclass(frozen=True)
class Wire:
    """The sum of the NIR nodes `terms`: NIR has no Add, but edges into one node sum.

    `shape` is the one that NIR sees. It has the elements of the layer's shape, in the same order.
    """

    terms: tuple[str, ...]
    shape: ir.Shape


class NirBuilder:
    """Nodes and edges. Each new node is named after `layer`, which the caller sets as it goes.

    A `dry_run` only looks for blockers, and so leaves out the values of large weights.
    """

    def __init__(self, graph: ir.Graph, dt: float, dry_run: bool) -> None:
        self.layer: ir.Node = graph.input
        self.dt, self.dry_run = dt, dry_run
        self._reserved = spiking_names(graph)
        self.nodes: dict[str, nir.NIRNode] = {}
        self.edges: list[tuple[str, str]] = []
        self.origins: dict[str, NodeOrigin] = {}
        self._uses = Counter([INPUT, VALID, OUTPUT, *self._reserved.values()])
        self._named: set[str] = set()
        self._bytes = 0

    def add(
        self,
        node: nir.NIRNode,
        given: Wire | None,
        shape: ir.Shape,
        role: NodeRole | None = None,
        main: bool = False,
    ) -> Wire:
        """`main` marks the node that is the layer itself, rather than a helper of it."""
        layer = self.layer.name
        main = main and layer not in self._named
        if main:
            name = self._reserved.get(layer) or _fresh(layer, self._uses)
        else:
            name = _fresh(f"{layer}_{role or type(node).__name__.lower()}", self._uses)
        self.add_named(name, node, given, role, main)
        return Wire((name,), shape)

    def add_named(
        self,
        name: str,
        node: nir.NIRNode,
        given: Wire | None,
        role: NodeRole | None = None,
        main: bool = False,
    ) -> None:
        self._count_size(node)
        layer = self.layer
        self.nodes[name] = node
        self.origins[name] = NodeOrigin(
            path=layer.path, name=layer.name if main else None, lag=layer.lag, role=role
        )
        if main:
            self._named.add(layer.name)
        if given:
            self.connect(given, name)

    def _count_size(self, node: nir.NIRNode) -> None:
        """A file past the reader's limits could not be verified. The translation ends here."""
        arrays = [value for value in vars(node).values() if isinstance(value, np.ndarray)]
        self._bytes += sum(array.nbytes for array in arrays)
        largest = max((array.size for array in arrays), default=0)
        if len(self.nodes) >= ir.MAX_NODES or self._bytes > MAX_BYTES or largest > MAX_ARRAY_ELEMENTS:
            reason = (
                f"takes the file past what can be read back: {ir.MAX_NODES:,} nodes, {MAX_BYTES >> 30} GiB, "
                f"or {MAX_ARRAY_ELEMENTS:,} values in one array. {OTHER_TARGETS}"
            )
            raise Refusal("be exported to NIR", [Blocker(self.layer.path, reason)])

    def connect(self, given: Wire, name: str) -> None:
        self.edges += [(term, name) for term in given.terms]

    def prune(self) -> None:
        """Drop what the output does not depend on."""
        needed = nx.ancestors(nx.DiGraph(self.edges), OUTPUT) | {INPUT, OUTPUT}
        self.nodes = {name: node for name, node in self.nodes.items() if name in needed}
        self.origins = {name: self.origins[name] for name in self.nodes}
        self.edges = [edge for edge in self.edges if edge[1] in needed]

    def spread(self, values: np.ndarray | float, wire: Wire) -> np.ndarray:
        """Per-element values of the layer in the wire's full shape: NIR does not broadcast."""
        if np.size(values) == 1:
            return np.broadcast_to(np.ravel(values)[0], wire.shape)
        return np.broadcast_to(values, self.layer.shape).reshape(wire.shape)

    def scale(self, wire: Wire, values: np.ndarray | float, main: bool = False) -> Wire:
        full = self.spread(np.asarray(values, np.float32), wire)
        return self.add(nir.Scale(full), wire, wire.shape, main=main)

    def threshold(
        self, wire: Wire, values: np.ndarray | float, role: NodeRole | None, main: bool = False
    ) -> Wire:
        return self.add(nir.Threshold(self.spread(values, wire)), wire, wire.shape, role, main)

    def times(self, wire: Wire, values: np.ndarray | float) -> Wire:
        """As `scale`, but a factor of 1 adds no node."""
        return wire if np.all(values == 1) else self.scale(wire, values)

    def is_bit(self, wire: Wire) -> bool:
        """Whether it is 0 or 1 at every step of the file, and not only at its layer's own."""
        kinds = (nir.Threshold, nir.IF, nir.LIF, nir.CubaLIF)
        return len(wire.terms) == 1 and isinstance(self.nodes[wire.terms[0]], kinds)

    def delay(self, wire: Wire | None, shape: ir.Shape, steps: int) -> Wire:
        """Without a wire, it closes a loop, and the caller connects its input later."""
        return self.add(nir.Delay(np.broadcast_to(steps * self.dt, shape)), wire, shape)

    def sum(self, wires: list[Wire]) -> Wire:
        if len({wire.shape for wire in wires}) > 1:
            wires = [self.flat(wire) for wire in wires]
        shape = wires[0].shape
        terms: list[str] = []
        for term, count in Counter(term for wire in wires for term in wire.terms).items():
            terms += self.times(Wire((term,), shape), count).terms  # a repeated edge would count once
        total = Wire(tuple(terms), shape)
        return self.scale(total, 1) if len(terms) > _MOST_TERMS else total

    def sum_or_zero(self, wires: list[Wire], like: Wire) -> Wire:
        return self.sum(wires) if wires else self.scale(like, 0)

    def flat(self, wire: Wire) -> Wire:
        return self.reshaped(wire, (prod(wire.shape),))

    def reshaped(self, wire: Wire, shape: ir.Shape) -> Wire:
        """In `shape` if Flatten, NIR's only reshape, can give it; otherwise as it is."""
        held = wire.shape
        for start, end in combinations(range(len(held)), 2):
            if (*held[:start], prod(held[start : end + 1]), *held[end + 1 :]) == shape:
                flatten = nir.Flatten({"input": np.array(held)}, start, -1 if end == len(held) - 1 else end)
                return self.add(flatten, wire, shape, main=isinstance(self.layer, ir.Reshape))
        return wire
