"""A network as a chip holds it: populations of LIF neurons, and the synapses between them.

Elements are numbered in PyTorch's order. Between stock populations only binary spikes travel. For Lava in
float, a population may instead compute a cell's formula, and send graded spikes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from math import prod
from typing import TypeAlias

import numpy as np
from scipy.sparse import csr_array

from snn_deploy import ir
from snn_deploy.targets import DeployError
from snn_exporters.synapses.maps import Kernel
from snn_exporters.synapses.sums import Host

ZERO = np.zeros(1)
DENSE_ABOVE = 0.02  # the share of non-zero weights from which a matrix is multiplied with its zeros


class Role(StrEnum):
    NEURON = "neuron"  # one of the graph's
    LOGIC = "logic"  # counts the spikes of one step: a part of a maximum, a product or a crop
    FUNCTION = "function"  # a cell that is none of the graph's neurons: a gate, an integrator, a maximum
    READOUT = "readout"  # never fires; its potential is the output


KernelOrMatrix: TypeAlias = Kernel | csr_array
Signals: TypeAlias = dict[str | Host, np.ndarray]
"""By source, what it sends: [steps, batch, ...]. One that is the same at each step may have one step."""


@dataclass(frozen=True, eq=False)
class Tap:
    """One delayed or advanced copy of a source.

    At each step t in `steps` it is the source's step t + `offset`. At other steps it is zero.
    """

    offset: int
    steps: range
    channels: np.ndarray | None = None  # a kernel's channels or a matrix's elements; None takes all


@dataclass(frozen=True, kw_only=True, eq=False)
class Projection:
    """`synapses` act on the taps, joined along the channels, and the sum is scaled by 2 ** `exponent`.

    If `relayed`, the taps are a population of their own, which delays and gates the source's spikes.
    `port` is the input of the target that it adds to; only a cell has several. An `instant` one takes no
    step, which only a generated process can do.
    """

    source: str | Host
    taps: tuple[Tap, ...]
    synapses: KernelOrMatrix
    exponent: int = 0
    relayed: bool = False
    port: int = 0
    instant: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.synapses, csr_array):
            self.synapses.sum_duplicates()  # else SciPy would later sort indices that copies share

    @property
    def weights(self) -> np.ndarray:
        return self.synapses.weight if isinstance(self.synapses, Kernel) else self.synapses.data

    @property
    def input_shape(self) -> ir.Shape:
        return self.synapses.input_shape if isinstance(self.synapses, Kernel) else self.synapses.shape[1:]

    def with_weights(self, weights: np.ndarray) -> "Projection":
        synapses = self.synapses
        if isinstance(synapses, Kernel):
            return replace(self, synapses=replace(synapses, weight=weights))
        return replace(self, synapses=csr_array((weights, synapses.indices, synapses.indptr), synapses.shape))

    def scaled(self, factors: np.ndarray) -> "Projection":
        """`factors` has one value, or one for each target. A kernel takes the first of each channel."""
        if isinstance(self.synapses, Kernel) and factors.size > 1:
            factors = factors.reshape(self.synapses.output_shape)[:, None, :1, :1]
        elif not isinstance(self.synapses, Kernel) and factors.size > 1:
            factors = factors.astype(np.float32).repeat(np.diff(self.synapses.indptr))
        return self.with_weights(np.multiply(self.weights, factors, dtype=np.float32))

    def largest_sums(self) -> tuple[float, float]:
        """The most excitation and the most inhibition that inputs of 1 can bring to one neuron."""
        synapses = self.synapses
        rows = synapses.weight.reshape(len(synapses.weight), -1) if isinstance(synapses, Kernel) else synapses
        rows = rows.astype(np.float64) * 2**self.exponent
        total, magnitude = rows.sum(axis=1), abs(rows).sum(axis=1)
        return float((magnitude + total).max() / 2), float((magnitude - total).max() / 2)


@dataclass(frozen=True, kw_only=True, eq=False)
class Population:
    """u = synapse_decay u + input, and v = decay v + u + bias; v > threshold fires, and sets v to 0.

    The parameters have one value, or one for each element. The population stands for the graph's `node`,
    or for a part of it. It computes the model's step t at step `start` + t of the chip, and must be silent
    for `inhibited_steps` before a sample. A neuron's own spike adds `feedback[k]` to its input k + 1 steps
    later.

    A population with a `cell` computes that in place of the LIF's step. It is silent outside its steps
    without inhibition, and if `graded` it sends other values than 0 and 1.
    """

    name: str
    node: str
    path: str
    shape: ir.Shape
    role: Role
    projections: tuple[Projection, ...]
    bias: np.ndarray
    decay: np.ndarray
    synapse_decay: np.ndarray
    threshold: np.ndarray
    inclusive: bool = False
    feedback: np.ndarray = field(default_factory=lambda: np.zeros((0, 1)))
    start: int = 1
    inhibited_steps: int = 0
    cell: ir.Cell | None = None
    graded: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def convolves(self) -> bool:
        return any(isinstance(part.synapses, Kernel) for part in self.projections)

    @property
    def shares_threshold(self) -> bool:
        """Whether scaling the weights can give all the neurons one threshold, as a LIF process has."""
        if self.threshold.size == 1:
            return True
        planes = self.threshold.reshape(self.shape[0], -1)
        return bool(planes.min() > 0 and (not self.convolves or (planes == planes[:, :1]).all()))


@dataclass(frozen=True, kw_only=True, eq=False)
class Circuit:
    """If a logic population reads the input, it is exact only for whole numbers within `input_levels`."""

    populations: tuple[Population, ...]
    output: str
    steps: int
    input_levels: tuple[int, int] | None = None

    def __getitem__(self, name: str) -> Population:
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, Population]:
        return {population.name: population for population in self.populations}

    @cached_property
    def stages(self) -> tuple[tuple[Population, ...], ...]:
        """The populations in an order to run them in: one to a stage, or all those of a loop."""
        at_once = {p.name: [part.source for part in p.projections if part.instant] for p in self.populations}
        in_order = (self[name] for stage in ir.stages_of(at_once) for name in stage)
        sources = {each.name: [part.source for part in each.projections] for each in in_order}
        return tuple(tuple(map(self.__getitem__, stage)) for stage in ir.stages_of(sources))

    @property
    def shortest_period(self) -> int:
        """The steps from one sample to the next."""
        return self.steps + max(population.inhibited_steps for population in self.populations)

    @property
    def hardware_period(self) -> int:
        """Loihi resets at intervals that are powers of two."""
        return 1 << (self.shortest_period - 1).bit_length()

    def spans(self, stage: tuple[Population, ...], steps: int) -> list[range]:
        """The steps that a stage can run together: all of them, or one at a time in a loop."""
        loops = len(stage) > 1 or any(part.source == stage[0].name for part in stage[0].projections)
        return [range(step, step + 1) for step in range(steps)] if loops else [range(steps)]

    def delay(self, target: Population, projection: Projection, tap: Tap) -> int:
        """The steps that a tap's spikes wait, beyond the one that each synapse takes."""
        if isinstance(projection.source, Host):
            return 0
        synapses = 0 if projection.instant else 2 if projection.relayed else 1
        return target.start - self[projection.source].start - tap.offset - synapses

    def check_input(self, batch: np.ndarray) -> None:
        if self.input_levels and not np.array_equal(np.rint(batch).clip(*self.input_levels), batch):
            low, high = self.input_levels
            raise DeployError(
                "the model max-pools or multiplies its input, and has neurons for the whole numbers from "
                f"{low} to {high} only; clip the event counts to those"
            )


