"""Copy a model, so that running the copy leaves the user's object as it was."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pickle import PickleError
from types import CellType, FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snn_deploy.watch.compiled import ScriptAttributes, is_scripted, unwrapped
from snn_deploy.watch.devices import CPU
from snn_deploy.watch.sites import modules_of

Memo = dict[int, Any]  # as `copy.deepcopy` takes it: what stands for the object of each id

_CANNOT_COPY = (TypeError, copy.Error, PickleError)
_TABLES = (OrderedDict, set)  # each module has a dozen, mostly empty
_HOLDERS = (FunctionType, partial, dict, list, tuple)  # in which closures are looked for
_PRIVATE = (nn.Module, Tensor, list, dict, FunctionType)  # what a closure must not share with the original


class Copier(TorchFunctionMode):
    """It moves every tensor that it copies, where `Module.to` would miss plain attributes and closures.

    State left by a call with gradients on is part of a graph, which `deepcopy` refuses. It is detached.
    """

    def __init__(self) -> None:
        super().__init__()
        self.computed: list[Tensor] = []  # the copies of such tensors
        self._shared: Memo = {}
        self._device = CPU
        self._moved: Memo = {}  # the weights on that device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            self.computed.append(args[0].detach().to(self._device, copy=True))
            return self.computed[-1]
        if func is Tensor.__deepcopy__ and args[0].device != self._device:
            return args[0].detach().to(self._device)
        return func(*args, **(kwargs or {}))

    def whole(self, model: nn.Module) -> nn.Module:
        """On the CPU."""
        weights = _weights_on(CPU, model)
        with self:
            try:
                copied = _copied(model, dict(weights))
            except _CANNOT_COPY:  # it holds a lock, an open file, a scripted function or the like
                self._shared = {id(value): value for value in _uncopyable(model)}
                copied = _copied(model, self._shared | weights)
        return _scripts_on(CPU, copied)

    def sharing_weights(self, model: nn.Module, device: torch.device) -> nn.Module:
        weights = {id(weight): weight for weight in _python_weights(model)}
        return _scripts_on(device, _copied(model, self._shared | weights))

    def onto(self, device: torch.device, model: nn.Module) -> nn.Module:
        """`model` shares its weights with all others that are given, so those are moved once."""
        if device != self._device:
            self._device, self._moved = device, _weights_on(device, model)
        with self:
            copied = _copied(model, self._shared | self._moved)
        return _scripts_on(device, copied)


def _python_weights(model: nn.Module) -> list[Tensor]:
    modules = (module for module in modules_of(model).values() if not is_scripted(module))
    return [weight for module in modules for weight in module._parameters.values() if weight is not None]


def _weights_on(device: torch.device, model: nn.Module) -> Memo:
    """Those that lie elsewhere. A parameter's own `deepcopy` keeps it where it is."""
    others = (weight for weight in _python_weights(model) if weight.device != device)
    return {id(weight): nn.Parameter(weight.detach().to(device), weight.requires_grad) for weight in others}


def _scripts_on(device: torch.device, model: nn.Module) -> nn.Module:
    for module in filter(is_scripted, modules_of(model).values()):
        for name, weight in module._parameters.items():  # TorchScript's copy of one is computed from it
            if weight is not None:
                setattr(module, name, nn.Parameter(weight.detach().to(device), weight.is_floating_point()))
        attributes = ScriptAttributes(module)
        attributes.update({name: x.to(device) for name, x in attributes.items() if isinstance(x, Tensor)})
    return model


def _uncopyable(model: nn.Module) -> Iterator[object]:
    modules = modules_of(model).values()
    for value in (value for module in modules if not is_scripted(module) for value in vars(module).values()):
        try:
            copy.deepcopy(value, {id(module): module for module in modules})
        except _CANNOT_COPY:
            yield value


def _copied(model: nn.Module, memo: Memo) -> nn.Module:
    """`deepcopy` shares functions, so a closure over `self` would go on seeing the original."""
    cells: dict[int, tuple[CellType, CellType]] = {}
    twins = []
    for function in _closures(model):
        closure = [cells.setdefault(id(cell), (cell, CellType()))[1] for cell in function.__closure__ or ()]
        twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, tuple(closure))
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        memo[id(function)] = twin
        twins.append((function, twin))
    # Not by a module's own `__deepcopy__`, which may rebuild it from its arguments and lose what was set.
    every = modules_of(model).values()
    modules = [module for module in every if not is_scripted(module) and unwrapped(module) is module]
    memo |= {id(module): object.__new__(type(module)) for module in modules}
    memo |= {
        id(module): copy.deepcopy(unwrapped(module), memo)
        for module in every
        if unwrapped(module) is not module
    }
    copy.deepcopy(model, memo)  # in case it is scripted
    for module in modules:
        memo[id(module)].__dict__.update(
            (name, type(value)() if type(value) in _TABLES and not value else copy.deepcopy(value, memo))
            for name, value in vars(module).items()
            if name != "_compiled_call_impl"
        )

    def private(value: object) -> object:
        if isinstance(value, _PRIVATE) or isinstance(getattr(value, "__self__", None), nn.Module):
            with suppress(*_CANNOT_COPY):
                return copy.deepcopy(value, memo)
        return value

    for old, new in cells.values():
        for value in _contents(old):
            new.cell_contents = private(value)
    for function, twin in twins:
        twin.__defaults__ = tuple(map(private, function.__defaults__ or ()))
    return cast(nn.Module, memo[id(model)])


def _closures(model: nn.Module) -> list[FunctionType]:
    found: dict[int, FunctionType] = {}
    seen: set[int] = set()
    waiting: list[Any] = [value for module in modules_of(model).values() for value in vars(module).values()]
    while waiting:
        value = waiting.pop()
        if not isinstance(value, _HOLDERS) or not value or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, partial):
            waiting.append(value.func)
        elif not isinstance(value, FunctionType):
            waiting.extend(value.values() if isinstance(value, dict) else value)
        elif value.__closure__ or any(isinstance(each, nn.Module) for each in value.__defaults__ or ()):
            found[id(value)] = value
            waiting.extend(each for cell in value.__closure__ or () for each in _contents(cell))
    return list(found.values())


def _contents(cell: CellType) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:  # its variable was never assigned
        return []
