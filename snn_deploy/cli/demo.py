"""`snn-deploy demo`."""

from pathlib import Path
from typing import Annotated

import typer

from snn_deploy.cli.options import Json
from snn_deploy.cli.output import show


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the files.")] = Path(
        "demo-output"
    ),
    json: Json = False,
) -> None:
    """Take a trained TS + SEW network to NIR, ONNX, C, Lava and an energy report."""
    from snn_deploy.api.demonstration import demonstrate
    from snn_deploy.report.demo import demo_report
    from snn_deploy.report.html import write_profile_page

    result = demonstrate(output)
    write_profile_page(result.profile, output / "report.html")
    show(json, result.to_dict(), lambda: demo_report(result, output))
    if result.lava_error:
        raise result.lava_error
