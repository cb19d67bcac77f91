"""A verifying compiler and energy profiler for spiking networks trained in PyTorch."""

from typing import TYPE_CHECKING, Any

from snn_deploy.messages.errors import DeployError, Refusal, VerificationError
from snn_deploy.reading import Ambiguous

if TYPE_CHECKING:
    from snn_deploy import nn, training
    from snn_deploy.api.attacking import attack
    from snn_deploy.api.capturing import capture, load
    from snn_deploy.api.checking import check
    from snn_deploy.api.exporting import export
    from snn_deploy.api.live_profiling import Profiler
    from snn_deploy.api.profiling import profile
    from snn_deploy.api.simulation import simulate
    from snn_deploy.api.sweeping import sweep
    from snn_deploy.api.training import train
    from snn_deploy.api.tuning import tune
    from snn_deploy.data import Events, open_samples
    from snn_deploy.report.tables import table

__all__ = [
    "Ambiguous",
    "DeployError",
    "Events",
    "Profiler",
    "Refusal",
    "VerificationError",
    "attack",
    "capture",
    "check",
    "export",
    "load",
    "nn",
    "open_samples",
    "profile",
    "simulate",
    "sweep",
    "table",
    "train",
    "training",
    "tune",
]


def __getattr__(name: str) -> Any:
    """Each name is imported on first use, so that `snn-deploy --help` does not wait for torch."""
    found: Any
    match name:
        case "nn":
            import snn_deploy.nn as found
        case "training":
            import snn_deploy.training as found
        case "Events":
            from snn_deploy.data import Events as found
        case "Profiler":
            from snn_deploy.api.live_profiling import Profiler as found
        case "attack":
            from snn_deploy.api.attacking import attack as found
        case "capture":
            from snn_deploy.api.capturing import capture as found
        case "check":
            from snn_deploy.api.checking import check as found
        case "export":
            from snn_deploy.api.exporting import export as found
        case "load":
            from snn_deploy.api.capturing import load as found
        case "open_samples":
            from snn_deploy.data import open_samples as found
        case "profile":
            from snn_deploy.api.profiling import profile as found
        case "simulate":
            from snn_deploy.api.simulation import simulate as found
        case "sweep":
            from snn_deploy.api.sweeping import sweep as found
        case "table":
            from snn_deploy.report.tables import table as found
        case "train":
            from snn_deploy.api.training import train as found
        case "tune":
            from snn_deploy.api.tuning import tune as found
        case _:
            raise AttributeError(f"module 'snn_deploy' has no attribute {name!r}")
    if name in ("Profiler", "check", "export", "profile", "simulate", "sweep", "tune"):
        import snn_deploy.report.notebook  # noqa: F401 (how a notebook shows their results)
    return found
