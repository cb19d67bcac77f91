"""A private copy of the user's model, run from its initial state and a fixed seed each time."""

import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from snn_deploy import ir
from snn_deploy.engine.torch_settings import full_precision, torch_defaults
from snn_deploy.files.user_code import running
from snn_deploy.messages.diagnostics import warn
from snn_deploy.watch.batch_size import Axes, FixedBatch, SqueezeGuard
from snn_deploy.watch.compiled import is_scripted, uncompiled, unwrapped
from snn_deploy.watch.copying import Copier
from snn_deploy.watch.devices import CPU, OnCpu
from snn_deploy.watch.feeding import Feeding, Stepper, first_step_flag
from snn_deploy.watch.garbage import few_collections
from snn_deploy.watch.outputs import OutputPicker
from snn_deploy.watch.settings import set_attributes
from snn_deploy.watch.sites import modules_as_shown, modules_of, parameters_of
from snn_deploy.watch.state import InitialState, StateSlot

_HALF = (torch.float16, torch.bfloat16)


class Harness:
    """`pristine` is the copy, in eval mode on the CPU. Each run is made on a copy of that.

    It is in float32, unless `half_precision` names a module whose weights are narrower.
    """

    def __init__(
        self,
        model: nn.Module,
        seed: int,
        pick: int | str | None = None,
        settings: Mapping[str, Any] | None = None,
        keywords: Mapping[str, Any] | None = None,
    ) -> None:
        self._users_modules = [each for each in modules_of(model).values() if not is_scripted(each)]
        self.users_model, self.seed = model, seed
        self.keywords = dict(keywords or {})  # further arguments of `forward`
        self.picker = OutputPicker(pick)
        self.fixed_batch: FixedBatch | None = None
        self.flags_first_step = False
        self.draw: object = None  # the state of the generators after the last run, if that changed it
        self.returned_state = False
        self.squeezed_blindly = False  # a single sample, before a larger batch showed which axes to keep
        self._squeezed: dict[object, list[Axes]] = {}  # by several samples, for each layout and shape
        self._weights = self._weight_versions()
        self._was_on_a_device = not all(each.is_cpu for each in parameters_of(model))
        self._copier, self._device = Copier(), CPU
        model = unwrapped(model)
        wrapped = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
        with running("copy the model"):
            self.pristine = self._copier.whole(model.module if wrapped else model)  # type: ignore[arg-type]
            self.half_precision, self._input_type = _half_precision(self.pristine)
            if not self.half_precision:
                nn.Module.float(self.pristine)
            _to_eval_mode(self.pristine)
        set_attributes(self.pristine, settings or {})
        self.forget_state()

    def apart(self, pick: str | None = None) -> Self:
        """For another way of feeding the model, or another `pick`. What this one has learnt is left alone."""
        other = copy(self)
        other.picker = OutputPicker(pick or self.picker.pick)
        return other

    @property
    def squeezes(self) -> bool:
        return any(self._squeezed.values())

    def forget_state(self) -> None:
        """What is state, and which axis is its batch, depends on how the model is fed."""
        self.start = InitialState(self.pristine, self._copier.computed)

    def fresh(self, samples: int = 1, device: torch.device = CPU) -> nn.Module:
        """A copy to run once, on so many samples. It shares the weights."""
        if self._weight_versions() != self._weights:
            warn(
                "The model's weights have changed since it was captured. The graph has the earlier ones, and "
                "is checked against those; capture it again."
            )
        model = self._copy()
        if self.start.needed:
            with self.isolated(), self._on_cpu(), running("reset the model's state"):
                self.start.prepare(model, samples)
        if device == CPU:
            return model
        with running(f"move the model to {device}"):
            return self._copier.onto(device, model)

    def move_to(self, device: torch.device) -> None:
        """For good, to be trained there."""
        if device != CPU:
            with running(f"move the model to {device}"):
                self.pristine = self._copier.onto(device, self.pristine)
            self._device = device

    def _weight_versions(self) -> list[int]:
        """Torch counts the changes that an optimiser or `load_state_dict` makes in place."""
        weights = (weight for module in self._users_modules for weight in module._parameters.values())
        return [
            weight._version
            for weight in weights
            if type(weight) is nn.Parameter and not weight.is_inference()
        ]

    def _copy(self) -> nn.Module:
        with running("copy the model"):
            return self._copier.sharing_weights(self.pristine, self._device)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """The copy may reach the user's own model: through a global, or a library's list of all neurons."""
        saved = [(values, dict(values)) for m in self._users_modules for values in (vars(m), m._buffers)]
        python, numpy = random.getstate(), np.random.get_state()
        try:
            for module in self._users_modules:
                vars(module)["training"] = False
            with torch_defaults(), torch.random.fork_rng(devices=[]), torch.no_grad():
                random.seed(self.seed)
                np.random.seed(self.seed)
                torch.default_generator.manual_seed(self.seed)
                before = _random_state()
                yield
                self.draw = None if (after := _random_state()) == before else after
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            for values, earlier in saved:
                values.clear()
                values.update(earlier)

    def call(
        self,
        model: nn.Module,
        batch: Tensor,
        feeding: Feeding,
    ) -> Tensor:
        """`batch` is [B, ...] for the layout BATCH, and otherwise [B, T, ...]."""
        self.returned_state, layout = False, feeding.layout
        if self._input_type and batch.is_floating_point():
            batch = batch.to(self._input_type)
        with running("run the model"), self._surroundings(model, batch, layout):
            if layout is not ir.Layout.STEP:
                return self.picker.output(model(feeding.laid_out(batch), **self.keywords))
            stepper, outputs = Stepper(model, self.flags_first_step, self.keywords), []
            for step, frame in enumerate(feeding.laid_out(batch).unbind(1)):
                result = stepper.call(frame.contiguous(), step)
                # A model may return the very tensor that its next step changes in place.
                outputs.append(self.picker.output(result, one_step=True).clone())
            self.returned_state = bool(stepper.state)
            return torch.stack(outputs)

    def run(self, feeding: Feeding, batch: np.ndarray) -> Tensor:
        """What a fresh copy returns, unwatched."""
        model = self.fresh(len(batch))
        with self.isolated():
            return self.call(model, feeding.tensor(batch), feeding)

    def clear_stale(self, state: dict[StateSlot, int]) -> bool:
        """Clear what an earlier call left in `state`, and tell whether the run must be made again."""
        draw = self.draw
        with self.isolated(), self._on_cpu(), running("reset the model's state"):
            again = self.start.settle(state, self._copy)
        self.draw = draw
        return again

    def try_another_start(self, layout: ir.Layout) -> bool:
        """After a run that failed, change how a sample begins. False if every start has been tried."""
        if self.start.try_another_spelling():
            return True
        self.forget_state()
        has_flag = layout is ir.Layout.STEP and first_step_flag(self.pristine) is not None
        self.flags_first_step = has_flag and not self.flags_first_step
        return self.flags_first_step

    def _on_cpu(self) -> AbstractContextManager[object]:
        return OnCpu(fetches=self._was_on_a_device) if self._device == CPU else nullcontext()

    def _surroundings(self, model: nn.Module, batch: Tensor, layout: ir.Layout) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(self._keeping_batch_axis(len(batch), (layout, batch.shape[1:])))
        if batch.is_cpu:
            stack.enter_context(self._on_cpu())
        else:
            stack.enter_context(batch.device)  # the model may rely on a default device
            stack.enter_context(full_precision())
        stack.enter_context(uncompiled())
        stack.enter_context(few_collections())
        if self.fixed_batch and self.fixed_batch.size != len(batch):
            steps = 1 if layout is ir.Layout.BATCH else batch.shape[1]
            stack.enter_context(self.fixed_batch.resized(model, len(batch), steps))
        return stack

    @contextmanager
    def _keeping_batch_axis(self, samples: int, called_as: object) -> Iterator[None]:
        with SqueezeGuard(self._squeezed.get(called_as, ()) if samples == 1 else ()) as squeezes:
            try:
                yield
            finally:
                if samples > 1:
                    self._squeezed[called_as] = squeezes.dropped
                self.squeezed_blindly = len(squeezes.dropped) > len(self._squeezed.get(called_as, ()))


def _half_precision(model: nn.Module) -> tuple[str | None, torch.dtype | None]:
    """The first module with such weights, and their type if the model's first weights have it."""
    weights = [
        (path, weight.dtype)
        for path, module in modules_as_shown(model)
        for weight in dict(module._parameters.items()).values()
        if weight is not None and weight.is_floating_point()
    ]
    path = next((path for path, kind in weights if kind in _HALF), None)
    return path, weights[0][1] if path and weights[0][1] in _HALF else None


def _to_eval_mode(model: nn.Module) -> None:
    """A model may override `train` or `eval` to do more, or to be its training loop."""
    modules = modules_of(model).values()
    methods = [model.eval, *(module.train for module in modules if type(module).train is not nn.Module.train)]
    if all(set(inspect.signature(method).parameters) <= {"mode"} for method in methods):
        with suppress(NotImplementedError):  # a program of torch.export has its mode built in
            model.eval()
            return
    for module in modules:
        module.training = False


def _random_state() -> tuple[object, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position, torch.get_rng_state().numpy().tobytes()
