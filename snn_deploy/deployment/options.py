"""The options of an export or a simulation, checked before any slow work."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite
from typing import Any

from snn_deploy.messages.errors import DeployError
from snn_deploy.plugins.registry import applicable
from snn_deploy.targets import Target, load_target
from snn_deploy.targets.target import working_targets

ENGINE_PRECISIONS = ("float", "fixed")
LOIHI = "loihi2"  # whose integers "fixed" means on the reference engine, and in an attack


@dataclass(frozen=True)
class Request:
    """What the user asks of the back end `backend`. `target` is None for the built-in engines."""

    backend: str
    target: Target | None
    precision: str
    approximate: bool
    max_loss: float | None


def checked_request(
    backend: str,
    options: Mapping[str, Any],
    precision: str | None = None,
    approximate: bool = False,
    max_loss: float | None = None,
    built_in: bool = False,
) -> Request:
    if max_loss is not None and not (isfinite(max_loss) and max_loss >= 0):
        raise DeployError(f"--max-loss must be a number of points from 0 up, not {max_loss}")
    if built_in:
        applicable(options, (), backend)
    target = None if built_in else load_target(backend, **options)
    precisions = target.precisions if target else ENGINE_PRECISIONS
    if precision and precision not in precisions:
        others = " or ".join(name for name, each in working_targets() if precision in each.precisions)
        cure = f", or the target {others}" if others else ""
        raise DeployError(f"{backend} has no precision {precision!r}; choose {' or '.join(precisions)}{cure}")
    precision = precision or precisions[0]
    if target and precision != "float" and type(target).quantise is Target.quantise:
        raise DeployError(
            f"the target {backend} lists the precision {precision!r}, but has no integers: "
            "its class must define quantise"
        )
    return Request(backend, target, precision, approximate, max_loss)
