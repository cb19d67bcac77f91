"""A network as one time step of nodes, and how its input and output are laid out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from math import prod
from typing import Any, Protocol, Self, TypeVar, cast

import networkx as nx
import numpy as np
import torch

from snn_deploy.ir import signals
from snn_deploy.ir.bounds import Bounds
from snn_deploy.ir.hints import CountingHints
from snn_deploy.ir.nodes import Cell, Input, Neuron, Node, Reshape, Shape, Signal
from snn_deploy.ir.order import stages_of
from snn_deploy.ir.validity import check_nodes
from snn_deploy.messages.errors import DeployError
from snn_deploy.reading import Reading

Values = TypeVar("Values", bound=Any)  # a NumPy array or a tensor


class Layout(StrEnum):
    """Where time and batch stand in what `forward` takes or returns."""

    BATCH = "b"  # [B, ...], no time axis
    TIME_BATCH = "tb"  # [T, B, ...]
    BATCH_TIME = "bt"  # [B, T, ...]
    MERGED = "merged"  # [T * B, ...]
    BATCH_MERGED = "batch_merged"  # [B * T, ...]
    TIME_LAST = "last"  # [B, ..., T]
    STEP = "step"  # [B, ...], one call for each step


class Readout(StrEnum):
    """How the output node's steps become the model's output."""

    MEAN = "mean"
    SUM = "sum"
    LAST = "last"
    STEPS = "steps"

    def over_time(self, steps: Values) -> Values:
        """Of [T, B, ...]."""
        match self:
            case Readout.MEAN:
                return steps.mean(0)
            case Readout.SUM:
                return steps.sum(0)
            case Readout.LAST:
                return steps[-1]
        return steps


Spikes = Mapping[str, np.ndarray]
"""By the name of a node of `Graph.spiking`, its output [T, B, *shape] in the model's own steps, without lags.

They are booleans, but for a `Cell` that can give other values. Every engine's `run` takes such a record as
`forced`: other layers then read it in place of what the layer itself gives.
"""


@dataclass(frozen=True)
class Trace:
    """One run of a batch. `output` is what the model's `forward` returns, sample axis first."""

    output: np.ndarray
    spikes: Spikes = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class StoredInput:
    """How a network's file says that its data is prepared. `why` is a clause that names the file.

    The `divisor` is for data that is `stored_as` that type. `mean` and `std` are flat, and the network
    applies them by itself if they are `built_in`. `event_bins` is the length of a bin in microseconds, if
    they have one, and whether time counts from the first event.
    """

    why: str
    stored_as: str | None = None
    time_axis: int = 1
    divisor: float = 1
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    built_in: bool = False
    event_bins: tuple[float | None, bool] | None = None


