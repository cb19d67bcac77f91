"""Join the terms of a population's input into as few projections as will hold them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from snn_deploy.ir import Shape
from snn_exporters.loihi.circuit import Kernel, KernelOrMatrix, Population, Projection, Tap
from snn_exporters.synapses import maps
from snn_exporters.synapses.sums import WeightedTrain, merged

MAX_GROUPS = 127  # Lava keeps the number in an int8


def connected(
    population: Population, ports: Sequence[Sequence[WeightedTrain]], loop: Collection[str], steps: int
) -> Population:
    """`ports` holds the terms of each input.

    `loop` names the populations in a loop with this one, from which there may be no step to spare.
    """
    ports = [
        # A scale by channel stays a convolution, since NetX has none after a matrix.
        [terms[0]._replace(weights=maps.as_kernel(terms[0].weights, population.shape))]
        if len(terms) == 1
        else terms
        for terms in ports
    ]
    kernels = [term.weights for terms in ports for term in terms if _stays_kernel(term.weights, len(terms))]
    population = replace(population, shape=kernels[0].output_shape if kernels else population.shape)
    projections = (
        replace(projection, port=port)
        for port, terms in enumerate(ports)
        for projection in _projections(population, terms, loop, steps)
    )
    return replace(population, projections=tuple(projections))


def _projections(
    population: Population, terms: Sequence[WeightedTrain], loop: Collection[str], steps: int
) -> Iterator[Projection]:
    """Terms from one source share a projection, as its taps. Those need a relay, and so one more step."""
    final = [term._replace(weights=_final(term.weights, len(terms), population.shape)) for term in terms]
    groups: dict[object, list[WeightedTrain]] = {}  # by source and geometry, or one term by its index
    for index, term in enumerate(merged(final)):
        kernel = term.weights if isinstance(term.weights, Kernel) else None
        own_older_spikes = term.source == population.name and term.offset < -1
        has_time_for_a_relay = term.source not in loop or own_older_spikes
        if not has_time_for_a_relay or _is_grouped(term.weights):
            groups[index] = [term]
        else:
            groups.setdefault((term.source, kernel.geometry if kernel else None), []).append(term)
    return filter(None, (_joined(group, loop, steps) for group in groups.values()))


def _is_grouped(weights: maps.Map) -> bool:
    return isinstance(weights, Kernel) and weights.groups > 1


def _stays_kernel(weights: maps.Map, terms: int) -> TypeGuard[Kernel]:
    # A shortcut does better as a matrix, which has delays and an exponent of its own.
    if not isinstance(weights, Kernel):
        return False
    is_shortcut = terms > 1 and weights.depthwise and weights.groups > 1
    return not is_shortcut


def _final(weights: maps.Map, terms: int, shape: Shape) -> KernelOrMatrix:
    if _stays_kernel(weights, terms) and weights.output_shape == shape:
        return maps.with_even_padding(weights, MAX_GROUPS)
    return maps.matrix(weights)


def _joined(terms: list[WeightedTrain], loop: Collection[str], steps: int) -> Projection | None:
    source, offset, window, weights = terms[0]
    keeps_every_channel = window == range(steps) or source in loop or _is_grouped(weights)
    if len(terms) == 1 and keeps_every_channel:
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


def used_channels(synapses: KernelOrMatrix) -> np.ndarray:
    if isinstance(synapses, Kernel):
        return np.flatnonzero(synapses.weight.any(axis=(0, 2, 3)))
    return np.unique(synapses.indices[synapses.data != 0])
