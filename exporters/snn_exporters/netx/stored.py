"""A graph that remembers the integers that it was read from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from snn_deploy import ir
from snn_exporters.loihi.fixed import MAX_INPUT, Lif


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
