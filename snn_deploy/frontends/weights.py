"""Load a checkpoint, as training scripts save them, into a model. Every weight must find its place."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from snn_deploy.files.torch_files import load_torch_file
from snn_deploy.files.user_code import running
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import log

State = dict[str, Any]

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = ("module", "_orig_mod")  # what DataParallel and torch.compile add to a key
_DEEPEST_WRAPPING = 3
_KEYS_LISTED = 20


def load_weights(model: nn.Module, path: Path) -> None:
    expected = model.state_dict(keep_vars=True)
    state = _without_neuron_state(model, _best_state(_read(path), expected, path))
    _check_keys(state, expected, path)
    _check_values(state, expected, path)
    with running(f"load {path}"):
        model.load_state_dict({**expected, **state})


def _read(path: Path) -> Any:
    if not path.is_file():
        raise DeployError(f"there is no file {path}")
    if path.suffix.lower() != ".safetensors":
        return load_torch_file(path)
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise DeployError(f"cannot read {path}: {error}") from error


def _best_state(saved: Any, expected: State, path: Path) -> State:
    found = {place: _renamed(state, expected) for place, state in _states(saved, ())}
    if not found:
        raise DeployError(
            f"{path} holds no weights by name. If it is a whole pickled model, which could run code "
            "when loaded, save model.state_dict() instead"
        )
    fit = {place: len(state.keys() & expected.keys()) for place, state in found.items()}
    best = [place for place in found if fit[place] == max(fit.values())]
    chosen = next((place for key in _USUAL_KEYS for place in best if place[-1:] == (key,)), best[0])
    if len(best) > 1 and fit[chosen]:
        others = ", ".join(".".join(place) for place in best if place != chosen)
        warn(f"{path}: using the weights under {'.'.join(chosen)}, and not those under {others}.")
    return found[chosen]


def _states(saved: Any, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], State]]:
    """Each mapping of names to tensors in a checkpoint, with the keys that lead to it."""
    if isinstance(saved, Mapping):
        state = {k: v for k, v in saved.items() if isinstance(v, Tensor) or str(k).endswith("_extra_state")}
        if state and all(isinstance(key, str) for key in state):
            yield place, state
    if isinstance(saved, Mapping | list | tuple) and len(place) < _DEEPEST_WRAPPING:
        for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _states(value, (*place, str(key)))


def _renamed(state: State, expected: State) -> State:
    """Under the model's own keys, where the two differ by wrappers or by a prefix such as Lightning's."""
    if state.keys() >= expected.keys():
        return state
    own = {_unwrapped(key): key for key in expected}
    plain = {_unwrapped(key): value for key, value in state.items()}
    if len(own) < len(expected) or len(plain) < len(state):
        return state
    # Of the prefixes of one or two names, take that under which most of the model's keys are found.
    prefixes = {".".join(key.split(".")[:depth]) + "." for key in plain for depth in (1, 2)}
    prefix = max(["", *sorted(prefixes)], key=lambda start: sum(start + key in plain for key in own))
    inside = {key.removeprefix(prefix): value for key, value in plain.items() if key.startswith(prefix)}
    outside = {f"{key} (outside {prefix[:-1]})": plain[key] for key in plain if not key.startswith(prefix)}
    return {own.get(key, key): value for key, value in _pruning_applied(inside, own).items()} | outside


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _pruning_applied(state: State, wanted: Mapping[str, str]) -> State:
    """torch.nn.utils.prune saves a weight as two tensors."""
    for key in wanted:
        if key not in state and f"{key}_orig" in state and f"{key}_mask" in state:
            state[key] = state.pop(f"{key}_orig") * state.pop(f"{key}_mask")
    return state


def _without_neuron_state(model: nn.Module, state: State) -> State:
    """Potentials that were saved with the last training batch are not weights."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    stale = [key for key in state if key in buffers and _has_batch_axis(state[key], buffers[key])]
    if stale:
        log.info("left out the saved state of the last batch: %s", _listed(stale))
    persistent = model.state_dict().keys()
    kept = {key: value for key, value in state.items() if key not in stale}
    return kept | {key: buffers[key] for key in stale if key in persistent}


def _has_batch_axis(saved: Tensor, buffer: Tensor) -> bool:
    """Whether a buffer that is zero in the fresh model was saved with an axis of samples, or emptied."""
    if nn.parameter.is_lazy(buffer) or saved.shape == buffer.shape or buffer.any():
        return False
    if not saved.numel():
        return True
    return saved.ndim > 1 and (buffer.numel() <= 1 or saved.shape[1:] == buffer.shape[1:])


def _check_keys(state: State, expected: State, path: Path) -> None:
    missing = [key for key in expected if key not in state and not key.endswith("num_batches_tracked")]
    extra = [key for key in state if key not in expected]
    reshaped = [
        f"{key} is {tuple(state[key].shape)} in the file and {tuple(own.shape)} in the model"
        for key, own in expected.items()
        if key in state and not _fits(state[key], own)
    ]
    faults = {"missing from the file": missing, "not in the model": extra, "of another shape": reshaped}
    if lines := [f"  {len(keys)} {fault}: {_listed(keys)}" for fault, keys in faults.items() if keys]:
        raise DeployError("\n".join([f"{path} does not fit the model; check its name and --arg", *lines]))


def _fits(saved: Any, own: Any) -> bool:
    """A lazy layer takes any shape, and a single number may be saved with an axis or without."""
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
        return True
    return saved.shape == own.shape or saved.numel() == own.numel() == 1


def _check_values(state: State, expected: State, path: Path) -> None:
    if broken := [key for key, value in state.items() if _is_broken(value, expected[key])]:
        raise DeployError(f"{path} holds NaN or infinite values in {_listed(broken)}")


def _is_broken(saved: Any, own: Any) -> bool:
    """A buffer may be infinite on purpose, as a mask or a bound is."""
    if not isinstance(saved, Tensor) or not saved.is_floating_point():
        return False
    return bool(saved.isnan().any() or (isinstance(own, nn.Parameter) and saved.isinf().any()))


def _listed(keys: list[str]) -> str:
    more = f" and {len(keys) - _KEYS_LISTED} more" if len(keys) > _KEYS_LISTED else ""
    return ", ".join(keys[:_KEYS_LISTED]) + more
