"""From a graph to its integer program, with the table that compares each layer with the float one."""

from collections.abc import Iterator, Mapping
from contextvars import Context
from dataclasses import replace
from math import ceil

import numpy as np

from snn_deploy import ir
from snn_deploy.integers.calibration import ReferenceRun, calibrate, chunks
from snn_deploy.integers.comparison import compare_layers
from snn_deploy.integers.grids import GRID_BITS
from snn_deploy.integers.network import QuantisedLayer
from snn_deploy.integers.programs import short_states
from snn_deploy.integers.programs.addends import with_counts_into_weights
from snn_deploy.integers.programs.growth import growth_in
from snn_deploy.integers.programs.inputs import centred, input_format
from snn_deploy.integers.programs.network import IntegerProgram
from snn_deploy.integers.programs.quantiser import Plan, quantised
from snn_deploy.integers.programs.ranges import Ranges
from snn_deploy.integers.programs.softmax import without_softmax
from snn_deploy.integers.programs.weights import on_grid
from snn_deploy.integers.search import with_input_range
from snn_deploy.messages.diagnostics import holding_back
from snn_deploy.passes.pipeline import TO_STREAM, run_passes
from snn_deploy.passes.zero_terms import drop_zero_terms
from snn_deploy.program import Program, Synapses, Widths, fused, lower

PROBES = 128  # the most samples that layers are compared on


def integer_program(
    graph: ir.Graph,
    calibration: np.ndarray,
    widths: Widths | None = None,
    cure: str = "Use --precision float.",
) -> IntegerProgram:
    """Weights get a scale for each channel, and other scales come from the sample-first `calibration`.

    Raises `Refusal` for the layers that have no integer form. It offers `cure`.
    """
    graph, widths = drop_zero_terms(graph), widths or Widths()
    lowered, exact = _float_programs(graph, calibration, widths)
    _, probe = calibrate(graph, calibration[:: ceil(len(calibration) / PROBES)])

    def rounded(samples: np.ndarray, limit: float | None) -> tuple[IntegerProgram, ReferenceRun]:
        ranges, growth = Ranges(exact, chunks(graph, samples)), growth_in(exact, samples)
        growing = set(growth.growing.values())
        given = input_format(graph, samples, probe.samples, exact.input.name, widths)

        def built(short: Mapping[str, float]) -> IntegerProgram:
            program, record = quantised(exact, Plan(ranges, given, short, growing), widths, cure)
            filling = growth.filling(exact, record)
            return IntegerProgram(
                graph=graph, lowered=lowered, exact=exact, program=program, record=record, filling=filling
            )

        wide = built({})
        if not (layers := short_states.candidates(wide, samples, probe) - growing):
            return wide, probe
        peaks = {name: max(ranges.state_peaks[name], growth.state_peak(exact[name])) for name in layers}
        # In a context of their own, the warnings of these trials reach no result.
        return Context().run(holding_back()(short_states.shortened), wide, peaks, probe, built), probe

    network, _ = with_input_range(graph, calibration, rounded)
    return replace(network, layers=compare_layers(network, probe, _layers(network, probe.samples)))


def _float_programs(graph: ir.Graph, samples: np.ndarray, widths: Widths) -> tuple[Program, Program]:
    """The same network in the form that is cheapest in integers; and that with its input centred."""

    def may_scale(node: Synapses) -> bool:
        """It costs up to a bit, and would spoil a grid."""
        return widths.off_grid >= GRID_BITS and not on_grid(node, widths).any()

    streamable = run_passes(graph.with_input(levels=None), TO_STREAM)
    plain = without_softmax(with_counts_into_weights(streamable, may_scale))
    program, moved = fused(lower(plain)), centred(plain, samples, may_scale)
    return program, program if moved is plain else fused(lower(moved))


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
