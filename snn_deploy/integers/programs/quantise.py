"""From a graph to its integer program, with the table that compares each layer with the float one."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

import numpy as np

from snn_deploy import ir
from snn_deploy.integers.calibration import ReferenceRun, calibrate, chunks
from snn_deploy.integers.comparison import compare_layers
from snn_deploy.integers.network import QuantisedLayer
from snn_deploy.integers.programs.network import IntegerProgram
from snn_deploy.integers.programs.quantiser import quantised
from snn_deploy.integers.programs.ranges import Ranges
from snn_deploy.integers.search import with_input_range
from snn_deploy.program import Widths, fused, lower

PROBES = 128  # the most samples that layers are compared on


def integer_program(
    graph: ir.Graph,
    calibration: np.ndarray,
    widths: Widths | None = None,
    cure: str = "Use --precision float.",
) -> IntegerProgram:
    """Weights get a scale for each channel, and other scales come from the sample-first `calibration`.

    Raises `Refusal` for the layers that are not piecewise linear. It offers `cure`.
    """
    exact = fused(lower(graph))
    _, probe = calibrate(graph, calibration[:: ceil(len(calibration) / PROBES)])

    def rounded(samples: np.ndarray, limit: float | None) -> tuple[IntegerProgram, ReferenceRun]:
        program, record = quantised(exact, Ranges(exact, chunks(graph, samples)), widths or Widths(), cure)
        return IntegerProgram(graph=graph, exact=exact, program=program, record=record), probe

    network, _ = with_input_range(graph, calibration, rounded)
    return replace(network, layers=compare_layers(network, probe, _layers(network, probe.samples)))


def _layers(network: IntegerProgram, samples: np.ndarray) -> dict[str, QuantisedLayer]:
    graph, saturations = network.graph, network.saturations(samples)
    layers = {}
    for node in dict.fromkeys([*graph.spiking, graph[graph.output]]):
        feeding = list(_feeding(network, node.name if node in graph.spiking else network.exact.output.name))
        layers[node.name] = QuantisedLayer(
            path=node.path,
            threshold=_threshold(network, node),
            weight_error=_weight_error(network, feeding),
            overflows=sum(saturations.pop(each.path, 0) for each in feeding),
        )
    return layers


def _feeding(network: IntegerProgram, name: str) -> Iterator[ir.Node]:
    """A node of the float program, and the nodes between it and the neurons that it reads."""
    seen, waiting = set(network.exact.recorded), [name]
    while waiting:
        node = network.exact[waiting.pop()]
        yield node
        waiting += sorted(set(node.inputs) - seen)
        seen.update(node.inputs)


def _threshold(network: IntegerProgram, node: ir.Node) -> int | None:
    found = (p for p in network.record.constants if (p.node, p.quantity) == (node.name, "threshold"))
    return next((round(float(each.exact.max()) * each.scale) for each in found), None)


def _weight_error(network: IntegerProgram, nodes: list[ir.Node]) -> float:
    weights = [network.record.weights[node.name] for node in nodes if node.name in network.record.weights]
    total = sum(each.squared_size for each in weights)
    return (sum(each.squared_error for each in weights) / total) ** 0.5 if total else 0.0
