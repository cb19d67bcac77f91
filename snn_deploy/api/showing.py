"""Results in a notebook."""

from importlib import import_module
from typing import ClassVar


class Shown:
    """Shows the tables that the command prints. The report is looked up late, since it builds on `api`."""

    _report: ClassVar[str]

    def _repr_html_(self) -> str:
        reports = import_module("snn_deploy.report.deployment")
        return str(reports.as_html(getattr(reports, self._report)(self), vars(self)["warnings"]))
