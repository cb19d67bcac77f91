"""From a model and an example to a verified graph, trying each way that the model may take the data."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from snn_deploy import ir
from snn_deploy.frontends.pytorch.attempt import Attempt
from snn_deploy.frontends.pytorch.checking import NoBatchAxis, NotBatched
from snn_deploy.frontends.pytorch.tracing.probe import run_batch
from snn_deploy.frontends.pytorch.tracing.run import ModelCrash
from snn_deploy.ir import Layout
from snn_deploy.messages.errors import DeployError
from snn_deploy.watch.batch_size import LARGEST, FixedBatch, ShapeRewriter, named_batches
from snn_deploy.watch.feeding import ASK_FOR_STEPS, Example, Feeding, feedings
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.outputs import NoTensor

MAX_RECURSION = 20_000  # Python frames; a chain of shortcuts takes about 20 for each block
MOST_BATCH_SIZES = 4  # that are tried from the shapes that a model spells out

Reading = tuple[Example, Feeding]


def capture_graph(
    harness: Harness, examples: Sequence[Example], steps: int | None, layout: Layout | None
) -> ir.Graph:
    readings = [(example, feeding) for example in examples for feeding in feedings(example, steps, layout)]
    if any(example.temporal and example.signal is not ir.Signal.ANALOG for example in examples):
        # What may be events is not repeated as a static sample while the model takes it as it is.
        readings.sort(key=lambda reading: not reading[0].temporal and reading[1].layout is not Layout.BATCH)
    with _deep_recursion():
        search = _LayoutSearch(harness, readings, layout is not None)
        if graph := search.graph():
            return graph
        if search.refusals:
            raise search.refusals[0]
        for fixed_batch in _fixed_batches(harness, readings, search):
            harness.fixed_batch = fixed_batch
            fixed = _LayoutSearch(harness, readings, layout is not None)
            if graph := fixed.graph():
                return graph
            if fixed.refusals:
                raise fixed.refusals[0]
    if errors := search.unbatched or search.empty:
        raise errors[0]
    # The reading that got furthest is the likeliest.
    (example, feeding), crash = max(search.crashes, key=lambda pair: pair[1].operations)
    raise DeployError(f"{crash}\n{_advice(harness, example, feeding)}")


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


class _LayoutSearch:
    """The first reading that verifies wins; those in which neurons repeat over the steps come first."""

    def __init__(self, harness: Harness, readings: Sequence[Reading], layout_given: bool) -> None:
        self._harness, self._readings, self._layout_given = harness, readings, layout_given
        self._whole: list[Attempt] = []  # those that ran in one call
        self._shape: ir.Shape | None = None  # of data that the model took; reshaped, it is another network
        self.crashes: list[tuple[Reading, ModelCrash]] = []
        self.unbatched: list[NotBatched] = []
        self.empty: list[NoTensor] = []
        self.refusals: list[DeployError] = []

    def graph(self) -> ir.Graph | None:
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
                self.unbatched.append(error)
            except DeployError as error:
                self.refusals.append(error)
                self._shape = attempt.example.batch.shape
                if attempt.unsupported:
                    break
        return tangled

    def _attempts(self) -> Iterator[Attempt]:
        unlikely: list[Attempt] = []
        for reading in self._readings:
            if self._shape not in (None, reading[0].batch.shape):
                continue
            if reading[1].layout is Layout.STEP and (looping := self._looping()):
                unlikely.insert(0, looping)
            elif attempt := self._attempt(reading):
                if attempt.likely or self._layout_given:
                    yield attempt
                else:
                    unlikely.append(attempt)
        for attempt in unlikely:
            if not self.refusals and not attempt.tried:
                yield attempt

    def _attempt(self, reading: Reading) -> Attempt | None:
        try:
            attempt = Attempt(self._harness, *reading)
        except ModelCrash as crash:
            self.crashes.append((reading, crash))
            return None
        except NotBatched as error:
            self.unbatched.append(error)
            return None
        except NoTensor as error:  # as when a loop that skips its first steps is given too few
            self.empty.append(error)
            return None
        if reading[1].layout is not Layout.STEP:
            self._whole.append(attempt)
        return attempt

    def _looping(self) -> Attempt | None:
        """A model that steps its neurons by itself is not cut into steps as well."""
        return next((attempt for attempt in self._whole if attempt.own_steps), None)

    def _if_reshaped(self, graph: ir.Graph, taken: Attempt) -> ir.Graph:
        """A linear layer takes any leading axes, so the model may run on a shape that it was not made for."""
        stored, shape = (example.batch.shape[1:] for example in (self._readings[0][0], taken.example))
        runs: list[tuple[Example, ModelCrash | Attempt]] = [(each.example, each) for each in self._whole]
        runs += [(example, crash) for (example, _), crash in self.crashes]
        fitted = any(example.batch.shape[1:] == stored and run.opens_with_linear for example, run in runs)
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
        others = [reading for reading in self._readings if reading[0].temporal != temporal]
        if not others or taken.feeding.layout is Layout.BATCH:
            return graph
        if temporal:
            reading = f"Axis 1 of the data is taken as {graph.steps} time steps"
            way_out = "give --temporal to confirm it, or --input-kind analog and --steps for a static sample"
        else:
            reading = f"Each sample is taken as static, and repeated for {graph.steps} steps"
            way_out = "give --temporal if axis 1 is time"
        attempts = (self._attempt(other) for other in others if other[1].layout is not Layout.BATCH)
        as_stored = taken.feeding.layout is not Layout.BATCH_TIME and any(
            each.feeding.layout is Layout.BATCH and each.own_steps for each in self._whole
        )
        if (
            as_stored
            or any(each.waits_for_steps for each in self._whole)
            or any(each and (each.likely or not taken.likely) for each in attempts)
        ):
            doubt = f"{reading}, but the model runs the other way too; {way_out}."
            return replace(graph, warnings=(*graph.warnings, doubt))
        return replace(graph, notes=(*graph.notes, f"{reading}.")) if temporal else graph


def _fixed_batches(harness: Harness, readings: Sequence[Reading], failed: _LayoutSearch) -> list[FixedBatch]:
    """The batch sizes that the model may be written for."""
    spelt: dict[int, None] = {}
    for example, feeding in readings:
        with ShapeRewriter({}) as shapes, suppress(DeployError):
            run_batch(harness, feeding, example.batch[:1])
        steps = feeding.steps or 1
        for first, *rest in filter(None, shapes.seen):
            sizes = (
                [*rest, first] if first == steps else [first, *([] if first % steps else [first // steps])]
            )
            spelt.update(dict.fromkeys(size for size in sizes if 1 < size <= LARGEST))
    found = [*named_batches(harness.pristine), *map(FixedBatch, list(spelt)[:MOST_BATCH_SIZES])]
    only_singly = failed.unbatched and not any(isinstance(error, NoBatchAxis) for error in failed.unbatched)
    return [*found, FixedBatch(1)] if only_singly else found


def _advice(harness: Harness, example: Example, feeding: Feeding) -> str:
    shape = feeding.shape(example.batch.shape[1:])
    advice = [f"It was given shape {shape}, for one sample of shape {example.batch.shape[1:]}."]
    if feeding.steps is None:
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
