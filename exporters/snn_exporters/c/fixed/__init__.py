"""The network in integers: int8 weights with a scale for each channel, and 32-bit states."""

from dataclasses import replace
from math import ceil

import numpy as np

from snn_deploy import ir
from snn_deploy.errors import Refusal
from snn_deploy.integers.calibration import calibrate, chunks
from snn_deploy.integers.search import with_input_range
from snn_exporters.c.fixed.calibration import Calibration
from snn_exporters.c.fixed.formats import Scales
from snn_exporters.c.fixed.network import CNetwork
from snn_exporters.c.fixed.quantiser import Quantiser, input_format
from snn_exporters.c.fixed.report import compared_layers
from snn_exporters.c.lowering import float_program
from snn_exporters.c.program import Program

PROBES = 128  # the most samples that layers are compared on


def quantise(graph: ir.Graph, samples: np.ndarray) -> CNetwork:
    """`samples` is a sample-first batch, from which the scales come."""
    exact = float_program(graph)
    _, probe = calibrate(graph, samples[:: ceil(len(samples) / PROBES)])
    network, _ = with_input_range(graph, samples, lambda within, _: (_rounded(graph, exact, within), probe))
    return replace(network, layers=compared_layers(network, probe))


def _rounded(graph: ir.Graph, exact: Program, samples: np.ndarray) -> CNetwork:
    calibration = Calibration(exact, chunks(graph, samples))
    given = input_format(exact, calibration.peak(exact.input.name))
    result = Quantiser(exact, calibration, given)
    if result.blockers:
        raise Refusal("run in C's integers", result.blockers)
    step = result.output.single_scale * (graph.steps if graph.readout is ir.Readout.MEAN else 1)
    return CNetwork(
        graph=graph,
        exact=exact,
        program=result.program,
        ledger=result.ledger,
        step_output=result.output,
        scales=Scales(given.single_scale, step, result.result.single_scale),
    )
