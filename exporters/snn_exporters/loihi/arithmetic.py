"""Loihi's integer arithmetic, as Lava's bit-accurate models do it, on [steps, batch, positions, channels]."""

from math import prod

import numpy as np
from numba import prange
from scipy.sparse import csr_array

from snn_deploy import ir
from snn_deploy.engine.kernels.compiling import kernel
from snn_deploy.engine.kernels.synapses import Synapses
from snn_exporters.loihi.fixed import DECAY_UNIT, STATE_LIMIT, STATE_SHIFT, Lif
from snn_exporters.loihi.form import Kernel, Projection

DENSE_ABOVE = 0.02  # the share of non-zero weights from which a matrix is kept whole
DECAY_SHIFT = DECAY_UNIT.bit_length() - 1


def channels_last(values: np.ndarray, shape: ir.Shape) -> np.ndarray:
    """From [..., elements] in PyTorch's order to [..., positions, channels]."""
    channels = shape[0] if len(shape) == 3 else prod(shape)
    return np.ascontiguousarray(values.reshape(*values.shape[:-1], channels, -1).swapaxes(-1, -2))


def channels_first(values: np.ndarray) -> np.ndarray:
    return values.swapaxes(-1, -2).reshape(*values.shape[:-2], -1)


def _order(shape: ir.Shape) -> np.ndarray:
    return channels_last(np.arange(prod(shape)), shape).ravel()


