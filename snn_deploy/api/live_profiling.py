"""Count on the running model: over data that we feed it, or inside the user's own loop."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import nn

from snn_deploy import ir
from snn_deploy.api.pricing import Pricing, ProfileRequest
from snn_deploy.data import distributed
from snn_deploy.data.scoring import Scorer
from snn_deploy.messages.diagnostics import collecting
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.keywords import public
from snn_deploy.messages.progress import log
from snn_deploy.messages.validation import described, type_checked
from snn_deploy.profiler.live.hooks import ModelHooks
from snn_deploy.profiler.live.inputs import InputSpec
from snn_deploy.profiler.live.own_loop import OwnLoop
from snn_deploy.profiler.live.records import ModelCall
from snn_deploy.profiler.live.runner import LiveRunner, batch_size_for
from snn_deploy.profiler.live.totals import LiveTotals
from snn_deploy.profiler.model_size import ModelSize
from snn_deploy.profiler.result import Profile
from snn_deploy.settling.models import Settled
from snn_deploy.settling.runnables import Output, Runnable
from snn_deploy.settling.said import Said
from snn_deploy.settling.scores import scoring_of
from snn_deploy.watch.compiled import unwrapped
from snn_energy import DEFAULT_TABLE, CostTable

_NOT_BY_STEP = (
    "A live count has no breakdown by step and no delay lines, and takes the per-element arithmetic of a "
    "module that fires as its neuron updates."
)


def count_live(settled: Settled, request: ProfileRequest, why: str | None = None) -> Profile:
    """Feed the model all its samples. `why` is the reason for using no graph."""
    if why:
        log.warning("note: Counting on the running model, since %s.", why)
    harness, (example, feeding) = settled.harness, settled.way
    runner, totals, scorer = LiveRunner(harness, settled.way), LiveTotals(), Scorer()
    seed, device = harness.seed, request.device
    first, output = runner.first_run()
    size = batch_size_for(first) if request.batch_size is None else request.batch_size
    if any(call.branches for call in first.calls):  # a sample's path through the model must be its own
        size = 1
    returned = settled.sample_first(output, first.samples)
    batches_of = partial(settled.batches, outputs=returned[0].size)

    def output_for(x: np.ndarray) -> np.ndarray:
        parts = np.split(x, range(size, len(x), size))
        return np.concatenate([settled.sample_first(harness.run(feeding, part), len(part)) for part in parts])

    form = Output.guessed(returned.shape[1:], first.steps, feeding.layout)
    scoring = scoring_of(Runnable(form, batches_of, output_for), settled.samples)
    batches = scoring.checked(request.tracked(batches_of(settled.samples, size), size, example.signal))
    notes = [
        f"Counted on the running model, since {why}." if why else "Counted on the running model.",
        _NOT_BY_STEP,
    ]
    if chip := request.pricing.table.target:
        notes.append(f"A live count has no export to {chip}, so no relay is priced.")
    if harness.draw is not None:
        notes.append(
            f"The model draws random numbers. Batch k of {size} samples drew them from seed {seed} + k."
        )
    try:
        for index, batch in distributed.shard(enumerate(batches)):
            harness.seed = (seed + index) % 2**32  # so that no draw depends on the number of ranks
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                if device.type == "cuda":
                    torch.cuda.manual_seed(harness.seed)
                run, output = runner.run(batch.x, device)
            totals.add(run)
            if batch.y is not None:
                scorer.add(scoring, settled.sample_first(output, len(batch.x)), batch.y)
    finally:
        harness.seed = seed
    outline, tally = totals.over_all_ranks().outline_and_tally(None, notes)
    tally.scorer = Scorer.merged(distributed.gather(scorer))
    result = request.pricing.profile(outline, tally, ModelSize.of_model(harness.users_model))
    draw = None if harness.draw is None else f"seed {seed} + k for batch k of {size} samples"
    return replace(
        result,
        model=type(harness.users_model).__name__,
        live_because=why,
        draw=draw,
        reading=scoring.within(settled.reading),
    )


class Profiler:
    """Counts every call of `model` in a `with` block. No output, gradient or random state changes.

        with snn_deploy.Profiler(model) as profiler:
            evaluate(model, loader)
        profiler.result(samples=len(loader.dataset))

    Calls that read the state of an earlier one are further steps of the same samples. `steps`, `layout` and
    `input_kind` are as in `capture`, and are needed only where the run leaves them open: `result` asks.
    Frames that are equal at every step are a static sample that was repeated, unless `temporal` is true.
    """

    @public
    @type_checked
    def __init__(
        self,
        model: nn.Module,
        *,
        steps: int | None = None,
        layout: str | None = None,
        temporal: bool | None = None,
        input_kind: str | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise DeployError(f"the model must be a torch.nn.Module, not {described(model)}")
        said = Said(steps=steps, layout=layout, input_kind=input_kind)
        self._model, self._calls = unwrapped(model), list[ModelCall]()
        self._spec = InputSpec(layout=said.given_layout, steps=steps, temporal=temporal, signal=said.signal)
        if self._spec.layout in (ir.Layout.MERGED, ir.Layout.BATCH_MERGED) and steps is None:
            raise DeployError(f"with layout {layout}, give steps")
        self._hooks: ModelHooks | None = None
        self._loop = OwnLoop(self._spec)
        self._called_in_parts, self._size_before = False, ModelSize.of_model(model)

    def __enter__(self) -> Self:
        if self._hooks:
            raise DeployError("this Profiler is already counting; make another, or leave its block first")
        import torch._dynamo  # noqa: F401 (so that what is compiled inside the block runs uncompiled too)

        self._hooks, self._stack = ModelHooks(self._spec, self._receive), ExitStack()
        self._stack.enter_context(self._hooks.on(self._model))
        return self

    def __exit__(self, *_: object) -> None:
        assert self._hooks
        self._stack.close()
        self._called_in_parts |= self._hooks.called_in_parts
        self._hooks = None
        self._close_run()

    def _receive(self, call: ModelCall) -> None:
        if self._calls and not self._is_a_further_step(call):
            self._close_run()
        self._calls.append(call)

    def _is_a_further_step(self, call: ModelCall) -> bool:
        same_batch = any(
            ours == theirs > 0 for ours, theirs in zip(call.samples, self._calls[0].samples, strict=False)
        )
        return call.reads_state and same_batch

    def _close_run(self) -> None:
        if self._calls:
            self._loop.add(self._calls)
        self._calls = []

    @public
    @type_checked
    def result(
        self,
        samples: int | None = None,
        *,
        convention: str | None = None,
        static_layers: str | None = None,
        tech: str | Path | CostTable = DEFAULT_TABLE,
        step_time: str | float | None = None,
    ) -> Profile:
        """The profile of this process's calls so far. `samples` is how many they ran, if that is known."""
        pricing = Pricing(convention, tech, step_time, static_layers)
        if samples is not None and (not isinstance(samples, int | np.integer) or samples < 1):
            raise DeployError(f"samples must be a whole number from 1 up, not {samples!r}")
        self._close_run()
        if self._called_in_parts or (self._hooks and self._hooks.called_in_parts):
            raise DeployError(
                "layers ran outside the model's own call, so what ran between them was not counted. Call "
                "model(x), not model.forward(x); for another method, give Profiler a module whose forward "
                "calls it"
            )
        counted = self._loop.counted
        if counted.doubt:
            raise counted.doubt
        with collecting() as warnings:
            notes = ["Counted on the running model, in the caller's loop.", _NOT_BY_STEP]
            outline, tally = counted.totals.outline_and_tally(samples and int(samples), notes)
        size = ModelSize.of_model(self._model)
        if size.parameters == self._size_before.parameters:  # buffers of state grow with the batch
            size = replace(size, footprint_bytes=self._size_before.footprint_bytes)
        result = pricing.profile(outline, tally, size)
        assert counted.reading
        reading = replace(counted.reading, steps=replace(counted.reading.steps, value=outline.steps))
        return replace(result, model=type(self._model).__name__, warnings=warnings, reading=reading)
