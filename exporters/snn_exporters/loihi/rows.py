"""The rows of a population, which are what shares a scale."""

from collections.abc import Callable

import numpy as np

from snn_exporters.loihi.circuit import Kernel, Population, Projection


def row_count(population: Population) -> int:
    """A row is the neurons that share their weights: a channel under a convolution, else each alone."""
    return population.shape[0] if population.convolves else population.size


def by_row(population: Population, values: np.ndarray, reduce: Callable[..., np.ndarray]) -> np.ndarray:
    """From one value, or one for each element, to one for each row."""
    return reduce(np.broadcast_to(values, population.size).reshape(row_count(population), -1), axis=1)


def by_element(population: Population, rows: np.ndarray) -> np.ndarray:
    """One value if all rows agree, else one for each element."""
    return rows[:1] if (rows == rows[0]).all() else rows.repeat(population.size // len(rows))


def largest_by_row(population: Population, part: Projection) -> np.ndarray:
    if isinstance(part.synapses, Kernel):
        return abs(part.weights).reshape(row_count(population), -1).max(axis=1)
    return by_row(population, abs(part.synapses).max(axis=1).toarray().ravel(), np.max)
