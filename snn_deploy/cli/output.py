"""Where a command's results go: stdout, and the files that it is asked for."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType

from snn_deploy import doubts
from snn_deploy.errors import DeployError
from snn_deploy.files import check_output, note_read
from snn_deploy.progress import log


def refuse_overwriting(outputs: Iterable[Path | None], inputs: Iterable[str | Path | None]) -> None:
    """Stop before any work if an output is one of the inputs, `file.py:name` included, or another output.

    Inputs that are found later are guarded when the output is written.
    """
    note_read(*(name for given in inputs if given for name in (str(given), str(given).rpartition(":")[0])))
    taken = set()
    for output in filter(None, outputs):
        check_output(output)
        if (place := os.path.realpath(output)) in taken:
            raise DeployError(f"cannot write {output}: this command also writes something else to it")
        taken.add(place)


def show(as_json: bool, result: Mapping[str, Any], readable: Callable[[], RenderableType]) -> None:
    """Print `result`, which holds a `schema_version`, or its readable form. Only rank 0 prints."""
    from snn_deploy.distributed import rank

    if rank() != 0:
        return
    warnings = list(dict.fromkeys([*doubts.raised(), *result.get("warnings", ())]))
    if as_json:
        print_text(json.dumps({**result, "warnings": warnings}, indent=2, allow_nan=False) + "\n")
    else:
        with _results.capture() as rendered:
            _results.print(readable())
        print_text(rendered.get())
    show_warnings(warnings)


def print_text(text: str) -> None:
    """Write to the real stdout, as it is."""
    try:
        print(text, end="", file=_results.file, flush=True)
    except OSError as error:
        # Else Python fails once more, with a message of its own, when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), _results.file.fileno())
        raise DeployError(f"cannot write the result to stdout: {error.strerror}") from error


def show_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log.warning("warning: %s", warning)


_results = Console(markup=False, highlight=False, emoji=False)


def reserve_stdout(stream: Any) -> None:
    """Send results to `stream`, so that whatever a user's model prints can be sent elsewhere."""
    global _results
    width = None if stream.isatty() else 160  # in a file or a pipe, never cut a layer's name
    _results = Console(file=stream, markup=False, highlight=False, emoji=False, width=width)
