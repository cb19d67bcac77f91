"""Run the model in one way, and find out along what it carries its state."""

import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from snn_deploy import watch
from snn_deploy.ir import Layout
from snn_deploy.messages.errors import DeployError
from snn_deploy.settling.outputs import SampleAxis, sample_axis
from snn_deploy.watch.aten import operator_of
from snn_deploy.watch.batch_size import FixedBatch
from snn_deploy.watch.carrying import Carried, Site, StateFollower
from snn_deploy.watch.feeding import Way
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.hidden import FollowingMode
from snn_deploy.watch.module_calls import following_calls
from snn_deploy.watch.outputs import NoSuchOutput, NoTensor
from snn_deploy.watch.sites import SourcePositions, modules_of
from snn_deploy.watch.steps import time_of
from snn_deploy.watch.storage import has_storage
from snn_deploy.watch.watcher import Watcher

SAMPLES = 0  # the axis
_OURS = (__package__, watch.__name__)


class Crash(DeployError):
    """The model failed in this `way`, after so many ATen `calls`."""

    def __init__(self, error: DeployError, way: Way, follower: StateFollower) -> None:
        super().__init__(str(error))
        self.way, self.calls, self.returned_nothing = way, follower.calls, isinstance(error, NoTensor)
        self.passed_weights = any(call.of_data for call in follower.seen.weight_calls)


class _Differs(BaseException):
    """Ends a run that has shown what was asked. No handler in the model takes it for an error."""


class _Following(FollowingMode):
    """One run. `digests` has a checksum of what each threshold and each weight layer read, by its call.

    The run ends at the first that is not as `expected`, which is then `differs_at`.
    """

    def __init__(self, expected: dict[int, int]) -> None:
        super().__init__()
        self.follower, self.digests, self._expected = StateFollower(self._site), dict[int, int](), expected
        self.seen: list[Carried] = []
        self.differs_at: int | None = None
        self._running: list[int] = []
        self._positions = SourcePositions(lambda frame: frame.f_globals.get("__package__") in _OURS)

    @contextmanager
    def on(self, model: nn.Module) -> Iterator[None]:
        self._modules, self._outermost = set(map(id, modules_of(model).values())), sys._getframe(2)
        fused = torch.backends.mkldnn.enabled
        with ExitStack() as stack:
            stack.callback(setattr, torch.backends.mkldnn, "enabled", fused)
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]  # an LSTM then shows its steps
            stack.enter_context(following_calls(model, self._enter, self._leave))
            stack.enter_context(self)
            yield

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if id(module) not in self._modules:
            return
        if not self._running:
            self.seen.append(self.follower.begin_call())
            self.follower.see_input(args[0])
        self._running.append(id(module))

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        if self._running[-1:] == [id(module)]:
            self.see_module(args, output)
            self._running.pop()

    def holds_data(self, value: object) -> bool:
        return self.follower.holds_data(value)

    def see_hidden(self, name: str, given: Sequence[Any], results: Sequence[Tensor]) -> None:
        self.follower.see_hidden(given, results)

    def see_copy(self, target: Tensor, source: Tensor) -> None:
        self.follower.see_copy(target, source)

    def _site(self) -> Site:
        return Site(tuple(self._running), tuple(self._positions.chain(sys._getframe(1), self._outermost)))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operator, kwargs = operator_of(func), kwargs or {}
        if operator.composite:
            return self.call_in_parts(func, args, kwargs)
        if operator.custom:
            return self.call_custom(func, args, kwargs)
        self.see_arguments(operator, args, kwargs)
        outputs = self.call_plain(func, args, kwargs)
        if self._running and self.follower.see(operator, args, kwargs, outputs):
            number = self.follower.calls
            digest = self.digests[number] = _digest(filter(self.follower.holds_data, args))
            if self._expected.get(number, digest) != digest:
                self.differs_at = number
                raise _Differs
        return outputs


def _digest(tensors: Iterator[Tensor]) -> int:
    digest = 0
    with _disable_current_modes():
        for x in filter(has_storage, tensors):
            digest = zlib.crc32(x.detach().clone().reshape(-1).view(torch.uint8).numpy().data, digest)
    return digest


