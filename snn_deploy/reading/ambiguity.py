"""The question that is asked where the evidence leaves several readings, and they differ."""

import os
import shlex
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from snn_deploy.messages.errors import DeployError


@dataclass(frozen=True)
class Choice:
    """One reading in a line, and the `keywords` that pick it."""

    words: str
    keywords: Mapping[str, object]

    @property
    def flags(self) -> str:
        return " ".join(_flag(keyword, value) for keyword, value in self.keywords.items())


class Ambiguous(DeployError):
    """`question` says what is open. Passing the keywords of one of `choices` answers it."""

    def __init__(self, question: str, choices: Iterable[Choice]) -> None:
        self.question, self.choices = question, tuple(choices)
        super().__init__(self._asked([choice.flags for choice in self.choices]))

    def for_python(self) -> str:
        pairs = (choice.keywords.items() for choice in self.choices)
        return self._asked([", ".join(f"{name}={value!r}" for name, value in each) for each in pairs])

    def _asked(self, answers: list[str]) -> str:
        lines = [f"  {choice.words}: {answer}" for choice, answer in zip(self.choices, answers, strict=True)]
        return "\n".join([f"{self.question}; say which holds:", *lines])


def _flag(keyword: str, value: object) -> str:
    if keyword == "temporal":
        return "--temporal" if value else "--static"
    word = subprocess.list2cmdline([str(value)]) if os.name == "nt" else shlex.quote(str(value))
    return f"--{keyword.replace('_', '-')} {word}"
