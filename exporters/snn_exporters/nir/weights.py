"""Convolutions and matrices in the forms that `nir.read` accepts: ungrouped, square and evenly padded."""

from dataclasses import dataclass, replace
from math import prod

import nir
import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.nir_reader.metadata import Role
from snn_deploy.ir.windows import windowed_shape
from snn_exporters.nir.circuit import Circuit, Inexpressible, Wire
from snn_exporters.synapses import flows, maps

MAX_EXPANDED = 2**25  # weights of a layer that is written with added zeros


@dataclass(frozen=True)
class Kernel:
    """Negative padding crops."""

    weight: np.ndarray
    padding: ir.Padding
    stride: ir.Shape
    dilation: ir.Shape

    @classmethod
    def plain(cls, weight: np.ndarray, padding: ir.Padding | None = None) -> "Kernel":
        rank = weight.ndim - 2
        return cls(weight, padding or ((0, 0),) * rank, (1,) * rank, (1,) * rank)


def conv(
    circuit: Circuit, wire: Wire, kernel: Kernel, bias: np.ndarray | None = None, role: Role | None = None
) -> Wire:
    square = len(set(kernel.weight.shape[2:])) == 1
    if not square or not all(before == after >= 0 for before, after in kernel.padding):
        wire, kernel = _evened(circuit, wire, kernel)
    weight, size = kernel.weight.astype(np.float32), wire.shape[1:]
    bias = np.zeros(len(weight), np.float32) if bias is None else bias
    window = (size, kernel.stride, tuple(before for before, _ in kernel.padding), kernel.dilation)
    size_, stride, padding, dilation = (axes[0] for axes in window) if len(size) == 1 else window
    kind = nir.Conv1d if len(size) == 1 else nir.Conv2d
    node = kind(size_, weight, stride, padding, dilation, 1, bias)
    shape = windowed_shape(size, weight.shape[2:], kernel.stride, kernel.padding, kernel.dilation)
    return circuit.add(node, wire, (len(weight), *shape), role, main=role is None)


def matrix(
    circuit: Circuit, wire: Wire, weight: np.ndarray, bias: np.ndarray | None = None, role: Role | None = None
) -> Wire:
    weight = weight.astype(np.float32)
    node = nir.Linear(weight) if bias is None else nir.Affine(weight, bias)
    return circuit.add(node, circuit.flat(wire), (len(weight),), role, main=role is None)


def ungrouped(weight: np.ndarray, groups: int) -> np.ndarray:
    if groups == 1:
        return weight
    outputs, inputs, *size = weight.shape
    full = zeros(
        (groups, outputs // groups, groups, inputs, *size), "has groups, which nir.read cannot check"
    )
    full[np.arange(groups), :, np.arange(groups)] = weight.reshape(groups, -1, inputs, *size)
    return full.reshape(outputs, -1, *size)


def as_matrix(node: ir.Conv | ir.Linear, given: ir.Shape) -> np.ndarray:
    """A linear layer of any kind, less its bias, as one matrix on its flattened input."""
    full = zeros(
        (prod(node.shape), prod(given)), "needs axes that NIR, which can only flatten, cannot give it"
    )
    return maps.matrix(flows.weights_of(node, given)).toarray(out=full)


def zeros(shape: ir.Shape, why: str) -> np.ndarray:
    if prod(shape) > MAX_EXPANDED:
        raise Inexpressible(
            f"{why}, and would take {prod(shape):,} weights written out in full. Use --target onnx."
        )
    return np.zeros(shape, np.float32)


def _evened(circuit: Circuit, wire: Wire, kernel: Kernel) -> tuple[Wire, Kernel]:
    """The same convolution with more padding, and zeros round its kernel that meet that padding."""
    spans = (np.array(kernel.weight.shape[2:]) - 1) * kernel.dilation + 1
    padding = np.array(kernel.padding)
    if len(set((spans - padding.sum(axis=1)) % 2)) > 1:
        wire = _one_row_and_two_columns_more(circuit, wire)
        padding[:, 1] -= (1, 2)
    even = padding.max(axis=1, initial=0)
    sides = spans + 2 * even - padding.sum(axis=1)
    even += (sides.max() - sides) // 2
    size = (*kernel.weight.shape[:2], *[int(sides.max())] * len(spans))
    weight = zeros(size, "has a kernel or padding that NIR cannot state")
    places = zip(even - padding[:, 0], spans, kernel.dilation, strict=True)
    weight[:, :, *(slice(start, start + span, gap) for start, span, gap in places)] = kernel.weight
    widths = tuple((width, width) for width in even.tolist())
    return wire, replace(kernel, weight=weight, padding=widths, dilation=(1,) * len(spans))


def _one_row_and_two_columns_more(circuit: Circuit, wire: Wire) -> Wire:
    """Square kernels and even padding change both sides by an odd amount or both by an even one."""
    weight = zeros((wire.shape[0], wire.shape[0], 2, 2), "has a kernel or padding that NIR cannot state")
    weight[:, :, 1, 1] = np.eye(len(weight))
    return conv(circuit, wire, Kernel(weight, ((1, 1), (2, 2)), (1, 1), (1, 2)), role=Role.WIRING)
