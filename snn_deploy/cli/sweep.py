"""`snn-deploy sweep`."""

import json as json_text
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions
from snn_deploy.cli.options import Force, Json, UsageError, option
from snn_deploy.cli.output import print_text, refuse_overwriting, show
from snn_deploy.cli.profile import CountOptions
from snn_deploy.files import write_text
from snn_deploy.messages import diagnostics
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import log
from snn_deploy.plugins.options import files_among

if TYPE_CHECKING:
    from snn_deploy.api.sweeping import SweepResult, Variant
    from snn_deploy.data import Samples
    from snn_deploy.profiler.result import Profile

SCHEMA_VERSION = 1
LONGEST_STEM = 60  # characters, of up to four bytes each


def sweep(
    model: ModelOptions,
    data: DataOptions,
    over: Annotated[
        list[str],
        option(
            "KEY=VALUES",
            "seed, steps or what --set takes, and its values, as T=1,2,4. If repeated, every combination.",
        ),
    ],
    counting: CountOptions,
    folder: Annotated[
        Path | None,
        typer.Option(
            "-o", metavar="DIR", help="The folder for each run's JSON, the tables and the figures. Required."
        ),
    ] = None,
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Profile a model once for each value of a setting, and compare the runs.

    A run that fails is named, the others are kept, and the exit code is 1.

    \b
      snn-deploy sweep model.py:Net --weights best.pth --data test.npz --over T=1,2,4 -o runs
    """
    if folder is None:
        raise UsageError("give the folder for the results as -o DIR")
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; give -o a folder")

    from snn_deploy.api import sweeping
    from snn_deploy.data.distributed import rank
    from snn_deploy.files.user_code import is_spec
    from snn_deploy.report.run_charts import NAMES

    variants = sweeping.variants_of(over)
    files = _files(folder, (variant.name for variant in variants))
    others = [folder / name for name in ("table.md", "table.tex", "table.csv", *(f"{n}.pdf" for n in NAMES))]
    refuse_overwriting(
        [*files.values(), *others], [*model.files, *data.files, *counting.files, *files_among(options)], force
    )
    counting.check()
    may_set_options = variants[0].options and is_spec(model.model)
    own = sweeping.options_among_attributes(replace(model, untrained=True).build()) if may_set_options else []

    @lru_cache(maxsize=1)
    def opened(bins: int | None) -> "tuple[Samples | None, Samples | None]":
        samples, calibration = counting.samples(data, bins), counting.calibration_samples(data, bins)
        return samples and samples.in_memory(), calibration and calibration.in_memory()

    if not data.sensor:
        opened(None)  # data that cannot be read is no failure of a run

    def count(variant: "Variant") -> "Profile":
        settings = [f"{path}={value!r}" for path, value in variant.settings(own).items()]
        changed = replace(model, set=[*(model.set or ()), *settings], **variant.options)
        return counting.count(changed, data, *opened(changed.steps if data.sensor else None), **options)

    def keep(name: str, run: "Profile") -> None:
        if rank() == 0:
            write_text(files[name], json_text.dumps(run.to_dict(), indent=2, allow_nan=False) + "\n", force)

    result = sweeping.run_each(variants, count, keep)
    if rank() == 0:
        _report(result, files, folder, force, json)
    if result.failed:
        raise DeployError(sweeping.failures(result.failed, len(variants)))


def _files(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """A file for each run, inside the folder, that any system can name and tell from the others."""
    files, taken = {}, set()
    for name in names:
        stem = wanted = re.sub(r"[^\w.=+-]+", "_", name).lstrip("_.=+-")[:LONGEST_STEM] or "run"
        repeats = 1
        while stem.casefold() in taken:
            repeats += 1
            stem = f"{wanted}_{repeats}"
        taken.add(stem.casefold())
        files[name] = folder / f"{stem}.json"
    return files


def _report(result: "SweepResult", files: dict[str, Path], folder: Path, force: bool, json: bool) -> None:
    from snn_deploy.report.tables import table

    shown = table(result.rows, figures=folder, force=force)
    write_text(folder / "table.md", shown.text, force)
    write_text(folder / "table.tex", table(result.rows, format="latex").text, force)
    write_text(folder / "table.csv", table(result.rows, format="csv").text, force)
    log.info("Wrote %s", folder)
    written = {files[name] for name in result.runs}
    if stale := sorted(path.name for path in folder.glob("*.json") if path not in written):
        diagnostics.warn(f"{folder} also holds {', '.join(stale)}, which this sweep did not write.")
    if not json:
        return print_text(shown.text)
    printed = {
        "schema_version": SCHEMA_VERSION,
        "runs": [{"name": name, "path": str(files[name])} for name in result.runs],
        "failed": [{"name": name, "error": error} for name, error in result.failed.items()],
        "text": shown.text,
        "figures": list(map(str, shown.figures)),
    }
    return show(True, printed, lambda: shown.text)
