"""Reads a file of firing rates: JSON or CSV of layers and rates, or what `profile` itself wrote."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snn_deploy.data.text.numbers import is_missing, is_number
from snn_deploy.data.text.rows import is_comment, rows_of, separator_of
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
        rates = _from_json(text) if text.lstrip().startswith(("{", "[")) else _from_table(path)
        if not rates:
            raise ValueError("it holds no rates")
        return rates
    except OSError as error:
        fault = f"{error.strerror}; give a number such as 0.15, or a JSON or CSV file of layers and rates"
    except UnicodeDecodeError:
        fault = "it is not UTF-8 text; save it as UTF-8"
    except (ValueError, RecursionError) as error:
        fault = str(error)
    raise DeployError(f"cannot read the firing rates in {path}: {fault}")


def _from_json(text: str) -> Mapping[str, Any]:
    content = json.loads(text, object_pairs_hook=_each_once)
    if not isinstance(content, dict):
        raise ValueError('it must map layers to rates, as {"lif1": 0.15}')
    if isinstance(layers := content.get("layers"), list) and all(isinstance(each, dict) for each in layers):
        return _from_records(layers)
    return content


def _from_table(path: Path) -> Mapping[str, Any]:
    """Two columns, below any title and heading; or more, under the headings of `profile --csv`."""
    separator = separator_of(path)
    rows = [[cell.strip() for cell in row] for _, row in rows_of(path, separator) if not is_comment(row)]
    for place, row in enumerate(rows):
        headings = [cell.lower() for cell in row]
        if "name" in headings and not set(_RATE_COLUMNS).isdisjoint(headings):
            return _from_records([dict(zip(headings, each, strict=False)) for each in rows[place + 1 :]])
    rows = [list(filter(None, row)) for row in rows]
    heading = next((place for place, row in enumerate(rows) if _is_heading(row)), -1)
    if not any(is_number(cell.removesuffix("%")) for row in rows[: max(heading, 0)] for cell in row):
        rows = rows[heading + 1 :]
    if wrong := next((row for row in rows if len(row) != 2), None):
        raise ValueError(
            f"a line needs a layer and a rate, as lif1,0.15, not {described(separator.join(wrong))}"
        )
    return _each_once([(name, rate) for name, rate in rows])


def _is_heading(row: list[str]) -> bool:
    return len(row) == 2 and not (is_missing(row[1]) or any(map(str.isdigit, row[1])))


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
        if key in found and found[key] != value:
            raise ValueError(f"it gives {key} twice, with different values")
        found[key] = value
    return found
