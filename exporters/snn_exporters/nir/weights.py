"""Convolutions and matrices in the forms that `nir.read` accepts: ungrouped, square and evenly padded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

import nir
import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.nir_reader.metadata import Role
from snn_deploy.ir.windows import windowed_shape
from snn_exporters.nir.circuit import Circuit, Inexpressible, Wire

MAX_EXPANDED = 2**25  # weights of a layer that is written with added zeros
_ODD_KERNEL = "has a kernel or padding that NIR cannot state"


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
    weight, size = kernel.weight.astype(np.float32, copy=False), wire.shape[1:]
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
    weight = weight.astype(np.float32, copy=False)
    node = nir.Linear(weight) if bias is None else nir.Affine(weight, bias)
    return circuit.add(node, circuit.flat(wire), (len(weight),), role, main=role is None)


def ungrouped(circuit: Circuit, weight: np.ndarray, groups: int) -> np.ndarray:
    if groups == 1:
        return weight
    outputs, inputs, *size = weight.shape

    def fill(full: np.ndarray) -> None:
        blocks, each = full.reshape(groups, -1, groups, inputs, *size), np.arange(groups)
        blocks[each, :, each] = weight.reshape(groups, -1, inputs, *size)

    return expanded(
        circuit, (outputs, groups * inputs, *size), "has groups, which nir.read cannot check", fill
    )


def as_matrix(circuit: Circuit, node: ir.Conv | ir.Linear, given: ir.Shape) -> np.ndarray:
    """A linear layer of any kind, less its bias, as one matrix on its flattened input."""

    def fill(full: np.ndarray) -> None:
        if isinstance(node, ir.Linear):
            rows = np.arange(prod(given[:-1]))
            full.reshape(len(rows), -1, len(rows), given[-1])[rows, :, rows] = node.weight
            return
        taps = ungrouped(circuit, node.weight, node.groups).reshape(node.shape[0], given[0], -1)
        planes = full.reshape(node.shape[0], -1, given[0], prod(given[1:]))
        for tap, sources in enumerate(node.sources(given)):
            planes[:, sources >= 0, :, sources[sources >= 0]] = taps[..., tap]

    why = "needs axes that NIR, which can only flatten, cannot give it"
    if isinstance(node, ir.Conv3d):
        why = "is a 3-D convolution, for which NIR has no node"
    return expanded(circuit, (prod(node.shape), prod(given)), why, fill)


def expanded(circuit: Circuit, shape: ir.Shape, why: str, fill: Callable[[np.ndarray], None]) -> np.ndarray:
    """Weights that are zero but for those that `fill` sets."""
    require_room(prod(shape), why)
    if circuit.sketch:
        return np.broadcast_to(np.float32(0), shape)
    fill(full := np.zeros(shape, np.float32))
    return full


def require_room(count: int, why: str) -> None:
    if count > MAX_EXPANDED:
        raise Inexpressible(
            f"{why}, and would take {count:,} weights written out in full; the limit is {MAX_EXPANDED:,}. "
            "Use --target onnx."
        )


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
    places = zip(even - padding[:, 0], spans, kernel.dilation, strict=True)

    def fill(full: np.ndarray) -> None:
        full[:, :, *(slice(start, start + span, gap) for start, span, gap in places)] = kernel.weight

    weight = expanded(circuit, size, _ODD_KERNEL, fill)
    widths = tuple((width, width) for width in even.tolist())
    return wire, replace(kernel, weight=weight, padding=widths, dilation=(1,) * len(spans))


def _one_row_and_two_columns_more(circuit: Circuit, wire: Wire) -> Wire:
    """Square kernels and even padding change both sides by an odd amount or both by an even one."""
    size = (wire.shape[0], wire.shape[0], 2, 2)
    weight = expanded(circuit, size, _ODD_KERNEL, lambda full: np.fill_diagonal(full[:, :, 1, 1], 1))
    return conv(circuit, wire, Kernel(weight, ((1, 1), (2, 2)), (1, 1), (1, 2)), role=Role.WIRING)