class Source(Protocol):
    """The model that a graph was captured from."""

    def trace(self, batch: np.ndarray) -> Trace: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class Graph:
    """A spiking network. Each node comes after its inputs, but for a `Delay` that closes a loop.

    `output_layout` matters only for the readout STEPS. `notes` are facts that the user must be told,
    and `warnings` make every result doubtful. `float_warnings` spare those from a file's own integers.

    `head`, if given, is a graph of one step and no state that takes the readout of a sample and gives what
    the model returns: a maximum over the steps, a final softmax, votes.
    """

    nodes: tuple[Node, ...] = field(repr=False)
    output: str
    steps: int
    readout: Readout = Readout.MEAN
    layout: Layout = Layout.BATCH
    output_layout: Layout = Layout.TIME_BATCH
    head: "Graph | None" = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    float_warnings: tuple[str, ...] = ()
    source: Source | None = field(default=None, repr=False)
    hints: CountingHints = field(default_factory=CountingHints, repr=False)
    reading: Reading | None = field(default=None, repr=False)
    stored_input: StoredInput | None = field(default=None, repr=False)
    takes_raw_values: bool = False  # the model divides bytes by itself

    def __post_init__(self) -> None:
        check_nodes(self.nodes, self.output, self.steps)
        if self.head and (
            len(self.head.static) < len(self.head.nodes) or self.head.input.shape != self.readout_shape
        ):
            raise DeployError(f"a graph's head must have no state, and take shape {self.readout_shape}")

    def __getitem__(self, name: str) -> Node:
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def input(self) -> Input:
        return next(node for node in self.nodes if isinstance(node, Input))

    @cached_property
    def neurons(self) -> tuple[Neuron, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Neuron))

    @cached_property
    def spiking(self) -> tuple[Neuron | Cell, ...]:
        """The nodes whose output a trace records."""
        return tuple(node for node in self.nodes if isinstance(node, Neuron | Cell))

    @property
    def temporal(self) -> bool:
        """Whether samples have a time axis."""
        return not self.input.static

    @property
    def sample_shape(self) -> Shape:
        return (self.steps, *self.input.shape) if self.temporal else self.input.shape

    @property
    def stores_integers(self) -> bool:
        """Whether it stands for a file whose own integers are the network."""
        return False

    def stored_integers(self, samples: np.ndarray) -> Source | None:
        """Those integers, if they take such samples."""
        return None

    @property
    def readout_shape(self) -> Shape:
        """Of one sample, before any head."""
        return self._over_time(np.broadcast_to(False, (self.steps, 0, *self[self.output].shape))).shape[1:]

    @property
    def output_shape(self) -> Shape:
        """Of what the model returns for one sample."""
        return self.head.output_shape if self.head else self.readout_shape

    @property
    def classes(self) -> int:
        """How many values the output has; of a readout of each step, at one step."""
        return prod(self.head.output_shape if self.head else self[self.output].shape)

    @property
    def head_words(self) -> tuple[str, ...]:
        """Each thing that the head does."""
        nodes = self.head.nodes if self.head else ()
        return tuple(
            f"{node.path} {node.words}, giving shape {node.shape}"
            for node in nodes
            if not isinstance(node, Input | Reshape)
        )

    @property
    def latency(self) -> int:
        """The steps by which the output is late. Zero until the shifts are lowered."""
        return self[self.output].lag

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {node.name: [] for node in self.nodes}
        for node in self.nodes:
            for name in node.inputs:
                found[name].append(node)
        return found

    @cached_property
    def signals(self) -> dict[str, Signal]:
        """What each node gives, judged by what produces it and never by values."""
        return signals.infer_signals(self.nodes, self.bounds)

    @cached_property
    def bounds(self) -> dict[str, Bounds]:
        """The values that each node can give, for any input within `input.levels`."""
        return signals.infer_bounds(self.stages)

    @cached_property
    def static(self) -> frozenset[str]:
        """The nodes that give the same at every step of a sample."""
        return signals.infer_static(self.nodes)

    @cached_property
    def stages(self) -> tuple[tuple[Node, ...], ...]:
        """The nodes in an order to run them in: one to a stage, or all those of a recurrent loop."""
        stages = stages_of({node.name: node.inputs for node in self.nodes})
        return tuple(tuple(map(self.__getitem__, stage)) for stage in stages)

    def given_shapes(self, node: Node) -> list[Shape]:
        return [self[name].shape for name in node.inputs]

    def downstream_of(self, name: str) -> set[str]:
        """The nodes that depend on node `name`, at this step or a later one."""
        return set(nx.descendants(_edges(self.nodes), name))

    def without_head(self) -> Self:
        return replace(self, head=None, source=None) if self.head else self

    def with_input(self, **changes: Any) -> Self:
        return self.with_nodes(
            replace(node, **changes) if node is self.input else node for node in self.nodes
        )

    def with_nodes(self, nodes: Iterable[Node], output: str | None = None) -> Self:
        """This graph with other nodes, less those that the output does not depend on."""
        nodes, output = tuple(nodes), output or self.output
        return replace(self, nodes=reachable(nodes, output), output=output)

    def read_out(self, steps: Values) -> Values:
        """From the output node's [T, B, ...] to what `forward` returns, sample axis first."""
        return self.through_head(self._over_time(steps))

    def trace_of(self, output: np.ndarray, spikes: Mapping[str, np.ndarray]) -> Trace:
        """From a back end's own arrays, in the shapes and the types that a trace has."""
        typed = {
            name: x.astype(bool if self.bounds[name].binary else np.float32) for name, x in spikes.items()
        }
        return Trace(np.ascontiguousarray(output, np.float32).reshape(len(output), *self.output_shape), typed)

    def through_head(self, readout: Values) -> Values:
        if self.head is None:
            return readout
        x = torch.as_tensor(readout)
        values = {self.head.input.name: x[None].float()}
        for node in self.head.nodes:
            if node.inputs:
                values[node.name] = node.evaluate(node.tensors(x.device), [values[n] for n in node.inputs])
        result = values[self.head.output][0]
        return cast(Values, result.numpy() if isinstance(readout, np.ndarray) else result)

    def _over_time(self, steps: Values) -> Values:
        if self.readout is not Readout.STEPS:
            return self.readout.over_time(steps)
        for axis in range(steps.ndim - 1 if self.output_layout is Layout.TIME_LAST else 1):
            steps = steps.swapaxes(axis, axis + 1)
        return steps


def reachable(nodes: tuple[Node, ...], output: str) -> tuple[Node, ...]:
    """The input, and the nodes that `output` depends on."""
    needed = nx.ancestors(_edges(nodes), output) | {output}
    return tuple(node for node in nodes if node.name in needed or isinstance(node, Input))


def _edges(nodes: tuple[Node, ...]) -> nx.DiGraph:
    edges = nx.DiGraph((name, node.name) for node in nodes for name in node.inputs)
    edges.add_nodes_from(node.name for node in nodes)
    return edges


class Names:
    """Hands out node names that are not yet taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys(taken, 1)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
        self._uses[name] = 1
        return name
