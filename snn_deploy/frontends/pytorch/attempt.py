"""One way of giving the data to the model: its trace, its steps, and the graph that comes of it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.assembly.builder import GraphBuilder
from snn_deploy.frontends.pytorch.checking import GraphCheck, run_several
from snn_deploy.frontends.pytorch.failures import Uncaptured
from snn_deploy.frontends.pytorch.rolling.steps import RunOverTime
from snn_deploy.frontends.pytorch.tracing.program import ELEMENTWISE, OpKind
from snn_deploy.frontends.pytorch.tracing.run import trace_model
from snn_deploy.ir import Layout
from snn_deploy.messages.errors import Blocker, DeployError, Refusal
from snn_deploy.messages.words import counted
from snn_deploy.watch.batch_size import FixedBatch
from snn_deploy.watch.feeding import ASK_FOR_STEPS, CALLS_ARE_STEPS, Feeding, Way, first_step_flag
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.sites import every_path

_OTHER_AXIS = "steps its neurons along another axis than the one that was taken for time."


class Attempt:
    """Making one traces the model. `graph` does the rest, and is `tried` once at most."""

    def __init__(self, harness: Harness, way: Way) -> None:
        self._harness, self.way = harness, way
        self.example, self.feeding = way
        self.tried = False
        harness.picker.lists_are_steps = True
        self._trace()
        if harness.picker.stacked not in (None, self._steps):  # one entry for each head, then
            harness.picker.lists_are_steps = False
            self._trace()

    def _trace(self) -> None:
        harness, feeding = self._harness, self.feeding
        self._traced = RunOverTime(trace_model(harness, self.way))
        self._program = self._traced.tracer.program
        may_be_broadcast = 1 not in self._traced.output.shape[:2]  # the one sample, to a fixed batch
        if may_be_broadcast and harness.fixed_batch != FixedBatch(1):
            # Such a trace is costly to study, and two samples soon show whether it is worth it.
            run_several(copy(harness), feeding, self.example.batch[:1].repeat(2, axis=0))
        # Where the model loops over time by itself, it has the last word on how often.
        self._shown = self._traced.shown_steps(feeding.steps == 1) if feeding.layout is Layout.BATCH else None
        self._steps = feeding.steps or self._shown or 1
        # Later attempts change these in the harness.
        self._calling = harness.picker.lists_are_steps, harness.flags_first_step, harness.start
        self._draw = harness.draw
        self._facts = list(self._facts_of_run())

    @property
    def likely(self) -> bool:
        """Whether the model finds time where this way puts it."""
        if self.feeding.layout is Layout.STEP:
            return self._traced.keeps_state
        if self.feeding.layout is Layout.BATCH:
            return self._shown is not None or self.feeding.steps == 1
        return self._traced.shows(self._steps)

    @property
    def _steps_known(self) -> bool:
        return self.feeding.steps is not None or self._shown is not None

    @property
    def opens_with_linear(self) -> bool:
        return self._program.opens_with_linear

    @cached_property
    def own_steps(self) -> int | None:
        """The steps that the model surely takes within one call."""
        return self._traced.shown_steps(surely=True)

    @cached_property
    def waits_for_steps(self) -> bool:
        """Whether it ran one step, and left a state that the next call would read."""
        if self._steps_known or not self._traced.keeps_state:
            return False
        with suppress(DeployError):
            twice = Feeding(Layout.STEP, False, 2)
            return trace_model(copy(self._harness), Way(self.example, twice)).keeps_state
        return True

    @cached_property
    def unsupported(self) -> list[Blocker]:
        """What no graph holds, however the time is read."""
        needed = (op for op in self._traced.flow.ops if op.kind is OpKind.UNSUPPORTED)
        return self._traced.tracer.blockers + [Blocker(op.site.path, op.attributes.reason) for op in needed]

    def graph(self) -> ir.Graph:
        self.tried = True
        harness = self._harness
        harness.picker.lists_are_steps, harness.flags_first_step, harness.start = self._calling
        self._check_steps()
        check = GraphCheck(harness, self.way, self._traced, self._steps)
        try:
            builder = GraphBuilder(harness, self.way, self._traced, self._steps)
            graph, source = builder.build(check.returned, check.samples)
            if self._misreads_time(graph):
                raise Refusal("be captured", [Blocker(self._program.root, f"{_OTHER_AXIS} {ASK_FOR_STEPS}")])
            if check.draw != self._draw and self._draws_matter():
                graph = check.with_one_draw(graph)
            graph = check.confirmed(graph, source, self._steps_known)
            if changed := check.changed_weights():
                raise Refusal("be captured", changed)
        except Refusal as refusal:
            if self._shown not in (None, self._steps):
                raise self._other_steps(self._shown) from None
            causes = check.changed_weights() or self._causes(refusal)
            blockers = [self._in_users_words(blocker) for blocker in causes]
            raise Uncaptured(blockers, self.feeding, harness.fixed_batch) from None
        if self.feeding.layout is Layout.BATCH and self._shown is None and self._multiplies(graph):
            raise self._other_steps(1)
        return replace(
            graph, notes=(*graph.notes, *self._notes()), warnings=(*graph.warnings, *self._warnings(graph))
        )

    def _check_steps(self) -> None:
        if self._shown is not None and self._shown != self._steps:
            may_serve_several_layers = self._steps > 1 and self._shown % self._steps == 0  # 8 calls as 2 x 4
            if not may_serve_several_layers:
                raise self._other_steps(self._shown)
        given_a_time_axis = self.feeding.layout not in (Layout.BATCH, Layout.STEP)
        if given_a_time_axis and not self.likely and self.own_steps:
            raise self._other_steps(self.own_steps)
        if self.waits_for_steps:
            raise DeployError(f"{CALLS_ARE_STEPS}, or --temporal if axis 1 of the data is time")

    def _misreads_time(self, graph: ir.Graph) -> bool:
        """With the wrong axis for time, a neuron's steps are spelt out as layers, or in the head."""
        if graph.steps == 1 or any(map(_remembers, graph.nodes)):
            return False
        in_head = graph.head and not graph.spiking and self.likely and self._traced.repeats
        return bool(in_head or self.own_steps)

    def _multiplies(self, graph: ir.Graph) -> bool:
        """Whether the graph repeats what the model did once, and not for all steps in one call."""
        if graph.steps == 1:
            return False
        if not graph.spiking:
            return len(graph.static) == len(graph.nodes)
        elementwise = (op for op in self._program.ops if op.holds_data and op.kind in ELEMENTWISE)
        widest = Counter[str]()
        for op in elementwise:
            widest[op.site.path] = max(widest[op.site.path], op.size * len(self._program.siblings(op)[-1]))
        return not any(widest[node.path] >= graph.steps * prod(node.shape) for node in graph.spiking)

    def _other_steps(self, shown: int | None) -> DeployError:
        if self.example.temporal:
            cure = (
                "if forward crops, pads or bins time, do that to the data instead; if axis 1 of the data is "
                "not its time, move time there or leave out --temporal"
            )
        else:
            cure = "leave out --steps"
        return DeployError(
            f"the model runs {counted(shown or 1, 'time step')} by itself, not {self._steps}; {cure}, or "
            "change the model's own setting with --set or --arg"
        )

    def _draws_matter(self) -> bool:
        """Whether another seed changes any constant that the output depends on. Noise may be switched off."""
        harness = copy(self._harness)
        harness.seed ^= 1
        other = RunOverTime(trace_model(harness, self.way))
        ours, theirs = _constants(self._traced), _constants(other)
        return len(ours) != len(theirs) or not all(map(np.array_equal, ours, theirs))

    def _causes(self, refusal: Refusal) -> list[Blocker]:
        """A call that has no operation explains whatever else is wrong in its module."""
        explained = {blocker.path for blocker in self.unsupported}
        causes = [
            *self.unsupported,
            *(blocker for blocker in refusal.blockers if blocker.path not in explained),
        ]
        return self._program.in_call_order(dict.fromkeys(causes))

    def _in_users_words(self, blocker: Blocker) -> Blocker:
        """Adds the class of a stock layer, and the line that ran the layer, where the reason lacks them."""
        module = dict(every_path(self._harness.pristine)).get(blocker.path)
        stock = [kind.__name__ for kind in type(module).__mro__[:1] if kind.__module__.startswith("torch.nn")]
        sites = [op.site for op in self._program.ops if op.site.path == blocker.path and op.site.line]
        reason = " ".join([*(f"({name})" for name in stock), blocker.reason])
        if sites and not any(site.line.rpartition(":")[0] in reason for site in sites):
            reason += sites[0].where
        return Blocker(blocker.path, reason)

    def _facts_of_run(self) -> Iterator[str]:
        harness = self._harness
        if harness.draw:
            yield (
                "The model draws random numbers in eval mode; the draw is frozen at that of "
                f"seed {harness.seed}."
            )
        if harness.flags_first_step:
            yield f"forward is called with {first_step_flag(harness.pristine)}=True at the first step."
        if harness.picker.pick is None and harness.picker.passed_over and not harness.returned_state:
            others = ", ".join(harness.picker.passed_over[:8])
            yield f"The first of the model's outputs is taken; --output picks another: {others}."

    def _notes(self) -> Iterator[str]:
        harness = self._harness
        if cleared := [slot.path or self._program.root for slot in harness.start.emptied]:
            yield f"State left by an earlier call was cleared in {', '.join(dict.fromkeys(cleared))}."
        yield from self._facts
        if harness.fixed_batch:
            size = counted(harness.fixed_batch.size, "sample")
            yield f"The model takes only batches of {size}, and is checked on such. The graph takes any."
        if not self._steps_known:
            yield f"The model shows no repetition over time, so it is taken as one step. {ASK_FOR_STEPS}"

    def _warnings(self, graph: ir.Graph) -> Iterator[str]:
        for slot in self._harness.start.doubtful:
            yield (
                f"{slot.path or self._program.root} starts every sample from the values that it holds in "
                f"{slot.name}. If an earlier call left them there, reset the model first."
            )
        for site in {site.path: site for site in self._traced.tracer.escapes.kept}.values():
            yield (
                f"{site.path} stores data as a Python value{site.where}. The graph holds only if that "
                "does not steer the model."
            )
        given_steps = self.feeding.layout is not Layout.BATCH and graph.steps > 1
        if given_steps and graph.spiking and not self.likely:
            yield (
                f"{self._program.root} carries nothing from one step to the next in the layout "
                f"{self.feeding.layout}, so each of its {graph.steps} steps stands alone. "
                "Check --steps and --layout."
            )


def _remembers(node: ir.Node) -> bool:
    if isinstance(node, ir.Neuron | ir.Integrator):
        return bool(np.any(node.decay) or np.any(node.synapse_decay))
    return isinstance(node, ir.Delay) or (isinstance(node, ir.Cell) and bool(node.initial))


def _constants(traced: RunOverTime) -> list[np.ndarray]:
    values = (value for op in traced.flow.ops for value in (op.value, *(x.value for x in op.operands)))
    return [value for value in values if value is not None]
