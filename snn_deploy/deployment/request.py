"""What the user asks of an export or a simulation, checked before any slow work."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from snn_deploy.deployment.engines import BUILT_IN
from snn_deploy.deployment.model_check import Verify, check_verify
from snn_deploy.engine.sequence import choose_device
from snn_deploy.messages.errors import DeployError
from snn_deploy.plugins.registry import applicable, target_names
from snn_deploy.targets.target import Target, load_target, working_targets

LOIHI = "loihi2"  # whose integers "fixed" means on the reference back end, and in an attack


@dataclass(frozen=True)
class Request:
    """`runner` is the back end named `backend`. `target` is the one whose limits and integers apply.

    For an installed target they are one, but for `Target.in_precision`. A built-in back end has Loihi's in
    fixed precision, and else none.
    """

    backend: str
    runner: Target
    target_name: str
    target: Target | None
    precision: str
    approximate: bool = False
    verify: Verify = None
    max_loss: float | None = None
    limited_by_default: bool = False  # the user did not give `max_loss`

    def __post_init__(self) -> None:
        check_verify(self.verify)
        if self.max_loss is not None and not self.max_loss >= 0:
            raise DeployError(f"--max-loss must be a number of points from 0 up, not {self.max_loss}")


def target_request(
    name: str, options: Mapping[str, Any], precision: str | None, runs: bool = True, **checks: Any
) -> Request:
    """`checks` are the last fields of `Request`. Unless it `runs`, only its integers are used."""
    target = load_target(name, **options)
    if runs and target.unavailable:
        raise DeployError(f"{name} cannot run here: {target.unavailable}")
    precision = _offered(name, target, precision)
    if precision != "float" and type(target).quantise is Target.quantise:
        raise DeployError(
            f"the target {name} lists the precision {precision!r}, but has no integers: "
            "its class must define quantise"
        )
    return Request(name, target, name, target.in_precision(precision), precision, **checks)


def backend_request(
    name: str, options: Mapping[str, Any], precision: str | None, device: str | torch.device, **checks: Any
) -> Request:
    """For a simulation, which may also run on a built-in back end."""
    place = choose_device(device)
    if name in BUILT_IN:
        applicable(options, (), name)
        runner = BUILT_IN[name](place)
        precision = _offered(name, runner, precision)
        target = None if precision == "float" else load_target(LOIHI)
        request = Request(name, runner, LOIHI, target, precision, **checks)
    elif name in target_names():
        request = target_request(name, options, precision, **checks)
    else:
        raise DeployError(
            f"there is no back end {name!r}; choose from {', '.join([*BUILT_IN, *target_names()])}"
        )
    if request.target and place.type != "cpu":
        raise DeployError(f"{name} in {request.precision} precision runs only on the CPU")
    if request.target and name == "stream":
        raise DeployError("stream runs in float only; for fixed precision use --backend reference or lava")
    return request


def _offered(name: str, target: Target, precision: str | None) -> str:
    if precision and precision not in target.precisions:
        others = " or ".join(other for other, each in working_targets() if precision in each.precisions)
        cure = f", or the target {others}" if others else ""
        own = " or ".join(target.precisions)
        raise DeployError(f"{name} has no precision {precision!r}; choose {own}{cure}")
    return precision or target.precisions[0]
