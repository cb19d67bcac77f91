"""A target's own options: the attributes of its class that have a pydantic `Field`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined


@dataclass(frozen=True)
class Option:
    """The field's `description` is the help, and its `title` stands for the value there."""

    name: str
    field: FieldInfo

    @property
    def is_switch(self) -> bool:
        """Whether it is off until its flag is given."""
        return self.field.default is False


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def declared_options(kind: type) -> dict[str, Option]:
    options = {}
    for name, hint in get_type_hints(kind, include_extras=True).items():
        value: Any = getattr(kind, name, PydanticUndefined)
        if any(isinstance(part, FieldInfo) for part in (value, *getattr(hint, "__metadata__", ()))):
            options[name] = Option(name, FieldInfo.from_annotated_attribute(hint, value))
            if options[name].field.default is PydanticUndefined:
                raise TypeError(f"its option {name} needs a default")
    return options


def files_among(options: Mapping[str, object]) -> list[Path]:
    """The values that are paths. Text is left out: `--name net -o net` reads no file."""
    return [value for value in options.values() if isinstance(value, Path)]
