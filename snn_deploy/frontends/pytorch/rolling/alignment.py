"""Layers found so far, and the lining up of T per-step sums of them into one sum that holds at every step."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.failures import NotRepeated
from snn_deploy.frontends.pytorch.neurons.formulas import CellBody
from snn_deploy.frontends.pytorch.neurons.linear import Weight, is_zero, plus, same, simplest, times
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import Elements, Op

MAX_OFFSET = 256  # steps that a shift may reach
MAX_TAPS = 64  # arrangements of one layer's elements in one sum


class When(Enum):
    ALWAYS = auto()  # the same at every step
    MEAN = auto()  # averaged over the steps


@dataclass
class LifParameters:
    """The fields of `ir.Neuron`, flat until the layer's shape is known. An integrator has the first three."""

    decay: Weight
    gain: Weight = 1.0
    synapse_decay: Weight | None = None
    threshold: Weight = 0.0
    inclusive: bool = False
    reset: ir.Reset = ir.Reset.TO_VALUE
    reset_value: Weight = 0.0


@dataclass(eq=False)
class RolledLayer:
    """A node to be. Without a `kind` it only passes its operand on.

    Its `parameters` may be a whole node that still lacks its name, shape and inputs. With `operand_shapes`
    the shapes are binding; otherwise it takes the shape of what it reads.
    """

    path: str
    order: int
    shape: ir.Shape
    kind: type[ir.Node] | None = None
    parameters: ir.Node | LifParameters | CellBody | None = None
    operands: list["TapSum"] = field(default_factory=list)
    operand_shapes: list[ir.Shape] | None = None
    static: bool = False
    batch_norm: bool = False
    silent_steps: int = 0  # the first ones, at which it is known to give zero
    outputs: Sequence[Elements] = ()  # of a neuron, at each step
    time_axis: int | None = None  # of the one call that gives them all

    @classmethod
    def like(cls, node: ir.Node, op: Op, shape: ir.Shape, operand_shapes: list[ir.Shape]) -> "RolledLayer":
        """The layer that `op` is, with the parameters of `node`."""
        return cls(op.site.path, op.index, shape, type(node), node, operand_shapes=operand_shapes)

    @classmethod
    def input(cls, node: ir.Input, path: str, shape: ir.Shape, static: bool) -> "RolledLayer":
        return cls(path, 0, shape, ir.Input, node, static=static)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def lif(self) -> LifParameters:
        assert isinstance(self.parameters, LifParameters)
        return self.parameters


@dataclass(frozen=True)
class StepTerm:
    """weight * layer[index], at one step."""

    layer: RolledLayer
    step: int | When
    index: Positions
    weight: Weight


@dataclass
class LayerTap:
    """At step t: the sum over offsets of weights[offset][t] * layer[index] at step t + offset."""

    layer: RolledLayer
    index: Positions
    weights: dict[int, dict[int, Weight]] = field(default_factory=dict)
    support: np.ndarray | None = None  # the elements that it is used for; None is all

    @property
    def identity(self) -> bool:
        return self.index == Positions(0, self.layer.size)

    @property
    def takes_turns(self) -> bool:
        """Whether different steps fill different elements."""
        filled = [weight != 0 for weight in self.each_weight() if not isinstance(weight, float)]
        return any(not np.array_equal(filled[0], other) for other in filled[1:])

    def each_weight(self) -> Iterator[Weight]:
        return (weight for by_step in self.weights.values() for weight in by_step.values())

    def absorb(self, index: Positions, support: np.ndarray | None) -> bool:
        """Widen this tap to serve `index` as well, unless the two disagree."""
        if index != self.index:
            ours, theirs = (np.ones(index.count, bool) if s is None else s for s in (self.support, support))
            if (ours & theirs & (self.index.array() != index.array())).any():
                return False
            merged = np.where(ours, self.index.array(), index.array())
            self.index = Positions.completed(merged, ours | theirs, self.layer.size)
        self.support = None if self.support is None or support is None else self.support | support
        return True


