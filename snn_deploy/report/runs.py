"""Groups of runs side by side, as the tables of a paper."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import floor, log10
from operator import attrgetter
from textwrap import shorten
from typing import Any, get_args

from snn_deploy.messages.errors import DeployError
from snn_deploy.report.figures import Grid
from snn_deploy.report.groups import (
    ARITHMETIC,
    CONVENTION,
    COST_TABLE,
    COUNTED_IN,
    EPS,
    GRADIENTS,
    RATES,
    STATIC_LAYERS,
    Aspect,
    Average,
    Kind,
    RunGroup,
    average,
    differing,
    full_name,
)
from snn_deploy.report.stored import StoredAttack, StoredProfile, StoredRun
from snn_deploy.robustness.attacks import Attack

Column = tuple[str, str, list[Average | None]]
"""A heading, a unit, and a figure for each row."""

_PREFIXES = dict(zip(range(-5, 5), ("f", "p", "n", "µ", "m", "", "k", "M", "G", "T"), strict=True))
_PLAIN = ("steps", "ratio")
_BASE_UNITS = ("B", "J", "s", "W")
# By a caption, which CSV lacks.
_STATED = (CONVENTION, COST_TABLE, STATIC_LAYERS, RATES, COUNTED_IN, EPS, GRADIENTS, ARITHMETIC)
_DRAWS_LENGTH = 32


@dataclass(frozen=True)
class Measure:
    """A column, chosen by its `key` or its heading. Only the `usual` ones are shown unasked."""

    key: str
    heading: str
    unit: str
    kind: Kind
    read: Callable[[Any], float | None]
    usual: bool = True

    def of(self, group: RunGroup) -> Average | None:
        return average([self.read(run) for run in group.of(self.kind)])


def _stored(kind: Kind, path: str, heading: str, unit: str = "", usual: bool = True) -> Measure:
    return Measure(path.removeprefix("per_sample."), heading, unit, kind, attrgetter(path), usual)


_profiled, _attacked = partial(_stored, StoredProfile), partial(_stored, StoredAttack)
ACCURACY, ENERGY = _profiled("accuracy", "Accuracy", "%"), _profiled("per_sample.energy_j", "Energy", "J")
CLEAN, WORST_CASE = _attacked("clean", "Clean", "%"), _attacked("worst_case", "Worst case", "%")
_BEFORE_ATTACKS = (
    _stored(StoredRun, "timesteps", "T", "steps"),
    ACCURACY,
    _profiled("mse", "MSE", "ratio"),
    _profiled("r2", "R²", "ratio"),
    _profiled("parameters", "Parameters"),
    _profiled("footprint_bytes", "Footprint", "B"),
    _profiled("connection_sparsity", "Connection sparsity", "%"),
    _profiled("activation_sparsity", "Activation sparsity", "%"),
    _profiled("firing_rate", "Firing rate", "%"),
    _profiled("dense_synaptic_operations", "Dense"),
    _profiled("per_sample.ac", "AC"),
    _profiled("per_sample.mac", "MAC"),
    ENERGY,
    _profiled("latency_s", "Latency", "s"),
    _profiled("mean_power_w", "Power", "W"),
    _profiled("latency_steps", "Look-ahead", "steps", usual=False),
    _profiled("buffer_bits", "Buffer bits", usual=False),
    CLEAN,
)
_AFTER_ATTACKS = (
    WORST_CASE,
    Measure("lowest", "Lowest", "%", StoredAttack, lambda run: min(run.attacks.values()), False),
    _attacked("clean_plus_robust", "Clean + worst", "%", usual=False),
    Measure(
        "clean_energy_j", "Clean energy", "J", StoredAttack, lambda run: run.energy_j.get("clean"), False
    ),
    Measure(
        "attacked_energy_j",
        "Attacked energy",
        "J",
        StoredAttack,
        lambda run: run.energy_j.get("attacked"),
        False,
    ),
)


def run_grids(groups: Sequence[RunGroup], columns: Sequence[str] | None, exact: bool) -> list[Grid]:
    """`exact` figures are whole and in base units, for a program to read.

    Profiles and attacks get a table each, unless the columns are chosen or the figures exact.
    """
    measures = [*_BEFORE_ATTACKS, *_each_attack(groups), *_AFTER_ATTACKS]
    filled = [measure for measure in measures if any(measure.of(group) for group in groups)]
    if columns is not None:
        return [_run_grid(groups, _chosen(filled, columns), exact)]
    usual = [measure for measure in filled if measure.usual]
    if exact:
        return [_run_grid(groups, usual, exact)]
    return [
        _run_grid(having, [measure for measure in usual if issubclass(kind, measure.kind)], exact)
        for kind in (StoredProfile, StoredAttack)
        if (having := [group for group in groups if group.of(kind)])
    ]


def _each_attack(groups: Sequence[RunGroup]) -> Iterator[Measure]:
    """One for each strength, so that no column mixes PGD-10 and PGD-50."""

    def place(name: str) -> tuple[int, int]:
        kind, effort = _without_effort(name), name.rpartition("-")[2]
        return get_args(Attack).index(kind), 0 if kind == name else int(effort)

    names = {name for group in groups for run in group.of(StoredAttack) for name in run.by_strength()}
    for name in sorted(names, key=place):
        heading = name.capitalize() if name.startswith("square") else name.upper()
        yield Measure(name, heading, "%", StoredAttack, partial(_accuracy_under, name))


def _accuracy_under(attack: str, run: StoredAttack) -> float | None:
    return run.by_strength().get(attack)


def _without_effort(name: str) -> str:
    return re.sub(r"-+\d+$", "", name)


def _chosen(measures: Sequence[Measure], columns: Sequence[str]) -> list[Measure]:
    """An attack's name without its effort stands for each of its strengths."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name.lower())

    def names(measure: Measure) -> set[str]:
        return set(map(plain, (measure.key, measure.heading, _without_effort(measure.key))))

    chosen: list[Measure] = []
    for column in columns or [""]:
        if not (found := [measure for measure in measures if plain(column) in names(measure)]):
            known = ", ".join(measure.key for measure in measures)
            raise DeployError(f"these runs have no column {column!r}; choose from {known}")
        chosen += found
    return list(dict.fromkeys(chosen))


