"""Discrete neurons as NIR's continuous ones, such that forward Euler gives the same steps."""

from dataclasses import replace
from typing import TypeVar

import nir
import numpy as np

from snn_deploy import ir
from snn_exporters.nir.circuit import Circuit, Inexpressible, Wire
from snn_exporters.nir.valid import ValidLine

_NO_LEAK = 2.0**-60  # 1 minus this is 1, in float64 too
_TIE_MARGIN = 2.0**-40  # above the rounding of dt / tau in float64, and lost in float32
_OVERWHELMING = 2.0**100  # an input that fires a neuron whatever else it gets

EARLY = (
    "follows a look-ahead shift on analog data, whose first step it would also take in. No NIR node can "
    "hold back an analog value, and it is wiped only in a layer that was captured as a plain LIF with a hard "
    "reset and no synaptic decay. Put the shift after a neuron, or use --target onnx."
)

Layer = TypeVar("Layer", bound=ir.Dynamics)


def takes_its_gain(node: ir.Dynamics) -> bool:
    """Whether the NIR node applies the gain. Otherwise the gain must move into the layer before it."""
    return _gain_is_leak(node) or not isinstance(node, ir.Neuron) or bool((node.gain == 1).all())


def translate_dynamics(valid: ValidLine, node: ir.Dynamics, wire: Wire, early: bool = False) -> Wire:
    """`early` says that the wire is not zero before the layer's first step."""
    circuit = valid.circuit
    wire = valid.reachable(wire) if node.lag else wire
    resets = isinstance(node, ir.Neuron) and node.reset is ir.Reset.TO_VALUE
    if early and not (resets and node.synapse_decay is None):
        raise Inexpressible(EARLY)
    if not isinstance(node, ir.Neuron):
        return _potential(circuit, node, wire, main=True)
    at_rest = node.threshold <= 0 if node.inclusive else node.threshold < 0
    restless = bool(node.lag and at_rest.any())
    if not resets:
        return _subtracting(valid, node, wire, restless)
    if not _is_a_leak(node.decay):
        raise Inexpressible(
            "has a hard reset and a decay outside 0 to 1, which no time constant gives. "
            "Clamp the decay, or use --target onnx."
        )
    disturbed = early or (restless and (at_rest * node.reset_value * node.decay).any())
    if node.synapse_decay is not None and (disturbed or not _is_a_leak(node.synapse_decay)):
        node, wire = _past_the_synapse(circuit, node, wire)
    if disturbed:
        # A forced spike wipes the potential, and the next input takes away what the reset leaves.
        wire = valid.plus(wire, _OVERWHELMING, range(node.lag - 1, node.lag))
        wire = valid.plus(wire, -node.decay * node.reset_value / node.gain, range(node.lag, node.lag + 1))
    spikes = circuit.add(_resetting(circuit, node, wire), wire, wire.shape, main=True)
    return valid.gate(spikes, valid.steps_of(node)) if restless or disturbed else spikes


def _subtracting(valid: ValidLine, node: ir.Neuron, wire: Wire, restless: bool) -> Wire:
    """A leaky integrator and a threshold. What a spike takes away comes back as input, a step later."""
    circuit, fed_back = valid.circuit, None
    taken = node.reset_value * (node.decay if node.reset is ir.Reset.SUBTRACT else 1)
    if node.reset is not ir.Reset.NONE and taken.any():
        if node.synapse_decay is not None:
            node, wire = _past_the_synapse(circuit, node, wire)
        fed_back = circuit.delay(None, wire.shape, 1)
        wire = circuit.sum([wire, circuit.scale(fed_back, -taken / node.gain)])
    if node.decay.any() or node.synapse_decay is not None or (node.gain != 1).any():
        wire = _potential(circuit, node, wire)
    spikes = circuit.threshold(wire, _threshold(node, 1), None, main=True)
    spikes = valid.gate(spikes, valid.steps_of(node)) if restless else spikes
    if fed_back:
        circuit.connect(spikes, fed_back.terms[0])
    return spikes


def _potential(circuit: Circuit, node: ir.Dynamics, wire: Wire, main: bool = False) -> Wire:
    if _is_a_leak(node.decay) and (node.synapse_decay is None or _is_a_leak(node.synapse_decay)):
        return circuit.add(_integrator(circuit, node, wire), wire, wire.shape, main=main)
    if node.synapse_decay is not None:
        return _potential(circuit, *_past_the_synapse(circuit, node, wire), main)
    before = circuit.delay(None, wire.shape, 1)
    total = circuit.sum([circuit.times(wire, node.gain), circuit.scale(before, node.decay)])
    circuit.connect(potential := circuit.scale(total, 1, main), before.terms[0])
    return potential


def _past_the_synapse(circuit: Circuit, node: Layer, wire: Wire) -> tuple[Layer, Wire]:
    """The layer without its synapse, and the synapse's current, so that an input can bypass it."""
    assert node.synapse_decay is not None
    current = _potential(circuit, replace(node, decay=node.synapse_decay, synapse_decay=None), wire)
    return replace(node, synapse_decay=None, gain=np.ones_like(node.gain)), current


def _is_a_leak(decay: np.ndarray) -> bool:
    return bool(((decay >= 0) & (decay <= 1)).all())


def _resetting(circuit: Circuit, node: ir.Neuron, wire: Wire) -> nir.NIRNode:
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
        kind, values = nir.CubaLIF, values | _current_based(node, circuit.dt)
    elif (node.decay == 1).all():
        kind, values = nir.IF, values | {"r": np.array(1 / circuit.dt)}
    else:
        r = np.where(node.decay < 1, 1, 1 / _NO_LEAK).astype(np.float32)
        kind, values = nir.LIF, values | _leaky(node, circuit.dt) | {"r": r}
    return kind(**{key: circuit.spread(value, wire) for key, value in values.items()})


def _integrator(circuit: Circuit, node: ir.Dynamics, wire: Wire) -> nir.NIRNode:
    if node.synapse_decay is not None:
        kind, values = nir.CubaLI, _current_based(node, circuit.dt)
    elif (node.decay == 1).all():
        kind, values = nir.I, {"r": node.gain.astype(np.float64) / circuit.dt}
    else:
        kind, values = nir.LI, _leaky(node, circuit.dt) | {"r": node.gain / _leak(node.decay)}
    return kind(**{key: circuit.spread(value, wire) for key, value in values.items()})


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
