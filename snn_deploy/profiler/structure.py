"""What can be counted from the graph alone, before any data is seen."""

import copy
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.nodes import OPERATIONS, Wiring
from snn_deploy.ir.signals import find_quantisers, infer_signals, infer_static
from snn_deploy.messages.errors import Blocker, Refusal
from snn_deploy.passes.lower_shifts import buffer_bits
from snn_deploy.passes.pipeline import TO_STREAM, each_form
from snn_deploy.profiler.fan_outs import full_fan_out, sliding_fan_out
from snn_deploy.profiler.neuron_states import states_of_neurons
from snn_deploy.profiler.sources import SpikeSources
from snn_deploy.profiler.tally import LayerOutline, Outline, Shares, Words

Weighted = ir.Conv | ir.Linear
Summing = ir.Add | ir.AvgPool | ir.Affine | ir.Shift | ir.Reduce


class Structure:
    """The network as `captured`, as it is run once `folded`, and `lowered` to delay lines.

    The layers of its `head` follow its own in the outline. Its `signals` and `static` nodes are the graph's,
    except that a quantiser is no neuron here: a target needs only to know that its values are whole.
    """

    def __init__(self, captured: ir.Graph, readout_steps: int = 0) -> None:
        if unknown := [node for node in captured.nodes if type(node) not in OPERATIONS]:
            reason = "is a {}, for which there is no counting rule."
            raise Refusal("be counted", (Blocker(n.path, reason.format(type(n).__name__)) for n in unknown))
        self.captured = captured = captured.with_nodes(captured.nodes)
        self.folded, self.lowered = (form for _, form in each_form(captured, TO_STREAM))
        self.duration = captured.steps + captured.latency
        self.rows = {node.name: row for row, node in enumerate(captured.nodes)}
        self.runs = {node.name for node in self.folded.nodes}
        self.buffer_bits = buffer_bits(self.lowered)
        self.quantisers = find_quantisers(captured.nodes, captured.bounds)
        self.signals = infer_signals(captured.nodes, captured.bounds, self.quantisers)
        steady = {name for name in self.quantisers if not vars(captured[name])["formula"].per_step}
        self.static = infer_static(captured.nodes, steady)
        self.firing = {node.name for node in self.folded.spiking if self.carries_spikes(node.name)}
        self._neuron_states = states_of_neurons(captured, self.firing)
        self.hints, self._readout_steps = captured.hints, readout_steps
        self.head = None
        if captured.head:
            fires = self.signals[captured.output] is ir.Signal.SPIKES
            counts_spikes = fires and captured.readout is not ir.Readout.MEAN
            signal = ir.Signal.SPIKES if counts_spikes else ir.Signal.ANALOG
            steps = captured.steps if captured.readout is ir.Readout.STEPS else 0
            self.head = Structure(captured.head.with_input(signal=signal), readout_steps=steps)

    def with_hints(self, hints: ir.CountingHints) -> "Structure":
        """It shares the forms of the graph, which take long to make."""
        twin = copy.copy(self)
        twin.hints = hints
        for derived in ("outline", "self_synapses", "delayed"):
            vars(twin).pop(derived, None)
        return twin

    def with_outline(self, outline: Outline) -> "Structure":
        """It may have further layers behind this one's."""
        twin = copy.copy(self)
        twin.outline = outline
        return twin

    def steps_of(self, node: ir.Node) -> np.ndarray:
        """At which steps a layer runs. One that the model applies to its readout runs at the last."""
        steps = np.ones(self.duration, np.int64)
        if node.name in self.hints.after_readout:
            steps[:-1] = 0
        return steps

    @cached_property
    def outline(self) -> Outline:
        graph = self.captured
        layers = [self._layer(*each) for each in zip(graph.nodes, self._steps_ahead(), strict=True)]
        layers += self._head_layers()
        notes = graph.notes
        if graph.latency:
            notes = (f"The network is already on delay lines; all {self.duration} steps count.", *notes)
        return Outline(
            layers=layers,
            steps=graph.steps,
            counted_on="graph",
            spiking_input=graph.input.signal is not ir.Signal.ANALOG,
            latency=self.lowered.latency,
            buffer_bits=sum(self.buffer_bits.values()),
            notes=notes,
        )

    def _head_layers(self) -> Iterator[LayerOutline]:
        """They run once, after the last step. The head's input is the readout."""
        names = ir.Names(self.rows)
        for layer in self.head.outline.layers if self.head else ():
            name, kind = ("readout", "readout") if layer.kind == "input" else (layer.name, layer.kind)
            own = replace(layer, name=names.fresh(name), kind=kind, operands=())
            if layer.operands:  # they are sums over time of the output's spikes
                origins = self.sources.origins(self.captured.output, self.firing)
                steps = 1 if self.captured.readout in (ir.Readout.LAST, ir.Readout.STEPS) else self.duration
                own = replace(own, operands=({origin: share * steps for origin, share in origins.items()},))
            yield replace(own, static=False, takes_events=False, steps_ahead=self.duration)

    def _layer(self, node: ir.Node, steps_ahead: int) -> LayerOutline:
        graph = self.captured
        frames = graph.steps if graph.temporal and node.name not in self.hints.after_readout else 1
        steps = int(self.steps_of(node).sum())
        read = node.inputs if isinstance(node, Weighted) else (node.name,)
        return LayerOutline(
            name=node.name,
            path=node.path,
            kind=_kind(node),
            neurons=prod(node.shape) if node.name in self.firing else 0,
            graded=node.name in self.firing and not graph.bounds[node.name].binary,
            weighted=isinstance(node, Weighted | ir.MatMul),
            static=node.name in self.static,
            takes_spikes=any(map(self.carries_spikes, node.inputs)),
            takes_events=not self._holding_events.isdisjoint(read),
            dense=int(self.dense_operations(node).sum()),
            connections=self._connections(node) * steps,
            steps=steps,
            passes=1 if graph.temporal else steps,
            operations=self._operations(node),
            spiking_operations=self._spiking_operations(node),
            operands=tuple(self.sources.origins(name, self.firing) for name in self.spiking_operands(node)),
            words=self._words(node) if isinstance(node, Weighted) else None,
            without_spikes={action: n * frames for action, n in self._without_spikes(node).items()},
            steps_ahead=steps_ahead,
        )

    def carries_spikes(self, name: str) -> bool:
        return self.signals[name] is not ir.Signal.ANALOG

    @cached_property
    def sources(self) -> SpikeSources:
        spiking = set(filter(self.carries_spikes, self.rows))
        passing = {node.name for node in self.captured.nodes if self.passes_addends(node)}
        return SpikeSources(self.captured, spiking, passing)

    def spiking_operands(self, node: ir.Node) -> list[str]:
        """Of a layer with weights, or a matrix product."""
        return list(
            filter(self.carries_spikes, node.inputs if isinstance(node, Weighted | ir.MatMul) else ())
        )

    def measured_sources(self, node: ir.Node, operand: str) -> Shares:
        """At whose rates `sop` charges an operand. A slice of binary spikes has a rate of its own."""
        graph, shares = self.captured, self.sources.shares(operand)
        given = self.given_to(node) if isinstance(node, Weighted) else operand
        if given not in self.runs or not graph.bounds[given].binary:
            return shares
        if node.name in self.hints.after_readout:  # a sum over time is not binary
            return {given: 1} if self.reads_last_spikes(node) else shares
        fewer = prod(graph[given].shape) < sum(prod(graph[source].shape) for source in shares)
        return {given: 1} if fewer else shares

    def reads_last_spikes(self, node: ir.Node) -> bool:
        """Whether the model gives this layer only the last step of binary spikes."""
        return self._reads_last_step(node) and self.captured.bounds[node.inputs[0]].binary

    def _reads_last_step(self, node: ir.Node) -> bool:
        return node.name in self.hints.after_readout and self.captured.readout is ir.Readout.LAST

    def _operations(self, node: ir.Node) -> int:
        if isinstance(node, ir.Conv):
            return prod(node.shape) * int(node.weight[0].size)
        return self._dense_step(node) if isinstance(node, ir.Linear | ir.MatMul) else 0

    def _spiking_operations(self, node: ir.Node) -> int:
        """A sum or a mean over time brings a layer the spikes of all steps, though it runs once."""
        steps = 1 if self._reads_last_step(node) else self.duration
        return self._operations(node) * steps if self.spiking_operands(node) else 0

    def _words(self, node: Weighted) -> Words:
        groups = node.groups if isinstance(node, ir.Conv) else 1
        return Words(
            inputs=prod(self.captured[self.given_to(node)].shape),
            outputs=prod(node.shape),
            parameters=node.weight.size + self._biases(node),
            fan_out=len(node.weight) // groups * prod(node.weight.shape[2:]),
            convolves=isinstance(node, ir.Conv),
            biased=self._biases(node) > 0,
        )

    def pools(self, node: ir.Node) -> bool:
        """Whether `paper` charges it as pooling or batch norm. A reduction over time is the readout."""
        if isinstance(node, ir.Reduce | ir.Pool):
            return prod(self.captured[node.inputs[0]].shape) != prod(node.shape) * self._readout_steps
        return isinstance(node, ir.Affine) and node.batch_norm

    def given_to(self, node: ir.Node) -> str:
        """What a layer's module was given. Capture may lay that out in windows, or with zeros between."""
        if node.name not in self.runs:
            return node.inputs[0]
        source = self.folded[self.folded[node.name].inputs[0]]
        if not isinstance(source, ir.Gather) or not isinstance(node, ir.Conv | ir.Pool):
            return source.name
        if len(source.inputs) != 1 or source.path != node.path:
            return source.name
        read, size = source.index[source.index >= 0], prod(self.folded[source.inputs[0]].shape)
        reads_all, each_once = len(np.unique(read)) == size, len(read) == size
        may_overlap = isinstance(node, ir.Pool)  # as the windows of an adaptive pool do
        return source.inputs[0] if reads_all and (each_once or may_overlap) else source.name

    @cached_property
    def fan_outs(self) -> dict[str, np.ndarray]:
        """For each weighted layer, the non-zero weights that each input element reaches once folded."""
        return {node.name: self.fan_out(node) for node in self.folded.nodes if isinstance(node, Weighted)}

    def fan_out(self, node: Weighted) -> np.ndarray:
        given = self.captured[node.inputs[0]].shape
        if isinstance(node, ir.Linear):
            return np.broadcast_to((node.weight != 0).sum(0, dtype=np.int32), given)
        return sliding_fan_out(node.weight != 0, node.groups, node.sources(given), given) * self._real(node)

    def _real(self, node: ir.Conv) -> np.ndarray:
        """Which of its inputs are not zeros that capture put in, as for a transposed convolution."""
        source = self.captured[node.inputs[0]]
        if isinstance(source, ir.Gather) and self.given_to(node) != source.name:
            return source.index >= 0
        return np.ones(source.shape, bool)

    @cached_property
    def self_synapses(self) -> dict[str, np.ndarray]:
        """The weights by which neurons hear their own last spikes. They count as a diagonal matrix."""
        neurons = (node for node in self.folded.spiking if node.path in self.hints.self_weights)
        return {
            node.name: (np.ones((1, *node.shape), bool) & self.hints.self_weights[node.path])[0]
            for node in neurons
        }

    def dense_operations(self, node: ir.Node) -> np.ndarray:
        """What the `paper` convention charges a layer at each step, before any firing rate."""
        steps = self.steps_of(node)
        dense = steps * self._dense_step(node)
        if isinstance(node, ir.Linear):
            dense[steps.argmax()] += self._biases(node)  # syops counts a linear layer's bias once a call
        return dense

    def _biases(self, node: Weighted) -> int:
        """Where its input is not contiguous, a linear layer adds them in a call of its own."""
        outputs, readers = len(node.weight), self.captured.readers[node.name]
        if node.bias is not None:
            return outputs
        after = readers[0] if isinstance(node, ir.Linear) and len(readers) == 1 else None
        if not isinstance(after, ir.Affine) or after.batch_norm:
            return 0
        return outputs if after.offset.size == after.offset.shape[-1] == outputs and after.offset.any() else 0

    def _dense_step(self, node: ir.Node) -> int:
        given = self.captured.given_shapes(node)
        if isinstance(node, ir.Stateful) and node.name not in self.firing:
            return 0  # syops knows only neurons that fire
        if isinstance(node, ir.Reduce | ir.Pool):
            return prod(self.captured[self.given_to(node)].shape) if self.pools(node) else 0
        return node.dense_operations(given)

    def _connections(self, node: ir.Node) -> int:
        if isinstance(node, ir.Conv):
            real = self._real(node)
            reached = full_fan_out(node.weight.shape, node.groups, node.sources(real.shape), real.shape)
            return int((reached * real).sum())
        return self._dense_step(node) if isinstance(node, ir.Linear | ir.MatMul) else 0

    def _elementwise(self, node: ir.Node) -> int:
        return node.elementwise_operations(self.captured.given_shapes(node))

    def each_step(self, name: str) -> Counter[str]:
        """The actions of one step that do not depend on the data."""
        if name not in self.runs:
            return Counter()
        node = self.folded[name]
        if isinstance(node, ir.Cell) and name in self.quantisers:
            return Counter(elementwise=prod(node.shape) * len(node.formula.instructions))
        if isinstance(node, ir.Stateful):
            return Counter() if name in self._neuron_states else Counter(neuron_updates=prod(node.shape))
        if isinstance(node, Weighted) and node.bias is not None:
            return Counter(bias_adds=int(np.count_nonzero(node.bias)) * prod(node.shape) // len(node.bias))
        return Counter() if name in self._absorbed else Counter(elementwise=self._elementwise(node))

    def _without_spikes(self, node: ir.Node) -> Counter[str]:
        """The actions of one pass through the same layer in a non-spiking network."""
        counts, weights = self.each_step(node.name), self.fan_outs | self.self_synapses
        del counts["neuron_updates"]
        if node.name in weights:
            counts["mac"] = int(weights[node.name].sum())
        elif isinstance(node, ir.MatMul):
            counts["mac"] = self._dense_step(node)
        elif node.name in self._absorbed:
            counts["elementwise"] = self._elementwise(node)
        return Counter() if isinstance(node, ir.Shift) else counts

    def passes_addends(self, node: ir.Node) -> bool:
        """Whether it only moves, scales or sums spikes."""
        picks = isinstance(node, ir.Reduce) and node.reduction is not ir.Reduction.SUM
        return isinstance(node, Wiring | Summing) and not picks and self.carries_spikes(node.name)

    @cached_property
    def _absorbed(self) -> set[str]:
        """Sums of spikes that are never formed, because their addends go straight to the next weights."""
        graph = self.folded
        absorbed = {node.name for node in graph.nodes if self.passes_addends(node)}
        formed = [graph.output]
        for node in graph.nodes:
            if node.name not in absorbed and not isinstance(node, Weighted | ir.MatMul):
                formed += node.inputs
        while formed:
            if (name := formed.pop()) in absorbed:
                absorbed.remove(name)
                formed += graph[name].inputs
        return absorbed

    @cached_property
    def made_of_spikes(self) -> set[str]:
        """Nodes with no weights, potentials or analog data between them and spikes. They may be binary."""
        return self._derived({name for name in self.runs if self.carries_spikes(name)})

    @cached_property
    def made_of_data(self) -> set[str]:
        return self._derived({self.folded.input.name})

    def _derived(self, made: set[str]) -> set[str]:
        for node in self.folded.nodes:
            weighs = isinstance(node, Weighted | ir.MatMul | ir.Stateful)
            if node.inputs and not weighs and made.issuperset(node.inputs):
                made.add(node.name)
        return made

    @cached_property
    def _holding_events(self) -> set[str]:
        """Nodes whose spikes are the input's own, at least in part."""
        holding = {self.folded.input.name}
        for node in self.folded.nodes * 2:  # a loop reads a later node
            passes_on = node.name not in self.firing and self.carries_spikes(node.name)
            if passes_on and not holding.isdisjoint(node.inputs):
                holding.add(node.name)
        return holding

    @cached_property
    def delayed(self) -> dict[str, np.ndarray]:
        """For each node that feeds delay lines once lowered, the elements that do."""
        masks = {name: np.ones(used.shape, bool) for name, used in self.self_synapses.items()}
        for node in self.lowered.nodes:
            if isinstance(node, ir.Delay):
                used = np.True_ if node.used is None else node.used
                masks[node.inputs[0]] = masks.get(node.inputs[0], np.zeros(node.shape, bool)) | used
        return masks

    def _steps_ahead(self) -> list[int]:
        """By how many steps each layer must be ahead of the output."""
        known, lags = {node.name: node.lag for node in self.lowered.nodes}, dict[str, int]()
        for node in self.captured.nodes:
            inherited = max((lags.get(name, 0) for name in node.inputs), default=0) + look_ahead(node)
            lags[node.name] = known[node.name] - node.lag if node.name in known else inherited
        return [self.lowered.latency - lag for lag in lags.values()]


def look_ahead(node: ir.Node) -> int:
    return max(0, *node.offsets) if isinstance(node, ir.Shift) else 0


def is_activation(node: ir.Node) -> bool:
    """Whether it ends in a ReLU or a sigmoid, which NeuroBench takes as activations beside spikes."""
    if not isinstance(node, ir.Elementwise) or not node.formula.instructions:
        return False
    _, function, operands = node.formula.instructions[-1]
    constants = [node.formula.constants[name] for name in operands if name in node.formula.constants]
    return function == "sigmoid" or (function == "max" and any(not each.any() for each in constants))


def _kind(node: ir.Node) -> str:
    if isinstance(node, ir.Affine) and node.batch_norm:
        return "batch_norm"
    return re.sub("(?<=.)(?=[A-Z])", "_", type(node).__name__).lower()
