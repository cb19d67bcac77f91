"""Linear maps between flat vectors. A chain of them stays a convolution where it can."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from snn_deploy.ir import Shape, window_sources

MAX_SYNAPSES = 2**26  # of one map that is not a convolution
SMALL_MATRIX = 2**21  # synapses; up to here one matrix beats a convolution with a correction
ELSEWHERE = "Use --target c or onnx."


class Inexpressible(Exception):
    """Gives the reason and the way out, as the rest of a sentence that starts with the layer."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Kernel:
    """A 2-D cross-correlation. `padding` comes before each axis; `output_shape` decides what follows."""

    weight: np.ndarray  # (out, in / groups, height, width)
    input_shape: Shape
    output_shape: Shape
    stride: Shape = (1, 1)
    padding: Shape = (0, 0)
    dilation: Shape = (1, 1)
    groups: int = 1

    @property
    def geometry(self) -> tuple[object, ...]:
        """All but the weights and the number of input channels."""
        sliding = self.weight.shape[2:], self.stride, self.padding, self.dilation
        return self.input_shape[1:], self.output_shape, self.groups, *sliding

    @property
    def depthwise(self) -> bool:
        return self.groups == self.input_shape[0] == self.output_shape[0]

    @cached_property
    def sources(self) -> np.ndarray:
        """[taps, output positions]: the input position that each tap reads, or -1."""
        planes = self.input_shape[1:], self.output_shape[1:]
        return window_sources(*planes, self.weight.shape[2:], self.stride, self.padding, self.dilation)


@dataclass(frozen=True, eq=False)
class Scale:
    values: np.ndarray  # one for each element


Map: TypeAlias = Scale | Kernel | csr_array


def scale(values: np.ndarray | float, shape: Shape) -> Scale:
    return Scale(np.broadcast_to(np.asarray(values, np.float32), shape).reshape(-1))


def compose(outer: Map, inner: Map) -> list[Map]:
    """Maps whose sum is `outer` applied after `inner`."""
    match outer, inner:
        case (Scale(values), other) | (other, Scale(values)) if (values == 1).all():
            return [other]
        case Scale(first), Scale(second):
            return [Scale(first * second)]
        case Scale(values), Kernel() as kernel if _by_channel(values, kernel.output_shape):
            return [_fold(_depthwise(values, kernel.output_shape), kernel)]
        case Kernel() as kernel, Scale(values) if _by_channel(values, kernel.input_shape):
            return [_fold(kernel, _depthwise(values, kernel.input_shape))]
        case Kernel() as second, Kernel() as first if second.input_shape == first.output_shape:
            folded, correction = _fold(second, first), _border_correction(second, first)
            if correction is None:
                return [folded]
            small = folded.weight.size * prod(folded.output_shape[1:]) <= SMALL_MATRIX
            return [matrix(folded) + correction] if small else [folded, correction]
    return [_product(matrix(outer), matrix(inner))]


def summed(first: Map, second: Map) -> Map | None:
    """The sum as one map, unless that would spoil a convolution."""
    if isinstance(first, Scale) and isinstance(second, Scale):
        return Scale(first.values + second.values)
    if isinstance(first, Kernel) and isinstance(second, Kernel) and first.geometry == second.geometry:
        return replace(first, weight=first.weight + second.weight)
    if isinstance(first, csr_array) and isinstance(second, csr_array):
        return first + second
    return None


def matrix(given: Map) -> csr_array:
    if isinstance(given, Scale):
        return csr_array(sparse.diags(given.values, format="csr"))
    return _kernel_matrix(given) if isinstance(given, Kernel) else given


