"""Where in the user's model a call was made: the module, the chain of calls, and the line."""

import sys
from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from snn_deploy import frontends, watch
from snn_deploy.files.user_code import nearness_to_user
from snn_deploy.watch.compiled import script_lines
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.sites import SourcePositions, every_path

_DECOMPOSITIONS = str(Path(__file__).parent / "aten" / "decompositions.py")
_NOT_THE_MODEL = (*torch.__path__, *frontends.__path__, *watch.__path__)


@cache
def _only_watches(file: str) -> bool:
    return file != _DECOMPOSITIONS and file.startswith((*frontends.__path__, *watch.__path__))


class OpSite(NamedTuple):
    """Where an operation was called. The T copies of a layer share a site."""

    path: str  # of the module
    function: str
    stack: Hashable  # identifies the chain of Python calls
    line: str  # the user's file:line, if there is one

    @property
    def where(self) -> str:
        """To follow a phrase in a message. A stock layer in an `nn.Sequential` has no line of the user's."""
        return f" ({self.line})" if self.line else ""


class SiteFinder:
    def __init__(self, model: nn.Module) -> None:
        self.root = type(model).__name__
        self._aliases: dict[int, list[str]] = defaultdict(list)
        self._modules: dict[int, nn.Module] = {}
        for path, module in every_path(model):
            self._aliases[id(module)].append(path)
            self._modules[id(module)] = module
        self._paths: dict[tuple[int, ...], str] = {}
        self._positions = SourcePositions()

    def here(self, function: str) -> OpSite:
        """Read off the Python stack, since hooks miss a module whose `forward` is called directly."""
        stack: list[object] = [*script_lines()]
        owners: list[int] = []
        line, nearest = "", 0
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (code := frame.f_code) is not Harness.call.__code__:
            if _only_watches(code.co_filename):
                frame = frame.f_back
                continue
            nearness = nearness_to_user(code.co_filename)
            if nearness > nearest:
                line, nearest = f"{code.co_filename}:{frame.f_lineno}", nearness
            if nearness or code.co_filename == _DECOMPOSITIONS:
                stack.append((id(code), self._positions.of(frame)))
            if code.co_argcount and code.co_varnames[0] == "self":
                owner = id(frame.f_locals.get("self"))
                if owner in self._modules and owners[-1:] != [owner]:
                    owners.append(owner)
            frame = frame.f_back
        return OpSite(self._path(tuple(owners)) or self.root, function, hash((*stack, *owners)), line)

    def _path(self, owners: tuple[int, ...]) -> str:
        """`owners` run from the innermost outwards. A shared module is named after the one that called it."""
        if not owners:
            return ""
        if owners not in self._paths:
            caller, aliases = self._path(owners[1:]), self._aliases[owners[0]]
            below = [path for path in aliases if path.startswith(f"{caller}.") or not caller]
            module = self._modules[owners[0]]
            holds_something = module._parameters or module._buffers or module._modules
            if below:
                self._paths[owners] = min(below, key=lambda path: path.count("."))
            elif owners[0] in owners[1:] or holds_something:
                self._paths[owners] = aliases[0]
            else:  # as with a spike function that the model lends to every neuron
                self._paths[owners] = caller
        return self._paths[owners]


class CallNumber(NamedTuple):
    """Finds an ATen call again in another run: the `ordinal`-th call of this name from this line."""

    name: str
    file: str
    line: int
    ordinal: int


class CallCounter:
    """Numbers calls in the same way for the tracer and for the probe."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()

    def number(self, name: str) -> CallNumber:
        """Calls are counted for each line of the model, as torch's own calls differ with the batch size."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name != "forward":
            if not frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
                break
            frame = frame.f_back
        line = (name, frame.f_code.co_filename, frame.f_lineno)
        self._counts[line] += 1
        return CallNumber(*line, self._counts[line])
