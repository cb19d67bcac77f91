"""A private copy of the user's model, run from a fresh state and a fixed seed each time."""

import copy
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from snn_deploy import ir
from snn_deploy.errors import DeployError
from snn_deploy.user_code import running

Slot = tuple[str, str, Any]  # module path, attribute, and the key within it if it is a dict or a list

RESET_METHODS = ("reset", "reset_mem", "reset_state", "reset_states")
EMPTY_STATES: tuple[Callable[[], object], ...] = (lambda: None, lambda: 0.0, lambda: torch.zeros(()))
_NOT_STATE = frozenset({"_parameters", "_modules"})


class Harness:
    def __init__(self, model: nn.Module, seed: int) -> None:
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            raise DeployError("the model is TorchScript, which hides its layers; give the Python model")
        self.seed = seed
        self.drew_random_numbers = False
        self.returned_state = False
        self.cleared: list[Slot] = []  # stale state that no reset method would clear
        self._emptied: set[Slot] = set()
        self._users_model = model
        with running("copy the model"), _CopyDetached():
            self.pristine = copy.deepcopy(getattr(model, "_orig_mod", model))
            if isinstance(self.pristine, nn.DataParallel):
                self.pristine = self.pristine.module
            self.pristine.cpu().float().eval()

    def fresh(self) -> nn.Module:
        """A copy to run once. It shares the weights."""
        return copy.deepcopy(self.pristine, {id(weight): weight for weight in self.pristine.parameters()})

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Some libraries reset every neuron ever made, so the user's own model is guarded too."""
        saved = [
            (values, dict(values)) for m in self._users_model.modules() for values in (vars(m), m._buffers)
        ]
        python, numpy = random.getstate(), np.random.get_state()
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                random.seed(self.seed)
                np.random.seed(self.seed)
                torch.default_generator.manual_seed(self.seed)
                before = _random_state()
                yield
                self.drew_random_numbers = _random_state() != before
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            for values, earlier in saved:
                values.clear()
                values.update(earlier)

    def call(self, model: nn.Module, batch: Tensor, layout: ir.Layout) -> Tensor:
        """`batch` is [B, ...] for the layout BATCH, and otherwise [B, T, ...]."""
        with running("run the model"):
            if layout is not ir.Layout.STEP:
                return _first_tensor(model(_laid_out(batch, layout)))
            outputs, state = [], ()
            room = len(inspect.signature(model.forward).parameters) - 1
            for frame in batch.unbind(1):
                result = model(frame.contiguous(), *state)
                state = tuple(result[1:]) if isinstance(result, tuple) and len(result) - 1 <= room else ()
                outputs.append(_first_tensor(result))
            self.returned_state = bool(state)
            return torch.stack(outputs)

    def state_of(self, model: nn.Module, is_live: Callable[[object], bool]) -> list[Slot]:
        """Where a run has left values that depend on its input."""
        return [slot for slot, holder, key in _slots(model) if any(map(is_live, tree_leaves(holder[key])))]

    def clear_stale(self, state: list[Slot]) -> bool:
        """Empty whatever an earlier call left in `state`, and tell whether there was any."""
        if not (stale := self._stale(state)):
            return False
        modules = dict(self.pristine.named_modules())
        kinds = {type(modules[path]) for path, _, _ in stale}
        with self.isolated(), running("reset the model's state"):
            for module in (module for module in modules.values() if type(module) in kinds):
                next(_reset_methods(module), lambda: None)()
        self.cleared += [slot for slot in self._stale(stale) if not any(_reset_methods(modules[slot[0]]))]
        self._emptied.update(stale)
        self.refill(EMPTY_STATES[0])
        return True

    def refill(self, empty: Callable[[], object]) -> None:
        for slot, holder, key in _slots(self.pristine):
            if slot in self.cleared:
                holder[key] = empty()

    def _stale(self, state: list[Slot]) -> list[Slot]:
        """A state with no batch axis is the model's own initial value."""
        wanted = set(state) - self._emptied
        held = (
            (slot, tree_leaves(holder[key])) for slot, holder, key in _slots(self.pristine) if slot in wanted
        )
        return [
            slot
            for slot, values in held
            if any(isinstance(x, Tensor) and x.ndim > 1 and (len(x) > 1 or x.any()) for x in values)
        ]


class _CopyDetached(TorchFunctionMode):
    """State left by a call with gradients on is part of a graph, and deepcopy refuses that."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _slots(model: nn.Module) -> Iterator[tuple[Slot, Any, Any]]:
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, MutableMapping | list) and name not in _NOT_STATE:
                keys = range(len(value)) if isinstance(value, list) else value
                yield from (((path, name, key), value, key) for key in keys)
            elif name not in _NOT_STATE:
                yield (path, name, None), vars(module), name


def _reset_methods(module: nn.Module) -> Iterator[Callable[[], object]]:
    for method in (getattr(module, name, None) for name in RESET_METHODS):
        if inspect.ismethod(method) and all(
            parameter.default is not parameter.empty
            for parameter in inspect.signature(method).parameters.values()
        ):
            yield method


def _random_state() -> tuple[object, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position, torch.get_rng_state().numpy().tobytes()


def _laid_out(batch: Tensor, layout: ir.Layout) -> Tensor:
    match layout:
        case ir.Layout.TIME_BATCH:
            return batch.transpose(0, 1).contiguous()
        case ir.Layout.MERGED:
            return batch.transpose(0, 1).flatten(0, 1).contiguous()
        case ir.Layout.TIME_LAST:
            return batch.movedim(1, -1).contiguous()
    return batch


def _first_tensor(result: object) -> Tensor:
    """A list of like tensors is one for each step; of anything else, the first entry is the output."""
    if isinstance(result, Tensor):
        return result
    entries = list(result.values()) if isinstance(result, Mapping) else result
    if not isinstance(entries, list | tuple) or not entries:
        raise DeployError(
            f"the model returns {type(result).__name__}; it must return a tensor, or one first in a tuple"
        )
    if isinstance(result, list) and all(isinstance(x, Tensor) and x.shape == result[0].shape for x in result):
        return torch.stack(result)
    return _first_tensor(entries[0])
