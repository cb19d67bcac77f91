"""Turn a graph into Loihi's integers, with the scales that err least on the user's data."""

from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np

from snn_deploy import ir
from snn_deploy.integers import ReferenceRun, calibrate, compare_layers, with_input_range
from snn_deploy.targets import Refusal
from snn_exporters.loihi import fixed
from snn_exporters.loihi.circuit import Circuit, Host, Role
from snn_exporters.loihi.lowering import to_circuit
from snn_exporters.loihi.lowering.neurons import keeps_potential_in_current
from snn_exporters.loihi.network import LoihiNetwork
from snn_exporters.loihi.quantise.inhibition import inhibition
from snn_exporters.loihi.quantise.search import ScaleSearch
from snn_exporters.loihi.widths import fixed_point_blockers, width_blockers


def quantise(graph: ir.Graph, calibration: np.ndarray, may_split: bool = True) -> LoihiNetwork:
    """`calibration` is a sample-first batch. Ensures that every integer lies within its width on Loihi.

    If it `may_split`, a matrix's outliers can get a projection of their own.
    """
    if blockers := fixed_point_blockers(graph):
        raise Refusal("run in Loihi's arithmetic", blockers)
    circuit = to_circuit(graph)
    circuit.check_input(calibration)
    build = partial(_quantised, graph, circuit, may_split)
    if circuit.input_levels:  # logic neurons must get the counts as they are
        network, reference = build(calibration, None)
    else:
        network, reference = with_input_range(graph, calibration, build)
    if blockers := width_blockers(network):
        raise Refusal("be held in Loihi's widths", blockers)
    names = (each.name for each in network.circuit.populations if each.role is not Role.LOGIC)
    layers = dict(zip(names, network.layers, strict=True))
    return replace(network, layers=compare_layers(network, reference, layers))


def _quantised(
    graph: ir.Graph, circuit: Circuit, may_split: bool, samples: np.ndarray, limit: float | None
) -> tuple[LoihiNetwork, ReferenceRun]:
    """`limit` is where the input is cut off, if it is."""
    in_current = [node.name for node in graph.neurons if keeps_potential_in_current(node, circuit.steps)]
    peaks, reference = calibrate(graph, samples, in_current)
    counts = graph.input.signal is ir.Signal.SPIKES and np.array_equal(samples, np.rint(samples))
    input_peak = None if counts else (float(abs(samples).max()) or 1.0)
    search = ScaleSearch(graph, circuit, peaks, reference, input_peak)
    first = [each for each in circuit.populations if any(p.source is Host.INPUT for p in each.projections)]
    input_scale, layers = search.best(first, may_split)
    for each in circuit.populations:
        if each not in first:
            layers |= search.best([each], may_split).layers
    ordered = [layers[each.name] for each in circuit.populations]
    input_limit = min(fixed.MAX_INPUT, ceil(limit * input_scale)) if limit else fixed.MAX_INPUT
    pulses = {
        name: inhibition(circuit, layer.population, layer.lif, input_limit) for name, layer in layers.items()
    }
    readout = circuit[circuit.output].role is Role.READOUT
    network = LoihiNetwork(
        graph=graph,
        circuit=replace(circuit, populations=tuple(layer.population for layer in ordered)),
        neurons={
            name: replace(layer.lif, inhibition=pulses[name].strength) for name, layer in layers.items()
        },
        exact=replace(circuit, populations=tuple(layer.exact for layer in ordered)),
        scalings={name: layer.scaling for name, layer in layers.items()},
        input_scale=input_scale,
        input_limit=input_limit,
        clips_input=limit is not None,
        counts_events=counts,
        output_scale=layers[circuit.output].scaling.scale.item() * 2**fixed.STATE_SHIFT if readout else 1.0,
        always_silent=all(pulse.certain for pulse in pulses.values()),
        layers=tuple(layer.summary() for layer in ordered if layer.exact.role is not Role.LOGIC),
    )
    return network, reference