@dataclass
class TapSum:
    """The sum of the taps, plus constants[t]. `moved_by` is the module that moved values in time, if any."""

    taps: list[LayerTap]
    constants: list[Weight]
    moved_by: str

    @property
    def static(self) -> bool:
        def steady(weights: list[Weight]) -> bool:
            return len(weights) == len(self.constants) and all(same(weights[0], w) for w in weights)

        taps = (tap.layer.static and steady(list(tap.each_weight())) for tap in self.taps)
        return all(taps) and steady(self.constants)

    def selected(self, chosen: np.ndarray) -> "TapSum":
        """Only these elements, in this order."""

        def pick(weight: Weight) -> Weight:
            return weight if isinstance(weight, float) else simplest(weight[chosen])

        taps = []
        for tap in self.taps:
            support = np.ones(len(chosen), bool) if tap.support is None else tap.support[chosen]
            index = Positions.completed(tap.index.array()[chosen], support, tap.layer.size)
            weights = {k: {t: pick(w) for t, w in by_step.items()} for k, by_step in tap.weights.items()}
            taps.append(LayerTap(tap.layer, index, weights, None if support.all() else support))
        return TapSum(taps, [pick(constant) for constant in self.constants], self.moved_by)

    def continued(self, steps: int) -> "TapSum":
        """A layer that runs fewer steps than the graph goes on as at its last; nothing reads those."""
        last = len(self.constants) - 1
        for by_step in (by_step for tap in self.taps for by_step in tap.weights.values()):
            if last in by_step:
                by_step.update(dict.fromkeys(range(last, steps), by_step[last]))
        self.constants += self.constants[-1:] * (steps - 1 - last)
        return self

    def end_at(self, stop: int) -> None:
        """Zero from step `stop` on."""
        for tap in self.taps:
            tap.weights = {k: {t: w for t, w in ws.items() if t < stop} for k, ws in tap.weights.items()}
        self.constants[stop:] = [0.0] * len(self.constants[stop:])

    def factor_out(self, scale: Weight) -> None:
        for tap in self.taps:
            tap.weights = {k: {t: _divided(w, scale) for t, w in ws.items()} for k, ws in tap.weights.items()}
        self.constants = [_divided(constant, scale) for constant in self.constants]

    def common_weight(self) -> Weight | None:
        """The weight that all taps have, if taking it out leaves the constants exact."""
        first, *others = [weight for tap in self.taps for weight in tap.each_weight()] or [0.0]
        if not np.all(first) or not all(same(first, weight) for weight in others):
            return None
        quotients = (np.asarray(constant / first) for constant in self.constants if not is_zero(constant))
        return first if all((q.astype(np.float32) == q).all() for q in quotients) else None


def _divided(weight: Weight, scale: Weight) -> Weight:
    return simplest(np.asarray(weight / scale))


def align(
    terms: Sequence[Iterable[StepTerm]], constants: list[Weight], moved_by: str, unambiguous: bool
) -> TapSum:
    """`terms[t]` is the sum at step t. Unless these are `unambiguous` as one layer's steps, check it."""
    steps = len(terms)
    taps: dict[RolledLayer, list[LayerTap]] = {}
    for step, at_step in enumerate(terms):
        for term in at_step:
            offset = _offset(term, step, steps, moved_by, unambiguous)
            by_step = _tap_for(taps.setdefault(term.layer, []), term).weights.setdefault(offset, {})
            by_step[step] = plus(by_step.get(step, 0.0), term.weight)
    found = [tap for of_layer in taps.values() for tap in of_layer]
    for tap in found:
        for offset, by_step in tap.weights.items():  # the model may skip what it knows to be zero
            for step in reversed(range(max(-offset, 0), min(tap.layer.silent_steps - offset, steps - 1))):
                if step + 1 in by_step:
                    by_step.setdefault(step, by_step[step + 1])
        used = {step for by_step in tap.weights.values() for step in by_step}
        sliced = not tap.identity and steps > 1 and len(used) == 1  # as `x[:, t]` of a static x is
        if sliced and not (unambiguous and _is_encoding(tap)):
            raise NotRepeated
        if not unambiguous and _misses_steps(tap, used, steps):
            raise NotRepeated
    return TapSum(found, constants, moved_by)


