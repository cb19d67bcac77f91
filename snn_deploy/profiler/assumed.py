"""Energy before training: `sop` at firing rates that the user gives, in place of measured ones."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.validation import described
from snn_deploy.profiler.rate_files import read_rates
from snn_deploy.profiler.tally import COLUMNS, INPUT, LayerOutline, Outline, Tally

FiringRate = float | str | Path | Mapping[str, float | str]

MOST_LISTED = 12
HIGHEST_RATE = 65_535
_WITHOUT_DATA = ("sop_mac", "sop_repeats", "neuron_updates", "bias_adds", "elementwise")


class AssumedRates:
    """One rate, or one for each layer by its name, its path or a pattern such as "layer1.*".

    The rate of a layer of neurons, or of "input", is that of its spikes. That of a layer with weights is that
    of its input, as papers log it.
    """

    def __init__(self, given: FiringRate) -> None:
        self._file = given if isinstance(given, str | PathLike) and not _is_number(given) else None
        if self._file is not None:
            given = read_rates(Path(self._file))
        by_key = given if isinstance(given, Mapping) else {"*": given}
        self._rates = {str(key).strip(): _rate(value, str(key)) for key, value in by_key.items()}

    def applied(self, outline: Outline, tally: Tally) -> tuple[Outline, Tally]:
        """Those of one sample at these rates. `tally` gives the counts that no data changes."""
        layers, (of_spikes, of_weights) = outline.layers, self._by_layer(outline)
        columns, chances = np.zeros((len(COLUMNS), len(layers))), tally.chances // tally.samples
        named = dict(zip(COLUMNS, columns, strict=True))
        for column in _WITHOUT_DATA:
            named[column][:] = tally.by_step[COLUMNS.index(column)].sum(1) / tally.samples
        for row, layer in enumerate(layers):
            chances[row] *= layer.name in of_spikes
            named["spikes"][row] = of_spikes.get(layer.name, 0) * chances[row]
            named["sop_ac"][row] = of_weights.get(row, 0) * layer.spiking_operations
        named["events_ac"][:] = named["sop_ac"]  # memory accesses follow these two
        named["events_mac"][:] = named["sop_mac"] - named["sop_repeats"]
        note = f"The firing rates are assumed, not measured: {self._words()}. Delay events are not counted."
        return replace(outline, conventions=("sop",), notes=(note, *outline.notes)), Tally(
            by_step=columns[:, :, None],
            chances=chances,
            correct=np.zeros(0, np.int64),
            samples=1,
            input_rates=[{row: np.array([rate]) for row, rate in of_weights.items()}],
        )

    def _words(self) -> str:
        if list(self._rates) == ["*"]:
            return f"{self._rates['*']:g} in every layer"
        return f"those of {self._file}" if self._file else "those that were given"

    def _by_layer(self, outline: Outline) -> tuple[dict[str, float], dict[int, float]]:
        """The rates of the sources of spikes by name, and those of the weights' inputs by row."""
        sources = {layer.name: layer for layer in outline.layers if layer.neurons}
        if outline.spiking_input:
            sources[INPUT] = LayerOutline(name="input", path="input", kind="input", graded=True)
        readers = {row: layer for row, layer in enumerate(outline.layers) if layer.operands}
        if not sources:
            raise DeployError("this network has no spikes, so no firing rate applies; profile it on data")
        self._refuse_unknown_keys([*sources.values()], [*readers.values()])
        of_spikes, of_weights, lacking = dict[str, float](), dict[int, float](), dict[str, None]()
        for name, layer in sources.items():
            if keys := self._keys_of(layer) or self._patterns_of(layer):
                of_spikes[name] = self._within(keys[0], layer, inf if layer.graded else 1)
        for row, layer in readers.items():
            behind = [source for shares in layer.operands for source in shares]
            # A module that holds both neurons and weights has one path, which then names its neurons.
            own = [key for key in self._keys_of(layer) if key == layer.name or not _fires(key, sources)]
            if own:
                graded = any(name not in sources or sources[name].graded for name in behind)
                most = inf if graded else max(sum(shares.values()) for shares in layer.operands)
                of_weights[row] = self._within(own[0], layer, most)
            elif missing := [name or "input" for name in behind if name not in of_spikes]:
                lacking |= dict.fromkeys(missing)
            else:
                of_weights[row] = min(
                    sum(share * of_spikes[name] for name, share in shares.items())
                    for shares in layer.operands
                )
        if lacking:
            raise DeployError(f"no firing rate is given for {_listed(lacking)}; add them, or * for the rest")
        return of_spikes, of_weights

    def _keys_of(self, layer: LayerOutline) -> list[str]:
        return [key for key in (layer.name, layer.path) if key in self._rates]

    def _patterns_of(self, layer: LayerOutline) -> list[str]:
        """The longest first, so that "*" serves only the rest."""
        keys = (key for key in self._rates if fnmatchcase(layer.name, key) or fnmatchcase(layer.path, key))
        return sorted(keys, key=len, reverse=True)

    def _within(self, key: str, layer: LayerOutline, most: float) -> float:
        if (rate := self._rates[key]) > most + 1e-6:
            raise DeployError(
                f"the firing rate of {layer.name} is at most {most:g}, not {rate:g}; "
                f"for a percentage write {rate:g}% or {rate / 100:g}"
            )
        return rate

    def _refuse_unknown_keys(self, sources: list[LayerOutline], readers: list[LayerOutline]) -> None:
        known = {key for layer in sources for key in self._keys_of(layer) + self._patterns_of(layer)}
        known.update(key for layer in readers for key in self._keys_of(layer))
        if unknown := [key for key in self._rates if key not in known]:
            raise DeployError(
                f"a firing rate is given for {_listed(unknown)}, but no such layer fires or takes spikes. "
                f"Those that fire are {_listed([layer.name for layer in sources])}"
            )


def _fires(path: str, sources: Mapping[str, LayerOutline]) -> bool:
    return any(layer.path == path for layer in sources.values())


def _listed(names: Collection[str]) -> str:
    more = len(names) - MOST_LISTED
    return ", ".join(list(names)[:MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _is_number(text: object) -> bool:
    try:
        float(str(text).strip().removesuffix("%").replace(",", "."))
    except ValueError:
        return False
    return True


def _rate(value: Any, key: str) -> float:
    """From a number, or text such as "0.15", "0,15" or "15%"."""
    text = str(value.item() if getattr(value, "ndim", None) == 0 else value).strip()
    if _is_number(text):
        rate = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
        if 0 <= rate <= HIGHEST_RATE:
            return rate
    whose = "a firing rate" if key == "*" else f"the firing rate of {key}"
    raise DeployError(f"{whose} must be a number from 0 up, as 0.15 or 15%, not {described(value)}")
