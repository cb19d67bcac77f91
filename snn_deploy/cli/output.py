"""Where a command's results go: stdout, and the files that it is asked for."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console, RenderableType

from snn_deploy.files import check_output
from snn_deploy.messages import diagnostics
from snn_deploy.messages.errors import DeployError

PIPE_WIDTH = 10_000  # in a file or a pipe, no line is wrapped
_PLAIN_SIGNS = {"µ": "u", "±": "+-", "²": "^2"}

_stdout: ContextVar[TextIO] = ContextVar("stdout")
invocation: ContextVar[Any] = ContextVar("invocation")  # the running command's context, with its flags


@contextmanager
def reserved_stdout() -> Iterator[None]:
    """Keep stdout for the result. Whatever else is printed, as by a user's model, goes to stderr."""
    if sys.stdout is None:
        raise DeployError("cannot write the result to stdout: it is closed")
    _stdout.set(sys.stdout)
    with redirect_stdout(sys.stderr):
        yield


def refuse_overwriting(
    outputs: Iterable[Path | None], inputs: Sequence[object], force: bool, weights: Path | None = None
) -> None:
    """Stop before any work if an output is an input, another output, or without `force` someone's file.

    Only the output that is to hold `weights` may replace others.
    """
    taken, inputs = set(), [*inputs, *(config.path for config in invocation.get().meta["configs"])]
    for output in filter(None, outputs):
        check_output(output, inputs, force=force, weights=output is weights)
        if (place := os.path.realpath(output)) in taken:
            raise DeployError(f"cannot write {output}: this command also writes something else to it")
        taken.add(place)


def show(as_json: bool, result: Mapping[str, Any], readable: Callable[[], RenderableType]) -> None:
    """Print `result`, which holds a `schema_version`, or its readable form. Only rank 0 prints.

    Its warnings join those of the command, which are printed when the command ends.
    """
    from snn_deploy.data.distributed import rank

    if rank() != 0:
        return
    show_warnings(result.get("warnings", ()))
    if as_json:
        print_text(json.dumps({**result, "warnings": diagnostics.raised()}, indent=2, allow_nan=False) + "\n")
        return
    stream = _stdout.get()
    width = None if stream.isatty() else PIPE_WIDTH
    console = Console(file=stream, width=width, markup=False, highlight=False, emoji=False)
    with console.capture() as rendered:
        console.print(readable())
    print_text("".join(f"{line.rstrip()}\n" for line in rendered.get().splitlines()))


def print_text(text: str) -> None:
    """Write to the real stdout, as it is."""
    try:
        print(_encodable(text, _stdout.get().encoding or "utf-8"), end="", file=_stdout.get(), flush=True)
    except OSError as error:
        # Else Python fails once more, with a message of its own, when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), _stdout.get().fileno())
        raise DeployError(f"cannot write the result to stdout: {error.strerror}") from error


def _encodable(text: str, encoding: str) -> str:
    """On Windows a file or a pipe has the system's code page, which lacks some of our signs and of names."""
    for sign, plain in _PLAIN_SIGNS.items():
        if not sign.encode(encoding, "ignore"):
            text = text.replace(sign, plain)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def show_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        diagnostics.warn(warning)
