"""Each linear node's value, written as a sum of weighted spike trains and a constant."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csr_array

from snn_deploy import ir
from snn_exporters.synapses import maps
from snn_exporters.synapses.kernel import Host, Kernel
from snn_exporters.synapses.maps import Inexpressible, Map

MAX_TERMS = 512


class Term(NamedTuple):
    """At each step t in `steps`, `weights` applied to the source's step t + `offset`."""

    source: str | Host
    offset: int
    steps: range
    weights: Map


@dataclass(frozen=True)
class Flow:
    terms: tuple[Term, ...]
    constant: np.ndarray  # [1 or steps, *shape]


def constant_flow(shape: ir.Shape) -> Flow:
    return Flow((), np.broadcast_to(np.float32(0), (1, *shape)))


def source_flow(source: str | Host, shape: ir.Shape, steps: range) -> Flow:
    return Flow((Term(source, 0, steps, maps.scale(1, shape)),), constant_flow(shape).constant)


def through(node: ir.Node, inputs: Sequence[Flow], steps: int) -> Flow:
    """The flow out of a linear node, in a run of `steps` steps."""
    terms = merged(_terms(node, inputs, steps))
    if len(terms) > MAX_TERMS:
        raise Inexpressible(
            f"mixes {len(terms):,} spike trains and steps, each needing synapses of its own; the limit is "
            f"{MAX_TERMS}. Use --target onnx."
        )
    return Flow(terms, _constant(node, [flow.constant for flow in inputs], steps))


def weighted(terms: Iterable[Term], outer: Map) -> Iterator[Term]:
    return (term._replace(weights=part) for term in terms for part in maps.compose(outer, term.weights))


def within(terms: Iterable[Term], start: int, stop: int) -> Iterator[Term]:
    for term in terms:
        if steps := range(max(term.steps.start, start), min(term.steps.stop, stop)):
            yield term._replace(steps=steps)


def _terms(node: ir.Node, inputs: Sequence[Flow], steps: int) -> Iterator[Term]:
    terms, given = inputs[0].terms, inputs[0].constant.shape[1:]
    match node:
        case ir.Add() | ir.Reshape():
            yield from (term for flow in inputs for term in flow.terms)
        case ir.Conv() | ir.Linear():
            yield from weighted(terms, weights_of(node, given))
        case ir.AvgPool():
            ones = np.ones((given[0], 1, *node.kernel), np.float32)
            sums = weighted(terms, _sliding(node, given, ones, groups=given[0]))
            yield from weighted(sums, maps.scale(1 / node.divisor, node.shape))
        case ir.Affine() if len(node.scale) == 1:
            yield from weighted(terms, maps.scale(node.scale[0], node.shape))
        case ir.Affine():
            for step, values in enumerate(node.scale, start=node.lag):
                yield from weighted(within(terms, step, step + 1), maps.scale(values, node.shape))
        case ir.Gather():
            first = 0
            for flow in inputs:
                yield from weighted(flow.terms, _selection(node.index - first, flow.constant.shape[1:]))
                first += flow.constant[0].size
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


def weights_of(node: ir.Conv | ir.Linear, given: ir.Shape) -> Map:
    """The layer less its bias, on its flattened input."""
    if isinstance(node, ir.Conv):
        return _sliding(node, given, node.weight, node.groups, node.dilation)
    rows = prod(node.shape[:-1])
    maps.check_size(rows * node.weight.size)
    return csr_array(sparse.block_diag([csr_array(node.weight)] * rows))


def _moved(terms: Iterable[Term], offset: int, steps: int) -> Iterator[Term]:
    moved = (
        Term(source, earlier + offset, range(window.start - offset, window.stop - offset), weights)
        for source, earlier, window, weights in terms
    )
    return within(moved, 0, steps)


def merged(terms: Iterable[Term]) -> tuple[Term, ...]:
    parts: dict[tuple[str | Host, int, range], list[Map]] = {}
    for source, offset, steps, weights in terms:
        others = parts.setdefault((source, offset, steps), [])
        for index, other in enumerate(others):
            if (total := maps.summed(other, weights)) is not None:
                others[index] = total
                break
        else:
            others.append(weights)
    return tuple(Term(*key, weights) for key, others in parts.items() for weights in others)


def _constant(node: ir.Node, given: list[np.ndarray], steps: int) -> np.ndarray:
    adds = isinstance(node, ir.Affine) or getattr(node, "bias", None) is not None
    if not adds and not any(values.any() for values in given):
        return constant_flow(node.shape).constant
    inputs = [torch.tensor(values)[:, None] for values in given]
    if node.varies_in_time:
        inputs = [inputs[0].expand(steps, *inputs[0].shape[1:])]
    values = node.evaluate(node.tensors(), inputs)[:, 0].numpy()
    return values[:1] if (values == values[0]).all() else values


def as_map(shape: ir.Shape) -> ir.Shape:
    """A (C, L) sequence is a map one element high."""
    return (shape[0], 1, shape[1]) if len(shape) == 2 else shape


def _sliding(
    node: ir.Conv | ir.Pool, given: ir.Shape, weight: np.ndarray, groups: int, dilation: ir.Shape = ()
) -> Kernel:
    return Kernel(
        weight=weight if weight.ndim == 4 else weight[:, :, None],
        input_shape=as_map(given),
        output_shape=as_map(node.shape),
        stride=(1, *node.stride)[-2:],
        padding=(0, *(before for before, _ in node.padding))[-2:],
        dilation=(1, 1, *dilation)[-2:],
        groups=groups,
    )


def _selection(index: np.ndarray, given: ir.Shape) -> Map:
    """Takes the elements at `index`, and zero where that lies outside the input."""
    size = prod(given)
    inside = (index >= 0) & (index < size)
    if len(given) in (2, 3) and index.shape[1:] == given[1:]:
        plane = prod(given[1:])
        planes, taken = index.reshape(-1, plane), inside.reshape(-1, plane).any(axis=1)
        channels = planes[taken, 0] // plane
        if np.array_equal(planes[taken], np.add.outer(channels * plane, np.arange(plane))):
            weight = np.zeros((len(index), given[0], 1, 1), np.float32)
            weight[taken, channels] = 1
            return Kernel(weight=weight, input_shape=as_map(given), output_shape=as_map(index.shape))
    ones = np.ones(inside.sum(), np.float32)
    return csr_array((ones, (np.flatnonzero(inside), index[inside])), shape=(index.size, size))
