"""From a NetX file, and what the data shows of its input, to a graph."""

from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import DeployError, Samples, SequenceEngine, counted, samples_to_keep, spread_batch
from snn_exporters.hdf5 import read_tree
from snn_exporters.loihi.fixed import STATE_SHIFT
from snn_exporters.netx.group import NetxGroup
from snn_exporters.netx.layers import NetxLayer, dense_weight, input_weight, kernel_weight, layers_in
from snn_exporters.netx.manifest import NetxManifest, manifest_in
from snn_exporters.netx.nodes import NetxNodes, groups_of, least_plane
from snn_exporters.netx.stored import StoredGraph, stored_network

ASSUMED_STEPS = 16
MEASURED = 16  # samples
WHERE_EXACT = (
    "By default, profile and simulate on reference, lava, loihi2 and netx run the file's own integers."
)


def read_netx(
    path: Path,
    samples: Samples | None = None,
    *,
    steps: int | None = None,
    temporal: bool | None = None,
    signal: ir.Signal | None = None,
) -> ir.Graph:
    """With `samples`, the graph's notes or warnings say how far it is from the file's integers."""
    file = NetxGroup(read_tree(path, "NetX"), str(path), [])
    layers = layers_in(file)
    if not any(layer.lif for layer in layers):
        raise file.error("has no layer of neurons")
    if manifest := manifest_in(path):
        graph = _own(file, layers, manifest, steps)
    else:
        graph = _foreign(file, layers, samples, steps, temporal)
    unscaled = graph.input_scale == 1
    counts = (
        not signal and graph.temporal and (samples.holds_counts(if_open=unscaled) if samples else unscaled)
    )
    graph = graph.with_input(signal=signal or (ir.Signal.SPIKES if counts else ir.Signal.ANALOG))
    return _with_difference(replace(graph, warnings=tuple(dict.fromkeys(file.warnings))), samples)


def _own(file: NetxGroup, layers: list[NetxLayer], manifest: NetxManifest, steps: int | None) -> StoredGraph:
    (first, *rest), interface, sources = layers, manifest.interface, list(manifest.neurons.values())
    if steps not in (None, manifest.steps):
        raise file.error(f"was exported with {manifest.steps} steps; leave out --steps")
    ir.check_steps(manifest.steps)
    temporal = prod(interface.input_shape) != prod(first.shape)
    frame = interface.input_shape[temporal:]
    sizes_fit = prod(frame) == prod(first.shape) and prod(interface.output_shape) == prod(layers[-1].shape)
    if first.lif or len(rest) != len(sources) or not sizes_fit:
        raise file.error("has layers that differ from those that its snn_deploy attribute describes")
    source = ir.Input(name="input", path="input", shape=frame, static=not temporal)
    nodes = NetxNodes(source, manifest.steps, interface.input_scale)
    nodes.reshape("input", first.shape)
    reads_out = sources[-1].role == "readout"
    output_scale = interface.output_scale if reads_out else 1
    _add_layers(nodes, rest, [each.path for each in sources], output_scale if reads_out else None)
    nodes.reshape("output", interface.output_shape)
    return StoredGraph(
        nodes=tuple(nodes.nodes),
        output=nodes.last.name,
        steps=manifest.steps,
        stored_input=interface.preprocessing.stored_input() if interface.preprocessing else None,
        readout=interface.readout,
        layout=ir.Layout.BATCH_TIME if temporal else ir.Layout.BATCH,
        lifs=nodes.lifs,
        input_scale=interface.input_scale,
        input_limit=interface.input_limit,
        output_scale=output_scale,
    )