def conv_matrix(weight: np.ndarray, sources: np.ndarray, groups: int, plane: int) -> csr_array:
    """A convolution of any rank over channels of `plane` inputs, where `sources` is as `Kernel.sources`."""
    outputs, inputs = weight.shape[:2]
    check_size(np.count_nonzero(sources >= 0) * outputs * inputs)
    rows, columns, values = [], [], []
    for weights, read in zip(weight.reshape(outputs, inputs, -1).transpose(2, 0, 1), sources, strict=True):
        (output, given), targets = np.nonzero(weights), np.flatnonzero(read >= 0)
        channel = output // (outputs // groups) * inputs + given
        rows.append(np.add.outer(output * len(read), targets, dtype=np.int32).ravel())
        columns.append(np.add.outer(channel * plane, read[targets], dtype=np.int32).ravel())
        values.append(weights[output, given].repeat(len(targets)))
    shape = outputs * sources.shape[1], inputs * groups * plane
    return csr_array((np.concatenate(values), (np.concatenate(rows), np.concatenate(columns))), shape=shape)


def stored(given: Map) -> int:
    """The number of weights that it keeps."""
    if isinstance(given, Scale):
        return given.values.size
    return given.weight.size if isinstance(given, Kernel) else given.nnz


def as_kernel(given: Map, shape: Shape) -> Map:
    """A scale for each channel of a map is a convolution too."""
    if isinstance(given, Scale) and len(shape) == 3 and _by_channel(given.values, shape):
        return _depthwise(given.values, shape)
    return given


def with_even_padding(kernel: Kernel, most_groups: int) -> Kernel:
    """The same map with equal padding at both ends and few groups. Zero weights make up the difference."""
    kernel = _regrouped(kernel, max(n for n in range(1, most_groups + 1) if kernel.groups % n == 0))
    before, stride = np.array(kernel.padding), np.array(kernel.stride)
    least = _reach(kernel) - kernel.input_shape[1:] - before
    after = np.clip(before, least, least + stride - 1)
    if (after == before).all():
        return kernel
    padding = np.maximum(before, after)
    zeros = (0, 0), (0, 0), *zip(padding - before, padding - after, strict=True)
    weight = np.pad(_undilated(kernel), zeros)
    return replace(kernel, weight=weight, padding=tuple(padding.tolist()), dilation=(1, 1))


