"""From a model whose reading is settled to a checked graph."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.assembly.builder import GraphBuilder
from snn_deploy.frontends.pytorch.checking import GraphCheck
from snn_deploy.frontends.pytorch.failures import Uncaptured
from snn_deploy.frontends.pytorch.rolling.steps import RunOverTime
from snn_deploy.frontends.pytorch.tracing.program import OpKind
from snn_deploy.frontends.pytorch.tracing.run import trace_model
from snn_deploy.frontends.pytorch.tracing.stored_values import code_run_by, is_read_again
from snn_deploy.messages.errors import Blocker, DeployError, Refusal
from snn_deploy.messages.words import counted
from snn_deploy.settling.models import Settled
from snn_deploy.watch.feeding import first_step_flag
from snn_deploy.watch.garbage import few_collections, release_freed_memory
from snn_deploy.watch.sites import every_path

MAX_RECURSION = 20_000  # Python frames; a chain of shortcuts takes about 20 for each block


def capture_graph(settled: Settled) -> ir.Graph:
    if half := settled.harness.half_precision:
        reason = "is in half precision, and a graph's float32 gives other spikes; model.float() takes those."
        raise Uncaptured([Blocker(half, reason)])
    release_freed_memory()
    with _deep_recursion(), few_collections():
        return _Capture(settled).graph()


@contextmanager
def _deep_recursion() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, MAX_RECURSION))
    try:
        yield
    except RecursionError:
        raise DeployError("the model chains about 1,000 layers with no neuron between, our limit") from None
    finally:
        sys.setrecursionlimit(limit)


class _Capture:
    """Making one traces the model."""

    def __init__(self, settled: Settled) -> None:
        self._settled, self._harness, self.way = settled, settled.harness, settled.way
        self._traced = RunOverTime(trace_model(self._harness, self.way))
        self._program = self._traced.tracer.program
        self._draw = self._harness.draw
        self._facts = list(self._facts_of_run())

    @cached_property
    def unsupported(self) -> list[Blocker]:
        """What no graph holds, whatever its time."""
        needed = (op for op in self._traced.flow.ops if op.kind is OpKind.UNSUPPORTED)
        return self._traced.tracer.blockers + [Blocker(op.site.path, op.attributes.reason) for op in needed]

    def graph(self) -> ir.Graph:
        settled, feeding = self._settled, self.way.feeding
        steps = feeding.steps or 1
        check = GraphCheck(self._harness, self.way, self._traced, steps)
        try:
            if steered := self._steered_by_stored_values():
                raise Refusal("be captured", steered)
            if feeding.model_steps > steps and (faster := self._other_pace()):
                raise Refusal("be captured", faster)  # the steps of a frame would pass for layers
            graph, source = GraphBuilder(settled, self._traced, steps).build(check.returned, check.samples)
            if check.draw != self._draw and self._draws_matter():
                graph = check.with_one_draw(graph)
            graph = check.confirmed(graph, source)
            if changed := check.changed_weights():
                raise Refusal("be captured", changed)
        except Refusal as refusal:
            causes = check.changed_weights() or self._causes(refusal)
            raise Uncaptured([self._in_users_words(blocker) for blocker in causes]) from None
        return replace(
            graph,
            notes=(*graph.notes, *self._notes()),
            reading=replace(settled.reading, steps=replace(settled.reading.steps, value=graph.steps)),
            takes_raw_values=settled.takes_raw_values,
        )

    def _other_pace(self) -> list[Blocker]:
        """A graph takes one frame a step."""
        frames, steps = self.way.feeding.steps or 1, self.way.feeding.model_steps
        if frames == steps or steps in self._traced.padded_lengths(frames):
            return []
        cure = "repeat the frames in the data" if steps > frames else "crop or bin the data"
        reason = f"runs {counted(steps, 'time step')} on {counted(frames, 'frame')}; {cure} instead."
        return [Blocker(self._program.root, reason)]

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
        others = [blocker for blocker in refusal.blockers if blocker.path not in explained]
        causes = [*self.unsupported, *self._other_pace(), *others]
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

    def _steered_by_stored_values(self) -> list[Blocker]:
        if not (kept := self._traced.tracer.escapes.kept):
            return []
        ran = code_run_by(lambda: self._harness.run(self.way.feeding, self.way.example.batch[:1]))
        reason = (
            "stores data as a Python value{}, and reads it again; keep it a tensor, or log it with .item()."
        )
        steering = (site for place, site in kept.items() if is_read_again(place, ran))
        return [Blocker(site.path, reason.format(site.where)) for site in steering]


def _constants(traced: RunOverTime) -> list[np.ndarray]:
    values = (value for op in traced.flow.ops for value in (op.value, *(x.value for x in op.operands)))
    return [value for value in values if value is not None]
