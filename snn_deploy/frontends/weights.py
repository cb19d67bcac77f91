"""Load a checkpoint, as training scripts save them, into a model. Every weight must find its place."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from snn_deploy.files.torch_files import load_torch_file
from snn_deploy.files.user_code import running
from snn_deploy.frontends.checkpoint import read_safetensors
from snn_deploy.frontends.state_dicts import State, chosen_state
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import log

_COUNTERS = ("total_ops", "total_params")  # what thop leaves in each module that it has measured
_KEYS_LISTED = 20


def load_weights(
    model: nn.Module, path: Path, key: str | None = None, ignored: Sequence[str] = ()
) -> list[str]:
    """The model's own `load_state_dict` judges what fits. Gives the keys that stay as they were built.

    `key` says where the network lies in the file. `ignored` are patterns of keys to pass over.
    """
    expected = model.state_dict(keep_vars=True)
    found = chosen_state(_read(path), expected, path, key)
    state = _without(found.tensors, ignored)
    _check_values(state, expected, path)
    as_saved = _without(found.as_saved or state, ignored)
    unnamed = {name: _copy(value) for name, value in expected.items() if name not in as_saved}

    def unchanged() -> list[str]:
        now = model.state_dict(keep_vars=True)
        return [name for name, value in unnamed.items() if _equal(value, now.get(name))]

    # A lenient loader takes any keys, so it must also have set what they do not name.
    taken = _takes(model, as_saved, getattr(found.as_saved, "_metadata", None))
    if not taken or state.keys() & unchanged():
        versions = getattr(expected, "_metadata", None)
        _load_or_list_misfits(model, _repaired(model, state, ignored), versions, path)
    return [name for name in unchanged() if name not in state]


def listed(keys: Sequence[str]) -> str:
    more = f" and {len(keys) - _KEYS_LISTED} more" if len(keys) > _KEYS_LISTED else ""
    return ", ".join(keys[:_KEYS_LISTED]) + more


def _read(path: Path) -> Any:
    if not path.is_file():
        raise DeployError(f"there is no file {path}")
    return read_safetensors(path) if path.suffix.lower() == ".safetensors" else load_torch_file(path)


def _without(state: Mapping[str, Any], patterns: Sequence[str]) -> State:
    return {key: value for key, value in state.items() if not _matches(str(key), patterns)}


def _matches(key: str, patterns: Sequence[str]) -> bool:
    """A module's path stands for all that is under it."""
    return any(fnmatchcase(key, each) or fnmatchcase(key, f"{each}.*") for each in patterns)


def _copy(value: object) -> Tensor | None:
    return value.detach().clone() if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) else None


def _equal(value: Tensor | None, other: object) -> bool:
    if value is None or not isinstance(other, Tensor):
        return False
    return value.dtype == other.dtype and torch.equal(value, other)


def _with_versions(state: State, versions: object) -> State:
    """A new mapping, as hooks may change it. Modules read their version to convert what older ones saved."""
    copy = OrderedDict(state)
    if versions:
        copy._metadata = versions  # type: ignore[attr-defined]
    return copy


def _takes(model: nn.Module, state: State, versions: object) -> bool:
    """A module may rename keys or resize its buffers as it loads, as torch's quantisers do."""
    with suppress(DeployError), running("load the weights"):
        model.load_state_dict(_with_versions(state, versions))
        return True
    return False


def _repaired(model: nn.Module, state: State, ignored: Sequence[str]) -> State:
    """Without what is in the file and is no weight, and with the model's own values where none are wanted."""
    own, buffers = model.state_dict(), dict(model.named_buffers(remove_duplicate=False))
    stale = [key for key in state if key in buffers and _is_last_batch(state[key], buffers[key])]
    if stale:
        log.info("left out the saved state of the last batch: %s", listed(stale))
    counters = [key for key in state.keys() - own.keys() if key.rpartition(".")[2] in _COUNTERS]
    kept = {key: state[key] for key in state.keys() - {*stale, *counters}}
    for key, value in own.items():
        if key in stale or _matches(key, ignored) or key.endswith(("num_batches_tracked", *_COUNTERS)):
            kept.setdefault(key, value)
        elif _is_number(value) and _is_number(kept.get(key)):  # it may be saved with an axis or without
            kept[key] = kept[key].reshape(value.shape)
    return kept


def _is_number(value: object) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.numel() == 1


def _is_last_batch(saved: Tensor, buffer: Tensor) -> bool:
    """Whether a buffer that is zero in the fresh model was saved with an axis of samples, or emptied."""
    if nn.parameter.is_lazy(buffer) or saved.shape == buffer.shape or buffer.any():
        return False
    if not saved.numel():
        return True
    return saved.ndim > 1 and (buffer.numel() <= 1 or saved.shape[1:] == buffer.shape[1:])


def _load_or_list_misfits(model: nn.Module, state: State, versions: object, path: Path) -> None:
    try:
        with running(f"load {path}"):
            model.load_state_dict(_with_versions(state, versions))
    except DeployError as error:
        if not (lines := _misfits(state, model.state_dict())):
            raise
        cure = "check its name and --arg, or pass over keys with --ignore-keys PATTERN"
        raise DeployError("\n".join([f"{path} does not fit the model; {cure}", *lines])) from error


def _misfits(state: State, expected: State) -> list[str]:
    reshaped = [
        f"{key} is {tuple(state[key].shape)} in the file and {tuple(own.shape)} in the model"
        for key, own in expected.items()
        if isinstance(state.get(key), Tensor) and _copy(own) is not None and state[key].shape != own.shape
    ]
    faults = {
        "missing from the file": [key for key in expected if key not in state],
        "not in the model": sorted(state.keys() - expected.keys()),
        "of another shape": reshaped,
    }
    return [f"  {len(keys)} {fault}: {listed(keys)}" for fault, keys in faults.items() if keys]


def _check_values(state: State, expected: State, path: Path) -> None:
    if broken := [key for key, value in state.items() if _is_broken(value, expected.get(key))]:
        raise DeployError(f"{path} holds NaN or infinite values in {listed(broken)}")


def _is_broken(saved: Any, own: Any) -> bool:
    """A buffer may be infinite on purpose, as a mask or a bound is."""
    if not isinstance(saved, Tensor) or not saved.is_floating_point():
        return False
    return bool(saved.isnan().any() or (isinstance(own, nn.Parameter) and saved.isinf().any()))
