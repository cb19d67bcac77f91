"""Self-contained pages, from the templates: no scripts, and nothing fetched."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from snn_deploy.files import write_text
from snn_deploy.report import figures


def write_page(template: str, path: str | Path, force: bool, **values: Any) -> None:
    """Fill a template that extends `base.html`. Every value is escaped."""
    write_text(path, rendered(template, version=version("snn-deploy"), **values), force)


def rendered(template: str, **values: Any) -> str:
    pages = Environment(
        loader=PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"joules": figures.joules, "percent": figures.percent}
    return pages.get_template(template).render(**values)