def regrouped(weight: np.ndarray, groups: int, fewer: int) -> np.ndarray:
    """A convolution's weight for `fewer` groups, each holding a block diagonal of the earlier ones."""
    (outputs, inputs, *window), joined = weight.shape, groups // fewer
    blocks = np.zeros((outputs, joined, inputs, *window), weight.dtype)
    blocks[np.arange(outputs), np.arange(outputs) // (outputs // groups) % joined] = weight
    return blocks.reshape(outputs, -1, *window)


def check_size(synapses: int) -> None:
    if synapses > MAX_SYNAPSES:
        raise Inexpressible(
            f"needs {synapses:,} separate synapses with the layers and steps before it, and the limit is "
            f"{MAX_SYNAPSES:,}. Put a neuron between them, or use --target c or onnx."
        )


def _by_channel(values: np.ndarray, shape: Shape) -> bool:
    """Whether each channel has one value."""
    planes = values.reshape(shape[0], -1)
    return bool((planes == planes[:, :1]).all())


def _depthwise(values: np.ndarray, shape: Shape) -> Kernel:
    weight = values.reshape(shape)[:, None, :1, :1]
    return Kernel(weight=weight, input_shape=shape, output_shape=shape, groups=shape[0])


def _span(kernel: Kernel) -> np.ndarray:
    return (np.array(kernel.weight.shape[2:]) - 1) * kernel.dilation + 1


def _reach(kernel: Kernel) -> np.ndarray:
    """The extent of the padded input that the kernel reads."""
    return (np.array(kernel.output_shape[1:]) - 1) * kernel.stride + _span(kernel)


def _undilated(kernel: Kernel) -> np.ndarray:
    weight = np.zeros((*kernel.weight.shape[:2], *_span(kernel)), kernel.weight.dtype)
    weight[:, :, :: kernel.dilation[0], :: kernel.dilation[1]] = kernel.weight
    return weight


def _regrouped(kernel: Kernel, groups: int) -> Kernel:
    if groups == kernel.groups:
        return kernel
    return replace(kernel, weight=regrouped(kernel.weight, kernel.groups, groups), groups=groups)


def _fold(outer: Kernel, inner: Kernel) -> Kernel:
    """One kernel for both. It reads the outer one's padding as outputs of the inner one, not as zeros."""
    if not (inner.depthwise or outer.depthwise):
        outer, inner = _regrouped(outer, 1), _regrouped(inner, 1)
    left, right = outer.weight, inner.weight
    if inner.depthwise:
        by_group = right.reshape(outer.groups, -1, *right.shape[2:])
        right = np.repeat(by_group, len(left) // outer.groups, axis=0) if outer.groups > 1 else by_group
    gaps = np.multiply(outer.dilation, inner.stride)
    dilation = inner.dilation if left.shape[2:] == (1, 1) else (1, 1)
    if right.shape[2:] == (1, 1) and inner.depthwise:
        weight, dilation = left * right, tuple(gaps.tolist())
    else:
        spread = _undilated(replace(inner, weight=right)) if dilation == (1, 1) else right
        weight = _overlaid(left, spread, gaps, elementwise=inner.depthwise or outer.depthwise)
    return Kernel(
        weight=weight,
        input_shape=inner.input_shape,
        output_shape=outer.output_shape,
        stride=tuple(np.multiply(inner.stride, outer.stride).tolist()),
        padding=tuple((np.multiply(inner.stride, outer.padding) + inner.padding).tolist()),
        dilation=dilation,
        groups=outer.groups if inner.depthwise else inner.groups,
    )


def _overlaid(left: np.ndarray, right: np.ndarray, gaps: np.ndarray, elementwise: bool) -> np.ndarray:
    """A copy of `right` at each position of `left`, `gaps` apart, weighted by that position."""
    height, width = right.shape[2:]
    span = (np.array(left.shape[2:]) - 1) * gaps + (height, width)
    check_size(len(left) * right.shape[1] * int(span.prod()))
    weight = np.zeros((len(left), right.shape[1], *span), np.float32)
    for row, column in np.ndindex(left.shape[2:]):
        mix = left[:, :, row, column]
        part = mix[:, :, None, None] * right if elementwise else np.tensordot(mix, right, 1)
        weight[:, :, row * gaps[0] :, column * gaps[1] :][:, :, :height, :width] += part
    return weight


def _border_correction(outer: Kernel, inner: Kernel) -> csr_array | None:
    """What cancels the inner outputs that `_fold` invents in the padding, where those read real inputs."""
    shape = (inner.output_shape[0], *_reach(outer).tolist())
    padding = np.multiply(inner.stride, outer.padding) + inner.padding
    wide = replace(inner, output_shape=shape, padding=tuple(padding.tolist()))
    invented = wide.sources.max(axis=0).reshape(shape[1:]) >= 0
    invented[outer.padding[0] :, outer.padding[1] :][: inner.output_shape[1], : inner.output_shape[2]] = False
    if not invented.any():
        return None
    reads = _kernel_matrix(replace(outer, input_shape=shape, padding=(0, 0)), inputs=invented)
    return -_product(reads, _kernel_matrix(wide, outputs=invented))


def _kernel_matrix(
    kernel: Kernel, inputs: np.ndarray | None = None, outputs: np.ndarray | None = None
) -> csr_array:
    """`inputs` and `outputs` are masks of the positions to keep."""
    sources = kernel.sources
    if inputs is not None:
        sources = np.where(inputs.flat[sources], sources, -1)
    if outputs is not None:
        sources = np.where(outputs.ravel(), sources, -1)
    return conv_matrix(kernel.weight, sources, kernel.groups, prod(kernel.input_shape[1:]))


def _product(outer: csr_array, inner: csr_array) -> csr_array:
    products = int(np.bincount(outer.indices, minlength=outer.shape[1]) @ np.diff(inner.indptr))
    check_size(min(products, outer.shape[0] * inner.shape[1]))
    return outer @ inner
