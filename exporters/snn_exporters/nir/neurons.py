"""Discrete neurons as NIR's continuous ones, such that forward Euler gives the same steps."""

from dataclasses import replace
from typing import TypeVar

import nir
import numpy as np

from snn_deploy import ir
from snn_exporters.nir.builder import OTHER_TARGETS, NirBuilder, Wire
from snn_exporters.nir.reader.metadata import NodeRole
from snn_exporters.nir.valid import ValidLine
from snn_exporters.synapses.maps import Inexpressible

_NO_LEAK = 2.0**-60  # 1 minus this is 1, in float64 too
_TIE_MARGIN = 2.0**-40  # above the rounding of dt / tau in float64, and lost in float32
_OVERWHELMING = 2.0**100  # an input that fires a neuron whatever else it gets

EARLY_INPUT = (
    "follows a look-ahead shift of analog data, and would take in one step too many. No NIR node can hold "
    "back an analog value, and the export can wipe that step only from a LIF with a hard reset and no "
    f"synaptic decay. Put the shift after a neuron. {OTHER_TARGETS}"
)

DynamicsT = TypeVar("DynamicsT", bound=ir.Dynamics)


def takes_its_gain(node: ir.Dynamics) -> bool:
    """Whether the NIR node applies the gain. Otherwise the gain must move into the layer before it."""
    return _gain_is_leak(node) or not isinstance(node, ir.Neuron) or bool((node.gain == 1).all())


def translate_dynamics(valid: ValidLine, node: ir.Dynamics, wire: Wire, early: bool = False) -> Wire:
    """`early` says that the wire is not zero before the layer's first step."""
    wire = valid.addable(wire) if node.lag else wire
    hard_reset = isinstance(node, ir.Neuron) and node.reset is ir.Reset.TO_VALUE
    a_spike_wipes_it = hard_reset and node.synapse_decay is None
    if early and not a_spike_wipes_it:
        raise Inexpressible(EARLY_INPUT)
    if not isinstance(node, ir.Neuron):
        return _potential(valid.builder, node, wire, main=True)
    return _hard_resetting(valid, node, wire, early) if hard_reset else _subtracting(valid, node, wire)


def translate_threshold(valid: ValidLine, node: ir.Neuron, wire: Wire) -> Wire:
    """A neuron without memory or gain, whose threshold already has its ties where they must fall."""
    spikes = valid.builder.threshold(wire, node.threshold, NodeRole.LEVEL)
    return valid.gate(spikes, valid.steps_of(node)) if _fires_while_waiting(node).any() else spikes


def _fires_while_waiting(node: ir.Neuron) -> np.ndarray:
    """Which neurons fire on no input, in the steps before the layer's first."""
    fires_at_zero = node.threshold <= 0 if node.inclusive else node.threshold < 0
    return fires_at_zero & (node.lag > 0)


def _hard_resetting(valid: ValidLine, node: ir.Neuron, wire: Wire, early: bool) -> Wire:
    builder = valid.builder
    if not _is_a_leak(node.decay):
        raise Inexpressible(
            "has a hard reset and a decay outside 0 to 1, which needs a time constant that is negative or "
            f"shorter than a step. Clamp the decay. {OTHER_TARGETS}"
        )
    waiting = _fires_while_waiting(node)
    starts_charged = early or (waiting & (node.reset_value * node.decay != 0)).any()
    if node.synapse_decay is not None and (starts_charged or not _is_a_leak(node.synapse_decay)):
        node, wire = _past_the_synapse(builder, node, wire)
    if starts_charged:
        # A forced spike wipes the potential, and the next input takes away what the reset leaves.
        wire = valid.plus(wire, _OVERWHELMING, range(node.lag - 1, node.lag))
        wire = valid.plus(wire, -node.decay * node.reset_value / node.gain, range(node.lag, node.lag + 1))
    spikes = builder.add(_stock_neuron(builder, node, wire), wire, wire.shape, main=True)
    return valid.gate(spikes, valid.steps_of(node)) if starts_charged or waiting.any() else spikes


def _subtracting(valid: ValidLine, node: ir.Neuron, wire: Wire) -> Wire:
    """A leaky integrator and a threshold. What a spike takes away comes back as input, a step later."""
    builder, fed_back = valid.builder, None
    taken = node.reset_value * (node.decay if node.reset is ir.Reset.SUBTRACT else 1)
    if node.reset is not ir.Reset.NONE and taken.any():
        if node.synapse_decay is not None:
            node, wire = _past_the_synapse(builder, node, wire)
        fed_back = builder.delay(None, wire.shape, 1)
        wire = builder.sum([wire, builder.scale(fed_back, -taken / node.gain)])
    has_memory = node.decay.any() or node.synapse_decay is not None
    if has_memory or (node.gain != 1).any():
        wire = _potential(builder, node, wire)
    spikes = builder.threshold(wire, _threshold(node, 1), None, main=True)
    if _fires_while_waiting(node).any():
        spikes = valid.gate(spikes, valid.steps_of(node))
    if fed_back:
        builder.connect(spikes, fed_back.terms[0])
    return spikes


