"""Tell the state that a model starts from apart from what an earlier call left in it."""

import inspect
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from snn_deploy.watch.compiled import ScriptAttributes, is_scripted
from snn_deploy.watch.sites import modules_of

RESET_METHODS = ("reset", "reset_mem", "reset_state", "reset_states", "reset_net", "reset_neurons", "n_reset")
_EMPTY: tuple[Callable[[], object], ...] = (lambda: None, lambda: 0.0, lambda: torch.zeros(()))
_NOT_STATE = frozenset(vars(nn.Module())) - {"_buffers"}


class StateSlot(NamedTuple):
    """A module's attribute, and the key within it if that is a dict, a list or a plain object."""

    path: str
    attribute: str
    key: Any = None

    @property
    def name(self) -> str:
        return self.key if self.attribute == "_buffers" else self.attribute


def state_slots(model: nn.Module, holds_data: Callable[[object], bool]) -> dict[StateSlot, int]:
    """Where a run has left values that depend on its input, and the most axes that they have."""
    axes = (
        (slot, [leaf.ndim for leaf in tree_leaves(holder[key]) if holds_data(leaf)])
        for slot, holder, key in _slots(model)
    )
    return {slot: max(counts) for slot, counts in axes if counts}


class InitialState:
    """Brings a copy of `model` to the state in which each sample finds it.

    Only a run shows which attributes are state. Each is then one of these:
    - the same for every sample, and so an initial value, which stays;
    - stale, and cleared by the model's own reset method, or else `emptied`;
    - either, as it holds one sample's values and no method resets it. It is `doubtful`.
    """

    def __init__(self, model: nn.Module, computed: Sequence[Tensor]) -> None:
        self.emptied: list[StateSlot] = []
        self.doubtful: list[StateSlot] = []
        self._model, self._computed = model, {id(tensor): tensor for tensor in computed}
        self._seen: set[StateSlot] = set()
        self._kinds: set[type] = set()  # of the modules to reset
        self._rows: list[StateSlot] = []  # each holds one row, to be repeated for every sample
        self._spelling = 0

    def settle(self, state: dict[StateSlot, int], make_copy: Callable[[], nn.Module]) -> bool:
        """Whether a run that left `state` must be made again."""
        held = _with_batch_axis(self._model, {slot: n for slot, n in state.items() if slot not in self._seen})
        self._seen.update(state)
        suspects = {slot: values for slot, values in held.items() if not self._is_plain(values)}
        modules = modules_of(self._model)
        # By kind, since a run that failed has not reached the later neurons.
        self._kinds |= {type(m) for slot in suspects if (m := _resetting(modules, slot.path)) is not None}
        after = held
        if suspects:
            self._reset(copy := make_copy())
            after = _with_batch_axis(copy, {slot: state[slot] for slot in held})
        for slot, values in after.items():
            untouched = slot in suspects and all(map(torch.equal, suspects[slot], values))
            left_by_a_call = untouched and self._is_computed(held[slot])
            if all(map(_has_equal_rows, values)) and not left_by_a_call:
                self._rows.append(slot)
                if untouched and _resetting(modules, slot.path) is None:
                    self.doubtful.append(slot)
            elif untouched:
                self.emptied.append(slot)
        held_for_a_batch = any(len(value) > 1 for values in held.values() for value in values)
        return bool(suspects) or held_for_a_batch

    def drops_false_rows(self, ran: nn.Module, samples: int) -> bool:
        """Whether a state that was given a row for each sample grew back, so that it has no batch axis."""
        if not (slots := dict.fromkeys(self._rows, 0)):
            return False
        before, after = _with_batch_axis(self._model, slots), _with_batch_axis(ran, slots)
        false = [
            slot
            for slot in before.keys() & after.keys()
            if before[slot][0].shape == after[slot][0].shape and len(after[slot][0]) not in (1, samples)
        ]
        self._rows = [slot for slot in self._rows if slot not in false]
        return bool(false)

    def try_another_spelling(self) -> bool:
        """Models differ in how they spell an empty state."""
        self._spelling += 1
        return bool(self.emptied or self._rows) and self._spelling <= len(_EMPTY)

    @property
    def needed(self) -> bool:
        return bool(self._kinds or self.emptied or self._rows)

    def prepare(self, copy: nn.Module, samples: int) -> None:
        self._reset(copy)
        for slot, holder, key in _slots(copy):
            if slot in self.emptied:
                holder[key] = _EMPTY[self._spelling % len(_EMPTY)]()
            elif slot in self._rows and self._spelling < len(
                _EMPTY
            ):  # at last, its first axis is no batch axis
                holder[key] = tree_map_only(Tensor, lambda x: _repeated(x, samples), holder[key])

    def clear_doubtful(self, copy: nn.Module) -> None:
        for slot, holder, key in _slots(copy):
            if slot in self.doubtful:
                holder[key] = tree_map_only(Tensor, torch.zeros_like, holder[key])

    def _reset(self, copy: nn.Module) -> None:
        for module in modules_of(copy).values():
            if type(module) in self._kinds:
                next(_reset_methods(module))()

    def _is_computed(self, values: Sequence[Tensor]) -> bool:
        return any(id(value) in self._computed for value in values)

    def _is_plain(self, values: Sequence[Tensor]) -> bool:
        return all(map(_is_uniform, values)) and not self._is_computed(values)