def _run_grid(groups: Sequence[RunGroup], measures: Sequence[Measure], exact: bool) -> Grid:
    asked = {measure.kind for measure in measures}
    kinds: list[Kind] = [kind for kind in (StoredProfile, StoredAttack) if kind in asked]
    stated = [aspect for aspect in _STATED if exact and aspect.kind in kinds and aspect.among(groups)]
    labels = {"Run": [group.name for group in groups]}
    for aspect in (*stated, *differing(groups, kinds)):
        labels[aspect.heading or aspect.name] = ["".join(aspect.among([group])) for group in groups]
    if StoredProfile in kinds and any(draws := [_draws(group) for group in groups]):
        labels["Draw"] = (
            draws if exact else [shorten(each, _DRAWS_LENGTH, placeholder=" ...") for each in draws]
        )
    columns = [(each.heading, each.unit, [each.of(group) for group in groups]) for each in measures]
    sizes = [[len(group.of(kind)) for group in groups] for kind in kinds]
    common = {size for each in sizes for size in each if size}
    if max(common, default=1) > 1 and (exact or len(common) > 1):
        for heading, each in zip(("Runs", "Attack runs"), sizes, strict=False):
            columns.append((heading, "ratio", [Average(size, None) if size else None for size in each]))
    captions: dict[Kind, str] = {
        StoredProfile: f"Operations and estimated energy per sample, {_rule(groups)}.",
        StoredAttack: f"Accuracy under attack, {_threat(groups)}.",
    }
    title = " ".join(captions[kind] for kind in kinds)
    return _grid(title + _averaging(common), labels, columns, exact)


def _draws(group: RunGroup) -> str:
    """Of a model that draws random numbers, as "seed 0, 1, 2"."""
    draws = dict.fromkeys(run.draw for run in group.of(StoredProfile) if run.draw)
    return ", ".join(draws).replace(", seed ", ", ")


