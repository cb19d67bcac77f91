"""One population of Loihi's LIF neurons, stepped as Lava's bit-accurate model does it."""

from math import ceil, prod
from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.engine.kernels import INT32, LANES, Array, Call, Code, Value, Variable
from snn_exporters.loihi.fixed import DECAY_UNIT, STATE_LIMIT, STATE_SHIFT, Lif
from snn_exporters.loihi.kernels.layout import element_order

DECAY_BITS = DECAY_UNIT.bit_length() - 1
RUN = 1024  # neurons whose parameters and states stay in the first-level cache over all steps
KEEP_U, KEEP_V, BIAS, THRESHOLD, FIRST_FEEDBACK = range(5)  # the rows of the parameters


class Overflows(NamedTuple):
    """Counts of neuron updates."""

    wraps: int
    saturations: int


class _Features(NamedTuple):
    """What a kernel is compiled with. Most layers need none of it."""

    keeps_current: bool
    feedbacks: int
    records_voltages: bool


class IntegerNeurons:
    """Overflows count only in a sample's own `steps`. The `inhibited` steps get `lif.inhibition`."""

    def __init__(self, lif: Lif, shape: ir.Shape, steps: int, inhibited: range = range(0)) -> None:
        bias = lif.bias_mant.astype(np.int32) << lif.bias_exp
        threshold = lif.vth.astype(np.int32) << STATE_SHIFT
        feedback = lif.feedback.astype(np.int32) << lif.feedback_exp
        rows = DECAY_UNIT - 1 - lif.du, DECAY_UNIT - lif.dv, bias, threshold, *feedback
        order = element_order(shape)
        self._parameters = np.array([np.broadcast_to(row, prod(shape))[order] for row in rows], np.int32)
        self._keeps_current, self._feedbacks = bool(self._parameters[KEEP_U].any()), len(feedback)
        self._timing = steps, inhibited.start, inhibited.stop, int(lif.inhibition)

    def at_rest(self, samples: int) -> np.ndarray:
        """[batch, 2, elements]: u and v."""
        return np.zeros((samples, 2, self._parameters.shape[1]), np.int32)

    def run(
        self, inputs: np.ndarray, state: np.ndarray, span: range, spikes: np.ndarray, voltages: np.ndarray
    ) -> Overflows:
        """Fill `span` of `spikes`, and of `voltages` unless it is empty. `inputs` has those steps, or one."""
        samples, _, size = state.shape
        jobs = samples * ceil(size / RUN)
        overflows = np.zeros((jobs, 2), np.int64)
        features = _Features(self._keeps_current, self._feedbacks, len(voltages) > 0)
        arrays = np.ascontiguousarray(inputs, np.int32), self._parameters, state, spikes, voltages, overflows
        numbers = samples, size, len(inputs), span.start, span.stop, *self._timing
        Call(_advance, (features,), jobs, *arrays, *numbers, work=len(span) * samples * size).run()
        return Overflows(*overflows.sum(axis=0).tolist())


def _advance(
    code: Code,
    features: _Features,
    job: Value,
    inputs: Array,
    parameters: Array,
    state: Array,
    spikes: Array,
    voltages: Array,
    overflows: Array,
    samples: Value,
    size: Value,
    input_steps: Value,
    first: Value,
    stop: Value,
    counted_steps: Value,
    inhibited_from: Value,
    inhibited_to: Value,
    inhibition: Value,
) -> None:
    """One run of neurons, for one sample."""
    start, sample = job // samples * RUN, job % samples
    u, v = (state + (sample * 2 + index) * size + start for index in range(2))
    rows = [parameters + size * row + start for row in range(FIRST_FEEDBACK + features.feedbacks)]

    def frame(values: Array, step: Value) -> Array:
        return values + (step * samples + sample) * size + start

    with code.loop(first, stop) as step:
        given = frame(inputs, (step - first).at_most(input_steps - 1))
        inhibits = ((step >= inhibited_from) & (step < inhibited_to)).picks(inhibition, 0).to(INT32)
        wraps, saturations = _Counter(code), _Counter(code)
        for at, width in code.in_lanes((size - start).at_most(RUN)):
            total = given.load(at, width) - inhibits.spread(width)
            for ago, weights in enumerate(rows[FIRST_FEEDBACK:], start=1):
                fired = frame(spikes, (step - ago).at_least(0)).load(at, width).to(INT32)
                total += (step >= ago).picks(fired * weights.load(at, width), 0)
            unwrapped = total << STATE_SHIFT
            if features.keeps_current:
                unwrapped += _decayed(u.load(at, width), rows[KEEP_U].load(at, width))
            current = _wrapped(unwrapped)
            wraps.add(current.differs(unwrapped) | (_magnitude(total) >= 1 << (31 - STATE_SHIFT)))
            unlimited = _decayed(v.load(at, width), rows[KEEP_V].load(at, width))
            unlimited += current + rows[BIAS].load(at, width)
            voltage = unlimited.at_least(1 - STATE_LIMIT).at_most(STATE_LIMIT - 1)
            saturations.add(voltage.differs(unlimited))
            fires = voltage > rows[THRESHOLD].load(at, width)
            frame(spikes, step)[at] = fires.to(spikes.element)
            v[at] = voltage = fires.picks(voltage.like(0), voltage)
            if features.keeps_current:
                u[at] = current
            if features.records_voltages:
                frame(voltages, step)[at] = voltage
        with code.when(step < counted_steps):
            overflows[job * 2] += wraps.total()
            overflows[job * 2 + 1] += saturations.total()


class _Counter:
    """Counts true lanes, in both loops of `Code.in_lanes`."""

    def __init__(self, code: Code) -> None:
        self._counts = {width: Variable(code.number(0, INT32).spread(width)) for width in (LANES, 1)}

    def add(self, truths: Value) -> None:
        self._counts[truths.width].value += truths.to(INT32)

    def total(self) -> Value:
        return self._counts[LANES].value.total() + self._counts[1].value.total()


def _decayed(state: Value, keep: Value) -> Value:
    """state x keep / 4096, rounded towards zero. Taken in two parts, no product passes 32 bits."""
    size = _magnitude(state)
    kept = (size >> DECAY_BITS) * keep + ((size & (DECAY_UNIT - 1)) * keep >> DECAY_BITS)
    return (state < 0).picks(kept * -1, kept)


def _wrapped(current: Value) -> Value:
    """Lava adds or subtracts the range once, however far outside it the current lies."""
    raised = (current > -STATE_LIMIT).picks(current, current + 2 * STATE_LIMIT)
    return (current > STATE_LIMIT).picks(current - 2 * STATE_LIMIT, raised)


def _magnitude(value: Value) -> Value:
    return (value < 0).picks(value * -1, value)