def _potential(builder: NirBuilder, node: ir.Dynamics, wire: Wire, main: bool = False) -> Wire:
    """The potential without firing. A decay that is no leak becomes a loop of Delay and Scale."""
    if _is_a_leak(node.decay) and (node.synapse_decay is None or _is_a_leak(node.synapse_decay)):
        return builder.add(_stock_integrator(builder, node, wire), wire, wire.shape, main=main)
    if node.synapse_decay is not None:
        return _potential(builder, *_past_the_synapse(builder, node, wire), main)
    before = builder.delay(None, wire.shape, 1)
    total = builder.sum([builder.times(wire, node.gain), builder.scale(before, node.decay)])
    builder.connect(potential := builder.scale(total, 1, main), before.terms[0])
    return potential


def _past_the_synapse(builder: NirBuilder, node: DynamicsT, wire: Wire) -> tuple[DynamicsT, Wire]:
    """The layer without its synapse, and the synapse's current, so that an input can bypass it."""
    assert node.synapse_decay is not None
    current = _potential(builder, replace(node, decay=node.synapse_decay, synapse_decay=None), wire)
    return replace(node, synapse_decay=None, gain=np.ones_like(node.gain)), current


def _is_a_leak(decay: np.ndarray) -> bool:
    return bool(((decay >= 0) & (decay <= 1)).all())


def _stock_neuron(builder: NirBuilder, node: ir.Neuron, wire: Wire) -> nir.NIRNode:
    """LIF gets r = 1, which all importers heed.

    That scales its input by 1 - decay. Scaling the threshold to match is exact where scaling the weights
    by the inverse is not.
    """
    scaled = node.synapse_decay is None and not _gain_is_leak(node)
    factor = np.where(scaled & (node.decay < 1), _leak(node.decay), 1)
    values = {
        "v_threshold": _threshold(node, factor),
        "v_reset": (node.reset_value * factor).astype(np.float32),
    }
    if node.synapse_decay is not None:
        kind, values = nir.CubaLIF, values | _current_based(node, builder.dt)
    elif (node.decay == 1).all():
        kind, values = nir.IF, values | {"r": np.array(1 / builder.dt)}
    else:
        r = np.where(node.decay < 1, 1, 1 / _NO_LEAK).astype(np.float32)
        kind, values = nir.LIF, values | _leaky(node, builder.dt) | {"r": r}
    return kind(**{key: builder.spread(value, wire) for key, value in values.items()})


def _stock_integrator(builder: NirBuilder, node: ir.Dynamics, wire: Wire) -> nir.NIRNode:
    if node.synapse_decay is not None:
        kind, values = nir.CubaLI, _current_based(node, builder.dt)
    elif (node.decay == 1).all():
        kind, values = nir.I, {"r": node.gain.astype(np.float64) / builder.dt}
    else:
        kind, values = nir.LI, _leaky(node, builder.dt) | {"r": node.gain / _leak(node.decay)}
    return kind(**{key: builder.spread(value, wire) for key, value in values.items()})


def _leaky(node: ir.Dynamics, dt: float) -> dict[str, np.ndarray]:
    return {"tau": dt / _leak(node.decay), "v_leak": np.zeros((), np.float32)}


def _current_based(node: ir.Dynamics, dt: float) -> dict[str, np.ndarray]:
    assert node.synapse_decay is not None
    membrane, synapse = _leak(node.decay), _leak(node.synapse_decay)
    times = {"tau_mem": dt / membrane, "tau_syn": dt / synapse}
    return times | {"r": 1 / membrane, "w_in": node.gain / synapse, "v_leak": np.zeros((), np.float32)}


def _leak(decay: np.ndarray) -> np.ndarray:
    """In float64, so that a reader gets the same float32 decay back."""
    return np.maximum(1 - decay.astype(np.float64), _NO_LEAK)


def _gain_is_leak(node: ir.Dynamics) -> bool:
    """Whether the input is scaled by 1 - decay, as in NIR's own equation with r = 1."""
    plain = node.synapse_decay is None and (node.decay < 1).all()
    return bool(plain and np.allclose(node.gain, _leak(node.decay), rtol=1e-6, atol=0))


def _threshold(node: ir.Neuron, factor: np.ndarray | float) -> np.ndarray:
    """NIR fires on `>`. A tie must fall the model's way whether a reader works in float32 or float64."""
    double = node.threshold.astype(np.float64) * factor
    single = node.threshold * np.asarray(factor, np.float32)
    if not node.inclusive:
        return np.maximum(double + abs(double) * _TIE_MARGIN, single)
    below = np.nextafter(np.minimum(double.astype(np.float32), single), np.float32(-np.inf))
    return np.where(double == 0, -np.finfo(np.float32).tiny, below)  # not a denormal, which may read as zero
