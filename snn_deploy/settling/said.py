"""What the user said of a model and its data."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, Self, TypeVar

from torch import nn

from snn_deploy import ir
from snn_deploy.ir.validity import check_steps
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.validation import check_type, described
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.settings import Settings, parse_settings

Named = TypeVar("Named", bound=StrEnum)


@dataclass(frozen=True, kw_only=True)
class Said:
    """The keywords of `capture`. What is None is left to the evidence."""

    steps: int | None = None
    layout: str | None = None
    temporal: bool | None = None
    input_kind: str | None = None
    divide_by: float | None = None
    seed: int = 0
    output: int | str | None = None
    settings: Settings = ()
    call: Settings = ()

    def __post_init__(self) -> None:
        for each in fields(self):
            check_type(each.name, getattr(self, each.name), each.type)
        if self.steps is not None:
            check_steps(self.steps)
        for name, given in (("settings", self.settings), ("call", self.call)):
            if not isinstance(given, Iterable):
                raise DeployError(f"{name} must be a mapping such as {{'T': 4}}, not {described(given)}")

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> Self:
        """From a function's `locals()`, or any other keywords that include ours."""
        return cls(**{each.name: arguments[each.name] for each in fields(cls) if each.name in arguments})

    @classmethod
    def split_from(cls, options: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Ours among `options`, and the rest."""
        ours = {each.name for each in fields(cls)}
        return cls.among(options), {name: value for name, value in options.items() if name not in ours}

    @property
    def given_layout(self) -> ir.Layout | None:
        return _named(ir.Layout, self.layout, "layout")

    @property
    def signal(self) -> ir.Signal | None:
        return _named(ir.Signal, self.input_kind, "input kind")

    def harness(self, model: nn.Module) -> Harness:
        settings, call = parse_settings(self.settings), parse_settings(self.call, "--call takes key=value")
        return Harness(model, self.seed, self.output, settings, call)


def _named(kind: type[Named], value: str | None, what: str) -> Named | None:
    allowed = [each.value for each in kind if each is not ir.Signal.SPIKE_SUM]
    if value is not None and value not in allowed:
        raise DeployError(f"there is no {what} {value!r}; choose from {', '.join(allowed)}")
    return None if value is None else kind(value)
