"""Find the model's state dict in a checkpoint, which may hold other things and other networks too."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.reading import Ambiguous, Choice

State = dict[str, Any]

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = ("module", "_orig_mod")  # what DataParallel and torch.compile add to a key
_DEEPEST_WRAPPING = 3
_PLACES_LISTED = 20


@dataclass(frozen=True)
class SavedState:
    """`place` is the keys that lead to it, and then any prefix of its own keys, such as Lightning's `model`.

    `tensors` have the model's keys where they can. `as_saved` is the mapping itself, if it holds one network.
    """

    place: tuple[str, ...]
    tensors: State
    as_saved: Mapping[str, Any] | None

    @property
    def key(self) -> str:
        return ".".join(self.place) or "."


def chosen_state(saved: Any, expected: State, path: Path, key: str | None) -> SavedState:
    """The one under `key`, else the one that fits the model best."""
    found = [
        each
        for place, state in _states(saved, (), expected)
        for each in _networks(place, state, expected, key)
    ]
    if not found:
        raise DeployError(
            f"{path} holds no weights by name. If it is a whole pickled model, which could run code "
            "when loaded, save model.state_dict() instead"
        )
    named = [each for each in found if key in (None, each.key)]
    named = named or [each for each in found if each.key.startswith(f"{key}.")]
    if not named:
        places = ", ".join(each.key for each in _best(found, expected)[:_PLACES_LISTED])
        raise DeployError(f"{path} has no weights under {key!r}; --weights-key may be {places}")
    best = _best(named, expected)
    usual = [each for each in best if each.place[-1:] and each.place[-1] in _USUAL_KEYS]
    usual = [each for each in usual if set(each.place) <= set(_USUAL_KEYS)] or usual
    chosen, *rivals = usual or best
    if not _fit(chosen, expected)[0]:
        return chosen
    if any(_differ(chosen, other) for other in rivals):
        choices = (Choice(f"the weights under {each.key}", {"weights_key": each.key}) for each in best)
        raise Ambiguous(f"{path} holds several networks that fit the model", choices)
    if others := ", ".join(each.key for each in best if _differ(chosen, each)):
        warn(f"{path}: using the weights under {chosen.key}, not {others}; --weights-key picks another.")
    return chosen


def keys_in(saved: Any, expected: State) -> set[str]:
    """The keys of every network in a checkpoint, as the model would spell them."""
    states = _states(saved, (), expected)
    return {key for found in states for each in _networks(*found, expected, None) for key in each.tensors}


def _best(found: list[SavedState], expected: State) -> list[SavedState]:
    """Where no key is the model's, its own loader may still rename them, so the largest comes first."""
    fits = [_fit(each, expected) for each in found]
    most = max(fits)
    best = [each for each, fit in zip(found, fits, strict=True) if fit == most]
    return best if most[0] else sorted(best, key=lambda each: -len(each.tensors))


def _fit(state: SavedState, expected: State) -> tuple[int, int]:
    """How many of the model's keys it has, and how many of those in the model's shape."""
    shared = state.tensors.keys() & expected.keys()
    return len(shared), sum(_shape(state.tensors[key]) == _shape(expected[key]) for key in shared)


def _shape(value: object) -> object:
    return value.shape if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) else None


def _differ(one: SavedState, other: SavedState) -> bool:
    pairs = ((value, other.tensors.get(key)) for key, value in one.tensors.items())
    tensors = ((a, b) for a, b in pairs if isinstance(a, Tensor) and isinstance(b, Tensor))
    return one is not other and not all(a.dtype == b.dtype and torch.equal(a, b) for a, b in tensors)


def _states(saved: Any, place: tuple[str, ...], expected: State) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each mapping of names to tensors in a checkpoint, with the keys that lead to it."""
    if isinstance(saved, Mapping):
        names = [key for key, value in saved.items() if isinstance(value, Tensor)]
        if names and all(isinstance(name, str) for name in names):
            yield place, saved
    if isinstance(saved, Mapping | list | tuple) and len(place) < _DEEPEST_WRAPPING:
        for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            if key not in expected:
                yield from _states(value, (*place, str(key)), expected)


def _networks(
    place: tuple[str, ...], saved: Any, expected: State, wanted: str | None
) -> Iterator[SavedState]:
    """One for each prefix under which the model's keys are found, as `student.` and `teacher.`."""
    own = {_unwrapped(key): key for key in expected}
    others = {key.rpartition(".")[2] for key, value in expected.items() if not isinstance(value, Tensor)}
    state = {
        key: value
        for key, value in saved.items()
        if isinstance(value, Tensor) or str(key).rpartition(".")[2] in {*others, "_extra_state"}
    }
    plain = {_unwrapped(key): value for key, value in state.items()}
    if state.keys() >= expected.keys() or len(own) < len(expected) or len(plain) < len(state):
        yield SavedState(place, state, saved)
        return
    prefixes = ["", *sorted({".".join(key.split(".")[:depth]) + "." for key in plain for depth in (1, 2)})]
    shared = [sum(start + key in plain for key in own) for start in prefixes]
    fitting = [start for start, count in zip(prefixes, shared, strict=True) if count == max(shared)]
    if 2 * max(shared) < len(own):  # a few keys may meet by chance, as those of nested Sequentials do
        fitting = [""]
    for prefix in fitting:
        inside = {key.removeprefix(prefix): value for key, value in plain.items() if key.startswith(prefix)}
        tensors = {own.get(key, key): value for key, value in _pruning_applied(inside, own).items()}
        whole = (*place, *prefix.split(".")[:-1])
        if wanted != ".".join(whole):  # else the user has said that the rest is not the model's
            tensors |= {key: value for key, value in plain.items() if not key.startswith(tuple(fitting))}
        yield SavedState(whole, tensors, saved if len(fitting) == 1 else None)


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _pruning_applied(state: State, wanted: Mapping[str, str]) -> State:
    """torch.nn.utils.prune saves a weight as two tensors."""
    for key in wanted:
        if key not in state and f"{key}_orig" in state and f"{key}_mask" in state:
            state[key] = state.pop(f"{key}_orig") * state.pop(f"{key}_mask")
    return state
