"""Options that several commands share. A parameter annotated with one of the groups becomes its flags."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from fractions import Fraction
from functools import wraps
from typing import Annotated, Any, Literal

import typer

from snn_deploy.registry import target_names

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seed of every random draw.")]
BatchSize = Annotated[
    int | None, typer.Option(min=1, help="Samples a batch; by default, what suits the model.")
]
Approximate = Annotated[
    bool,
    typer.Option(
        "--approximate",
        help="Reset to zero where a neuron subtracts, move a refused max pool behind its neurons, "
        "and measure the effect.",
    ),
]
OwnPrecision = Annotated[
    Literal["float", "fixed"] | None,
    typer.Option(
        help="fixed is the target's own integers, or else Loihi's. By default float, if it has that."
    ),
]
MaxLoss = Annotated[
    float | None,
    typer.Option(min=0, metavar="POINTS", help="Exit 3, with nothing written, if more than this is lost."),
]
Calibration = Annotated[
    str | None,
    typer.Option(metavar="D", help="Data to set scales and measure the loss on; by default --data."),
]


def _samples_or_all(text: str | None) -> int | str | None:
    if text is None or text == "all":
        return text
    if not text.isdecimal() or int(text) < 1:
        raise typer.BadParameter(f"{text!r} is neither a number of samples nor all")
    return int(text)


Verify = Annotated[
    Any,
    typer.Option(
        parser=_samples_or_all,
        metavar="N|all",
        help="Samples to compare with the model itself; by default 8 or more, chosen to find faults.",
    ),
]


def one_of(*engines: str) -> Callable[[str | None], str | None]:
    """A check that an option names an installed target, or one of `engines`."""

    def checked(name: str | None) -> str | None:
        names = [*engines, *target_names()]
        if name not in (None, *names):
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(names)}")
        return name

    return checked


def number(text: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    try:
        return float(Fraction(text))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise typer.BadParameter(f"{text!r} is not a number such as 0.03 or 8/255") from None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter, and hand the command the dataclass."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [
        field.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in own
        for field in (fields[parameter.name].values() if parameter.name in groups else [parameter])
    ]

    @wraps(command)
    def run(**values: Any) -> None:
        built = {name: groups[name](**{key: values.pop(key) for key in fields[name]}) for name in groups}
        command(**built, **values)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run
