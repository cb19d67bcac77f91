"""Each linear node's value, written as a sum of weighted spike trains and a constant."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np
import torch

from snn_deploy import ir
from snn_exporters.synapses import layers, maps
from snn_exporters.synapses.maps import ELSEWHERE, Inexpressible, Map

MAX_TERMS = 512
NEGLIGIBLE = 2.0**-24  # of the largest term of a sum, in float32


class Host(Enum):
    """The sources that are not populations."""

    INPUT = "input"
    CLOCK = "clock"  # one element, which is always 1


class WeightedTrain(NamedTuple):
    """At each step t in `steps`, `weights` applied to the source's step t + `offset`."""

    source: str | Host
    offset: int
    steps: range
    weights: Map


@dataclass(frozen=True)
class SpikeSum:
    """The value of a node at each step: the sum of its `terms` and a constant."""

    terms: tuple[WeightedTrain, ...]
    constant: np.ndarray  # [1 or steps, *shape]

    @property
    def shape(self) -> ir.Shape:
        return self.constant.shape[1:]


def zero(shape: ir.Shape) -> SpikeSum:
    return SpikeSum((), np.broadcast_to(np.float32(0), (1, *shape)))


def spikes_of(source: str | Host, shape: ir.Shape, steps: range) -> SpikeSum:
    return SpikeSum((WeightedTrain(source, 0, steps, maps.scale(1, shape)),), zero(shape).constant)


def is_source(value: SpikeSum, source: str) -> bool:
    """Whether it is that source's spikes and nothing else."""
    match value.terms:
        case [WeightedTrain(source=only, weights=maps.Scale(factors))]:
            return only == source and bool((factors == 1).all()) and not value.constant.any()
    return False


def through(node: ir.Node, inputs: Sequence[SpikeSum], steps: int) -> SpikeSum:
    """The output of a linear node, in a run of `steps` steps."""
    terms = merged(_terms(node, inputs, steps))
    _check_terms(len(terms))
    return SpikeSum(terms, _constant(node, [value.constant for value in inputs], steps))


def times(value: SpikeSum, factors: np.ndarray | float) -> SpikeSum:
    return SpikeSum(tuple(weighted(value.terms, maps.scale(factors, value.shape))), value.constant * factors)


def filtered(value: SpikeSum, decays: Sequence[np.ndarray], steps: int) -> SpikeSum:
    """y[t] = decay y[t - 1] + x[t] for each per-element decay in turn, as a sum of delayed copies of x."""
    response = np.zeros((steps, *np.broadcast_shapes(*(decay.shape for decay in decays))))
    response[0] = 1
    constant = value.constant.astype(float)
    if constant.any():
        constant = np.broadcast_to(constant, (steps, *value.shape)).copy()
    for decay in decays:
        for values in (response, constant):
            for step in range(1, len(values)):
                values[step] += decay * values[step - 1]
    sizes = abs(response).reshape(steps, -1).max(axis=1)
    delays = np.flatnonzero(sizes > NEGLIGIBLE).tolist()
    _check_terms(len(delays) * len(value.terms))
    maps.check_size(len(delays) * sum(maps.stored(term.weights) for term in value.terms))
    copies = (weighted(_moved(value.terms, -k, steps), maps.scale(response[k], value.shape)) for k in delays)
    return SpikeSum(merged(term for copy in copies for term in copy), constant)


def _check_terms(count: int) -> None:
    if count > MAX_TERMS:
        raise Inexpressible(
            f"sums {count:,} spike trains or delayed copies of them, and each needs synapses of its own; the "
            f"limit is {MAX_TERMS}. {ELSEWHERE}"
        )


def weighted(terms: Iterable[WeightedTrain], outer: Map) -> Iterator[WeightedTrain]:
    return (term._replace(weights=part) for term in terms for part in maps.compose(outer, term.weights))


def within(terms: Iterable[WeightedTrain], start: int, stop: int) -> Iterator[WeightedTrain]:
    """The terms, made zero outside those steps."""
    for term in terms:
        if steps := range(max(term.steps.start, start), min(term.steps.stop, stop)):
            yield term._replace(steps=steps)


def _terms(node: ir.Node, inputs: Sequence[SpikeSum], steps: int) -> Iterator[WeightedTrain]:
    terms, given = inputs[0].terms, inputs[0].shape
    match node:
        case ir.Add() | ir.Reshape():
            yield from (term for value in inputs for term in value.terms)
        case ir.Conv() | ir.Linear():
            yield from weighted(terms, layers.weights_of(node, given))
        case ir.AvgPool():
            totals = weighted(terms, layers.window_sums(node, given))
            yield from weighted(totals, maps.scale(1 / node.divisor, node.shape))
        case ir.Reduce(reduction=ir.Reduction.SUM):
            yield from weighted(terms, layers.last_axis_sums(given))
        case ir.Affine() if len(node.scale) == 1:
            yield from weighted(terms, maps.scale(node.scale[0], node.shape))
        case ir.Affine():
            for step, values in enumerate(node.scale, start=node.lag):
                yield from weighted(within(terms, step, step + 1), maps.scale(values, node.shape))
        case ir.Gather():
            first = 0
            for value in inputs:
                yield from weighted(value.terms, layers.selection(node.index - first, value.shape))
                first += value.constant[0].size
        case ir.Shift():
            for offset, values in zip(node.offsets, node.weights, strict=True):
                if values.any():
                    yield from weighted(_moved(terms, offset, steps), maps.scale(values, node.shape))
        case ir.Delay():
            yield from _moved(terms, -node.steps, steps)
        case ir.Window():
            yield from within(terms, node.start, node.stop)
        case _:
            raise TypeError(f"{type(node).__name__} is not linear")


def _moved(terms: Iterable[WeightedTrain], offset: int, steps: int) -> Iterator[WeightedTrain]:
    moved = (
        WeightedTrain(source, earlier + offset, range(window.start - offset, window.stop - offset), weights)
        for source, earlier, window, weights in terms
    )
    return within(moved, 0, steps)


def merged(terms: Iterable[WeightedTrain]) -> tuple[WeightedTrain, ...]:
    """Terms that read one source at the same steps are added, where their maps allow it."""
    parts: dict[tuple[str | Host, int, range], list[Map]] = {}
    for source, offset, steps, weights in terms:
        others = parts.setdefault((source, offset, steps), [])
        for index, other in enumerate(others):
            if (total := maps.summed(other, weights)) is not None:
                others[index] = total
                break
        else:
            others.append(weights)
    return tuple(WeightedTrain(*key, weights) for key, others in parts.items() for weights in others)


def _constant(node: ir.Node, given: list[np.ndarray], steps: int) -> np.ndarray:
    """The node is linear, so its constant is what it makes of its inputs' constants."""
    adds = isinstance(node, ir.Affine) or getattr(node, "bias", None) is not None
    if not adds and not any(values.any() for values in given):
        return zero(node.shape).constant
    inputs = [torch.tensor(values, dtype=torch.float32)[:, None] for values in given]
    if node.varies_in_time:
        inputs = [inputs[0].expand(steps, *inputs[0].shape[1:])]
    values = node.evaluate(node.tensors(), inputs)[:, 0].numpy()
    return values[:1] if (values == values[0]).all() else values
