"""Results in a notebook."""

from importlib import import_module
from typing import ClassVar


class Shown:
    """A result with `warnings`, which a notebook shows as the tables that its command prints."""

    _report: ClassVar[str]  # the function in `report.deployment` that makes them

    def _repr_html_(self) -> str:
        # Imported by name, since `report` builds on `api`.
        make_report = getattr(import_module("snn_deploy.report.deployment"), self._report)
        as_html = import_module("snn_deploy.report.console").as_html
        return str(as_html(make_report(self), vars(self)["warnings"]))
