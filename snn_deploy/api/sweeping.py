"""Profile one model once for each value of a setting."""

import ast
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from math import prod
from typing import Any

from torch import nn

from snn_deploy.api.arguments import integer_request
from snn_deploy.api.profiling import profile
from snn_deploy.data import open_samples
from snn_deploy.engine.torch_settings import torch_defaults
from snn_deploy.ir.validity import check_steps
from snn_deploy.messages import diagnostics
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.keywords import public
from snn_deploy.messages.progress import log
from snn_deploy.messages.validation import check_type, described
from snn_deploy.messages.words import counted
from snn_deploy.profiler.result import Profile
from snn_deploy.watch.settings import literal, parse_settings

MOST_RUNS = 1000
OPTIONS = ("steps", "seed")  # the keys that are options of `profile`; any other is an attribute's path

Over = Mapping[str, Iterable[Any]] | Sequence[str]


@dataclass(frozen=True)
class Variant:
    """The value of each swept key in one run."""

    values: Mapping[str, Any]

    @property
    def name(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items())

    @property
    def options(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key in OPTIONS}

    def settings(self, own: Iterable[str]) -> dict[str, Any]:
        """The attributes to set. `own` are the `OPTIONS` that the model has as attributes too."""
        return {key: value for key, value in self.values.items() if key not in OPTIONS or key in own}


@dataclass(frozen=True)
class SweepResult:
    """`runs` and `failed` have the profile or the error of each run, by a name such as "T=4 seed=0".

    `rows` is for `table`: it joins the runs that differ only in their seed.
    """

    runs: dict[str, Profile]
    failed: dict[str, str]
    rows: dict[str, list[Profile]]
    warnings: tuple[str, ...] = ()


@public
@torch_defaults()
def sweep(model: nn.Module, data: Any, over: Over, **options: Any) -> SweepResult:
    """Profile `model` on `data` once for each value in `over`, or for each combination of several keys.

        result = sweep(model, (x, y), {"*.threshold": [0.5, 1.0], "seed": range(3)}, convention="paper")
        print(table(result.rows))

    A key is "seed", "steps" or the path of an attribute, as in `settings`. `options` are those of `profile`.
    A run that fails is listed and warned of, and the others go on; if all fail, that is an error.
    """
    if not isinstance(model, nn.Module):
        raise DeployError(f"a sweep changes a torch.nn.Module, and cannot take {described(model)}")
    keywords = inspect.signature(profile).bind(model, data, **options).arguments
    precision, target = keywords.get("precision") or "float", keywords.get("target")
    # A misspelt keyword is no failure of a run.
    integer_request(precision, target, keywords.get("target_options", {}), profile)
    variants, own = variants_of(over), options_among_attributes(model)
    settings = parse_settings(options.pop("settings", ()))
    samples = None if data is None else open_samples(data).in_memory()
    if options.get("calibration") is not None:
        options["calibration"] = open_samples(options["calibration"]).in_memory()

    def count(variant: Variant) -> Profile:
        changed: dict[str, Any] = options | variant.options | {"settings": settings | variant.settings(own)}
        result = profile(model, samples, **changed)
        return replace(result, data=str(data) if isinstance(data, str | os.PathLike) else None)

    with diagnostics.collecting() as warnings:
        result = run_each(variants, count)
        for name, error in result.failed.items():
            diagnostics.warn(f"The run {name} failed: {error}")
        for name, run in result.runs.items():
            for warning in run.warnings:
                diagnostics.warn(f"{name}: {warning}")
    return replace(result, warnings=tuple(warnings))


def options_among_attributes(model: nn.Module) -> list[str]:
    return [key for key in OPTIONS if isinstance(getattr(model, key, None), int)]


