"""Find the output among all that `forward` returns."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from snn_deploy.messages.errors import DeployError


class NoSuchOutput(DeployError):
    """The model ran, and `--output` names nothing that it returned."""


class NoTensor(NoSuchOutput):
    """What the model returned holds no values. It may, if it is fed in another way."""


class OutputPicker:
    """`pick` is an index or a key, or several with dots between. Past it, the first entry is taken."""

    def __init__(self, pick: int | str | None) -> None:
        self.pick = None if pick is None else str(pick)
        self.lists_are_steps = True
        self.stacked: int | None = None  # the length of the list that was last taken for the steps
        self.passed_over: list[str] = []  # the other picks that the last result offered
        self.taken = ""  # the pick that names what was taken of it

    def output(self, result: object, one_step: bool = False) -> Tensor:
        self.stacked, self.passed_over = None, []
        path = self._path(result)
        self.taken = ".".join(path)
        for key in path:
            result = self._entry(result, key)
        while not isinstance(result, Tensor):
            if self.lists_are_steps and not one_step and _is_series(result):
                self.stacked = len(result)  # type: ignore[arg-type]
                return torch.stack(result)  # type: ignore[arg-type]
            entries = {key: value for key, value in _entries(result).items() if value is not None}
            if not entries:
                raise NoTensor(
                    f"the model returns {type(result).__name__} where a tensor is needed; --output N or "
                    "--output KEY picks one from a tuple, a list or a dict"
                )
            first, *others = entries
            self.passed_over += [".".join([*path, key]) for key in others if _holds_tensors(entries[key])]
            result, path = entries[first], [*path, first]
            self.taken = ".".join(path)
        if not result.numel():
            raise NoTensor("the model returns an empty tensor; --output N or --output KEY picks another")
        return result

    def _path(self, result: object) -> list[str]:
        if self.pick is None or (self.pick == "0" and isinstance(result, Tensor)):
            return []
        return [self.pick] if self.pick in _entries(result) else self.pick.split(".")

    def _entry(self, result: Any, key: str) -> object:
        entries = _entries(result)
        if key in entries:
            return entries[key]
        if key.removeprefix("-").isdecimal() and -len(entries) <= int(key) < len(entries):
            return list(entries.values())[int(key)]
        offered = (
            f"the entries {', '.join(list(entries)[:20])}" if entries else f"one {type(result).__name__}"
        )
        raise NoSuchOutput(f"--output {self.pick} picks nothing: the model returns {offered}")


def _entries(result: Any) -> dict[str, object]:
    if isinstance(result, Mapping):
        return {str(key): value for key, value in result.items()}
    if isinstance(result, list | tuple):
        return dict(zip(map(str, getattr(result, "_fields", range(len(result)))), result, strict=True))
    if is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in fields(result)}
    return {}


def _holds_tensors(value: object) -> bool:
    return isinstance(value, Tensor) or any(map(_holds_tensors, _entries(value).values()))


def _is_series(result: object) -> bool:
    if not isinstance(result, list) or not result:
        return False
    return all(isinstance(entry, Tensor) and entry.shape == result[0].shape for entry in result)
