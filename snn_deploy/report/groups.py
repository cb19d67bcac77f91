"""The runs of one row of a table, and what keeps runs from being averaged or compared."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import mean, stdev
from typing import Any, NamedTuple

from snn_deploy.ir import Names
from snn_deploy.messages.errors import DeployError
from snn_deploy.report.figures import radius
from snn_deploy.report.stored import StoredAttack, StoredProfile, StoredRun, prices
from snn_deploy.robustness.attacker import TRANSFER_ITERATIONS

Kind = type[StoredRun]


@dataclass(frozen=True)
class RunGroup:
    """Repeats of one experiment, such as its seeds: profiles, attacks or both."""

    name: str
    runs: Sequence[StoredRun]

    def of(self, kind: Kind) -> list[Any]:
        return [run for run in self.runs if isinstance(run, kind)]


class Average(NamedTuple):
    mean: float
    deviation: float | None  # of a sample, and so unknown for one run


def average(values: Sequence[float | None]) -> Average | None:
    """None unless every run has the figure: a mean of some would pass for that of all."""
    known = [value for value in values if value is not None]
    if not known or len(known) < len(values):
        return None
    return Average(mean(known), stdev(known) if len(known) > 1 else None)


@dataclass(frozen=True)
class Aspect:
    """Something that runs must share to be compared. `read` gives None where a run does not tell.

    One with a `heading` changes what the figures mean. Runs that differ in it are never averaged, and rows
    that differ in it say so in the table and the charts, since a warning is not pasted with them.
    """

    name: str
    kind: Kind
    read: Callable[[Any], str | None]
    heading: str | None = None

    def among(self, groups: Iterable[RunGroup]) -> list[str]:
        values = (self.read(run) for group in groups for run in group.of(self.kind))
        return list(dict.fromkeys(value for value in values if value is not None))


def _arithmetic(run: StoredRun) -> str:
    return "float" if run.precision == "float" else f"{run.target or 'loihi2'} integers"


def _valid_range(run: StoredAttack) -> str | None:
    if run.settings.valid_range is None:
        return None
    return " to ".join("any" if bound is None else f"{bound:g}" for bound in run.settings.valid_range)


def _transfer_attack(run: StoredAttack) -> str | None:
    steps = min(TRANSFER_ITERATIONS, run.settings.iterations)
    return f"pgd-{steps} ({run.settings.gradients[0]})" if run.transferability else None


def _transfer_metric(run: StoredAttack) -> str | None:
    return run.settings.transfer_metric if run.transferability else None


def _other_actions(run: StoredProfile) -> str | None:
    """A live count and a graph agree only in ACs, MACs and spikes."""
    return run.counted_on or "graph" if prices(run.tech).keys() - {"ac", "mac", "spikes"} else None


CONVENTION = Aspect("convention", StoredProfile, lambda run: run.convention, "Convention")
COST_TABLE = Aspect("cost table", StoredProfile, lambda run: run.tech.name, "Cost table")
STATIC_LAYERS = Aspect(
    "count of static layers",
    StoredProfile,
    lambda run: run.static_layers.get(run.convention),
    "Static layers",
)
RATES = Aspect(
    "firing rates", StoredProfile, lambda run: "assumed" if run.rates_assumed else "measured", "Rates"
)
COUNTED_IN = Aspect("counted arithmetic", StoredProfile, _arithmetic, "Counted in")
EPS = Aspect("eps", StoredAttack, lambda run: radius(run.settings.eps), "Eps")
ARITHMETIC = Aspect("arithmetic", StoredAttack, _arithmetic, "Arithmetic")
GRADIENTS = Aspect(
    "gradients", StoredAttack, lambda run: " and ".join(sorted(set(run.settings.gradients))), "Gradients"
)
TRANSFER_METRIC = Aspect("transfer metric", StoredAttack, _transfer_metric, "Transfer metric")
ASPECTS = (
    CONVENTION,
    STATIC_LAYERS,
    RATES,
    COUNTED_IN,
    Aspect("data", StoredRun, lambda run: run.data and os.path.normpath(run.data)),
    Aspect("number of samples", StoredProfile, lambda run: run.samples and str(run.samples)),
    Aspect("kind of input", StoredProfile, lambda run: run.input_kind),
    Aspect("step time", StoredProfile, lambda run: run.step_time_s and f"{run.step_time_s:g} s"),
    Aspect("way of counting actions other than ACs and MACs", StoredProfile, _other_actions),
    COST_TABLE,
    Aspect("number of attacked samples", StoredAttack, lambda run: run.samples and str(run.samples)),
    EPS,
    Aspect("valid range", StoredAttack, _valid_range, "Range"),
    Aspect("attacks", StoredAttack, lambda run: " ".join(sorted(run.by_strength())), "Attacks"),
    GRADIENTS,
    ARITHMETIC,
    TRANSFER_METRIC,
    Aspect("attack for transfer", StoredAttack, _transfer_attack, "Transfer attack"),
)


def grouped(runs: Mapping[str, Sequence[StoredRun]], convention: str | None) -> list[RunGroup]:
    """With profiles under `convention`, if one is given, and a name of its own for each set of costs."""
    names, table_names = Names(), dict[str, str]()

    def aligned(name: str, run: StoredRun) -> StoredRun:
        if not isinstance(run, StoredProfile):
            return run
        if convention is not None and convention != run.convention:
            if convention not in run.conventions:
                held = ", ".join(run.conventions or [run.convention])
                raise DeployError(f"{name} holds no counts under convention {convention}, only under {held}")
            run = run.under(convention)
        costs = repr(sorted(prices(run.tech).items()))
        if costs not in table_names:
            table_names[costs] = names.fresh(run.tech.name)
        return run.model_copy(update={"tech": run.tech.model_copy(update={"name": table_names[costs]})})

    groups = [RunGroup(name, [aligned(name, run) for run in each]) for name, each in runs.items()]
    for group in groups:
        for aspect in ASPECTS:
            if aspect.heading and len(values := aspect.among([group])) > 1:
                raise DeployError(
                    f"the runs of {group.name} cannot be averaged, since they differ in their {aspect.name}: "
                    f"{'; '.join(values)}. Give them rows of their own.{_cure(aspect)}"
                )
    return groups


def differing(groups: Sequence[RunGroup], kinds: Iterable[Kind]) -> list[Aspect]:
    """What must stand beside each row's figures of these kinds."""
    kinds = set(kinds)
    return [each for each in ASPECTS if each.heading and each.kind in kinds and len(each.among(groups)) > 1]


