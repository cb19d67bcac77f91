"""`--calibration`: other data, read as `--data` is."""

from dataclasses import replace
from typing import TYPE_CHECKING

from snn_deploy.cli.data_options import DataOptions

if TYPE_CHECKING:
    from snn_deploy.data import Samples


def open_calibration(data: DataOptions, source: str | None) -> "Samples | None":
    return None if source is None else replace(data, data=source, labels=None, limit=None).open()
