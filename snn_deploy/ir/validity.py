"""The one check that every graph passes when it is made, and the limits on its size."""

from collections.abc import Iterator
from math import prod

import numpy as np

from snn_deploy.ir.nodes import Delay, Input, Node, Shape
from snn_deploy.messages.errors import DeployError

MAX_NODES = 50_000
MAX_STEPS = 100_000
MAX_ELEMENTS = 2**28  # of one node, at one step of one sample


def check_steps(steps: int) -> None:
    if not 1 <= steps <= MAX_STEPS:
        raise DeployError(f"the number of time steps must be from 1 to {MAX_STEPS:,}, not {steps:,}")


def check_nodes(nodes: tuple[Node, ...], output: str, steps: int) -> None:
    check_steps(steps)
    if len(nodes) > MAX_NODES:
        raise DeployError(f"the network has {len(nodes):,} nodes; the limit is {MAX_NODES:,}")
    shapes = {node.name: node.shape for node in nodes}
    if len(shapes) < len(nodes) or output not in shapes or sum(isinstance(n, Input) for n in nodes) != 1:
        raise DeployError("a graph needs unique node names, one input and one output")
    earlier: set[str] = set()
    for node in nodes:
        visible = shapes if isinstance(node, Delay) else earlier
        if missing := [name for name in node.inputs if name not in visible]:
            raise DeployError(f"layer {node.path} reads {missing[0]}, which does not come before it")
        for fault in faults_of(node, [shapes[name] for name in node.inputs], steps):
            raise DeployError(f"layer {node.path} {fault}")
        earlier.add(node.name)


def faults_of(node: Node, given: list[Shape], steps: int) -> Iterator[str]:
    """Each continues the node's path. `given` are the shapes of its inputs."""
    if min(node.shape, default=0) < 1 or prod(node.shape) > MAX_ELEMENTS:
        yield f"has shape {node.shape}; it must hold from 1 to {MAX_ELEMENTS:,} elements"
    if len(given) not in node.arity or not node.fits(given):
        yield f"cannot make shape {node.shape} from {', '.join(map(str, given)) or 'no input'}"
    for name, value in node.arrays().items():
        if not np.isfinite(value).all():
            yield f"has NaN or infinite values in its {name}"
        if not node.holds(name, value.shape, steps):
            yield f"has shape {node.shape}, which its {name} of shape {value.shape} does not fit"
    if isinstance(node, Delay) and not 1 <= node.steps <= MAX_STEPS:
        yield f"delays by {node.steps} steps; a delay must be from 1 to {MAX_STEPS:,}"
