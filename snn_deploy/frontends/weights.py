"""Load a checkpoint, as training scripts save them, into a model. Every weight must find its place."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from snn_deploy.files.torch_files import load_torch_file
from snn_deploy.files.user_code import running
from snn_deploy.frontends.checkpoint import read_safetensors
from snn_deploy.frontends.state_dicts import State, chosen_state, keys_in
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import log
from snn_deploy.watch.copying import Copier

_COUNTERS = ("total_ops", "total_params")  # what thop leaves in each module that it has measured
_KEYS_LISTED = 20


def load_weights(
    model: nn.Module, path: Path, key: str | None = None, ignored: Sequence[str] = ()
) -> list[str]:
    """The model's own `load_state_dict` judges what fits. Gives the keys that stay as they were built.

    `key` says where the network lies in the file. `ignored` are patterns of keys to pass over.
    """
    saved, expected = _read(path), model.state_dict()
    has_own_loader = getattr(model.load_state_dict, "__func__", None) is not nn.Module.load_state_dict
    if has_own_loader and key is None and not ignored:
        # It may read the whole file: a threshold beside the weights, say, or their average.
        left = _left_by_whole_file(model, saved)
        if left is not None and keys_in(saved, expected).isdisjoint(left) and _takes(model, saved):
            _check_values(_numbers_of(model), model, path)
            return left
    found = chosen_state(saved, expected, path, key)
    state = _without(found.tensors, ignored)
    _check_values(state, model, path)
    as_saved = _without(found.as_saved or state, ignored)
    unnamed = {name: _copy(value) for name, value in expected.items() if name not in as_saved}

    def unchanged() -> list[str]:
        now = model.state_dict()
        return [name for name, value in unnamed.items() if _equal(value, now.get(name))]

    # A lenient loader takes any keys, so it must also have set what they do not name.
    taken = _takes(model, _with_versions(as_saved, getattr(found.as_saved, "_metadata", None)))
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


def _has_values(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and not value.is_meta


def _copy(value: object) -> Tensor | None:
    return value.detach().clone() if _has_values(value) else None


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


def _takes(model: nn.Module, state: Any) -> bool:
    """A module may rename keys or resize its buffers as it loads, as torch's quantisers do."""
    with suppress(DeployError), running("load the weights"):
        model.load_state_dict(state)
        return True
    return False


def _left_by_whole_file(model: nn.Module, saved: Any) -> list[str] | None:
    """What stays NaN in a copy that was all NaN, and has loaded it. None if nothing was loaded."""
    with suppress(DeployError), running("load the weights"):
        trial = Copier().whole(model)
        for value in _numbers_of(trial).values():
            value.data.fill_(torch.nan)
        trial.load_state_dict(deepcopy(saved))
        numbers = _numbers_of(trial)
        left = [name for name, value in numbers.items() if value.isnan().any()]
        return left if len(left) < len(numbers) else None
    return None


def _numbers_of(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers that can hold NaN."""
    tables = nn.Module.named_parameters, nn.Module.named_buffers
    held = (each for table in tables for each in table(model, remove_duplicate=False))
    return {name: x for name, x in held if _has_values(x) and x.is_floating_point() and x.numel()}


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
    return _has_values(value) and value.numel() == 1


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
        if isinstance(state.get(key), Tensor) and _has_values(own) and state[key].shape != own.shape
    ]
    faults = {
        "missing from the file": [key for key in expected if key not in state],
        "not in the model": sorted(state.keys() - expected.keys()),
        "of another shape": reshaped,
    }
    return [f"  {len(keys)} {fault}: {listed(keys)}" for fault, keys in faults.items() if keys]


def _check_values(state: State, model: nn.Module, path: Path) -> None:
    weights = dict(nn.Module.named_parameters(model, remove_duplicate=False))
    if broken := [key for key, value in state.items() if _is_broken(value, key in weights)]:
        raise DeployError(f"{path} holds NaN or infinite values in {listed(broken)}")


def _is_broken(saved: Any, is_weight: bool) -> bool:
    """A buffer may be infinite on purpose, as a mask or a bound is."""
    if not _has_values(saved) or not saved.is_floating_point():
        return False
    values = saved.to_dense().float()  # sparse tensors and 8-bit floats lack these tests
    return bool(values.isnan().any() or (is_weight and values.isinf().any()))
