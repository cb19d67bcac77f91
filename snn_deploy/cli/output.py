"""Where a command's results go: stdout, and the files that it is asked for."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType

from snn_deploy import doubts
from snn_deploy.errors import DeployError
from snn_deploy.progress import log


def refuse_overwriting(outputs: Iterable[Path | None], inputs: Iterable[str | Path | None]) -> None:
    """Stop before any work if an output is one of the inputs, `file.py:name` included, or another output."""
    names = (name for given in inputs if given for name in (str(given), str(given).rpartition(":")[0]))
    taken = {os.path.realpath(name): "reads" for name in names if os.path.isfile(name)}  # noqa: PTH113
    for output in filter(None, outputs):
        if (place := os.path.realpath(output)) in taken:
            raise DeployError(
                f"cannot write {output}: this command also {taken[place]} it; choose another name"
            )
        taken[place] = "writes something else to"


def show(as_json: bool, result: Mapping[str, Any], readable: Callable[[], RenderableType]) -> None:
    """Print `result`, which holds a `schema_version`, or its readable form. Only rank 0 prints."""
    from snn_deploy.distributed import rank

    if rank() != 0:
        return
    warnings = list(dict.fromkeys([*doubts.raised(), *result.get("warnings", ())]))
    if as_json:
        text = json.dumps({**result, "warnings": warnings}, indent=2, allow_nan=False)
        print(text, file=_results.file, flush=True)
    else:
        _results.print(readable())
    show_warnings(warnings)


def show_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log.warning("warning: %s", warning)


_results = Console(markup=False, highlight=False, emoji=False)


def reserve_stdout(stream: Any) -> None:
    """Send results to `stream`, so that whatever a user's model prints can be sent elsewhere."""
    global _results
    width = None if stream.isatty() else 160  # in a file or a pipe, never cut a layer's name
    _results = Console(file=stream, markup=False, highlight=False, emoji=False, width=width)
