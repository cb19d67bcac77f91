"""Facts about a model that change what it costs, but no value that its graph computes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class CountingHints:
    """What counting must know of a model, and its nodes do not show. Only the profiler reads them."""

    self_weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By module path, which one-to-one recurrent weights, folded into a neuron's update, are not zero."""

    stepped: frozenset[str] = frozenset()
    """The paths of the modules that are called once for each step."""

    after_readout: frozenset[str] = frozenset()
    """The nodes that the model runs once, on its readout over time, as in `fc(spikes.mean(0))`."""

    unlike_model: str | None = None
    """Why the graph's counts are not the model's. Then they are not given."""

    events_agree: bool = False
    """Whether they are the model's under `events`, all the same."""

    warnings: tuple[str, ...] = ()
    """What older files store in place of those two."""
