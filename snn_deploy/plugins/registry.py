"""The installed targets, by name, and which of them takes which option."""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from snn_deploy.messages.errors import DeployError
from snn_deploy.plugins.options import Option, declared_options, flag_of

TARGETS = "snn_deploy.targets"
OPTIONS = "snn_deploy.options"  # optional: a base class of the target with its options, quick to import


def target_names() -> list[str]:
    return sorted(_installed(TARGETS))


def target_class(name: str) -> type:
    installed = _installed(TARGETS)
    if name not in installed:
        raise DeployError(f"there is no target {name!r}; choose from {', '.join(sorted(installed))}")
    with loading(name):
        return installed[name].load()


def options_of(name: str) -> dict[str, Option]:
    quick = _installed(OPTIONS).get(name)
    with loading(name):
        return declared_options(quick.load() if quick else target_class(name))


def options_by_target() -> dict[str, dict[str, Option]]:
    """A broken plug-in is left out. Whoever asks for it by name is told why."""
    found = {}
    for name in target_names():
        with suppress(DeployError):
            found[name] = options_of(name)
    return found


def applicable(given: Mapping[str, Any], own: Collection[str], backend: str) -> dict[str, Any]:
    """Those of the `given` options that are `backend`'s `own`. Another target's must be None, or off."""
    foreign = {key: value for key, value in given.items() if key not in own}
    everyones = options_by_target() if foreign else {}
    for key, value in foreign.items():
        owners = {name: options[key] for name, options in everyones.items() if key in options}
        if not owners:
            raise DeployError(f"there is no option {key!r}; {backend} has {', '.join(own) or 'none'}")
        switched_off = any(option.is_switch for option in owners.values()) and not value
        if value is not None and not switched_off:
            raise DeployError(f"{flag_of(key)} does not apply to {backend}; it is for {' or '.join(owners)}")
    return {key: value for key, value in given.items() if key in own}


def refuse_taken_names(name: str, taken: Collection[str]) -> None:
    """One flag or keyword must not set both an option of the target `name` and something of the core's."""
    if clashes := [key for key in options_of(name) if key in taken]:
        raise DeployError(
            f"the target {name} cannot be used: snn-deploy has a {flag_of(clashes[0])} of its own, "
            "so the target's option needs another name"
        )


@contextmanager
def loading(name: str) -> Iterator[None]:
    """The block runs another package's code, which may raise anything."""
    try:
        yield
    except DeployError:
        raise
    except Exception as error:
        raise DeployError(f"the target {name} cannot be loaded: {type(error).__name__}: {error}") from error


def _installed(group: str) -> dict[str, EntryPoint]:
    return _scanned(group, tuple(sys.path))


@cache
def _scanned(group: str, search_path: tuple[str, ...]) -> dict[str, EntryPoint]:
    """A scan reads every package's metadata, in about 10 ms. It is repeated only for another `sys.path`."""
    return {each.name: each for each in entry_points(group=group)}
