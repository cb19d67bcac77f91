"""The integer input that one projection brings, as Lava's bit-accurate `Conv` and `Sparse` give it."""

from collections.abc import Callable
from functools import cached_property
from math import prod

import numpy as np
from scipy.sparse import csr_array

from snn_deploy import ir
from snn_deploy.engine.kernels import PackedWeights
from snn_exporters.loihi.circuit import Kernel, Projection, is_dense
from snn_exporters.loihi.fixed import STATE_LIMIT
from snn_exporters.loihi.kernels import vnni
from snn_exporters.loihi.kernels.layout import channels_first, channels_last, element_order
from snn_exporters.loihi.kernels.sparse import SparseMatrix

VNNI_ABOVE = 0.03  # the firing rate from which multiplying every input beats visiting the spikes


class IntegerProjection:
    """From a source of shape `given` to a population of shape `shape`."""

    def __init__(self, projection: Projection, given: ir.Shape, shape: ir.Shape) -> None:
        self.projection, synapses = projection, projection.synapses
        self._multiply: Callable[[np.ndarray], np.ndarray]
        self._reshaped: ir.Shape | None = None
        self._channels = [tap.channels for tap in projection.taps]
        if isinstance(synapses, Kernel):
            view = (prod(given) // prod(synapses.input_shape[1:]), *synapses.input_shape[1:])
            self._reshaped = None if view == given else view
            self._multiply = _DenseWeights(synapses.weight, synapses.sources, synapses.groups)
            self._can_wrap = _can_pass_24_bits(projection)
            return
        matrix = synapses[element_order(shape)] if len(shape) == 3 else synapses
        if self._channels[0] is not None:
            place = np.argsort(element_order(given))
            self._channels = [place[channels] for channels in self._channels]
        elif len(given) == 3:
            matrix = matrix[:, element_order(given)]
        if is_dense(matrix):
            self._multiply = _DenseWeights(matrix.toarray(), np.zeros((1, 1), np.int64), groups=1)
        else:
            self._multiply = SparseMatrix(csr_array(matrix, dtype=np.int16))

    def __call__(self, source: np.ndarray, steps: range) -> np.ndarray:
        """[steps or 1, batch, elements]. A source with one step is the same at each."""
        window, *others = (tap.steps for tap in self.projection.taps)
        if len(source) > 1 or any(other != window for other in others):
            return self._sums(source, steps)
        once, open_at = self._sums(source, window[:1]), np.isin(steps, window)
        return once if open_at.all() else np.where(open_at[:, None, None], once, 0)

    def _sums(self, source: np.ndarray, steps: range) -> np.ndarray:
        x, exponent = self._tapped(source, steps), self.projection.exponent
        sums = self._multiply(x.reshape(-1, *x.shape[2:]))
        if isinstance(self.projection.synapses, Kernel):
            if self._can_wrap:
                sums = (sums << 8) >> 8
        elif exponent > 0:
            sums <<= exponent
        else:  # Lava holds signed weights doubled, and takes one off the exponent
            sums = (sums << 1) >> (1 - exponent)
        return sums.reshape(*x.shape[:2], -1)

    def _tapped(self, source: np.ndarray, steps: range) -> np.ndarray:
        """What the synapses read: the taps, joined along the channels."""
        if not isinstance(self.projection.synapses, Kernel):
            source = source.reshape(*source.shape[:2], 1, -1)
        channels, *plane = self.projection.input_shape
        parts, at = [], 0
        for tap, picked in zip(self.projection.taps, self._channels, strict=True):
            width = channels if picked is None else len(picked)
            first, stop = max(steps.start, tap.steps.start), min(steps.stop, tap.steps.stop)
            if first < stop:
                read = source[first + tap.offset : stop + tap.offset] if len(source) > 1 else source
                if self._reshaped:
                    read = channels_last(channels_first(read), self._reshaped)
                if picked is None and len(read) == len(steps):
                    return read
                place = np.s_[first - steps.start : stop - steps.start, ..., at : at + width]
                parts.append((place, read[..., _as_slice(picked)]))
            at += width
        joined = np.zeros((len(steps), source.shape[1], prod(plane), channels), source.dtype)
        for place, read in parts:
            joined[place] = read
        return joined


class _DenseWeights:
    """A convolution or a full matrix. Each kernel's weights are packed when it is first the faster one."""

    def __init__(self, weight: np.ndarray, sources: np.ndarray, groups: int) -> None:
        self._weight, self._sources, self._groups = weight, sources, groups
        fits = (
            groups == 1 and weight.shape[1] % vnni.GROUP == 0 and weight.min() >= -128 and weight.max() < 128
        )
        self._suits_vnni = fits and vnni.has_vnni()

    @cached_property
    def _by_event(self) -> PackedWeights:
        return PackedWeights(self._weight.astype(np.int32), None, self._sources, self._groups)

    @cached_property
    def _by_vnni(self) -> vnni.VnniSynapses:
        return vnni.VnniSynapses(self._weight, self._sources)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if self._suits_vnni and x.dtype == np.uint8 and np.count_nonzero(x) > VNNI_ABOVE * x.size:
            return self._by_vnni(x)
        return self._by_event(x)


def _as_slice(channels: np.ndarray | None) -> slice | np.ndarray:
    """A slice is copied much faster than a list of indices."""
    if channels is None:
        return slice(None)
    return slice(channels[0], channels[-1] + 1) if (np.diff(channels) == 1).all() else channels


def _can_pass_24_bits(projection: Projection) -> bool:
    if not isinstance(projection.source, str):  # graded spikes
        return True
    weights = projection.weights
    return weights[0].size * max(int(weights.max()), -int(weights.min())) >= STATE_LIMIT
