"""The named passes, each with what it needs and what it ensures, and the one place that runs them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from snn_deploy import ir
from snn_deploy.messages.errors import VerificationError
from snn_deploy.passes.fold import fold_affines, foldable
from snn_deploy.passes.identities import drop_identities
from snn_deploy.passes.lower_shifts import lower_shifts


@dataclass(frozen=True)
class Condition:
    """`breaches` gives the nodes that break it."""

    text: str
    breaches: Callable[[ir.Graph], Iterable[ir.Node]]


@dataclass(frozen=True)
class Pass:
    """A change of form that keeps every spike and the output. Neurons keep their names."""

    name: str
    run: Callable[[ir.Graph], ir.Graph]
    needs: tuple[Condition, ...] = ()
    ensures: tuple[Condition, ...] = ()


def _mistimed(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph.nodes:
        if not isinstance(node, ir.Delay | ir.Window) and any(
            graph[name].lag > node.lag for name in node.inputs
        ):
            yield node


FOLDED = Condition("no scale is left that the weights before it could hold", foldable)
NO_SHIFTS = Condition("no shift is left", lambda graph: (n for n in graph.nodes if isinstance(n, ir.Shift)))
ON_TIME = Condition("no layer runs before its input", _mistimed)

DROP_IDENTITIES = Pass("drop identities", drop_identities)
FOLD = Pass("fold", fold_affines, ensures=(FOLDED,))
LOWER_SHIFTS = Pass("lower shifts", lower_shifts, needs=(ON_TIME,), ensures=(NO_SHIFTS, ON_TIME))
TO_STREAM = (FOLD, LOWER_SHIFTS)


def each_form(graph: ir.Graph, passes: Iterable[Pass]) -> Iterator[tuple[Pass, ir.Graph]]:
    """The graph after each pass."""
    for each in passes:
        graph = run_passes(graph, [each])
        yield each, graph


def run_passes(graph: ir.Graph, passes: Iterable[Pass]) -> ir.Graph:
    """Raises `VerificationError` if a pass does not get what it needs, or fails to ensure what it should."""
    for each in passes:
        _require(graph, each.needs, f'the pass "{each.name}" needs that')
        graph = each.run(graph)
        _require(graph, each.ensures, f'the pass "{each.name}" must ensure that')
    return graph


def _require(graph: ir.Graph, conditions: Iterable[Condition], demand: str) -> None:
    for condition in conditions:
        for node in condition.breaches(graph):
            raise VerificationError(f"{demand} {condition.text}, and layer {node.path} breaks that")
