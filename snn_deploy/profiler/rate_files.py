"""Reads a file of firing rates: JSON or CSV of layers and rates, or what `profile` itself wrote."""

import csv
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.validation import described

MAX_CHARACTERS = 2**24
_RATE_COLUMNS = ("firing_rate", "input_firing_rate", "rate")


def read_rates(path: Path) -> Mapping[str, Any]:
    """By layer, each rate as the file gives it: a number, or text."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it is longer than the limit of {MAX_CHARACTERS:,} characters")
        rates = _from_json(text) if text.lstrip().startswith(("{", "[")) else _from_table(text)
        if not rates:
            raise ValueError("it holds no rates")
        return rates
    except OSError as error:
        fault = f"{error.strerror}; give a number such as 0.15, or a JSON or CSV file of layers and rates"
    except UnicodeDecodeError:
        fault = "it is not UTF-8 text; save it as UTF-8"
    except (ValueError, RecursionError, csv.Error) as error:
        fault = str(error)
    raise DeployError(f"cannot read the firing rates in {path}: {fault}")


def _from_json(text: str) -> Mapping[str, Any]:
    content = json.loads(text, object_pairs_hook=_each_once)
    if not isinstance(content, dict):
        raise ValueError('it must map layers to rates, as {"lif1": 0.15}')
    if isinstance(layers := content.get("layers"), list) and all(isinstance(each, dict) for each in layers):
        return _from_records(layers)
    return content


def _from_table(text: str) -> Mapping[str, Any]:
    """Two columns, with or without a heading; or more, under the headings of `profile --csv`."""
    lines = [line for line in text.splitlines() if line.strip(",; \t")]
    delimiter = next((each for each in "\t;" if lines and each in lines[0]), ",")
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter)]
    headings = [cell.lower() for cell in rows[0]] if rows else []
    if "name" in headings and not set(_RATE_COLUMNS).isdisjoint(headings):
        return _from_records([dict(zip(headings, row, strict=False)) for row in rows[1:]])
    rows = [list(filter(None, row)) for row in rows]
    if wrong := next((row for row in rows if len(row) != 2), None):
        raise ValueError(
            f"a line needs a layer and a rate, as lif1,0.15, not {described(delimiter.join(wrong))}"
        )
    has_heading = bool(rows) and not any(map(str.isdigit, rows[0][1]))
    return _each_once([(name, rate) for name, rate in rows[has_heading:]])


def _from_records(layers: list[dict[str, Any]]) -> Mapping[str, Any]:
    return _each_once(
        [
            (str(layer.get("name")), layer[column])
            for layer in layers
            for column in _RATE_COLUMNS
            if layer.get(column) not in (None, "")
        ]
    )


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"it gives {key} twice, with different values")
    return found
