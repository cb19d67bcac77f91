"""The base of everything that users configure: typed, frozen, and strict about unknown keys."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from snn_deploy.messages.errors import DeployError

# A list as it is typed on a command line: "crop,flip".
CommaSeparated = BeforeValidator(
    lambda value: value.replace(",", " ").split() if isinstance(value, str) else value
)


class CheckedSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Mapping[str, Any], what: str) -> Self:
        """Validate `values`; the error names `what` and every key at fault."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults: dict[str, str] = {}
            for fault in error.errors():
                key = ".".join(part for part in fault["loc"] if isinstance(part, str))
                faults.setdefault(key, _in_words(key, fault))
            raise DeployError(f"bad {what}: {'; '.join(faults.values())}") from error


def _in_words(key: str, fault: ErrorDetails) -> str:
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        return f"there is no key {key}"
    if fault["type"] == "missing":
        return f"{key} is missing or incomplete"
    if not key:
        return message
    if message.startswith("Input should"):
        demand = re.sub("^Input should|, (unable|got) .*", "", message)
        return f"{key} must{demand}, not {reprlib.repr(fault['input'])}"
    return f"{key}: {message}"
