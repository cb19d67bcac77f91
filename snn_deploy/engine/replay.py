"""Run a graph in which some layers give recorded values in place of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir


@dataclass(frozen=True, kw_only=True, eq=False)
class Replay(ir.Node):
    """Gives `values`, [T, batch, *shape], from step `lag` on. Its graph can run only that one batch."""

    values: Tensor
    signal: ir.Signal
    interval: ir.Bounds

    arity = range(1)
    varies_in_time = True

    def bounds(self, given: Sequence[ir.Bounds]) -> ir.Bounds:
        return self.interval

    def gives(self, incoming: ir.Signal, whole: bool) -> ir.Signal:
        return self.signal


def replaying(graph: ir.Graph, recorded: Mapping[str, np.ndarray]) -> ir.Graph:
    """The nodes named in `recorded` give those values. What only they read is no longer computed."""

    def replayed(node: ir.Node) -> Replay:
        return Replay(
            name=node.name,
            path=node.path,
            shape=node.shape,
            lag=node.lag,
            values=torch.tensor(recorded[node.name]).float(),
            signal=graph.signals[node.name],
            interval=graph.bounds[node.name],
        )

    return graph.with_nodes(replayed(node) if node.name in recorded else node for node in graph.nodes)
