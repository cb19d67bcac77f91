"""A NIR graph under construction."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import combinations
from math import prod

import nir
import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.nir_reader.hdf5 import MAX_ARRAY_ELEMENTS, MAX_BYTES
from snn_deploy.frontends.nir_reader.metadata import INPUT, OUTPUT, VALID, Origin, Role
from snn_exporters.synapses.maps import Inexpressible

_MOST_TERMS = 8  # a longer sum gets a node of its own, so that edges grow in step with depth


@dataclass(frozen=True)
class Wire:
    """The sum of the NIR nodes `terms`: NIR has no Add, but edges into one node sum.

    `shape` is the one that NIR sees. It has the elements of the layer's shape, in the same order.
    """

    terms: tuple[str, ...]
    shape: ir.Shape


class Circuit:
    """New nodes are recorded as coming from `layer`."""

    def __init__(self, layer: ir.Node, dt: float) -> None:
        self.layer, self.dt = layer, dt
        self.nodes: dict[str, nir.NIRNode] = {}
        self.edges: list[tuple[str, str]] = []
        self.origins: dict[str, Origin] = {}
        self._uses = Counter([INPUT, VALID, OUTPUT])
        self._named: set[str] = set()
        self._bytes = 0

    def add(
        self,
        node: nir.NIRNode,
        given: Wire | None,
        shape: ir.Shape,
        role: Role | None = None,
        main: bool = False,
    ) -> Wire:
        """`main` marks the node that is the layer itself, rather than a helper of it."""
        main = main and self.layer.name not in self._named
        name = self._fresh(
            self.layer.name if main else f"{self.layer.name}_{role or type(node).__name__.lower()}"
        )
        self.place(name, node, given, role, main)
        return Wire((name,), shape)

    def place(
        self, name: str, node: nir.NIRNode, given: Wire | None, role: Role | None = None, main: bool = False
    ) -> None:
        arrays = [value for value in vars(node).values() if isinstance(value, np.ndarray)]
        self._bytes += sum(array.nbytes for array in arrays)
        if self._bytes > MAX_BYTES or any(array.size > MAX_ARRAY_ELEMENTS for array in arrays):
            raise Inexpressible("takes the file past the size that can be read back. Use --target onnx.")
        layer = self.layer
        self.nodes[name] = node
        self.origins[name] = Origin(
            path=layer.path, name=layer.name if main else None, lag=layer.lag, role=role
        )
        self._named.update([layer.name] * main)
        if given:
            self.connect(given, name)

    def connect(self, given: Wire, name: str) -> None:
        self.edges += [(term, name) for term in given.terms]

    def _fresh(self, wanted: str) -> str:
        # A slash would break the file, and importers turn names into Python identifiers.
        stem = name = re.sub(r"\W", "_", wanted, flags=re.ASCII)[-200:] or "layer"
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] = 1
        return name

    def spread(self, values: np.ndarray | float, wire: Wire) -> np.ndarray:
        """Per-element values of the layer in the wire's full shape: NIR does not broadcast."""
        return np.broadcast_to(values, self.layer.shape).reshape(wire.shape)

    def scale(self, wire: Wire, values: np.ndarray | float, main: bool = False) -> Wire:
        full = self.spread(np.asarray(values, np.float32), wire)
        return self.add(nir.Scale(full), wire, wire.shape, main=main)

    def threshold(self, wire: Wire, values: np.ndarray | float, role: Role | None, main: bool = True) -> Wire:
        return self.add(nir.Threshold(self.spread(values, wire)), wire, wire.shape, role, main)

    def delay(self, wire: Wire | None, shape: ir.Shape, steps: int) -> Wire:
        return self.add(nir.Delay(np.broadcast_to(steps * self.dt, shape)), wire, shape)

    def sum(self, wires: list[Wire]) -> Wire:
        if len({wire.shape for wire in wires}) > 1:
            wires = [self.flat(wire) for wire in wires]
        shape = wires[0].shape
        terms: list[str] = []
        for term, count in Counter(term for wire in wires for term in wire.terms).items():
            terms += (
                [term] if count == 1 else self.scale(Wire((term,), shape), count).terms
            )  # an edge counts once
        total = Wire(tuple(terms), shape)
        return self.scale(total, 1) if len(terms) > _MOST_TERMS else total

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
