"""Messages and progress on stderr. The library is quiet unless its logger is set to INFO."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track as progress_bar

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 10

log = logging.getLogger("snn_deploy")
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Iterate with a bar on a terminal, or with a line now and then in a log."""
    if log.isEnabledFor(logging.INFO) and stderr.is_terminal:
        yield from progress_bar(items, description, total=total, console=stderr, transient=True)
        return
    reported = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if time.monotonic() - reported > SECONDS_BETWEEN_LINES:
            log.info("%s: %d%s", description, done, f" of {total}" if total else "")
            reported = time.monotonic()
