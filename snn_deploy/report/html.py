"""Self-contained pages: no scripts, and nothing fetched."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from snn_deploy.files import atomic_output, write_text
from snn_deploy.profiler.result import Profile
from snn_deploy.report import figures


def write_page(template: str, path: str | Path, **values: Any) -> None:
    """Fill a template that extends `base.html`. Every value is escaped."""
    write_text(path, _rendered(template, version=version("snn-deploy"), **values))


def _rendered(template: str, **values: Any) -> str:
    pages = Environment(
        loader=PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"joules": figures.joules, "percent": figures.percent}
    return pages.get_template(template).render(**values)


def write_profile_page(profile: Profile, path: str | Path) -> None:
    from snn_deploy.report import charts  # matplotlib is slow to import

    write_page("profile.html", path, profile=profile, figures=figures, charts=charts)


def write_figures(profile: Profile, folder: str | Path) -> None:
    from snn_deploy.report import charts

    for chart in charts.charts_of(profile):
        with atomic_output(Path(folder, f"{chart.name}.pdf")) as draft:
            draft.write_bytes(charts.as_pdf(chart.axes))


def notebook_tables(grids: Sequence[figures.Grid], warnings: Sequence[str] = ()) -> str:
    return _rendered("notebook.html", grids=grids, warnings=warnings)


def notebook_view(profile: Profile) -> str:
    title = f"Estimate under convention {profile.convention} and cost table {profile.tech.name}"
    summary = figures.Grid(title, ("", ""), [*figures.subject(profile), *figures.headline(profile)], labels=2)
    grids = (figures.convention_grid, figures.size_grid, figures.layer_grid, figures.neuron_grid)
    return notebook_tables([summary, *(make(profile) for make in grids)], profile.warnings)
