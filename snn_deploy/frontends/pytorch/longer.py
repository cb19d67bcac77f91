"""The model's run of more steps than were captured, with the spikes of each layer that is found again."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.source import InBatches, ProbedNeuron, TorchSource
from snn_deploy.messages.errors import DeployError

MOST_VALUES = 2**29  # of all layers, in the run of a model that takes only whole batches


def longer_run(graph: ir.Graph, sample: np.ndarray, steps: int) -> ir.Trace | None:
    """A batch of one `sample`, which has so many `steps` or is static. None if no model runs so long."""
    source, batch = graph.source, sample[None]
    if isinstance(source, InBatches):
        if source.size > 1 and source.size * steps * sum(prod(n.shape) for n in graph.nodes) > MOST_VALUES:
            return None
        batch = batch.repeat(source.size, axis=0)
        source = source.source
    if not isinstance(source, TorchSource) or source.feeding.layout is ir.Layout.BATCH or source.empty_steps:
        return None
    guesses = {name: list(_where_it_may_be(neuron, steps)) for name, neuron in source.neurons.items()}
    way = source.settled.way._replace(feeding=replace(source.feeding, steps=steps))
    longer = replace(
        source,
        settled=replace(source.settled, way=way),
        output_shape=_output_shape(graph, steps),
        neurons={str(number): guess for number, guess in enumerate(chain(*guesses.values()))},
    )
    short_run = source.run(batch[:, : graph.steps] if graph.temporal else batch)
    try:
        long_run = longer.run(batch)
        output = replace(longer, neurons={}).trace_of(long_run, len(batch)).output
    except (DeployError, ValueError):  # it fails, or its output has another shape
        return None
    if longer.neurons and short_run.comparisons:
        keeps_its_own_steps = long_run.comparisons <= short_run.comparisons
    else:
        keeps_its_own_steps = np.array_equal(long_run.output, short_run.output)
    if keeps_its_own_steps:
        return None
    spikes = {}
    for name, start in source.trace_of(short_run, len(batch)).spikes.items():
        # The right calls are those that begin as the short run does.
        trains = [
            longer.spikes_of(guess, long_run, len(batch))
            for guess in guesses[name]
            if _equal(
                longer.spikes_of(guess._replace(steps=guess.steps[: len(start)]), long_run, len(batch)), start
            )
        ]
        found = [train for train in trains if train is not None]
        if found and all(_equal(train, found[0]) for train in found):
            spikes[name] = found[0][:, :1]
    return ir.Trace(output[:1], spikes)


def _equal(found: np.ndarray | None, wanted: np.ndarray) -> bool:
    return found is not None and np.array_equal(found, wanted)


def _where_it_may_be(neuron: ProbedNeuron, steps: int) -> Iterator[ProbedNeuron]:
    """Its calls go on at the same pace. They begin later by each loop over time that ran their line first."""
    if neuron.time_axis is not None or len(neuron.steps) < 2:
        return
    (before, _), (last, positions) = neuron.steps[-2:]
    pace, added = last.number.ordinal - before.number.ordinal, steps - len(neuron.steps)
    if pace <= 0:
        return
    moves = [(*each, 0) for each in neuron.steps] + [(last, positions, pace * (k + 1)) for k in range(added)]
    for loops in range((neuron.steps[0][0].number.ordinal - 1) // len(neuron.steps) + 1):
        calls = [
            (call._replace(number=call.number._replace(ordinal=call.number.ordinal + by + loops * added)), at)
            for call, at, by in moves
        ]
        yield neuron._replace(steps=calls)


def _output_shape(graph: ir.Graph, steps: int) -> ir.Shape:
    if graph.readout is not ir.Readout.STEPS:
        return graph.output_shape
    if graph.head:
        return (-1,)
    shape = graph[graph.output].shape
    return (*shape, steps) if graph.output_layout is ir.Layout.TIME_LAST else (steps, *shape)
