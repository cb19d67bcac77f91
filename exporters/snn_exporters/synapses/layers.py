"""The linear map of one node of the graph, on its flattened input."""

from math import prod

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from snn_deploy import ir
from snn_exporters.synapses import maps
from snn_exporters.synapses.maps import Kernel, Map


def as_map(shape: ir.Shape) -> ir.Shape:
    """A (C, L) sequence is a map one element high."""
    return (shape[0], 1, shape[1]) if len(shape) == 2 else shape


def weights_of(node: ir.Conv | ir.Linear, given: ir.Shape) -> Map:
    """The layer without its bias, for an input of shape `given`."""
    if isinstance(node, ir.Conv3d):
        return maps.conv_matrix(node.weight, node.sources(given), node.groups, prod(given[1:]))
    if isinstance(node, ir.Conv):
        return _sliding(node, given, node.weight, node.groups, node.dilation)
    rows = prod(node.shape[:-1])
    maps.check_size(rows * node.weight.size)
    return csr_array(sparse.block_diag([csr_array(node.weight)] * rows))


def window_sums(pool: ir.AvgPool, given: ir.Shape) -> Kernel:
    """The pool without its divisor."""
    return _sliding(pool, given, np.ones((given[0], 1, *pool.kernel), np.float32), groups=given[0])


def last_axis_sums(given: ir.Shape) -> csr_array:
    return csr_array(
        sparse.kron(sparse.eye(prod(given[:-1])), np.ones((1, given[-1])), "csr"), dtype=np.float32
    )


def selection(index: np.ndarray, given: ir.Shape) -> Map:
    """Takes the elements at `index`, and zero where that lies outside the input.

    A selection of whole channels is a 1x1 convolution, so that a later convolution can absorb it.
    """
    size = prod(given)
    inside = (index >= 0) & (index < size)
    if len(given) in (2, 3) and index.shape[1:] == given[1:]:
        plane = prod(given[1:])
        planes, taken = index.reshape(-1, plane), inside.reshape(-1, plane).any(axis=1)
        channels = planes[taken, 0] // plane
        if np.array_equal(planes[taken], np.add.outer(channels * plane, np.arange(plane))):
            weight = np.zeros((len(index), given[0], 1, 1), np.float32)
            weight[taken, channels] = 1
            return Kernel(weight=weight, input_shape=as_map(given), output_shape=as_map(index.shape))
    ones = np.ones(inside.sum(), np.float32)
    return csr_array((ones, (np.flatnonzero(inside), index[inside])), shape=(index.size, size))


def _sliding(
    node: ir.Conv | ir.Pool, given: ir.Shape, weight: np.ndarray, groups: int, dilation: ir.Shape = ()
) -> Kernel:
    """A 1-D window becomes a 2-D one of height 1."""
    return Kernel(
        weight=weight if weight.ndim == 4 else weight[:, :, None],
        input_shape=as_map(given),
        output_shape=as_map(node.shape),
        stride=(1, *node.stride)[-2:],
        padding=(0, *(before for before, _ in node.padding))[-2:],
        dilation=(1, 1, *dilation)[-2:],
        groups=groups,
    )
