"""Several stored profiles side by side, as the tables of a paper."""

from collections.abc import Callable, Iterator, Mapping
from math import floor, log10

from snn_deploy.messages.errors import DeployError
from snn_deploy.report.figures import Grid
from snn_deploy.report.stored import Amounts, StoredProfile, prices

Runs = Mapping[str, StoredProfile]
Column = tuple[str, str, list[float | None]]
"""A heading, a unit, and a figure for each row."""

_PREFIXES = dict(zip(range(-5, 5), ("f", "p", "n", "µ", "m", "", "k", "M", "G", "T"), strict=True))
_PLAIN = ("steps", "ratio")
_BASE_UNITS = ("B", "J", "s", "W")


def run_grid(runs: Runs, convention: str | None, exact: bool) -> Grid:
    """`exact` figures are whole and in base units, for a program to read. Empty columns are left out."""
    spent = [_spent(name, run, convention) for name, run in runs.items()]

    def each(key: str) -> list[float | None]:
        return [getattr(run, key) for run in runs.values()]

    columns: list[Column] = [
        ("T", "steps", each("timesteps")),
        ("Accuracy", "%", each("accuracy")),
        ("MSE", "ratio", each("mse")),
        ("R²", "ratio", each("r2")),
        ("Parameters", "", each("parameters")),
        ("Footprint", "B", each("footprint_bytes")),
        ("Connection sparsity", "%", each("connection_sparsity")),
        ("Activation sparsity", "%", each("activation_sparsity")),
        ("Firing rate", "%", each("firing_rate")),
        ("Dense", "", each("dense_synaptic_operations")),
        ("AC", "", [amounts.ac for amounts in spent]),
        ("MAC", "", [amounts.mac for amounts in spent]),
        ("Energy", "J", [amounts.energy_j for amounts in spent]),
        ("Latency", "s", each("latency_s")),
        ("Power", "W", each("mean_power_w")),
    ]
    conventions = [convention or run.convention for run in runs.values()]
    tables = [run.tech.name for run in runs.values()]
    labels = {"Run": list(runs)}
    for heading, texts in (("Convention", conventions), ("Cost table", tables)):
        if exact or len(set(texts)) > 1:
            labels[heading] = texts
    return _grid(
        f"Operations and estimated energy per sample, {_scope(conventions, tables)}.", labels, columns, exact
    )


def layer_grid(runs: Runs, exact: bool) -> Grid:
    """Layers are matched by name; those that cost nothing in every run are left out."""
    costs = [{layer.name: layer.energy_j for layer in run.layers} for run in runs.values()]
    names = list(dict.fromkeys(name for each in costs for name, energy in each.items() if energy))
    conventions, tables = [run.convention for run in runs.values()], [run.tech.name for run in runs.values()]
    differing = [texts for texts in (conventions, tables) if len(set(texts)) > 1]
    columns: list[Column] = [
        (", ".join(heading), "J", [each.get(name) for name in names])
        for *heading, each in zip(runs, *differing, costs, strict=True)
    ]
    scope = _scope(conventions, tables)
    return _grid(f"Estimated energy per sample by layer, {scope}.", {"Layer": names}, columns, exact)


def doubts(runs: Runs, convention: str | None, by_layer: bool) -> Iterator[str]:
    """Where the runs are not comparable, or were doubtful by themselves."""
    aspects: dict[str, Callable[[StoredProfile], object]] = {
        "convention": lambda run: None if convention else run.convention,
        "data": lambda run: run.data,
        "number of samples": lambda run: run.samples,
        "kind of input": lambda run: run.input_kind,
        "step time": lambda run: run.step_time_s and f"{run.step_time_s:g} s",
    }
    prices_other_actions = any(prices(run.tech).keys() - {"ac", "mac", "spikes"} for run in runs.values())
    if prices_other_actions:
        aspects["way of counting actions other than ACs and MACs"] = lambda run: run.counted_on or "graph"
    for aspect, read in aspects.items():
        known = {name: value for name, run in runs.items() if (value := read(run)) is not None}
        if len(set(known.values())) > 1:
            cure = " --convention gives the totals under one." if aspect == "convention" else ""
            listed = ", ".join(f"{name} has {value}" for name, value in known.items())
            yield f"The runs are not comparable in their {aspect}: {listed}.{cure}"
    if len({frozenset(prices(run.tech).items()) for run in runs.values()}) > 1:
        listed = ", ".join(f"{name} has {run.tech.name}" for name, run in runs.items())
        yield f"The runs are not comparable in their cost table: {listed}."
    for name, run in runs.items():
        if run.unpriced:
            yield f"{name} holds operations with no counting rule, so its totals are too low."
        if by_layer and convention not in (None, run.convention):
            yield f"{name} holds its layers only under {run.convention}, so they do not add up to its total."
        if run.counted_on is None and any(other.counted_on for other in runs.values()):
            yield f"{name} is from an earlier release, which counted max pools and signed input otherwise."
        yield from (f"{name}: {warning}" for warning in run.warnings)


def _spent(name: str, run: StoredProfile, convention: str | None) -> Amounts:
    if convention in (None, run.convention):
        return run.per_sample
    if convention not in run.conventions:
        raise DeployError(f"{name} holds no counts under convention {convention}")
    return run.conventions[convention]


def _scope(conventions: list[str], tables: list[str]) -> str:
    convention, table = (" or ".join(dict.fromkeys(names)) for names in (conventions, tables))
    return f"under convention {convention} and cost table {table}"


def _grid(title: str, labels: dict[str, list[str]], columns: list[Column], exact: bool) -> Grid:
    filled = (column for column in columns if any(value is not None for value in column[2]))
    texts = [*labels.items(), *(_written(*column, exact) for column in filled)]
    rows = list(zip(*(cells for _, cells in texts), strict=True))
    return Grid(title, tuple(heading for heading, _ in texts), rows, len(labels))


def _written(heading: str, unit: str, values: list[float | None], exact: bool) -> tuple[str, list[str]]:
    """One unit for the whole column, chosen by its largest figure."""
    if exact:
        cells = ["" if value is None else repr(value) for value in values]
        return f"{heading} ({unit})" if unit in _BASE_UNITS else heading, cells
    factor, form = 1.0, "{:.4g}"
    if unit == "%":
        factor, form = 100, "{:.2f}"
    elif unit not in _PLAIN and (largest := max(value or 0 for value in values)):
        lowest = min(_PREFIXES) if unit else 0  # a count is never given in thousandths
        power = min(max(floor(log10(largest) / 3), lowest), max(_PREFIXES))
        factor, unit = 1000.0**-power, _PREFIXES[power] + unit
    cells = ["" if value is None else form.format(value * factor) for value in values]
    return f"{heading} ({unit})" if unit and unit not in _PLAIN else heading, cells
