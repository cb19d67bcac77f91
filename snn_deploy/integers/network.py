"""A network in a target's integers, as the core sees it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from snn_deploy import ir


@dataclass(frozen=True)
class QuantisedLayer:
    """One layer on the calibration data.

    `weight_error` is the rounding error over the size of the weights, both as root mean squares.
    `overflows` counts updates in which the current wrapped or the potential saturated. `agreement` is
    the share of the spikes of either network that both give; `agreement_alone` is the same when the layer
    is fed the float network's spikes, so it is low only where the error arises. A readout has neither.
    """

    path: str
    threshold: int | None
    weight_error: float
    overflows: int
    agreement: float | None = None
    agreement_alone: float | None = None


@dataclass(frozen=True)
class Rounding:
    """One quantity of the graph's node `name`, as the integers give it and as the float form does.

    Both are in the same unit, and the check fails where they differ by more than `error`. Derive that bound
    from the step sizes: one taken from the difference itself could never fail. The `quantity` "current" is
    [T, B, ...]; any other, such as "threshold", is a parameter.
    """

    name: str
    quantity: str
    integer: np.ndarray
    exact: np.ndarray
    error: np.ndarray | float


@dataclass(frozen=True)
class WeightGrid:
    """By output channel, the largest weight `spans` so many integer steps. Past `most` it is clipped."""

    spans: np.ndarray
    most: float


class IntegerNetwork(ABC):
    """What `Target.quantise` gives: the integers, with the engine that an artefact must equal bit for bit."""

    graph: ir.Graph
    layers: tuple[QuantisedLayer, ...] = ()
    original = False  # the integers came from a file, so they are the model and the graph approximates them

    @abstractmethod
    def run(self, batch: np.ndarray, forced: ir.Spikes | None = None) -> ir.Trace:
        """Each layer's own spikes, and the output node's steps [T, B, *shape] in the model's units."""

    def trace(self, batch: np.ndarray, record: bool = False) -> ir.Trace:
        """The output after the readout, with the spikes if `record`. `Target.run` must give the same."""
        steps = self.run(batch)
        output = np.ascontiguousarray(self.graph.read_out(steps.output), np.float32)
        return ir.Trace(output, steps.spikes if record else {})

    def weights_in_use(self) -> Mapping[str, np.ndarray]:
        """By the name of a layer of the graph, which of its weights are not zero once they are rounded."""
        return {}

    def float_form(self) -> ir.Source | None:
        """The form that was rounded, if that is not the graph itself. It is checked against the graph."""
        return None

    def grids(self) -> dict[str, WeightGrid]:
        """For `tune`, by the name of a layer with weights. One left out has a scale for each channel."""
        return {}

    def roundings(self, batch: np.ndarray, spikes: ir.Spikes) -> Iterable[Rounding]:
        """Each layer's current when it is fed `spikes`, and its parameters. A layer left out is warned of."""
        return ()
