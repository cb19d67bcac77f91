"""A verifying compiler and energy profiler for spiking networks trained in PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snn_deploy.messages.errors import DeployError, Refusal, VerificationError

if TYPE_CHECKING:
    from snn_deploy import nn, training
    from snn_deploy.api.attacking import attack
    from snn_deploy.api.capturing import capture, load
    from snn_deploy.api.checking import check
    from snn_deploy.api.exporting import export
    from snn_deploy.api.live_profiling import Profiler
    from snn_deploy.api.profiling import profile
    from snn_deploy.api.simulation import simulate
    from snn_deploy.api.training import train
    from snn_deploy.data import Events

__all__ = [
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
    "profile",
    "simulate",
    "train",
    "training",
]

# Loaded on first use, so that `snn-deploy --help` does not wait for torch.
_HOMES = {
    "Events": "data",
    "Profiler": "api.live_profiling",
    "attack": "api.attacking",
    "capture": "api.capturing",
    "check": "api.checking",
    "export": "api.exporting",
    "load": "api.capturing",
    "profile": "api.profiling",
    "simulate": "api.simulation",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"snn_deploy.{_HOMES[name]}"), name)
    if name in ("nn", "training"):
        return import_module(f"snn_deploy.{name}")
    raise AttributeError(f"module 'snn_deploy' has no attribute {name!r}")
