"""`snn-deploy demo`."""

from pathlib import Path
from typing import Annotated

import typer

from snn_deploy.cli.options import Force, Json
from snn_deploy.cli.output import refuse_overwriting, show


def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the exports and the report.")
    ] = Path("demo-output"),
    force: Force = False,
    json: Json = False,
) -> None:
    """Take a shipped network through every stage.

    It exports a trained Fashion-MNIST classifier, runs it on each back end beside PyTorch, and writes an
    energy report. The first run downloads Lava (8 MB).
    """
    refuse_overwriting([output / name for name in ("demo.nir", "demo.onnx", "report.html")], (), force)

    from snn_deploy.api.demonstration import demonstrate
    from snn_deploy.report.demo import demo_report
    from snn_deploy.report.profile import write_profile_page

    result = demonstrate(output, force)
    write_profile_page(result.profile, output / "report.html", force)
    show(json, result.to_dict(), lambda: demo_report(result, output))
    if result.lava_error:
        raise result.lava_error