def full_name(group: RunGroup, aspects: Iterable[Aspect]) -> str:
    return ", ".join([group.name, *(value for aspect in aspects for value in aspect.among([group]))])


def doubts(groups: Sequence[RunGroup], by_layer: bool) -> Iterator[str]:
    """Where the runs are not comparable, or were doubtful by themselves."""
    for aspect in ASPECTS:
        if len(aspect.among(groups)) > 1:
            known = {group.name: values for group in groups if (values := aspect.among([group]))}
            listed = ", ".join(f"{name} has {' and '.join(values)}" for name, values in known.items())
            yield f"The runs are not comparable in their {aspect.name}: {listed}.{_cure(aspect)}"
    some_are_new = any(run.counted_on for group in groups for run in group.of(StoredProfile))
    names_by_doubt: dict[str, dict[str, None]] = defaultdict(dict)
    for group in groups:
        for doubt in _doubts_of(group, by_layer, some_are_new):
            names_by_doubt[doubt][group.name] = None
    yield from (f"{', '.join(names)}: {doubt}" for doubt, names in names_by_doubt.items())


def _doubts_of(group: RunGroup, by_layer: bool, some_are_new: bool) -> Iterator[str]:
    if len({run.timesteps for run in group.runs} - {None}) > 1:
        yield "Runs with different numbers of steps are averaged."
    for run in group.of(StoredProfile):
        if run.unpriced:
            yield "Some operations have no counting rule, so the totals are too low."
        if by_layer and run.layers_convention:
            yield f"Its layers are stored only under {run.layers_convention}, and so are left out."
        if some_are_new and run.counted_on is None:
            yield "It is from an earlier release, which counted max pools and signed input otherwise."
    yield from (warning for run in group.runs for warning in run.warnings)


def _cure(aspect: Aspect) -> str:
    return " --convention gives the figures under one." if aspect is CONVENTION else ""
