"""The options of an export or a simulation, checked before any slow work."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from math import isfinite
from pathlib import Path

from snn_deploy.messages.errors import DeployError
from snn_deploy.targets import Target, load_target, target_names

ENGINE_PRECISIONS = ("float", "fixed")


@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    """The fields of `Job` that a target gets only if it lists them in its `options`."""

    streaming: bool = False
    stock: bool = False
    chip: Path | None = None
    dt: float | None = None
    name: str | None = None


NO_OPTIONS = TargetOptions()


@dataclass(frozen=True)
class Request:
    """What the user asks of the back end `backend`. `target` is None for the built-in engines."""

    backend: str
    target: Target | None
    precision: str
    approximate: bool
    max_loss: float | None
    options: TargetOptions


def checked_request(
    backend: str,
    target: Target | None,
    precision: str | None = None,
    approximate: bool = False,
    max_loss: float | None = None,
    options: TargetOptions = NO_OPTIONS,
) -> Request:
    if max_loss is not None and not (isfinite(max_loss) and max_loss >= 0):
        raise DeployError(f"--max-loss must be a number of points from 0 up, not {max_loss}")
    precisions = target.precisions if target else ENGINE_PRECISIONS
    if precision and precision not in precisions:
        others = _targets_that(lambda each: precision in each.precisions)
        cure = f", or the target {others}" if others else ""
        raise DeployError(f"{backend} has no precision {precision!r}; choose {' or '.join(precisions)}{cure}")
    heeded = target.options if target else ()
    if unheeded := [key for key, value in asdict(options).items() if value and key not in heeded]:
        others = _targets_that(lambda each: unheeded[0] in each.options)
        raise DeployError(f"--{unheeded[0]} does not apply to {backend}; it is for {others}")
    return Request(backend, target, precision or precisions[0], approximate, max_loss, options)


def _targets_that(suits: Callable[[Target], bool]) -> str:
    return " or ".join(name for name in target_names() if suits(load_target(name)))
