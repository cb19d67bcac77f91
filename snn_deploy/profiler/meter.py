"""Runs batches through a graph, and counts them under all conventions at once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.kernels.census import Census, compiled_census, torch_census
from snn_deploy.engine.kernels.engine import KernelEngine
from snn_deploy.engine.kernels.layout import as_row, channels_last
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.ir.nodes import shifted
from snn_deploy.profiler import conventions
from snn_deploy.profiler.addends import Addends, with_unit_weights
from snn_deploy.profiler.conventions import Counts, LayerInput
from snn_deploy.profiler.structure import Structure, Weighted, is_activation
from snn_deploy.profiler.tally import COLUMNS, STATIC_LAYERS, Tally

RASTER_NEURONS = 24  # of each layer, evenly spaced

Values = Mapping[str, Tensor]


class Meter:
    """Adds each batch that it is given to `tally`. `engine` runs `structure.folded`."""

    def __init__(self, structure: Structure, engine: SequenceEngine) -> None:
        self.tally = _empty_tally(structure)
        self.structure, self._engine, self._graph = structure, engine, structure.folded
        self._census = compiled_census if isinstance(engine, KernelEngine) else torch_census
        engine.ignores = _mere_currents(structure)
        self._unit_engine = with_unit_weights(engine)
        self._stage_ending_at = {stage[-1].name: stage for stage in engine.stages}
        self._first_step = (np.arange(structure.duration) == 0)[:, None]
        all_stepped, stepped = structure.captured.layout is ir.Layout.STEP, structure.hints.stepped
        self._stepped = {node.name for node in self._graph.nodes if all_stepped or node.path in stepped}
        self._fixed = _fixed_counts(structure)
        self._chances = np.array([layer.neurons for layer in structure.outline.layers]) * structure.duration
        self._delayed = {name: self._row(mask) for name, mask in structure.delayed.items()}
        weights = structure.fan_outs | structure.self_synapses
        self._fan_outs = {name: self._row(reached) for name, reached in weights.items()}
        # Batch norm with a scale of zero prunes weights, but NeuroBench does not fold it.
        self._unfolded_fan_outs = {
            node.name: self._row(structure.fan_out(node))
            for node in structure.captured.nodes
            if isinstance(node, Weighted)
            and node.name in structure.runs
            and np.count_nonzero(node.weight) != np.count_nonzero(vars(self._graph[node.name])["weight"])
        }
        pools = (node for node in self._graph.nodes if isinstance(node, ir.Pool))
        self._windows = {node.inputs[0] for node in pools if structure.given_to(node) != node.inputs[0]}
        self._pooled_whole: dict[str, Tensor] = {}  # what each of those was gathered from
        self._operands = {
            node: [structure.measured_sources(node, name) for name in names]
            for node in structure.captured.nodes
            if (names := structure.spiking_operands(node))
        }
        sources = {name for operands in self._operands.values() for shares in operands for name in shares}
        self._other_sources = {
            name: self._row(np.ones(self._graph[name].shape)) for name in sources - structure.firing
        }
        self._fired: dict[str, np.ndarray] = {}  # [steps, batch], for each source of spikes
        head = structure.head
        self._head = Meter(head, SequenceEngine(head.folded, engine.device)) if head else None
        self._headless = replace(self._graph, head=None) if head else self._graph

    def count(self, batch: np.ndarray) -> Tensor:
        """Count a batch, and give the output node's [steps, batch, ...]."""
        tally = self.tally
        tally.samples += len(batch)
        tally.chances += self._chances * len(batch)
        tally.activations += int(self._chances.sum()) * len(batch)
        tally.by_step += self._fixed * len(batch)
        tally.by_sample.append(np.repeat(self._fixed.sum((1, 2))[:, None], len(batch), axis=1))
        tally.input_rates.append({})
        addends, values = Addends(self._unit_engine, self.structure.signals), dict[str, Tensor]()

        def observe(node: ir.Node, inputs: Sequence[Tensor], output: Tensor) -> None:
            values.update(zip((node.name, *node.inputs), (output, *inputs), strict=True))
            if stage := self._stage_ending_at.get(node.name):
                addends.follow(stage, values)
                for member in stage:
                    if (ones := self._other_sources.get(member.name)) is not None:
                        self._fired[member.name] = self._look(values[member.name], ones).weighted
                    if member.name in self.structure.hints.after_readout:
                        self._record(member, self._counts_after_readout(member, values, addends.held))
                    else:
                        self._record(member, self._counts(member, values, addends.held))
                addends.release(stage)
                values.clear()

        with torch.inference_mode():
            steps = self._engine.run(torch.from_numpy(np.require(batch, None, ["C", "W"])), observe=observe)
        for node in self._operands:
            self._record(node, self._at_firing_rates(node))
        if self._head:
            self._count_head(self._head, self._headless.read_out(steps).float().cpu().numpy())
        return steps

    def _count_head(self, head: "Meter", readout: np.ndarray) -> None:
        """It runs once, after the last step."""
        head.tally = _empty_tally(head.structure)
        head.count(readout)
        first, counts = len(self.structure.rows), head.tally.by_step[:, :, 0]
        self.tally.by_step[:, first : first + counts.shape[1], -1] += counts
        self.tally.by_sample[-1] += head.tally.by_sample[0]
        for row, rates in head.tally.input_rates[0].items():
            self.tally.input_rates[-1][first + row] = rates
        self.tally.activations += head.tally.activations
        self.tally.active += head.tally.active

    def add(self, row: int, column: str, found: np.ndarray | int) -> None:
        """For the batch that is being counted. `found` broadcasts to [steps, batch]."""
        by_sample = self.tally.by_sample[-1]
        frames = np.broadcast_to(found, (self.structure.duration, by_sample.shape[1]))
        self.tally.by_step[COLUMNS.index(column), row] += frames.sum(1)
        by_sample[COLUMNS.index(column)] += frames.sum(0)

    def _record(self, node: ir.Node, counts: Counts) -> None:
        for column, found in counts:
            self.add(self.structure.rows[node.name], column, found)
            if column == "paper_mac" and node.name in self.structure.static:
                self.add(self.structure.rows[node.name], "paper_repeats", found * ~self._first_step)

    def _at_firing_rates(self, node: ir.Node) -> Counts:
        """`sop`, once all its sources have fired."""
        structure, row = self.structure, self.structure.rows[node.name]
        silent = np.zeros((structure.duration, self.tally.by_sample[-1].shape[1]))
        operands = [
            sum((share * self._rates(name) for name, share in shares.items()), silent)
            for shares in self._operands[node]
        ]
        if structure.reads_last_spikes(node):
            operands = [each * structure.steps_of(node)[:, None] * structure.duration for each in operands]
        rates, ac = conventions.sop(operands, structure.outline.layers[row].spiking_operations)
        self.tally.input_rates[-1][row] = rates
        at_the_end = node.name in structure.hints.after_readout
        yield "sop_ac", ac.sum(0) * structure.steps_of(node)[:, None] if at_the_end else ac

    def _rates(self, source: str) -> np.ndarray:
        """Each step's part of its firing rate."""
        return self._fired[source] / (prod(self._graph[source].shape) * self.structure.duration)

    def _counts_after_readout(self, node: ir.Node, values: Values, addends: Values) -> Counts:
        """The model gives this layer its readout over time, once, where the graph gives it each step."""
        readout, duration = self._graph.readout, self.structure.duration
        summed = readout if readout is ir.Readout.LAST else ir.Readout.SUM

        def once(given: Values, kind: ir.Readout) -> Values:
            steps = {name: given[name].float() for name in (node.name, *node.inputs) if name in given}
            return {name: kind.over_time(x.expand(duration, *x.shape[1:]))[None] for name, x in steps.items()}

        last_step = self.structure.steps_of(node)[:, None]
        for column, found in self._counts(node, once(values, readout), once(addends, summed)):
            yield column, found if column.startswith("paper") else found * last_step

    def _counts(self, node: ir.Node, values: Values, addends: Values) -> Counts:
        structure = self.structure
        if node.name in self._delayed:
            yield "delay_events", self._look(values[node.name], self._delayed[node.name]).reached
        if node.name in self._windows:
            self._pooled_whole[node.name] = values[node.inputs[0]]
        if isinstance(node, Weighted):
            yield from self._weighted_layer(node, values[node.inputs[0]], addends)
        elif isinstance(node, ir.MatMul):
            yield from self._attention(node, values, addends)
        elif node.name in structure.firing:
            self._fired[node.name] = self._spikes(node, values[node.name])
            yield "spikes", self._fired[node.name]
            if node.name in structure.self_synapses:
                last_spikes = shifted(values[node.name], -1)
                yield "events_ac", self._look(last_spikes, self._fan_outs[node.name]).weighted
        elif isinstance(node, ir.Shift):
            [source] = node.inputs
            arriving = addends[source] if structure.carries_spikes(source) else values[source] != 0
            self.tally.into_shift[node.name] += arriving.sum(1).long().cpu().numpy()
        elif structure.pools(node) and node.inputs[0] in structure.made_of_spikes:
            given = structure.given_to(node)
            x = values[given] if given == node.inputs[0] else self._pooled_whole[node.inputs[0]]
            operand = self._operand(given, self._look(x))
            yield from conventions.paper([operand], structure.dense_operations(node))
        elif structure.pools(node):
            yield "paper_mac", structure.dense_operations(node)[:, None]
        elif is_activation(node):
            self.tally.activations += values[node.name].numel()
            self.tally.active += int(torch.count_nonzero(values[node.name]))

    def _weighted_layer(self, node: Weighted, x: Tensor, addends: Values) -> Counts:
        [source], fan_out = node.inputs, self._fan_outs[node.name]
        seen = self._look(x, fan_out)
        operands = [self._operand(self.structure.given_to(node), seen)]
        match self.structure.signals[source]:
            case ir.Signal.ANALOG:
                products = seen.reached
            case ir.Signal.SPIKES if node.name not in self.structure.hints.after_readout:
                products = seen.weighted
            case _:
                products = self._look(addends[source], fan_out).weighted
        yield from conventions.events(operands, self._once_if_static(node, products))
        yield from conventions.paper(
            operands, self.structure.dense_operations(self.structure.captured[node.name])
        )
        if node.name in self._unfolded_fan_outs:
            seen = self._look(x, self._unfolded_fan_outs[node.name])
        yield from conventions.neurobench(operands, seen.reached, node.name in self._stepped)

    def _attention(self, node: ir.MatMul, values: Values, addends: Values) -> Counts:
        """Each operand serves as the other's weights."""
        operands = [self._operand(name, self._look(values[name])) for name in node.inputs]
        nonzero = {name: (values[name] != 0).float() for name in node.inputs}
        terms = (addends[n] if self.structure.carries_spikes(n) else nonzero[n] for n in node.inputs)
        yield from conventions.events(operands, self._once_if_static(node, _pairs(*terms)))
        yield from conventions.neurobench(
            operands, _pairs(*map(nonzero.__getitem__, node.inputs)), node.name in self._stepped
        )
        yield from conventions.paper(operands, self.structure.dense_operations(node))

    def _operand(self, name: str, seen: Census) -> LayerInput:
        return LayerInput(
            signal=self.structure.signals[name],
            seen=seen,
            elements=prod(self._graph[name].shape) * self.structure.duration,
            made_of_spikes=name in self.structure.made_of_spikes,
            is_data=name in self.structure.made_of_data,
            static=name in self.structure.static,
        )

    def _once_if_static(self, node: ir.Node, counts: np.ndarray) -> np.ndarray:
        return counts * self._first_step if node.name in self.structure.static else counts

    def _spikes(self, node: ir.Node, spikes: Tensor) -> np.ndarray:
        """An integer spike n is n spikes, and -1 is one."""
        if isinstance(self._engine, KernelEngine) and node.name in self._engine.spike_counts:
            by_frame, by_neuron = self._engine.spike_counts.pop(node.name)
        else:
            flat = channels_last(spikes).abs()
            by_frame = flat.sum(2, dtype=torch.int64).cpu().numpy()
            by_neuron = flat.bool().sum((0, 1)).cpu().numpy()
        self.tally.by_neuron[node.name] += by_neuron
        self.tally.active += int(by_neuron.sum())
        if node.name not in self.tally.raster:
            chosen = np.linspace(0, len(by_neuron) - 1, min(RASTER_NEURONS, len(by_neuron))).astype(int)
            self.tally.raster[node.name] = spikes[:, 0].flatten(1).bool().cpu().numpy()[:, chosen]
        return by_frame

    def _look(self, x: Tensor, fan_out: Tensor | None = None) -> Census:
        if 0 < x.stride(0) < x.stride(1):  # sample-first, which saves a copy
            return Census(*(each.T for each in self._look(x.transpose(0, 1), fan_out)))
        flat = channels_last(x)
        return self._census(
            flat, flat.new_zeros(flat.shape[2], dtype=torch.int32) if fan_out is None else fan_out
        )

    def _row(self, values: np.ndarray) -> Tensor:
        return torch.tensor(
            as_row(values, values.shape, channels_last=True), dtype=torch.int32, device=self._engine.device
        )


