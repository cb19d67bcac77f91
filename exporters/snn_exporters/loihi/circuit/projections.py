"""Join the terms that flow into a population into as few projections as will hold them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from snn_deploy.ir.nodes import Shape
from snn_exporters.loihi.form import Kernel, Population, Projection, Synapses, Tap
from snn_exporters.synapses import maps
from snn_exporters.synapses.flows import Term, merged


def connected(population: Population, terms: Sequence[Term], loop: Collection[str], steps: int) -> Population:
    """The taps of a shift share one projection, except where `loop` leaves no time for a relay."""
    if len(terms) == 1:  # NetX has no convolution after a matrix
        terms = [terms[0]._replace(weights=maps.as_kernel(terms[0].weights, population.shape))]
    kernels = [term.weights for term in terms if _stays_kernel(term.weights, len(terms))]
    shape = kernels[0].output_shape if kernels else population.shape
    final = [term._replace(weights=_final(term.weights, len(terms), shape)) for term in terms]
    groups: dict[object, list[Term]] = {}
    for index, term in enumerate(merged(final)):
        kernel = term.weights if isinstance(term.weights, Kernel) else None
        has_time = term.source not in loop or (term.source == population.name and term.offset < -1)
        alone = not has_time or (kernel and kernel.groups > 1)
        groups.setdefault(index if alone else (term.source, kernel and kernel.geometry), []).append(term)
    projections = (_joined(group, loop, steps) for group in groups.values())
    return replace(population, shape=shape, projections=tuple(filter(None, projections)))


def _stays_kernel(weights: maps.Map, terms: int) -> TypeGuard[Kernel]:
    # A shortcut does better as a matrix, which has delays and an exponent of its own.
    return isinstance(weights, Kernel) and (terms == 1 or not weights.depthwise or weights.groups == 1)


def _final(weights: maps.Map, terms: int, shape: Shape) -> Synapses:
    if _stays_kernel(weights, terms) and weights.output_shape == shape:
        return maps.for_lava(weights)
    return maps.matrix(weights)


def _joined(terms: list[Term], loop: Collection[str], steps: int) -> Projection | None:
    source, offset, window, weights = terms[0]
    grouped = isinstance(weights, Kernel) and weights.groups > 1
    if len(terms) == 1 and (window == range(steps) or source in loop or grouped):
        return Projection(source=source, taps=(Tap(offset, window),), synapses=weights)
    used: list[tuple[Any, np.ndarray]] = [
        (term, channels) for term in terms if len(channels := used_channels(term.weights))
    ]
    if not used:
        return None
    taps = tuple(Tap(term.offset, term.steps, channels) for term, channels in used)
    if not isinstance(weights, Kernel):
        joined = sparse.hstack([term.weights[:, channels] for term, channels in used], format="csr")
        return Projection(source=source, taps=taps, synapses=csr_array(joined))
    weight = np.concatenate([term.weights.weight[:, channels] for term, channels in used], axis=1)
    kernel = replace(weights, weight=weight, input_shape=(weight.shape[1], *weights.input_shape[1:]))
    return Projection(source=source, taps=taps, synapses=kernel)


def used_channels(synapses: Synapses) -> np.ndarray:
    if isinstance(synapses, Kernel):
        return np.flatnonzero(synapses.weight.any(axis=(0, 2, 3)))
    return np.unique(synapses.indices[synapses.data != 0])
