"""Run a settled model on tensors, with gradients or without."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import torch
from torch import Tensor, nn

from snn_deploy.ir import Layout
from snn_deploy.settling.models import Settled
from snn_deploy.settling.outputs import SampleAxis
from snn_deploy.watch.sites import modules_of

Watch = Callable[[nn.Module], AbstractContextManager[object]]
"""Is given the copy that is about to run, and gives the block to run it in."""


class Runner:
    """Each run is made on a fresh copy, which shares the weights of `model`, so no state outlasts a batch."""

    def __init__(self, settled: Settled) -> None:
        self._harness, self._feeding = settled.harness, settled.way.feeding
        self._returns = settled.returns or SampleAxis(None)
        self.model = settled.harness.pristine
        self.in_training_mode: set[type] = set()
        self.for_gradients: list[Watch] = []  # what the model needs before it gives any

    def __call__(self, x: Tensor, *watches: Watch, seed: int = 0, per_step: bool = False) -> Tensor:
        """From sample-first to sample-first. `per_step` calls the method of that name in place of forward."""
        if self._returns.dim is None and len(x) > 1:
            return torch.cat([self(one, *watches, seed=seed, per_step=per_step) for one in x.split(1)])
        harness, with_gradients = self._harness, torch.is_grad_enabled()
        model = harness.fresh(len(x))
        if with_gradients:
            watches = (*self.for_gradients, *watches)
            for module in modules_of(model).values():
                module.training = type(module) in self.in_training_mode
        if per_step:
            model.forward = model.per_step  # type: ignore[assignment]
        with ExitStack() as stack:
            stack.callback(setattr, harness, "seed", harness.seed)
            harness.seed = seed
            stack.enter_context(harness.isolated())
            stack.enter_context(torch.set_grad_enabled(with_gradients))
            for watch in watches:
                stack.enter_context(watch(model))
            output = harness.call(model, self._fed(x), self._feeding)
        return output.transpose(0, 1) if per_step else self._returns.moved_first(output.float(), len(x))

    @property
    def drew_numbers(self) -> object:
        """It differs between two runs with one seed if they drew other random numbers."""
        return self._harness.draw

    def _fed(self, x: Tensor) -> Tensor:
        """A copy, which the model may change."""
        if self._feeding.temporal or self._feeding.layout is Layout.BATCH:
            return x.clone()
        return torch.stack([x] * (self._feeding.steps or 1), 1)
