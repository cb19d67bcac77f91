"""Options that several commands share, and the parsing of what users type into them."""

from collections.abc import Callable
from fractions import Fraction
from typing import Annotated, Any, Literal

import typer

from snn_deploy.messages.errors import DeployError
from snn_deploy.plugins.registry import target_names

CHECKS = "Checks and loss"


class UsageError(DeployError):
    """Flags that are missing, or that do not go together."""

    exit_code = 2


def option(metavar: str | None, text: str, heading: str | None = None, **settings: Any) -> Any:
    """`metavar` stands for the value in the help. A switch has none, and a choice shows its own."""
    return typer.Option(metavar=metavar, help=text, rich_help_panel=heading, **settings)


def one_of(*engines: str) -> Callable[[str | None], str | None]:
    """A check that an option names an installed target, or one of `engines`."""

    def checked(name: str | None) -> str | None:
        names = [*engines, *target_names()]
        if name not in (None, *names):
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(names)}")
        return name

    return checked


def number(text: str, flag: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    try:
        return float(Fraction(text))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise UsageError(f"{flag} takes a number such as 0.03 or 8/255, not {text!r}") from None


def shape(text: str, flag: str) -> tuple[int, ...]:
    """Sizes, as 2,34,34, (2, 34, 34) or 2x34x34."""
    try:
        return tuple(int(size) for size in text.strip("()[], ").lower().replace("x", ",").split(","))
    except ValueError:
        raise UsageError(f"{flag} takes sizes such as 2,34,34 or 700, not {text!r}") from None


def _samples_or_all(text: str | None) -> int | str | None:
    if text is None or text == "all":
        return text
    if not text.isdecimal() or int(text) < 1:
        raise typer.BadParameter(f"{text!r} is neither a number of samples nor all")
    return int(text)


Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Force = Annotated[
    bool,
    typer.Option("--force", help="Also replace a file that snn-deploy did not write, but never an input."),
]
Device = Annotated[str, option("DEVICE", "cpu, cuda or cuda:N.")]
BatchSize = Annotated[int | None, option("N", "Samples in a batch. By default, what suits the model.", min=1)]
OwnPrecision = Annotated[
    Literal["float", "fixed"] | None,
    option(
        None,
        "fixed rounds the network to integers: C's own for c, else Loihi's. "
        "The default is float, except for loihi2, netx, and a .net file on reference or lava.",
    ),
]
Approximate = Annotated[
    bool,
    typer.Option(
        "--approximate",
        help="Allow two changes to the network, and measure their cost: a subtracting reset becomes a reset "
        "to zero, and a max pool that the target refuses moves behind its neurons.",
        rich_help_panel=CHECKS,
    ),
]
Verify = Annotated[
    Any,
    option(
        "N|all",
        "How many samples to compare with the model itself. By default 8 to 64, picked to show faults.",
        CHECKS,
        parser=_samples_or_all,
    ),
]
MaxLoss = Annotated[
    float | None,
    option(
        "POINTS",
        "Exit 3 and write nothing if integers or --approximate cost more percentage points of accuracy. "
        "For export it is 5 unless you give it, and inf lifts it.",
        CHECKS,
        min=0,
    ),
]
ScalingData = Annotated[
    str | None, option("DATA", "Data on which to scale the integers, as for export. By default --data.")
]
Calibration = Annotated[
    str | None,
    option("DATA", "Data on which to scale the integers and measure the loss. By default --data.", CHECKS),
]
Convention = Annotated[
    Literal["events", "sop", "paper", "neurobench"] | None,
    typer.Option(help="The counting rule to break down. By default events; sop is that of most papers."),
]
StaticLayers = Annotated[
    Literal["once", "each-step"] | None,
    typer.Option(help="How often static layers count. By default once in sop, each-step in paper."),
]
Tech = Annotated[
    str,
    typer.Option(
        help="A TOML file, or 45nm-fp32, -fp16, -int32, -int8, -memory, lemaire, rolls, loihi1 or "
        "loihi1-sanafe."
    ),
]
