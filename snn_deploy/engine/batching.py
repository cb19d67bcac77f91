"""How many samples to run at once."""

from math import prod

from snn_deploy import ir
from snn_deploy.engine.kernels.whole_loop import fits_one_kernel

LARGEST_BATCH = 256
VALUES_AT_ONCE = 2**22  # in the widest layer; more leaves the processor's cache
KERNEL_VALUES_AT_ONCE = 2**23
VALUES_KEPT = 2**27  # where every layer's values are held at once


def default_batch_size(graph: ir.Graph) -> int:
    # Over many steps the cost is in the number of calls, which a larger batch shares.
    return _samples_in(graph, VALUES_AT_ONCE * min(max(graph.steps // 8, 1), 16))


def kernel_batch_size(graph: ir.Graph) -> int:
    """For the compiled kernels. Each batch costs time in Python, and so does each step of a large loop."""
    size = _samples_in(graph, KERNEL_VALUES_AT_ONCE)
    stepped = any(len(stage) > 1 and not fits_one_kernel(graph, stage) for stage in graph.stages)
    return max(default_batch_size(graph), size) if stepped else size


def samples_to_keep(graph: ir.Graph, most: int) -> int:
    """How many samples can have all their layers' values in memory."""
    return min(max(VALUES_KEPT // (sum(prod(node.shape) for node in graph.nodes) * graph.steps), 1), most)


def _samples_in(graph: ir.Graph, values: int) -> int:
    widest = max(prod(node.shape) for node in graph.nodes) * graph.steps
    return min(max(values // widest, 1), LARGEST_BATCH)
