"""Compare a recorded run with a graph: in float up to rounding, and in integers bit for bit.

Another order of summation can flip a spike whose potential lies at the threshold, and one flip spreads.
So each layer is fed the recorded spikes, and may differ from them only within rounding of its threshold.
"""

from collections.abc import Mapping, Sequence
from math import inf, prod

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.engine.verify.forcing import CheckingEngine
from snn_deploy.engine.verify.mismatch import Mismatch, spikes_differ
from snn_deploy.engine.verify.tolerances import LAST_BIT, NOISE_MARGIN, OUTPUT_ROUNDING, size_of
from snn_deploy.messages.diagnostics import warn

OUTPUT = ""  # in place of a node's name


def find_mismatch(engine: SequenceEngine, batch: np.ndarray, recorded: ir.Trace) -> Mismatch | None:
    """Neurons that are missing from the record run freely."""
    graph = engine.graph
    for node in graph.spiking:
        shape = (graph.steps, len(batch), *node.shape)
        found = recorded.spikes[node.name].shape if node.name in recorded.spikes else shape
        # A model that appends empty steps may run its early layers for fewer.
        if found[1:] != shape[1:] or not graph.steps - graph.input.empty_steps <= found[0] <= graph.steps:
            return Mismatch(node.path, f"gives shape {found}, not {shape}")
    with torch.no_grad():
        if (mismatch := _forced_mismatch(engine, batch, recorded, {})) is None:
            return None
        if lasting := _forced_mismatch(engine, batch, recorded, _magnified_rounding(engine, batch, recorded)):
            return lasting
    warn(
        f"The layers before {mismatch.path} magnify rounding, as batch norms of zero variance do, "
        "so what it gives depends on the order of summation."
    )
    return None


def _forced_mismatch(
    engine: SequenceEngine, batch: np.ndarray, recorded: ir.Trace, slack: Mapping[str, Tensor]
) -> Mismatch | None:
    graph, check = engine.graph, CheckingEngine(engine, slack)
    steps = check.run(torch.tensor(batch), forced=recorded.spikes).cpu()
    mismatches = (check.runs[node.name].mismatch() for node in graph.spiking if node.name in check.runs)
    return next(filter(None, mismatches), None) or _output_mismatch(
        graph, steps, recorded.output, slack.get(OUTPUT)
    )


class _PerturbedEngine(CheckingEngine):
    """The input of each scale is off by its last bit."""

    def apply(self, node: ir.Node, inputs: Sequence[Tensor], first_step: int = 0) -> Tensor:
        if isinstance(node, ir.Affine) and self.graph.signals[node.inputs[0]] is ir.Signal.ANALOG:
            inputs = [inputs[0] * (1 + LAST_BIT)]
        return super().apply(node, inputs, first_step)


def _magnified_rounding(engine: SequenceEngine, batch: np.ndarray, recorded: ir.Trace) -> dict[str, Tensor]:
    """How far each recorded neuron's potential, and the output, can move by the rounding before it."""
    graph = engine.graph
    if any(node.name not in recorded.spikes for node in graph.spiking):
        return {}  # a spike that flips would pass for rounding
    currents: dict[str, Tensor] = {}

    def observe(node: ir.Node, inputs: Sequence[Tensor], output: Tensor) -> None:
        if node.name in recorded.spikes:
            currents[node.name] = inputs[0] - currents.get(node.name, 0)

    x = torch.tensor(batch)
    plain, perturbed = (
        kind(engine, {}).run(x, observe=observe, forced=recorded.spikes)
        for kind in (CheckingEngine, _PerturbedEngine)
    )
    moved = {name: values.abs().amax(0) for name, values in (currents | {OUTPUT: perturbed - plain}).items()}
    return {
        name: NOISE_MARGIN * _steps_remembered(graph, name) * size_of(values)
        for name, values in moved.items()
    }


def _steps_remembered(graph: ir.Graph, name: str) -> float:
    """How many steps' errors can add up in a value. A leak forgets the older ones."""
    if name == OUTPUT or not isinstance(neuron := graph[name], ir.Neuron):
        return graph.steps
    decays = [float(abs(each).max()) for each in (neuron.decay, neuron.synapse_decay) if each is not None]
    return min(prod(1 / (1 - decay) if decay < 1 else inf for decay in decays), graph.steps)


def require_equal(graph: ir.Graph, expected: ir.Trace, found: ir.Trace) -> Mismatch | None:
    """For integer arithmetic, where there is no rounding to allow for."""
    for node in graph.spiking:
        if node.name in expected.spikes and node.name in found.spikes:
            wanted, given = expected.spikes[node.name], found.spikes[node.name]
            if wanted.shape != given.shape:
                return Mismatch(node.path, f"gives shape {given.shape}, not {wanted.shape}")
            wrong = wanted != given
            if wrong.any():
                step = int(np.argwhere(wrong)[0, 0])
                return spikes_differ(graph, node, step, int(wrong[step].sum()))
    if expected.output.shape != found.output.shape:
        return _other_shape(graph, expected.output, found.output)
    if (wrong := expected.output != found.output).any():
        return Mismatch(graph[graph.output].path, f"differs in the output{_when(graph, wrong)}")
    return None


def _output_mismatch(
    graph: ir.Graph, steps: Tensor, found: np.ndarray, slack: Tensor | None
) -> Mismatch | None:
    expected = graph.read_out(steps)
    if expected.shape != found.shape:
        return _other_shape(graph, expected.numpy(), found)
    if graph.head:
        largest = torch.cat([steps.abs().amax(0).flatten(1), expected.abs().reshape(len(found), -1)], dim=1)
        size = largest.amax(1).view(-1, *[1] * (found.ndim - 1))
    else:
        size = graph.read_out(size_of(steps.abs().amax(0))[None])
        size = torch.maximum(size, expected.abs())
    error = np.abs(expected.numpy() - found)
    allowed = OUTPUT_ROUNDING * size + 1e-7
    if slack is not None and not graph.head:
        allowed = allowed + graph.read_out(slack.cpu()[None])
    if (wrong := ~(error <= allowed.numpy())).any():
        return Mismatch(
            graph[graph.output].path, f"differs in the output by {error.max():.3g}{_when(graph, wrong)}"
        )
    return None


def _other_shape(graph: ir.Graph, expected: np.ndarray, found: np.ndarray) -> Mismatch:
    return Mismatch(graph[graph.output].path, f"gives shape {found.shape} where {expected.shape} is expected")


def _when(graph: ir.Graph, wrong: np.ndarray) -> str:
    if graph.readout is not ir.Readout.STEPS or graph.head:
        return f", after step {graph.steps - 1}"
    axis = -1 if graph.output_layout is ir.Layout.TIME_LAST else 1
    return f", first at step {np.argwhere(wrong)[:, axis].min()}"
