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
NEGLIGIBLE = 2.0**-24  # of the largest term of a sum, in float32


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

    @property
    def shape(self) -> ir.Shape:
        return self.constant.shape[1:]


def constant_flow(shape: ir.Shape) -> Flow:
    return Flow((), np.broadcast_to(np.float32(0), (1, *shape)))


def source_flow(source: str | Host, shape: ir.Shape, steps: range) -> Flow:
    return Flow((Term(source, 0, steps, maps.scale(1, shape)),), constant_flow(shape).constant)


def is_source(flow: Flow, source: str) -> bool:
    """Whether it is that source's spikes and nothing else."""
    ones = all(isinstance(w := term.weights, maps.Scale) and (w.values == 1).all() for term in flow.terms)
    return [term.source for term in flow.terms] == [source] and ones and not flow.constant.any()


def through(node: ir.Node, inputs: Sequence[Flow], steps: int) -> Flow:
    """The flow out of a linear node, in a run of `steps` steps."""
    terms = merged(_terms(node, inputs, steps))
    _check_terms(len(terms))
    return Flow(terms, _constant(node, [flow.constant for flow in inputs], steps))


def times(flow: Flow, factors: np.ndarray | float) -> Flow:
    return Flow(tuple(weighted(flow.terms, maps.scale(factors, flow.shape))), flow.constant * factors)


def filtered(flow: Flow, decays: Sequence[np.ndarray], steps: int) -> Flow:
    """y[t] = decay y[t - 1] + x[t] for each per-element decay in turn, as a sum of delayed copies of x."""
    response = np.zeros((steps, *np.broadcast_shapes(*(decay.shape for decay in decays))))
    response[0] = 1
    constant = flow.constant.astype(float)
    if constant.any():
        constant = np.broadcast_to(constant, (steps, *flow.shape)).copy()
    for decay in decays:
        for values in (response, constant):
            for step in range(1, len(values)):
                values[step] += decay * values[step - 1]
    sizes = abs(response).reshape(steps, -1).max(axis=1)
    delays = np.flatnonzero(sizes > NEGLIGIBLE).tolist()
    _check_terms(len(delays) * len(flow.terms))
    maps.check_size(len(delays) * sum(maps.stored(term.weights) for term in flow.terms))
    copies = (weighted(_moved(flow.terms, -k, steps), maps.scale(response[k], flow.shape)) for k in delays)
    return Flow(merged(term for copy in copies for term in copy), constant)


def _check_terms(count: int) -> None:
    if count > MAX_TERMS:
        raise Inexpressible(
            f"mixes {count:,} spike trains and steps, each needing synapses of its own; the limit is "
            f"{MAX_TERMS}. Use --target onnx."
        )


def weighted(terms: Iterable[Term], outer: Map) -> Iterator[Term]:
    return (term._replace(weights=part) for term in terms for part in maps.compose(outer, term.weights))


def within(terms: Iterable[Term], start: int, stop: int) -> Iterator[Term]:
    for term in terms:
        if steps := range(max(term.steps.start, start), min(term.steps.stop, stop)):
            yield term._replace(steps=steps)


def _terms(node: ir.Node, inputs: Sequence[Flow], steps: int) -> Iterator[Term]:
    terms, given = inputs[0].terms, inputs[0].shape
    match node:
        case ir.Add() | ir.Reshape():
            yield from (term for flow in inputs for term in flow.terms)
        case ir.Conv() | ir.Linear():
            yield from weighted(terms, weights_of(node, given))
        case ir.AvgPool():
            ones = np.ones((given[0], 1, *node.kernel), np.float32)
            sums = weighted(terms, _sliding(node, given, ones, groups=given[0]))
            yield from weighted(sums, maps.scale(1 / node.divisor, node.shape))
        case ir.Reduce(reduction=ir.Reduction.SUM):
            sums = sparse.kron(sparse.eye(prod(node.shape)), np.ones((1, given[-1])), "csr")
            yield from weighted(terms, csr_array(sums, dtype=np.float32))
        case ir.Affine() if len(node.scale) == 1:
            yield from weighted(terms, maps.scale(node.scale[0], node.shape))
        case ir.Affine():
            for step, values in enumerate(node.scale, start=node.lag):
                yield from weighted(within(terms, step, step + 1), maps.scale(values, node.shape))
        case ir.Gather():
            first = 0
            for flow in inputs:
                yield from weighted(flow.terms, _selection(node.index - first, flow.shape))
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
    if isinstance(node, ir.Conv3d):
        return maps.conv_matrix(node.weight, node.sources(given), node.groups, prod(given[1:]))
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
    inputs = [torch.tensor(values, dtype=torch.float32)[:, None] for values in given]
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
