"""Turn each shift into delay lines, so that no node reads the future.

A shift that looks k steps ahead makes all that follows it run k steps late. Two gates keep that exact:
a neuron ignores its input before its lag, and a `Window` on each tap supplies the shift's zero padding.
"""

from dataclasses import replace
from math import ceil, inf, log2, prod

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.signals import negates
from snn_deploy.messages.errors import Blocker, Refusal

ANALOG_BITS = 32


def lower_shifts(graph: ir.Graph) -> ir.Graph:
    """Ensures that there is no `Shift`, and that each node's inputs arrive at its own lag.

    Delays and windows sit directly on spikes wherever a signal is a weighted sum of spikes. What a node
    gives outside its T steps is meaningless, and is never read. Neurons keep their names.
    """
    if not any(isinstance(node, ir.Shift) for node in graph.nodes):
        return graph
    return _Lowering(graph).lowered()


def buffer_bits(lowered: ir.Graph) -> dict[str, int]:
    """The memory of the delay lines, by module path. Delays of one signal share a line.

    Events whose counts are not known take one bit.
    """
    bits: dict[str, int] = {}
    held: dict[str, np.ndarray] = {}
    bounds = lowered.with_input(levels=lowered.input.levels or (0, 1)).bounds
    for node in lowered.nodes:
        if isinstance(node, ir.Delay):
            [source] = node.inputs
            needed = node.steps * (np.ones(1, int) if node.used is None else node.used.astype(int))
            added = np.maximum(needed - held.get(source, 0), 0)
            held[source] = added + held.get(source, 0)
            width = _bits(bounds[source]) if lowered.signals[source] is ir.Signal.SPIKES else ANALOG_BITS
            count = int(added.sum()) * (prod(node.shape) // added.size)
            bits[node.path] = bits.get(node.path, 0) + width * count
    return bits


def _bits(bounds: ir.Bounds) -> int:
    return ceil(min(log2(max(bounds.high - bounds.low, 1) + 1), ANALOG_BITS))


def lags_of(graph: ir.Graph) -> dict[str, int]:
    lags: dict[str, int] = {}
    for stage in graph.stages:
        ahead = [node for node in stage if isinstance(node, ir.Shift) and max(node.offsets) > 0]
        if ahead and len(stage) > 1:
            reason = "looks ahead inside a recurrent loop; no delay line can hold that."
            raise Refusal("be lowered to delay lines", [Blocker(node.path, reason) for node in ahead])
        lag = max((lags.get(name, 0) for node in stage for name in node.inputs), default=0)
        lag += max(ahead[0].offsets) if ahead else 0
        lags |= {node.name: lag for node in stage}
    waiting = _better_run_late(graph)
    for [node, *_] in reversed(graph.stages):
        if node.name in waiting:
            lags[node.name] = min(lags[reader.name] for reader in graph.readers[node.name])
    return lags


def _better_run_late(graph: ir.Graph) -> set[str]:
    """The analog nodes without state whose inputs take fewer bits to delay than they do themselves.

    Such is a projection shortcut round a shift. The shift's own line holds its input already.
    """
    bits, found = dict[str, float](), set[str]()
    for stage in graph.stages:
        for node in stage:
            readers, analog = graph.readers[node.name], graph.signals[node.name] is ir.Signal.ANALOG
            own, of_inputs = prod(node.shape) * (ANALOG_BITS if analog else 1), inf
            if len(stage) == 1 and node.inputs and not node.varies_in_time and node.name not in graph.static:
                of_inputs = sum(bits[name] for name in set(node.inputs))
            if any(isinstance(reader, ir.Shift) for reader in readers):
                bits[node.name] = 0
            elif analog and len(readers) == 1 and node.name != graph.output and of_inputs < own:
                bits[node.name] = of_inputs
                found.add(node.name)
            else:  # a sum of spikes is delayed as its addends
                bits[node.name] = of_inputs if _is_sum_of_spikes(graph, node) and of_inputs < inf else own
    return found


def _is_sum_of_spikes(graph: ir.Graph, node: ir.Node) -> bool:
    if graph.signals[node.name] is ir.Signal.ANALOG:
        return False
    if isinstance(node, ir.Affine):
        return not node.per_step
    return isinstance(node, ir.Add | ir.AvgPool | ir.Reshape | ir.Gather | ir.Shift)


class _Lowering:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._lags = lags_of(graph)
        self._shifts = {node.path for node in graph.nodes if isinstance(node, ir.Shift)}
        self._names = ir.Names(node.name for node in graph.nodes)
        self._nodes: dict[str, ir.Node] = {}
        self._taps: dict[tuple[str, int, range], str] = {}
        self._delays: dict[tuple[str, int], str] = {}

    def lowered(self) -> ir.Graph:
        for stage in self._graph.stages:
            for node in stage:
                self._lower(node, self._lags[node.name])
        return self._graph.with_nodes(self._nodes.values())

    def _lower(self, node: ir.Node, lag: int) -> None:
        steps = range(lag, lag + self._graph.steps)
        if isinstance(node, ir.Shift):
            self._nodes[node.name] = self._sum_of_taps(node, node.name, steps, lag)
        elif isinstance(node, ir.Delay) and lag:
            line = self._add(replace(node, name=self._names.fresh(f"{node.name}.line"), lag=lag))
            self._window(node.name, line, steps[node.steps :], node.path, lag)
        else:
            self._nodes[node.name] = self._at_lag(node, lag, node.path)

    def _at_lag(self, node: ir.Node, lag: int, path: str) -> ir.Node:
        return replace(node, inputs=tuple(self._matched(name, lag, path) for name in node.inputs), lag=lag)

    def _matched(self, name: str, lag: int, path: str) -> str:
        """Node `name`, delayed to meet a later path."""
        if self._lags[name] == lag:
            return name
        if negates(self._graph[name]):  # the line then carries spikes
            return self._add(
                replace(self._at_lag(self._graph[name], lag, path), name=self._names.fresh(name))
            )
        return self._tap(name, lag, range(lag, lag + self._graph.steps), lag, path, _ALL)

    def _sum_of_taps(
        self, shift: ir.Shift, name: str, steps: range, lag: int, origin: int | None = None
    ) -> ir.Add:
        """The shift's step 0 comes out at step `origin`, by default its lag; it is zero outside `steps`."""
        origin = lag if origin is None else origin
        terms = []
        for offset, weight in zip(shift.offsets, shift.weights, strict=True):
            start = origin - offset
            within = range(max(steps.start, start), min(steps.stop, start + self._graph.steps))
            tap = self._tap(shift.inputs[0], start, within, lag, shift.path, weight != 0)
            weighted = ir.Affine(
                name=self._names.fresh(f"{shift.name}.weight"),
                path=shift.path,
                shape=shift.shape,
                inputs=(tap,),
                lag=lag,
                scale=weight[None],
                offset=ir.per_element(0, (1, *shift.shape)),
            )
            terms.append(self._add(weighted))
        return ir.Add(name=name, path=shift.path, shape=shift.shape, inputs=tuple(terms), lag=lag)

    def _tap(self, name: str, origin: int, steps: range, lag: int, path: str, used: np.ndarray) -> str:
        """A node that gives step t of node `name` at step t + origin, and zero outside `steps`."""
        node, key = self._graph[name], (name, origin, steps)
        if not _is_sum_of_spikes(self._graph, node):
            line = self._delay(node, origin - self._lags[name], lag, path, used)
            if key not in self._taps:
                self._taps[key] = self._window(self._names.fresh(f"{name}.window"), line, steps, path, lag)
            return self._taps[key]
        # Delay and window commute with these nodes, so they move up to where one bit a neuron is enough.
        if isinstance(node, ir.Shift):
            if key not in self._taps:
                copy = self._sum_of_taps(node, self._names.fresh(name), steps, lag, origin)
                self._taps[key] = self._add(copy)
            return self._taps[key]
        inputs = tuple(
            self._tap(source, origin, steps, lag, path, _traced_back(used, node, self._graph[source]))
            for source in node.inputs
        )
        if key not in self._taps:
            self._taps[key] = self._add(replace(node, name=self._names.fresh(name), inputs=inputs, lag=lag))
        return self._taps[key]

    def _delay(self, source: ir.Node, steps: int, lag: int, path: str, used: np.ndarray) -> str:
        if steps == 0:
            return source.name
        key = (source.name, steps)
        earlier = self._nodes.get(self._delays.get(key, ""))
        if isinstance(earlier, ir.Delay):
            owner = path if path in self._shifts and earlier.path not in self._shifts else earlier.path
            self._nodes[earlier.name] = replace(earlier, used=earlier.used | used, path=owner)
        else:
            self._delays[key] = self._add(
                ir.Delay(
                    name=self._names.fresh(f"{source.name}.delay{steps}"),
                    path=path,
                    shape=source.shape,
                    inputs=(source.name,),
                    lag=lag,
                    steps=steps,
                    used=ir.per_element(used, source.shape).astype(bool),
                )
            )
        return self._delays[key]

    def _window(self, name: str, source: str, steps: range, path: str, lag: int) -> str:
        shape = self._nodes[source].shape
        start, stop = steps.start, max(steps.start, steps.stop)
        return self._add(
            ir.Window(name=name, path=path, shape=shape, inputs=(source,), lag=lag, start=start, stop=stop)
        )

    def _add(self, node: ir.Node) -> str:
        self._nodes[node.name] = node
        return node.name


_ALL = np.ones(1, bool)


def _traced_back(used: np.ndarray, node: ir.Node, source: ir.Node) -> np.ndarray:
    """Which elements of `source` are needed for the `used` elements of `node`."""
    if used.size == 1:
        return used.reshape(())
    if isinstance(node, ir.Add | ir.Affine):
        return used
    if isinstance(node, ir.AvgPool):
        return np.asarray(used.any(axis=tuple(range(1, used.ndim)), keepdims=True))
    if isinstance(node, ir.Reshape):
        return ir.per_element(np.broadcast_to(used, node.shape).reshape(source.shape), source.shape) > 0
    return _ALL