def _with_batch_axis(model: nn.Module, state: dict[StateSlot, int]) -> dict[StateSlot, list[Tensor]]:
    """A tensor with fewer axes than a run gives it is the model's own initial value."""
    found = {
        slot: [
            leaf
            for leaf in tree_leaves(holder[key])
            if isinstance(leaf, Tensor) and leaf.numel() and leaf.ndim >= max(2, state[slot])
        ]
        for slot, holder, key in _slots(model)
        if slot in state
    }
    return {slot: values for slot, values in found.items() if values}


def _repeated(x: Tensor, samples: int) -> Tensor:
    return x[:1].expand(samples, *x.shape[1:]).clone() if x.ndim > 1 and len(x) else x


def _is_uniform(x: Tensor) -> bool:
    return bool((x == x.flatten()[0]).all())


def _has_equal_rows(x: Tensor) -> bool:
    return bool((x == x[:1]).all())


def _slots(model: nn.Module) -> Iterator[tuple[StateSlot, Any, Any]]:
    for path, module in modules_of(model).items():
        if is_scripted(module):
            attributes = ScriptAttributes(module)
            yield from ((StateSlot(path, name), attributes, name) for name in attributes)
            continue
        for name, value in vars(module).items():
            if name in _NOT_STATE:
                continue
            if hasattr(value, "__dict__") and not isinstance(value, Tensor | MutableMapping | list):
                plain = not callable(value) and not inspect.ismodule(value)
                value = vars(value) if plain else None
            if isinstance(value, MutableMapping | list):
                keys = range(len(value)) if isinstance(value, list) else value
                yield from ((StateSlot(path, name, key), value, key) for key in keys)
            else:
                yield StateSlot(path, name), vars(module), name


def _resetting(modules: dict[str, nn.Module], path: str) -> nn.Module | None:
    """The module at `path`, or the nearest above it, that has a reset method."""
    while not any(_reset_methods(modules[path])):
        if not path:
            return None
        path = path.rpartition(".")[0]
    return modules[path]


def _reset_methods(module: nn.Module) -> Iterator[Callable[[], object]]:
    for method in (getattr(module, name, None) for name in RESET_METHODS):
        if inspect.ismethod(method) and all(
            parameter.default is not parameter.empty or parameter.kind.name.startswith("VAR")
            for parameter in inspect.signature(method).parameters.values()
        ):
            yield method