def variants_of(over: Over) -> list[Variant]:
    """The steps change slowest, since events must be binned again for each number of them."""
    values = dict(sorted(_values_by_key(over).items(), key=lambda item: item[0] != "steps"))
    if (runs := prod(map(len, values.values()))) > MOST_RUNS:
        raise DeployError(f"this sweep has {runs:,} runs or more, and the limit is {MOST_RUNS:,}")
    for key in values.keys() & OPTIONS:
        for value in values[key]:
            check_type(key, value, int)
    for steps in values.get("steps", ()):
        check_steps(steps)
    if any(not 0 <= seed < 2**32 for seed in values.get("seed", ())):
        raise DeployError(f"a seed must be from 0 to {2**32 - 1}")
    variants = (Variant(dict(zip(values, each, strict=True))) for each in product(*values.values()))
    return list({variant.name: variant for variant in variants}.values())


def _values_by_key(over: Over) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    texts = [over] if isinstance(over, str) else over
    for key, values in over.items() if isinstance(over, Mapping) else map(_parsed, texts):
        if key in found:
            raise DeployError(f"{key} is swept twice; give all its values at once")
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        found[key] = list(islice(values, MOST_RUNS + 1)) if is_list else []
        if not found[key]:
            raise DeployError(f"give {key} a list of one value or more, as T=1,2,4 or {{'T': [1, 2, 4]}}")
    if not found:
        raise DeployError("give a key to sweep, and its values")
    return found


def _parsed(text: str) -> tuple[str, list[Any]]:
    """As T=1,2,4. A comma inside brackets or quotes, as in split=(1,2),(2,3), parts no values."""
    key, equals, listed = (part.strip() for part in str(text).partition("="))
    if not key or not equals:
        raise DeployError(f"--over takes KEY=VALUES, as T=1,2,4, not {text!r}")
    try:
        return key, list(ast.literal_eval(f"[{listed}]"))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return key, [literal(value.strip()) for value in listed.split(",") if value.strip()]


def run_each(
    variants: Sequence[Variant],
    count: Callable[[Variant], Profile],
    keep: Callable[[str, Profile], None] | None = None,
) -> SweepResult:
    """`keep` gets each run as it ends, so that an interruption loses only the one under way."""
    runs, failed = dict[str, Profile](), dict[str, str]()
    for number, variant in enumerate(variants, start=1):
        log.info("Run %d of %d: %s", number, len(variants), variant.name)
        try:
            with diagnostics.apart():
                runs[variant.name] = count(variant)
        except Exception as error:  # a value can break the user's model in any way
            failed[variant.name] = str(error) if isinstance(error, DeployError) else repr(error)
            continue
        if keep:
            keep(variant.name, runs[variant.name])
    if not runs:
        raise DeployError(failures(failed, len(variants)))
    outcomes = {(repr(run.total), run.accuracy, run.mse) for run in runs.values()}
    if len(runs) > 1 and len(outcomes) == 1:
        diagnostics.warn(f"All runs count and score alike: {' and '.join(variants[0].values)} had no effect.")
    return SweepResult(runs, failed, _rows(variants, runs))


def failures(failed: Mapping[str, str], of: int) -> str:
    names_by_error: dict[str, list[str]] = {}
    for name, error in failed.items():
        names_by_error.setdefault(error, []).append(name)
    lines = (f"  {', '.join(names)}: {error}" for error, names in names_by_error.items())
    return "\n".join([f"{len(failed)} of {counted(of, 'run')} failed", *lines])


def _rows(variants: Sequence[Variant], runs: Mapping[str, Profile]) -> dict[str, list[Profile]]:
    """A sweep over the seed alone has a row for each, and one for all."""
    if list(variants[0].values) == ["seed"]:
        together = {"all seeds": list(runs.values())} if len(runs) > 1 else {}
        return {name: [run] for name, run in runs.items()} | together
    rows: dict[str, list[Profile]] = {}
    for variant in variants:
        if variant.name in runs:
            unseeded = Variant({key: value for key, value in variant.values.items() if key != "seed"})
            rows.setdefault(unseeded.name, []).append(runs[variant.name])
    return rows