def _mere_currents(structure: Structure) -> set[str]:
    """The analog sums that only flow on into other sums and into neurons. No rule looks at their values."""
    graph = structure.folded
    return {
        node.name
        for node in graph.nodes
        if isinstance(node, ir.Linear | ir.Add)
        and structure.signals[node.name] is ir.Signal.ANALOG
        and all(isinstance(reader, ir.Add | ir.Stateful) for reader in graph.readers[node.name])
    }


def _pairs(left: Tensor, right: Tensor) -> np.ndarray:
    return conventions.pairs(left, right).sum(2).cpu().numpy()


def _empty_tally(structure: Structure) -> Tally:
    graph, steps, rows = structure.folded, structure.duration, len(structure.outline.layers)
    shifts = (node for node in graph.nodes if isinstance(node, ir.Shift))
    return Tally(
        by_step=np.zeros((len(COLUMNS), rows, steps), np.int64),
        chances=np.zeros(rows, np.int64),
        correct=np.zeros(0 if graph.head else graph.steps, np.int64),
        by_neuron={name: np.zeros(prod(graph[name].shape), np.int64) for name in structure.firing},
        into_shift={node.name: np.zeros((steps, *node.shape), np.int64) for node in shifts},
    )


def _fixed_counts(structure: Structure) -> np.ndarray:
    """[column, layer, step]: what every sample costs, whatever it holds."""
    fixed = np.zeros((len(COLUMNS), len(structure.outline.layers), structure.duration), np.int64)
    for row, node in enumerate(structure.captured.nodes):
        steps = structure.steps_of(node)
        if node.name in structure.static:
            steps[1:] = 0
        for column, count in structure.each_step(node.name).items():
            fixed[COLUMNS.index(column), row] = count * steps
        if node.name in structure.firing:
            fixed[COLUMNS.index("paper_ac"), row] = structure.dense_operations(node)
        elif node.name not in structure.runs:
            fixed[COLUMNS.index("paper_mac"), row] = structure.dense_operations(node)
        if not structure.spiking_operands(node):
            operations = structure.outline.layers[row].operations
            fixed[COLUMNS.index("sop_mac"), row] = operations * structure.steps_of(node)
        for convention in STATIC_LAYERS if node.name in structure.static else ():
            macs, repeats = (fixed[COLUMNS.index(f"{convention}_{kind}"), row] for kind in ("mac", "repeats"))
            repeats[1:] = macs[1:]
    return fixed
