"""What follows a data file's name, as in `test.csv:label=kind`: which of its columns or arrays are what."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from snn_deploy.messages.errors import DeployError
from snn_deploy.reading import Ambiguous, Choice

NONE = "none"
EACH_ROW, WHOLE_FILE = "row", "file"

_KEYS = ("x", "y", "t", "p", "label", "sample", "length", "header", "decimal")
_VALUES = {"length": r"[1-9]\d{0,8}", "header": "yes|no", "decimal": "point|comma"}
_LAST_PART = re.compile(r"(.+):(\w+)=([^:]*)", re.DOTALL)


@dataclass(frozen=True)
class FileSelection:
    """`source` is the file, folder or pattern that the user gave for `keyword`, and `said` what followed it.

    With `labels_elsewhere`, another file or a folder's name gives the labels.
    """

    source: str
    said: dict[str, str] = field(default_factory=dict)
    keyword: str = "data"
    labels_elsewhere: bool = False
    labels_file: Path | None = None

    def get(self, key: str) -> str | None:
        return self.said.get(key)

    def saying(self, **more: str) -> "FileSelection":
        return replace(self, said=self.said | more)

    def spelled(self, **more: str) -> str:
        """As the user would give it, with `more`."""
        return ":".join([self.source, *(f"{key}={value}" for key, value in (self.said | more).items())])

    def question(self, text: str, answers: dict[str, dict[str, str]]) -> Ambiguous:
        """`answers` has the words for each reading, and what picks it."""
        choices = (Choice(words, {self.keyword: self.spelled(**more)}) for words, more in answers.items())
        return Ambiguous(text, choices)

    def allow(self, form: str, *keys: str) -> None:
        if others := [key for key in self.said if key not in keys]:
            takes = f"takes only {', '.join(keys)}" if keys else "takes nothing after its name"
            raise DeployError(f"{self.spelled()} sets {others[0]}, but {form} {takes}")


def selection_in(source: str | os.PathLike[Any], keyword: str = "data") -> FileSelection:
    """A lone name, as in `data.mat:X`, stands for `x=`, or among labels for `label=`."""
    rest, said = os.fspath(source), dict[str, str]()
    while not os.path.lexists(rest) and (part := _LAST_PART.fullmatch(rest)):
        rest, key, value = part[1], part[2], part[3].strip()
        if key not in _KEYS or key in said:
            raise DeployError(
                f"{source} sets {key}; a file's name may be followed by {', '.join(_KEYS)}, once each"
            )
        if not re.fullmatch(_VALUES.get(key, ".+"), value):
            wanted = {"length": "a number of steps", "header": "yes or no", "decimal": "point or comma"}
            raise DeployError(f"{key} in {source} must be {wanted.get(key, 'a name')}")
        said = {key: value} | said
    file, _, name = rest.rpartition(":")
    if name and not os.path.lexists(rest) and Path(file).suffix != ".py" and Path(file).is_file():
        rest, said = file, {"label" if keyword == "labels" else "x": name} | said
    return FileSelection(rest, said, keyword)