def flat(values: np.ndarray, shape: ir.Shape) -> np.ndarray:
    """A parameter as one value, or as one for each element."""
    uniform = (values == values.flat[0]).all()
    return (values.flat[:1] if uniform else np.broadcast_to(values, shape).ravel()).astype(float)


def is_dense(matrix: csr_array) -> bool:
    return bool(matrix.nnz > DENSE_ABOVE * prod(matrix.shape))


def in_model_steps(graph: ir.Graph, name: str, values: np.ndarray) -> np.ndarray:
    """From a circuit's [steps + latency, batch, elements] to the model's [T, batch, *shape]."""
    node = graph[name]
    return values[node.lag : node.lag + graph.steps].reshape(graph.steps, -1, *node.shape)


def in_chip_steps(graph: ir.Graph, spikes: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The reverse of `in_model_steps`: each layer's spikes, `lag` steps late."""

    def padded(lag: int, train: np.ndarray) -> np.ndarray:
        frames = train.reshape(*train.shape[:2], -1).astype(bool, copy=False)
        return np.pad(frames, ((lag, graph.latency - lag), (0, 0), (0, 0)))

    return {name: padded(graph[name].lag, train) for name, train in spikes.items()}


def trace_of(graph: ir.Graph, output: np.ndarray, scale: float, spikes: Mapping[str, np.ndarray]) -> ir.Trace:
    """A circuit's run in the model's terms. Its `output` is `scale` times the model's."""
    result = graph.read_out(in_model_steps(graph, graph.output, output).astype(np.float64)) / scale
    kinds = {name: bool if graph.bounds[name].binary else np.float32 for name in spikes}
    recorded = {
        name: in_model_steps(graph, name, values).astype(kinds[name], copy=False)
        for name, values in spikes.items()
    }
    return ir.Trace(np.ascontiguousarray(result, np.float32), recorded)