class Wires:
    """One projection, from a source of shape `given` to a population of shape `shape`."""

    def __init__(self, projection: Projection, given: ir.Shape, shape: ir.Shape) -> None:
        self.projection, self._shape = projection, shape
        synapses, taps = projection.synapses, projection.taps
        self._view: ir.Shape | None = None
        self._picks = [tap.channels for tap in taps]
        self._whole: Synapses | None = None
        self._rows: tuple[np.ndarray, ...] = ()
        if isinstance(synapses, Kernel):
            view = (prod(given) // prod(synapses.input_shape[1:]), *synapses.input_shape[1:])
            self._view = None if view == given else view
            self._whole = Synapses(synapses.weight.astype(np.int32), None, synapses.sources, synapses.groups)
            self._wraps = _can_pass_24_bits(projection)
            return
        matrix = csr_array(synapses[_order(shape)] if len(shape) == 3 else synapses, dtype=np.int32)
        if taps[0].channels is None:
            matrix = matrix[:, _order(given)] if len(given) == 3 else matrix
        else:
            place = np.argsort(_order(given))
            self._picks = [place[channels] for channels in self._picks]
        if matrix.nnz > DENSE_ABOVE * prod(matrix.shape):
            self._whole = Synapses(matrix.toarray())
        else:
            self._rows = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data

    def __call__(self, source: np.ndarray, steps: range) -> np.ndarray:
        """The input that the source brings in `steps`. A source with one step is the same at each."""
        window, *others = (tap.steps for tap in self.projection.taps)
        if len(source) > 1 or any(other != window for other in others):
            return self._sums(source, steps)
        once, open_at = self._sums(source, window[:1]), np.isin(steps, window)
        return once if open_at.all() else once * open_at[:, None, None]

    def _sums(self, source: np.ndarray, steps: range) -> np.ndarray:
        projection, x = self.projection, self._tapped(source, steps)
        frames = x.reshape(-1, *x.shape[2:])
        if self._whole is None:
            sums = np.empty((len(frames), prod(self._shape)), np.int32)
            _multiply_sparse(frames[:, 0], *self._rows, sums)
        else:
            sums = self._whole(frames)
        if not isinstance(projection.synapses, Kernel):
            # Lava holds signed weights doubled, and takes one off the exponent.
            exponent = projection.exponent
            sums = sums << exponent if exponent > 0 else (sums << 1) >> (1 - exponent)
        elif self._wraps:
            sums = (sums << 8) >> 8
        return sums.reshape(*x.shape[:2], -1)

    def _tapped(self, source: np.ndarray, steps: range) -> np.ndarray:
        if not isinstance(self.projection.synapses, Kernel):
            source = source.reshape(*source.shape[:2], 1, -1)
        taps, parts = self.projection.taps, []
        for tap, picks in zip(taps, self._picks, strict=True):
            first = min(max(steps.start, tap.steps.start), steps.stop)
            stop = max(min(steps.stop, tap.steps.stop), first)
            read = source[first + tap.offset : stop + tap.offset] if len(source) > 1 else source
            read = read if first < stop else source[:0]
            if self._view and len(read):
                read = channels_last(channels_first(read), self._view)
            parts.append((first - steps.start, stop - steps.start, read, picks))
        if len(taps) == 1 and picks is None and (len(read), stop - first) == (len(steps), len(steps)):
            return read
        channels, *plane = self.projection.input_shape
        joined = np.zeros((len(steps), source.shape[1], prod(plane), channels), source.dtype)
        at = 0
        for first, stop, read, picks in parts:
            width = channels if picks is None else len(picks)
            if first < stop:
                joined[first:stop, ..., at : at + width] = read[..., _as_slice(picks)]
            at += width
        return joined


def _as_slice(picks: np.ndarray | None) -> slice | np.ndarray:
    if picks is None:
        return slice(None)
    return slice(picks[0], picks[-1] + 1) if (np.diff(picks) == 1).all() else picks


def _can_pass_24_bits(projection: Projection) -> bool:
    return not isinstance(projection.source, str) or max(projection.largest_sums()) >= STATE_LIMIT


class Neurons:
    """The parameters of one population, spread over its elements.

    A sample has `steps` steps. After those, overflows do not count, and `inhibited` are the last of a period.
    """

    def __init__(self, lif: Lif, shape: ir.Shape, steps: int, inhibited: range = range(0)) -> None:
        bias = lif.bias_mant.astype(np.int32) << lif.bias_exp
        rows = DECAY_UNIT - 1 - lif.du, DECAY_UNIT - lif.dv, bias, lif.vth.astype(np.int32) << STATE_SHIFT
        order, feedback = _order(shape), lif.feedback.astype(np.int32) << lif.feedback_exp
        spread = (np.broadcast_to(row, prod(shape))[order] for row in (*rows, *feedback))
        self._parameters = np.stack(list(spread)).astype(np.int32)
        self._timing = steps, inhibited.start, inhibited.stop, int(lif.inhibition)

    def at_rest(self, samples: int) -> np.ndarray:
        """[batch, 2, elements]: u and v."""
        return np.zeros((samples, 2, self._parameters.shape[1]), np.int32)

    def run(
        self, inputs: np.ndarray, state: np.ndarray, span: range, spikes: np.ndarray, voltages: np.ndarray
    ) -> np.ndarray:
        """Fill `span` of `spikes`, and of `voltages` unless it is empty. Counts wraps and saturations."""
        overflows = np.zeros((len(state), 2), np.int64)
        flat = (values.reshape(len(values), *state.shape[::2]) for values in (spikes, voltages))
        timing = np.array([span.start, span.stop, *self._timing])
        _step_neurons(np.ascontiguousarray(inputs), self._parameters, timing, state, *flat, overflows)
        return overflows.sum(axis=0)


@kernel
def _multiply_sparse(
    x: np.ndarray, starts: np.ndarray, columns: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    for frame in prange(len(x)):
        for row in range(sums.shape[1]):
            total = np.int64(0)
            for entry in range(starts[row], starts[row + 1]):
                total += np.int64(weights[entry]) * np.int64(x[frame, np.uint64(columns[entry])])
            sums[frame, row] = np.int32(total)


@kernel
def _step_neurons(
    inputs: np.ndarray,
    parameters: np.ndarray,
    timing: np.ndarray,
    state: np.ndarray,
    spikes: np.ndarray,
    voltages: np.ndarray,
    overflows: np.ndarray,
) -> None:
    keep_u, keep_v, bias, threshold = parameters[0], parameters[1], parameters[2], parameters[3]
    first, stop, steps, feedbacks = timing[0], timing[1], timing[2], len(parameters) - 4
    for sample in prange(len(state)):
        u, v = state[sample, 0], state[sample, 1]
        spare = np.empty(len(u), np.int32)
        for step in range(first, stop):
            given, fired = inputs[min(step - first, len(inputs) - 1), sample], spikes[step, sample]
            inhibition = timing[5] if timing[3] <= step < timing[4] else 0
            if feedbacks or inhibition:
                for i in range(len(u)):
                    spare[i] = given[i] - inhibition
                for ago in range(min(feedbacks, step)):
                    weights, before = parameters[4 + ago], spikes[step - 1 - ago, sample]
                    for i in range(len(u)):
                        spare[i] += weights[i] * before[i]
                given = spare
            wraps, saturations = 0, 0
            for i in range(len(u)):
                # Each decay rounds towards zero, and each cast is a place where Lava holds an int32.
                kept = np.int64(u[i]) * keep_u[i]
                wide = ((kept + (DECAY_UNIT - 1) * (kept < 0)) >> DECAY_SHIFT) + (given[i] << STATE_SHIFT)
                total = np.int32(wide)
                current = np.int32(
                    total + 2 * STATE_LIMIT * (np.int64(total <= -STATE_LIMIT) - (total > STATE_LIMIT))
                )
                kept = np.int64(v[i]) * keep_v[i]
                total = np.int32(((kept + (DECAY_UNIT - 1) * (kept < 0)) >> DECAY_SHIFT) + current + bias[i])
                voltage = min(max(total, 1 - STATE_LIMIT), STATE_LIMIT - 1)
                wraps += current != wide
                saturations += voltage != total
                fired[i] = voltage > threshold[i]
                u[i], v[i] = current, 0 if voltage > threshold[i] else voltage
            if len(voltages):
                for i in range(len(v)):
                    voltages[step, sample, i] = v[i]
            if step < steps:
                overflows[sample, 0] += wraps
                overflows[sample, 1] += saturations
