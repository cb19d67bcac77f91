"""What each edge of a graph carries, judged by what produces it and never by a sample."""

from collections.abc import Collection, Mapping

from snn_deploy.ir.bounds import ZERO, Bounds, settled
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.ir.nodes import Affine, Cell, Elementwise, Node, Product, Signal
from snn_deploy.ir.nodes.base import widest

ROUNDINGS = ("floor", "ceil", "trunc", "round")
MOST_SPIKES = 8  # at one step, of an integer neuron that has no state to tell it from a quantiser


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


def infer_signals(
    nodes: tuple[Node, ...], bounds: Mapping[str, Bounds], analog: Collection[str] = ()
) -> dict[str, Signal]:
    """The nodes in `analog` give no spikes, though their values may be whole numbers."""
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
            given = node.gives(widest(*(signals[name] for name in inputs)), bounds[node.name].whole)
            signals[node.name] = Signal.ANALOG if node.name in analog else given
    return signals


def infer_static(nodes: tuple[Node, ...], steady: Collection[str] = ()) -> frozenset[str]:
    """The nodes in `steady` are known not to vary by themselves."""
    static: set[str] = set()
    for node in nodes:
        if static.issuperset(node.inputs) and (node.name in steady or not node.varies_in_time):
            static.add(node.name)
    return frozenset(static)


def find_quantisers(nodes: tuple[Node, ...], bounds: Mapping[str, Bounds]) -> frozenset[str]:
    """The formulas that round or cast without being neurons, and those that only pass their levels on.

    A rounding without state is a neuron only as `round(clamp(x, 0, 4))` is: unscaled, and up to a few spikes.
    """
    found: set[str] = set()
    scalings = {node.name for node in nodes if isinstance(node, Affine) and not node.batch_norm}
    for node in nodes:
        if not (isinstance(node, Elementwise) or (isinstance(node, Cell) and not node.initial)):
            continue
        functions = [each.function for each in node.formula.instructions]
        if roundings := [index for index, function in enumerate(functions) if function in ROUNDINGS]:
            scaled = not scalings.isdisjoint(node.inputs) or {"mul", "div"} & {*functions[: roundings[0]]}
            if scaled or max(-bounds[node.name].low, bounds[node.name].high) > MOST_SPIKES:
                found.add(node.name)
        elif not found.isdisjoint(node.inputs) and not any(FUNCTIONS[each].jumps for each in functions):
            found.add(node.name)
    return frozenset(found)


def negates(node: Node) -> bool:
    """Whether it gives 1 - x."""
    return isinstance(node, Affine) and bool((node.scale == -1).all() and (node.offset == 1).all())
