"""From a model and an example to a verified graph, trying each way that the model may take the data."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from snn_deploy import ir
from snn_deploy.frontends.pytorch.attempt import Attempt
from snn_deploy.frontends.pytorch.failures import ModelCrash, NoBatchAxis, NotBatched
from snn_deploy.frontends.pytorch.tracing.probe import run_batch
from snn_deploy.ir import Layout
from snn_deploy.messages.errors import DeployError
from snn_deploy.watch.batch_size import LARGEST, FixedBatch, ShapeRewriter, named_batches
from snn_deploy.watch.feeding import ASK_FOR_STEPS, Example, Way
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.outputs import NoTensor
from snn_deploy.watch.search import Search, possible_ways

MAX_RECURSION = 20_000  # Python frames; a chain of shortcuts takes about 20 for each block
MOST_BATCH_SIZES = 4  # that are tried from the shapes that a model spells out


def capture_graph(
    harness: Harness, examples: Sequence[Example], steps: int | None, layout: Layout | None
) -> ir.Graph:
    ways = possible_ways(examples, steps, layout)
    if any(example.temporal and example.signal is not ir.Signal.ANALOG for example in examples):
        # What may be events is not repeated as a static sample while the model takes it as it is.
        ways.sort(key=_repeats_its_samples)
    with _deep_recursion():
        search = _GraphSearch(harness, ways, layout is not None)
        if graph := search.graph():
            return graph
        for fixed_batch in _fixed_batches(harness, ways, search):
            harness.fixed_batch = fixed_batch
            if graph := _GraphSearch(harness, ways, layout is not None).graph():
                return graph
    if errors := [*search.failed_with(NotBatched), *search.failed_with(NoTensor)]:
        _, error = errors[0]
        raise error
    # The way that got furthest is the likeliest.
    way, crash = max(search.failed_with(ModelCrash), key=lambda failure: failure[1].operations)
    raise DeployError(f"{crash}\n{_advice(harness, way)}")


def _repeats_its_samples(way: Way) -> bool:
    return not way.example.temporal and way.feeding.layout is not Layout.BATCH


class _GraphSearch(Search[Attempt]):
    """The first way whose graph verifies wins; those in which neurons repeat over the steps come first."""

    def __init__(self, harness: Harness, ways: Sequence[Way], layout_given: bool) -> None:
        # A loop that skips its first steps returns no tensor when it is given too few.
        super().__init__(partial(Attempt, harness), ruling_out=(ModelCrash, NotBatched, NoTensor))
        self._ways, self._layout_given = ways, layout_given
        self._shape: ir.Shape | None = None  # of data that the model took; reshaped, it is another network
        self._refusals: list[DeployError] = []

    def graph(self) -> ir.Graph | None:
        """None if the model runs in no way. If it runs but has no graph, the first refusal is raised."""
        tangled: ir.Graph | None = None
        for attempt in self._attempts():
            if tangled and not attempt.example.temporal:
                continue
            try:
                graph = self._with_doubts(self._if_reshaped(attempt.graph(), attempt), attempt)
                graph = graph if self._layout_given else _if_time_may_be_stored_last(graph)
                if self._layout_given or not _may_swap_time_and_space(graph):
                    return graph if tangled is None or len(graph.nodes) < len(tangled.nodes) else tangled
                tangled = tangled or graph
            except NotBatched as error:
                self.rule_out(attempt.way, error)
            except DeployError as error:
                self._refusals.append(error)
                self._shape = attempt.example.batch.shape
                if attempt.unsupported:
                    break
        if tangled is None and self._refusals:
            raise self._refusals[0]
        return tangled

    def _attempts(self) -> Iterator[Attempt]:
        if self._layout_given:
            yield from filter(None, map(self.trial, self._open_ways()))
            return
        yield from self.likely(self._open_ways())
        for attempt in self.unlikely:
            if not self._refusals and not attempt.tried:
                yield attempt

    def _open_ways(self) -> Iterator[Way]:
        """Those that the attempts so far leave. A model that steps by itself is not cut into steps too."""
        for way in self._ways:
            if self._shape not in (None, way.example.batch.shape):
                continue
            looping = (attempt for attempt in self._in_one_call() if attempt.own_steps)
            if way.feeding.layout is Layout.STEP and (instead := next(looping, None)):
                self.unlikely.insert(0, instead)
            else:
                yield way

    def _in_one_call(self) -> list[Attempt]:
        return [attempt for attempt in self.ran if attempt.feeding.layout is not Layout.STEP]

    def _if_reshaped(self, graph: ir.Graph, taken: Attempt) -> ir.Graph:
        """A linear layer takes any leading axes, so the model may run on a shape that it was not made for."""
        stored, shape = self._ways[0].example.sample_shape, taken.example.sample_shape
        runs: list[tuple[Way, ModelCrash | Attempt]] = [(each.way, each) for each in self._in_one_call()]
        runs += self.failed_with(ModelCrash)
        fitted = any(way.example.sample_shape == stored and run.opens_with_linear for way, run in runs)
        if shape == stored or not fitted:
            return graph
        doubt = (
            f"Samples of shape {stored} are taken as {shape}, though the first layer fits them as they are. "
            "If the model holds state from an earlier call, reset it; if not, store the data as it takes it."
        )
        return replace(graph, warnings=(*graph.warnings, doubt))

    def _with_doubts(self, graph: ir.Graph, taken: Attempt) -> ir.Graph:
        """Where the data may or may not have a time axis, say which it was taken to have."""
        temporal = taken.example.temporal
        others = [way for way in self._ways if way.example.temporal != temporal]
        if not others or taken.feeding.layout is Layout.BATCH:
            return graph
        if temporal:
            choice = f"Axis 1 of the data is taken as {graph.steps} time steps"
            way_out = "give --temporal to confirm it, or --input-kind analog and --steps for a static sample"
        else:
            choice = f"Each sample is taken as static, and repeated for {graph.steps} steps"
            way_out = "give --temporal if axis 1 is time"
        if self._runs_as_well(others, taken):
            doubt = f"{choice}, but the model runs the other way too; {way_out}."
            return replace(graph, warnings=(*graph.warnings, doubt))
        return replace(graph, notes=(*graph.notes, f"{choice}.")) if temporal else graph

    def _runs_as_well(self, others: Sequence[Way], taken: Attempt) -> bool:
        whole = self._in_one_call()
        as_stored = (each for each in whole if each.feeding.layout is Layout.BATCH)
        rearranged = taken.feeding.layout is not Layout.BATCH_TIME
        if rearranged and any(each.own_steps for each in as_stored):
            return True
        if any(each.waits_for_steps for each in whole):
            return True
        attempts = (self.trial(way) for way in others if way.feeding.layout is not Layout.BATCH)
        return any(each and (each.likely or not taken.likely) for each in attempts)


def _may_swap_time_and_space(graph: ir.Graph) -> bool:
    """With time on the wrong one of two equal axes, a model still has a graph: shifts, masked by step."""
    masked = (node for node in graph.nodes if isinstance(node, ir.Affine) and node.per_step)
    ambiguous = graph.temporal and graph.steps in graph.input.shape
    return ambiguous and any(isinstance(graph[node.inputs[0]], ir.Shift) for node in masked)


def _if_time_may_be_stored_last(graph: ir.Graph) -> ir.Graph:
    """Data that is stored as such a model takes it has time last, and must not be transposed."""
    if not graph.temporal or graph.layout is not Layout.TIME_LAST or graph.input.shape[-1] != graph.steps:
        return graph
    doubt = (
        "The model takes time last, so axis 1 of the data is moved there. The data's last axis is as long: "
        "if that one is time, store it as axis 1; if not, confirm with --layout last."
    )
    return replace(graph, warnings=(*graph.warnings, doubt))


def _fixed_batches(harness: Harness, ways: Sequence[Way], failed: _GraphSearch) -> list[FixedBatch]:
    """The batch sizes that the model may be written for."""
    spelt: dict[int, None] = {}
    for example, feeding in ways:
        with ShapeRewriter({}) as shapes, suppress(DeployError):
            run_batch(harness, feeding, example.batch[:1])
        for lengths in filter(None, shapes.seen):
            sizes = _batch_sizes_in(lengths, feeding.steps or 1)
            spelt.update(dict.fromkeys(size for size in sizes if 1 < size <= LARGEST))
    found = [*named_batches(harness.pristine), *map(FixedBatch, list(spelt)[:MOST_BATCH_SIZES])]
    only_singly = failed.failed_with(NotBatched) and not failed.failed_with(NoBatchAxis)
    return [*found, FixedBatch(1)] if only_singly else found


def _batch_sizes_in(lengths: Sequence[int], steps: int) -> list[int]:
    """At 4 steps, `view(4, 32, -1)` may be for a batch of 32 or 4, and `view(128, -1)` for 128 or 32."""
    first, *rest = lengths
    if first == steps:
        return [*rest, first]
    return [first] if first % steps else [first, first // steps]


def _advice(harness: Harness, way: Way) -> str:
    sample = way.example.sample_shape
    advice = [f"It was given shape {way.feeding.shape(sample)}, for one sample of shape {sample}."]
    if way.feeding.steps is None:
        advice.append(ASK_FOR_STEPS)
    if len(inspect.signature(harness.pristine.forward).parameters) > 1:
        advice.append("If forward needs more than the data, wrap the model in a module that passes the rest.")
    return " ".join(advice)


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
