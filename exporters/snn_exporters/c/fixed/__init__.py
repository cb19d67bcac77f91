"""The network in integers: int8 weights with a scale for each channel, and 32-bit states."""

from dataclasses import replace
from math import ceil

import numpy as np

from snn_deploy import ir
from snn_deploy.integers.calibration import calibrate, chunks
from snn_deploy.integers.search import with_input_range
from snn_deploy.messages.errors import Refusal
from snn_exporters.c.fixed.calibration import ProgramCalibration
from snn_exporters.c.fixed.comparison import compared_layers
from snn_exporters.c.fixed.formats import InterfaceScales
from snn_exporters.c.fixed.network import CNetwork
from snn_exporters.c.fixed.quantiser import input_format, quantised
from snn_exporters.c.lowering import float_program
from snn_exporters.c.program import StepProgram

PROBES = 128  # the most samples that layers are compared on


def quantise(graph: ir.Graph, samples: np.ndarray) -> CNetwork:
    """`samples` is a sample-first batch, from which the scales come."""
    exact = float_program(graph)
    _, probe = calibrate(graph, samples[:: ceil(len(samples) / PROBES)])
    network, _ = with_input_range(graph, samples, lambda within, _: (_rounded(graph, exact, within), probe))
    return replace(network, layers=compared_layers(network, probe))


def _rounded(graph: ir.Graph, exact: StepProgram, samples: np.ndarray) -> CNetwork:
    calibration = ProgramCalibration(exact, chunks(graph, samples))
    given = input_format(exact, calibration.peak(exact.input.name))
    result = quantised(exact, calibration, given)
    if result.blockers:
        raise Refusal("run in C's integers", result.blockers)
    step_scale = result.step_output.single_scale
    if graph.readout is ir.Readout.MEAN:  # the C function `step` gives its output at the scale of the mean
        step_scale *= graph.steps
    return CNetwork(
        graph=graph,
        exact=exact,
        program=result.program,
        record=result.record,
        step_output=result.step_output,
        scales=InterfaceScales(given.single_scale, step_scale, result.output.single_scale),
    )