def _foreign(
    file: NetxGroup,
    layers: list[NetxLayer],
    samples: Samples | None,
    steps: int | None,
    temporal: bool | None,
) -> StoredGraph:
    first, notes = layers[0], []
    encodes = first.kind == "input" and first.lif is not None
    frame = _frame(first, samples)
    if temporal is None:
        temporal = prod(samples.sample_shape) > prod(frame) if samples else not encodes
    if temporal and samples and samples.sample_shape:
        steps = steps or samples.sample_shape[0]
    if steps is None and "simulation" in file:
        steps = file.subgroup("simulation").integer("tSample", 1, ir.MAX_STEPS)
    if steps is None and samples:
        raise file.error("does not say how many steps a sample takes; give --steps, or data with a time axis")
    if steps is None:
        steps = ASSUMED_STEPS
        notes.append(f"{steps} steps are assumed; give --data or --steps for another number.")
    ir.check_steps(steps)
    scale = 2 * input_weight(first.group) if encodes else 1
    if encodes:
        bias = first.lif.bias_mant.item() if first.lif else 0
        notes.append(f"{first.name} takes x from 0 to 1, and adds {scale} x {bias:+} to its potential.")
    nodes = NetxNodes(ir.Input(name="input", path="input", shape=frame, static=not temporal), steps, scale)
    layers = [layer for layer in layers if layer.lif]
    _add_layers(nodes, layers, [layer.name for layer in layers], 1 if layers[-1].silent else None)
    return StoredGraph(
        nodes=tuple(nodes.nodes),
        output=nodes.last.name,
        steps=steps,
        readout=ir.Readout.STEPS,
        layout=ir.Layout.BATCH_TIME if temporal else ir.Layout.BATCH,
        output_layout=ir.Layout.BATCH_TIME,
        notes=tuple(notes),
        lifs=nodes.lifs,
        input_scale=abs(scale) or 1,
        whole_input=not encodes,
    )


def _add_layers(
    nodes: NetxNodes, layers: list[NetxLayer], paths: list[str], output_scale: float | None
) -> None:
    """With `output_scale`, the last layer gives Lava's `v` over it."""
    for layer, path in zip(layers, paths, strict=True):
        gain = 2**STATE_SHIFT / output_scale if output_scale and layer is layers[-1] else None
        if layer.lif:
            nodes.add_layer(layer, layer.lif, path, gain)


def _frame(first: NetxLayer, samples: Samples | None) -> ir.Shape:
    """The input's shape at one step. Only an input layer states it; a strided layer leaves a choice."""
    given = samples.sample_shape[-3:] if samples else ()
    if first.kind == "input":
        return first.shape
    if first.kind == "dense":
        inputs = dense_weight(first).shape[1]
        takes_whole_frames = _has_time(samples) and prod(given) == inputs
        return given if takes_whole_frames else (inputs,)
    channels = groups_of(first) * kernel_weight(first).shape[1]
    if len(given) == 3 and given[0] == channels:
        return given
    return channels, *least_plane(first)


def _has_time(samples: Samples | None) -> bool:
    return samples is not None and len(samples.sample_shape) == 4


def _with_difference(graph: StoredGraph, samples: Samples | None) -> StoredGraph:
    """Loihi truncates at each decay and rounds its input; the graph does neither."""
    unmeasured = (
        f"The float graph does not truncate its decays as Loihi does, so spikes may move. {WHERE_EXACT}"
    )
    if samples is None:
        return replace(graph, notes=(*graph.notes, unmeasured))
    batch = spread_batch(graph, samples, samples_to_keep(graph, MEASURED)).x
    try:
        network = stored_network(graph, batch)
    except DeployError as error:
        reason = f"The float graph could not be compared with the file's integers: {error}"
        return replace(graph, float_warnings=(reason,))
    exact, floats = network.trace(batch).output, SequenceEngine(graph).trace(batch).output
    error_share = np.linalg.norm(floats - exact) / (np.linalg.norm(exact) or 1)
    differing = {
        layer.path: 1 - layer.agreement
        for layer in network.layers
        if layer.agreement is not None and layer.agreement < 1
    }
    where = f"on {counted(len(batch), 'sample')}"
    if not differing and error_share < 0.001:
        same = f"The float graph gives every spike of the file's integers {where}. {WHERE_EXACT}"
        return replace(graph, notes=(*graph.notes, same))
    shares = ", ".join(f"{path} {100 * share:.3g}%" for path, share in differing.items()) or "none"
    warning = (
        "The float graph is not the file's integer network, which truncates its decays and rounds its input. "
        f"Spikes that only one of them gives, {where}: {shares}. The outputs differ by {error_share:.1%} "
        f"(root mean square). {WHERE_EXACT} Everything else starts from the float graph."
    )
    return replace(graph, float_warnings=(warning,))
