"""Build the model that `file.py:name` or `package.module:name` names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from snn_deploy.files.user_code import resolve, running
from snn_deploy.frontends.weights import listed, load_weights
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.settling.draws import (
    Draw,
    attributes_of,
    note_draws,
    numbers_in,
    same_numbers,
    unsaved_numbers,
)
from snn_deploy.watch.aten import WatchingMode
from snn_deploy.watch.devices import OnCpu
from snn_deploy.watch.settings import Settings, literal, parse_settings, set_attributes


def build_model(
    spec: str,
    arguments: Sequence[str] = (),
    weights: Path | None = None,
    settings: Settings = (),
    *,
    untrained: bool = False,
    weights_key: str | None = None,
    ignore_keys: Sequence[str] = (),
) -> nn.Module:
    """`spec` names a model, or a class or function that gives one from `key=value` arguments.

    `settings`, each `path.to.attribute=value`, are made after the weights are loaded. Weights that are
    random are an error, unless the model is meant to be `untrained`.
    """
    keywords, attributes = dict(map(_keyword, arguments)), parse_settings(settings)
    if weights is None and (weights_key is not None or ignore_keys):
        raise DeployError("--weights-key and --ignore-keys are for a checkpoint; give it as --weights")
    with _noting_training() as updates:
        model = _built(spec, keywords)
    as_built = list(_weights_of(model))
    unsaved = {} if untrained or updates else unsaved_numbers(model)
    if weights is not None:
        patterns = [ignore_keys] if isinstance(ignore_keys, str) else ignore_keys
        left = load_weights(model, Path(weights), weights_key, patterns)
        as_built = [key for key in as_built if key in left]
    if as_built and not untrained:
        with _OtherDraws():
            as_built = [] if updates else _differing(as_built, model, spec, keywords)
        # What the model draws from a seed of its own is part of it, as a reservoir's weights are.
        if as_built and (random := _differing(as_built, model, spec, keywords)):
            cure = f"{weights} did not set them" if weights else "Give the trained ones as --weights FILE"
            raise DeployError(
                f"{spec} has random weights: {listed(random)}. {cure}; to run it as it is, add --untrained"
            )
    if as_built:
        which = "its weights" if len(as_built) == len(_weights_of(model)) else listed(as_built)
        warn(f"No checkpoint gave {spec} {which}, so they are those that it was built with.")
    set_attributes(model, attributes)
    now = unsaved_numbers(model) if unsaved else {}
    kept = {key: x for key, x in unsaved.items() if same_numbers(x, now.get(key))}
    with suppress(DeployError):  # a file that can be run only once shows no draws
        if draws := _drawn(kept, spec, keywords):
            note_draws(model, draws)
    return model


def _drawn(numbers: dict[str, np.ndarray], spec: str, keywords: dict[str, Any]) -> list[Draw]:
    """Those that differ when the model is built again, also after a seed that its file sets."""
    draws: list[Draw] = []
    for anew in (True,) if numbers and isinstance(resolve(spec), nn.Module) else (False, True):
        if numbers:
            with torch.random.fork_rng(devices=[]):
                again = attributes_of(_built(spec, keywords, anew))
            others = ((key, x, again[key]) for key, x in numbers.items() if key in again)
            draws = [
                Draw(key, x, other) for key, x, other in others if not same_numbers(x, numbers_in(other))
            ]
            numbers = {each.key: each.numbers for each in draws}
    return draws


def _built(spec: str, keywords: dict[str, Any], anew: bool = False) -> nn.Module:
    with nullcontext() if torch.cuda.is_available() else OnCpu():
        model = resolve(spec, anew)
        if isinstance(model, nn.Module):
            if keywords:
                raise DeployError(f"{spec} is a model that is already built, so it takes no --arg")
        elif callable(model):
            model = _call(model, keywords, spec)
    if not isinstance(model, nn.Module):
        raise DeployError(f"{spec} gives a {type(model).__name__}, not a torch.nn.Module")
    return model


def _differing(keys: list[str], model: nn.Module, spec: str, keywords: dict[str, Any]) -> list[str]:
    """Those that differ when the model is built again. What it loads or computes itself stays the same."""
    with torch.random.fork_rng(devices=[]), _noting_training() as updates:
        if (again := _built(spec, keywords)) is model:  # its file builds it, as it is imported
            again = _built(spec, keywords, anew=True)
    first, second = _weights_of(model), _weights_of(again)
    return [] if updates else [key for key in keys if key not in second or _differ(first[key], second[key])]


class _OtherDraws(WatchingMode):
    """Skips every other draw, so that a model which seeds itself gets other numbers all the same."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            func(*args, **kwargs or {})
        return func(*args, **kwargs or {})


@contextmanager
def _noting_training() -> Iterator[set[object]]:
    """The optimisers that take a step in the block. A model that is trained as it is built is not random."""
    found: set[object] = set()
    with register_optimizer_step_post_hook(lambda optimiser, *_: found.add(optimiser)):
        yield found


def _weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters. A model that has none may keep its weights in buffers, or in plain attributes."""
    if parameters := dict(nn.Module.named_parameters(model, remove_duplicate=False)):
        return dict(parameters)
    held = attributes_of(model).items()
    return {key: value for key, value in held if isinstance(value, Tensor) and value.is_floating_point()}


def _differ(first: Tensor, second: Tensor) -> bool:
    """A lazy layer draws its weights at its first call."""
    if nn.parameter.is_lazy(first) or first.shape != second.shape:
        return True
    return not torch.equal(first.detach().to_dense(), second.detach().to_dense())


def _call(factory: Any, keywords: dict[str, Any], spec: str) -> Any:
    with running(f"build {spec}"):
        try:
            return factory(**keywords)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            raise DeployError(f"cannot build {spec}: {error}; give arguments as --arg key=value") from error


def _keyword(argument: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in argument.partition("="))
    if not equals or not key.isidentifier():
        raise DeployError(f"--arg takes key=value, not {argument!r}")
    return key, literal(text)