def _misses_steps(tap: LayerTap, used: set[int], steps: int) -> bool:
    """Whether it is `used` at fewer steps than its shifts explain: one by k has nothing to read at k."""
    step_0_is_apart = steps > 2 and used in ({0}, set(range(1, steps)))
    return not step_0_is_apart and len(used) < steps - max(map(abs, tap.weights))


def _is_encoding(tap: LayerTap) -> bool:
    """Whether it picks some features of a static layer: an encoder that gives each step its own.

    Any other slice of something static means that the data has a time axis after all.
    """
    layer = tap.layer
    while layer.kind is None and [each.identity for each in layer.operands[0].taps] == [True]:
        layer = layer.operands[0].taps[0].layer
    if not tap.layer.static or layer.kind not in (ir.Conv, ir.Linear):
        return False
    axis = 0 if layer.kind is ir.Conv else -1
    return len(np.unique(np.unravel_index(tap.index.array(), layer.shape)[axis])) < layer.shape[axis]


def spread_over_time(terms: list[StepTerm], steps: int) -> tuple[When | int, list[list[StepTerm]]]:
    """Read a value that has no time axis as static, as the last step of a sum, or as its mean over time."""
    times_seen = {term.step for term in terms} - {When.ALWAYS}
    if not times_seen:
        return When.ALWAYS, [terms] * steps
    last = times_seen == {steps - 1}
    one_earlier_step = len(times_seen) == 1 and not last and When.MEAN not in times_seen
    if one_earlier_step:
        raise NotRepeated
    spread: list[list[StepTerm]] = [[] for _ in range(steps)]
    for term in terms:
        if isinstance(term.step, int) and not last:
            spread[term.step].append(replace(term, weight=times(term.weight, float(steps))))
        else:
            for step in range(steps):
                spread[step].append(term if term.step is When.ALWAYS else replace(term, step=step))
    return steps - 1 if last else When.MEAN, spread


def _offset(term: StepTerm, step: int, steps: int, moved_by: str, unambiguous: bool) -> int:
    if term.step is When.ALWAYS:
        return 0
    if term.step is When.MEAN:
        raise NotRepeated(term.layer.path, ACROSS_TIME)
    offset = term.step - step
    # The first step reads the last. The last may read the first, if these are surely one layer's steps.
    wraps = steps > 2 and (offset if unambiguous else abs(offset)) == steps - 1
    if abs(offset) > MAX_OFFSET or wraps:
        raise NotRepeated(
            moved_by,
            f"makes step {step} read step {term.step}; no delay line holds a shift that wraps around, or a "
            "mix of all steps. Shift by a fixed number of steps, and pad with zeros.",
        )
    return offset


ACROSS_TIME = (
    "averages over all time steps, or takes them all at once, and a neuron then reads the result, so it "
    "cannot run a step at a time. Use a running mean, or move this after the last neuron."
)


def _tap_for(taps: list[LayerTap], term: StepTerm) -> LayerTap:
    support = None if isinstance(term.weight, float) or term.weight.all() else term.weight != 0
    tap = next((tap for tap in taps if tap.index == term.index), None)
    for candidate in [tap] if tap else taps:
        if candidate.absorb(term.index, support):
            return candidate
    if len(taps) >= MAX_TAPS:
        raise NotRepeated
    taps.append(LayerTap(term.layer, term.index, support=support))
    return taps[-1]
