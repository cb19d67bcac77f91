"""`snn-deploy profile`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions
from snn_deploy.cli.options import (
    BatchSize,
    Convention,
    Device,
    Force,
    Json,
    ScalingData,
    StaticLayers,
    Tech,
    Verify,
    one_of,
    option,
    shape,
)
from snn_deploy.cli.output import refuse_overwriting, show
from snn_deploy.messages import diagnostics
from snn_deploy.plugins.options import files_among

if TYPE_CHECKING:
    from snn_deploy.data import Samples
    from snn_deploy.profiler.result import Profile

CHARTS = ("energy_by_layer", "stopping_early", "firing_rates", "spike_raster")  # what --figures may write


@dataclass(frozen=True, kw_only=True)
class CountOptions:
    """The flags that say how to count, for `profile` and `sweep`."""

    convention: Convention = None
    static_layers: StaticLayers = None
    tech: Tech = "45nm-fp32"
    live: Annotated[
        bool, typer.Option("--live", help="Count on the running model, as is done where there is no graph.")
    ] = False
    verify: Verify = None
    step_time: Annotated[
        str | None, typer.Option(help="The time of a step, such as 1ms: gives latency and power.")
    ] = None
    firing_rate: Annotated[
        str | None,
        option("RATE|FILE", "Assume this rate, as 0.15, or one for each layer from a JSON or CSV file."),
    ] = None
    input_shape: Annotated[
        str | None, option("SIZES", "With --firing-rate, one sample's shape, as 3,32,32, in place of --data.")
    ] = None
    precision: Annotated[
        Literal["float", "fixed"] | None,
        option(None, "fixed counts the network in integers. By default float, and fixed for a .net file."),
    ] = None
    target: Annotated[
        str | None,
        option(
            "NAME", "With --precision fixed, whose integers: loihi2 (the default) or c.", callback=one_of()
        ),
    ] = None
    calibration: ScalingData = None
    batch_size: BatchSize = None
    device: Device = "cpu"

    @property
    def files(self) -> tuple[str | Path | None, ...]:
        return self.tech, self.firing_rate, self.calibration

    def check(self) -> None:
        """A bad request stops before any work."""
        from snn_deploy.api.pricing import Pricing

        Pricing(self.convention, self.tech, self.step_time, self.static_layers, self.firing_rate)

    def samples(self, data: DataOptions, steps: int | None) -> "Samples | None":
        """Assumed rates need none."""
        assumes = self.firing_rate is not None or self.input_shape is not None
        return None if assumes and data.data is None else data.open(steps)

    def calibration_samples(self, data: DataOptions, steps: int | None) -> "Samples | None":
        return data.open(steps, self.calibration) if self.calibration else None

    def count(
        self,
        model: ModelOptions,
        data: DataOptions,
        samples: "Samples | None",
        calibration: "Samples | None",
        **target_options: Any,
    ) -> "Profile":
        from snn_deploy.api import profiling
        from snn_deploy.files.user_code import is_spec

        sizes = None if self.input_shape is None else shape(self.input_shape, "--input-shape")
        keywords: dict[str, Any] = (
            asdict(self) | {"input_shape": sizes, "calibration": calibration} | target_options
        )
        count: Callable[..., Profile] = partial(profiling.profile, **keywords)
        assumes = self.firing_rate is not None or bool(sizes)
        if assumes:
            model = replace(model, untrained=True)
        if is_spec(model.model):
            with diagnostics.apart() if assumes else nullcontext():  # the weights then play no part
                built = model.build()
            result = count(
                built,
                samples,
                steps=model.steps,
                layout=model.layout,
                temporal=data.temporal,
                call=model.call or (),
                input_kind=model.input_kind,
                seed=model.seed,
                output=model.pick,
            )
        else:
            result = count(model.load(samples, data.temporal, sizes), samples)
        return replace(
            result,
            model=model.model,
            checkpoint=model.checkpoint,
            data=data.data,
            warnings=list(dict.fromkeys([*diagnostics.raised(), *result.warnings])),
        )


def profile(
    model: ModelOptions,
    data: DataOptions,
    counting: CountOptions,
    details: Annotated[
        bool, typer.Option("--details", help="Also show firing, shifts, stopping early and each convention.")
    ] = False,
    csv: Annotated[Path | None, typer.Option(help="Write one row for each layer.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write a self-contained report.")] = None,
    figures: Annotated[Path | None, typer.Option(help="Write the charts into this folder, as PDF.")] = None,
    compare: Annotated[
        Path | None, typer.Option(help="Show the change from an earlier run's --json output.")
    ] = None,
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Count operations and spikes, and estimate energy."""
    if figures and figures.exists() and not figures.is_dir():
        raise typer.BadParameter(f"{figures} is a file; give a folder", param_hint="--figures")
    charts = [figures / f"{name}.pdf" for name in CHARTS] if figures else []
    inputs = [*model.files, *data.files, *counting.files, *files_among(options), compare]
    refuse_overwriting([csv, html, *charts], inputs, force)

    from snn_deploy.data.distributed import rank
    from snn_deploy.messages.progress import log
    from snn_deploy.report import comparison
    from snn_deploy.report.profile import profile_report, write_figures, write_profile_csv, write_profile_page

    counting.check()
    earlier = comparison.read_earlier(compare) if compare else None
    samples, calibration = (
        counting.samples(data, model.steps),
        counting.calibration_samples(data, model.steps),
    )
    result = counting.count(model, data, samples, calibration, **options)
    change = comparison.compare(earlier, result) if earlier else None
    write_page = partial(write_profile_page, change=change)
    for path, write in ((csv, write_profile_csv), (html, write_page), (figures, write_figures)):
        if path and rank() == 0:
            write(result, path, force)
            log.info("Wrote %s", path)
    printed = result.to_dict() | ({"comparison": asdict(change)} if change else {})
    show(json, printed, lambda: profile_report(result, change, details))
