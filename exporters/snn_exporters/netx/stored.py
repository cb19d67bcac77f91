"""A graph that remembers the integers that it was read from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from snn_deploy import ir
from snn_exporters.loihi.fixed import MAX_INPUT, Lif

if TYPE_CHECKING:
    from snn_exporters.netx.integers import StoredNetwork


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredGraph(ir.Graph):
    """Its weights are the file's, but for the two scales. `lifs` are the file's neurons, by node.

    With `whole_input` the file has no scale for its input, so the data must be whole numbers.
    """

    lifs: Mapping[str, Lif] = field(repr=False)
    input_scale: float = 1.0
    input_limit: int = MAX_INPUT
    output_scale: float = 1.0
    whole_input: bool = False

    def integers(self, samples: np.ndarray) -> "StoredNetwork":
        """Nothing is calibrated. The `samples` measure how far each layer of the graph is from them."""
        from snn_exporters.netx.integers import stored_network

        return stored_network(self, samples)