class Trial(Watcher):
    """Making one runs the model, on a `harness` of its own. It raises `Crash` if that fails."""

    def __init__(self, harness: Harness, way: Way) -> None:
        super().__init__(harness.apart(), way)
        self._x = way.feeding.tensor(way.example.batch[:1])
        self.samples = 1 if harness.fixed_batch == FixedBatch(1) else 3 if 2 in self._x.shape else 2
        self._start()
        if self.harness.picker.stacked not in (None, self.time.steps, self.time.slices, way.feeding.steps):
            self.harness.picker.lists_are_steps = False  # it has an entry for each head, then
            self._start()

    def _start(self) -> None:
        batch = self.way.example.batch_of(self.samples)
        try:
            self.keeps_data = self.run_from_clean_start(batch)
        except Crash as crash:
            # Stale state fails on a batch of another size before it shows itself. One sample is broadcast.
            try:
                self.keeps_data = self.run_from_clean_start(batch[:1])
            except Crash:
                raise crash from None
            if not self.harness.start.needed or self.try_once(batch):
                raise
        self.time = time_of(self._run.seen)

    def try_once(self, batch: np.ndarray) -> Crash | None:
        self._x, self._run = self.way.feeding.tensor(batch), _Following({})
        try:
            self.model = self.harness.fresh(len(batch))
            self.output = self._watch(self.model, self._x, self._run)
        except DeployError as error:
            if isinstance(error, NoSuchOutput) and not isinstance(error, NoTensor):
                raise
            return Crash(error, self.way, self._run.follower)
        return None

    def _watch(self, model: nn.Module, x: Tensor, run: _Following) -> Tensor:
        with self.harness.isolated(), run.on(model):
            return self.harness.call(model, x, self.way.feeding)

    def holds_data(self, value: object) -> bool:
        return self._run.follower.holds_data(value)

    @property
    def carries_between_calls(self) -> bool:
        return any(call.reads_earlier_call for call in self._run.seen)

    @property
    def takes_raw_values(self) -> bool:
        """Whether the model divides bytes by itself, or looks its input up in a table."""
        return self.way.feeding.whole or any(call.takes_raw_values for call in self._run.seen)

    @cached_property
    def time_axis(self) -> int | None:
        """The axis of the data, sample-first, whose later entries reach the state only at later steps.

        Or only at earlier ones, if the model reads its frames backwards.
        """
        rank, time = self._x.ndim, self.time
        axes = [axis for axis in dict.fromkeys([SAMPLES, 1, rank - 1, *range(rank)]) if axis < rank]
        axes = [axis for axis in axes if self._x.shape[axis] > 1]
        if time.moments:
            found = next(filter(self._is_stepped_through, axes), None)
            # That lesser evidence cannot tell [T*B, ...] from [B*T, ...], so it confirms no layout.
            if found is None and self.way.feeding.layout is Layout.BATCH:
                return next(filter(self._has_a_frame_a_step, axes), None)
            return found
        if time.steps == 1:
            return None
        # All steps are worked out at once, so only their number shows where they lie.
        if time.steps % self.samples == 0 and self.samples > 1 and self._steps_change(self.samples + 1):
            return SAMPLES
        fitting = [axis for axis in axes if axis != SAMPLES and self._x.shape[axis] == time.steps]
        if not (fitting and time.steps_over_data):
            return None
        # Of axes that are equally long, time is the one that gives fewer steps when it is cut.
        cut = (axis for axis in fitting if self._steps_change(self.samples, time.steps - 1, axis))
        return next(cut, fitting[0]) if fitting[1:] else fitting[0]

    def _has_a_frame_a_step(self, axis: int) -> bool:
        """Behind a filter that looks ahead, even the first steps see the later half of the data."""
        steps = self.time.steps
        if axis == SAMPLES or self._x.shape[axis] != steps or not self.time.steps_over_data:
            return False
        if self._steps_change(self.samples, steps - 1, axis):
            return True
        last = self._first_change(axis, slice(-1, None))  # its number of steps is fixed
        return bool(last) and self._first_change(axis, slice(1)) == 0

    def _is_stepped_through(self, axis: int) -> bool:
        length, steps = self._x.shape[axis], len(self.time.moments)
        # The model may leave out the later half of its data, so then all but the first entry are changed.
        for cut, lead in (((length + 1) // 2, max(steps // 4, 1)), (1, 1)):
            if (late := self._first_change(axis, slice(cut, None))) is not None:
                # In [T, B, ...] the second sample comes at the second step, which may be the first moment.
                a_step_a_row = self.time.steps == self.samples * (self.way.feeding.steps or 0)
                if axis == SAMPLES and (late or a_step_a_row) and self._steps_change(self.samples + 1):
                    return True
                backwards = axis != SAMPLES and late < lead and length in (self.time.steps, self.time.slices)
                early = self._first_change(axis, slice(cut)) if late >= lead or backwards else None
                if early is not None and (early - late if backwards else late - early) >= lead:
                    return True
                return axis != SAMPLES and self._reads_last_frames(axis)
        return False

    def _reads_last_frames(self, axis: int) -> bool:
        """The model may leave out the earlier half of its data, too."""
        if not (self.time.steps_over_data and self.time.steps < self._x.shape[axis]):
            return False
        last = self._first_change(axis, slice(-1, None))
        return bool(last) and self._first_change(axis, slice(-1)) == 0

    def _first_change(self, axis: int, part: slice) -> int | None:
        """The first step that notices if each value in this part of the data goes to the other extreme."""
        x, moments = self._x.clone(), self.time.moments
        low, high = float(x.min()), float(x.max())
        changed = x.movedim(axis, 0)[part]
        changed.copy_(torch.where(changed > (low + high) / 2, low, high + (high == low)))
        run = _Following({number: self._run.digests[number] for number in moments})
        # TorchScript turns what ends the run into its own error. A model may also reject such values.
        with suppress(_Differs, DeployError):
            self._watch(self.harness.fresh(len(x)), x, run)
        return None if run.differs_at is None else moments.index(run.differs_at)

    def _steps_change(self, samples: int, frames: int | None = None, axis: int = 1) -> bool:
        run, x = _Following({}), self.way.feeding.tensor(self.way.example.batch_of(samples))
        with suppress(DeployError):
            self._watch(self.harness.fresh(samples), x.narrow(axis, 0, frames) if frames else x, run)
            return time_of(run.seen).steps != self.time.steps
        return False

    @property
    def steps_follow_frames(self) -> bool:
        """Whether fewer frames give fewer steps, as behind a filter that looks ahead."""
        return self.time.steps_over_data and self._steps_change(self.samples, self._x.shape[1] // 2)

    @cached_property
    def returns(self) -> SampleAxis | None:
        """Where the output has its samples. Raises `Crash` if the model takes only some batch sizes."""
        if self.samples == 1:
            return SampleAxis.of_single(self.output.shape, self.way.feeding.layout)
        try:
            more = self.harness.run(self.way.feeding, self.way.example.batch_of(self.samples + 1))
        except DeployError as error:
            raise Crash(error, self.way, self._run.follower) from error
        return sample_axis(self.output, more, self.samples, self.way.feeding.layout)

    @property
    def keeps_samples_apart(self) -> bool:
        return self.returns is not None and self.returns.confirmed

    def reads_doubtful_state(self) -> bool:
        """Whether the values that it held matter. Many a model overwrites them, or only logs there."""
        return bool(self.harness.start.doubtful) and self.depends_on(self.harness.start.clear_doubtful)

    def depends_on(self, change: Callable[[nn.Module], object]) -> bool:
        """Whether the run is another after this change to a fresh copy."""
        model = self.harness.fresh(len(self._x))
        change(model)
        try:
            output = self._watch(model, self._x, _Following(self._run.digests))
        except (_Differs, DeployError):
            return True
        return not torch.equal(output, self.output)

    def waits_for_steps(self) -> bool:
        """Whether it ran one step, and left a state that the next call would read."""
        may_return_its_state = bool(self.harness.picker.passed_over)
        if not self.keeps_data and not may_return_its_state:
            return False
        twice = replace(self.way.feeding, layout=Layout.STEP, temporal=False, steps=2)
        with suppress(Crash):
            return Trial(self.harness, Way(self.way.example, twice)).carries_between_calls
        return self.keeps_data