def layer_grids(groups: Sequence[RunGroup], exact: bool) -> list[Grid]:
    """One or none. Layers are matched by name; those that cost nothing in every run are left out."""
    groups = [group for group in groups if _has_layers(group)]
    costs = [
        [{layer.name: layer.energy_j for layer in run.layers} for run in group.of(StoredProfile)]
        for group in groups
    ]
    names = list(dict.fromkeys(name for runs in costs for run in runs for name in run if run[name]))
    aspects = differing(groups, [StoredProfile])
    columns: list[Column] = [
        (full_name(group, aspects), "J", [average([run.get(name) for run in runs]) for name in names])
        for group, runs in zip(groups, costs, strict=True)
    ]
    title = f"Estimated energy per sample by layer, {_rule(groups)}.{_averaging(set(map(len, costs)))}"
    return [_grid(title, {"Layer": names}, columns, exact)] if groups else []


def _has_layers(group: RunGroup) -> bool:
    runs = group.of(StoredProfile)
    return bool(runs) and not any(run.layers_convention for run in runs)


def either(aspect: Aspect, groups: Sequence[RunGroup]) -> str:
    return " or ".join(aspect.among(groups))


def _rule(groups: Sequence[RunGroup]) -> str:
    """What all rows share. Where they differ, each row says so itself."""
    parts = [f"under convention {either(CONVENTION, groups)} and cost table {either(COST_TABLE, groups)}"]
    if len(CONVENTION.among(groups)) == len(static := STATIC_LAYERS.among(groups)) == 1:
        parts.append(f"with static layers counted {'once' if static == ['once'] else 'at each step'}")
    if RATES.among(groups) == ["assumed"]:
        parts.append("at assumed firing rates")
    if "float" not in COUNTED_IN.among(groups):
        parts.append(f"in {either(COUNTED_IN, groups)}")
    return ", ".join(parts)


def _threat(groups: Sequence[RunGroup]) -> str:
    eps, arithmetic, gradients = (either(aspect, groups) for aspect in (EPS, ARITHMETIC, GRADIENTS))
    return f"at eps {eps}, in {arithmetic}, with {gradients} gradients"


def _averaging(sizes: set[int]) -> str:
    if max(sizes, default=1) == 1:
        return ""
    return f" Mean ± standard deviation over {max(sizes) if len(sizes) == 1 else 'the'} runs."


def _grid(title: str, labels: dict[str, list[str]], columns: list[Column], exact: bool) -> Grid:
    texts = list(labels.items())
    for column in columns:
        if any(column[2]):
            texts += _exactly(*column) if exact else [_rounded(*column)]
    rows = list(zip(*(cells for _, cells in texts), strict=True))
    return Grid(title.strip(), tuple(heading for heading, _ in texts), rows, len(labels))


def _exactly(heading: str, unit: str, figures: list[Average | None]) -> Iterator[tuple[str, list[str]]]:
    """The means, and in a column of their own any deviations."""
    ending = f" ({unit})" if unit in _BASE_UNITS else ""
    yield heading + ending, [repr(figure.mean) if figure else "" for figure in figures]
    deviations = [figure.deviation if figure else None for figure in figures]
    if any(deviation is not None for deviation in deviations):
        yield f"{heading} std{ending}", ["" if each is None else repr(each) for each in deviations]


def _rounded(heading: str, unit: str, figures: list[Average | None]) -> tuple[str, list[str]]:
    """One unit for the whole column, chosen by its largest figure. A column that never varies has no ±."""
    known = [figure for figure in figures if figure]
    factor, varies = 100.0 if unit == "%" else 1.0, any(figure.deviation for figure in known)
    if unit not in ("%", *_PLAIN) and (largest := max(figure.mean for figure in known)):
        lowest = min(_PREFIXES) if unit else 0  # a count is never given in thousandths
        power = min(max(floor(log10(largest) / 3), lowest), max(_PREFIXES))
        factor, unit = 1000.0**-power, _PREFIXES[power] + unit

    def cell(figure: Average) -> str:
        value = figure.mean * factor
        if figure.deviation is None or not varies:
            return f"{value:.2f}" if unit == "%" else f"{value:.4g}"
        decimals = 2 if unit == "%" or not value else max(3 - floor(log10(abs(value))), 0)
        return f"{value:.{decimals}f} ± {figure.deviation * factor:.{decimals}f}"

    cells = [cell(figure) if figure else "" for figure in figures]
    return f"{heading} ({unit})" if unit and unit not in _PLAIN else heading, cells
