"""What `--approximate` changes for a target, and what that does to the network."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from snn_deploy import ir
from snn_deploy.deployment.blockers import as_given_to, blockers_of
from snn_deploy.passes.approximate import pool_behind_neuron, pools_of_currents, reset_to_zero, subtracting
from snn_deploy.targets import Target


@dataclass(frozen=True)
class Approximation:
    """The measured effect of resetting to zero in `layers`, and of moving `pools` behind their neurons."""

    layers: tuple[str, ...]
    samples: int
    agreement: float | None  # the share of predictions that stay the same
    accuracy_before: float | None
    accuracy_after: float | None
    pools: tuple[str, ...] = ()

    @property
    def words(self) -> str:
        changes = ((self.layers, "reset to zero"), (self.pools, "moved behind the neurons"))
        return "; ".join(f"{', '.join(paths)} {what}" for paths, what in changes if paths)


class Change(NamedTuple):
    node: ir.Node
    make: Callable[[ir.Graph, str], ir.Graph]

    def applied(self, graph: ir.Graph) -> ir.Graph:
        return self.make(graph, self.node.name)


def changes_for(graph: ir.Graph, target: Target | None) -> Iterator[Change]:
    """Resets always change, since other tools run only a hard one. A pool moves only if it is refused."""
    yield from (Change(neuron, reset_to_zero) for neuron in subtracting(graph))
    if target and (pools := pools_of_currents(graph)):
        refused = {blocker.path for blocker in blockers_of(target, as_given_to(target, graph))}
        yield from (Change(pool, pool_behind_neuron) for pool in pools if pool.path in refused)
