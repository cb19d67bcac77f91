"""What each edge of a graph carries, judged by what produces it and never by a sample."""

from collections.abc import Mapping

from snn_deploy.ir.bounds import ZERO, Bounds, settled
from snn_deploy.ir.nodes import Affine, Node, Product, Signal
from snn_deploy.ir.nodes.base import widest


def infer_bounds(stages: tuple[tuple[Node, ...], ...]) -> dict[str, Bounds]:
    found: dict[str, Bounds] = {}
    for stage in stages:

        def advance(before: Mapping[str, Bounds], stage: tuple[Node, ...] = stage) -> dict[str, Bounds]:
            found.update(before)
            for node in stage:
                found[node.name] = node.bounds([found[name] for name in node.inputs])
            return found

        if len(stage) == 1 and stage[0].name not in stage[0].inputs:
            advance({})
        else:
            found.update(settled({node.name: ZERO for node in stage}, advance))
    return found


def infer_signals(nodes: tuple[Node, ...], bounds: Mapping[str, Bounds]) -> dict[str, Signal]:
    # A loop reads a later node, so start from the narrowest guess and widen until nothing changes.
    signals = {node.name: Signal.SPIKES for node in nodes}
    negated = {node.name: node.inputs[0] for node in nodes if negates(node)}
    previous = None
    while signals != previous:
        previous = dict(signals)
        for node in nodes:
            inputs = node.inputs
            if isinstance(node, Product) and not negated.keys() >= set(inputs):
                inputs = tuple(negated.get(name, name) for name in inputs)  # x (1 - s) is x AND NOT s
            signals[node.name] = node.gives(
                widest(*(signals[name] for name in inputs)), bounds[node.name].whole
            )
    return signals


def infer_static(nodes: tuple[Node, ...]) -> frozenset[str]:
    static: set[str] = set()
    for node in nodes:
        if static.issuperset(node.inputs) and not node.varies_in_time:
            static.add(node.name)
    return frozenset(static)


def negates(node: Node) -> bool:
    """Whether it gives 1 - x."""
    return isinstance(node, Affine) and bool((node.scale == -1).all() and (node.offset == 1).all())
