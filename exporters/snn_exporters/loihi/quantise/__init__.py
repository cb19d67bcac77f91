"""Turn a graph into Loihi's integers, with scales calibrated on the user's data."""

from dataclasses import replace
from math import floor, sqrt

import numpy as np

from snn_deploy import ir
from snn_deploy.errors import DeployError, Refusal
from snn_exporters.loihi import fixed
from snn_exporters.loihi.circuit import to_circuit
from snn_exporters.loihi.form import Host, Population, Role
from snn_exporters.loihi.network import LoihiNetwork
from snn_exporters.loihi.quantise.calibrate import largest_currents
from snn_exporters.loihi.quantise.report import compare_layers
from snn_exporters.loihi.quantise.rounding import HEADROOM, Rounder
from snn_exporters.loihi.ranges import fixed_point_blockers, range_faults

INPUT_LEVELS = 255


def quantise(graph: ir.Graph, calibration: np.ndarray) -> LoihiNetwork:
    """`calibration` is a sample-first batch. Ensures that every integer lies within its width on Loihi."""
    if blockers := fixed_point_blockers(graph):
        raise Refusal("run in Loihi's arithmetic", blockers)
    circuit = to_circuit(graph)
    fixed.check_input(circuit, calibration)
    peaks = largest_currents(graph, circuit, calibration)
    for population in circuit.populations:
        if not np.isfinite(peaks[population.name]).all():
            raise DeployError(f"layer {population.path} gets NaN or infinite input from the calibration data")
    peak = float(np.abs(calibration).max()) or 1.0
    counts = graph.input.signal is ir.Signal.SPIKES and np.array_equal(calibration, np.rint(calibration))
    reach = HEADROOM * peak
    rounders = [Rounder(each, peaks[each.name], circuit.steps, reach) for each in circuit.populations]
    input_scale = 1.0 if counts else _input_scale(peak, min(each.input_levels(peak) for each in rounders))
    layers = [rounder.rounded(input_scale) for rounder in rounders]
    output = next(layer for layer in layers if layer.population.name == circuit.output)
    bounded = any(map(_hush_depends_on_input, circuit.populations))
    network = LoihiNetwork(
        graph=graph,
        circuit=replace(circuit, populations=tuple(layer.population for layer in layers)),
        neurons={layer.population.name: layer.lif for layer in layers},
        exact=circuit,
        scalings={layer.population.name: layer.scaling for layer in layers},
        input_scale=input_scale,
        input_limit=min(fixed.MAX_INPUT, floor(reach * input_scale) if bounded else fixed.MAX_INPUT),
        counts_events=counts,
        output_scale=output.scale * 2**fixed.STATE_SHIFT if output.population.role is Role.READOUT else 1.0,
    )
    if faults := range_faults(network):
        raise Refusal("be held in Loihi's widths", faults)
    return replace(network, layers=compare_layers(network, layers, calibration))


def _input_scale(peak: float, levels: float) -> float:
    """8-bit pixels stay exact if the first layer has room; else they share its `levels` with the weights."""
    share = max(sqrt(levels), levels / fixed.MAX_WEIGHT, 1)
    full = 1.0 if 0.5 < peak <= 1 else peak
    return min(INPUT_LEVELS / full, share / peak)


def _hush_depends_on_input(population: Population) -> bool:
    reads_input = any(part.source is Host.INPUT for part in population.projections)
    return bool(population.hush and population.synapse_decay.any() and reads_input)
