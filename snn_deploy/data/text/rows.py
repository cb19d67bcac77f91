"""The rows of a text file, whatever separates its cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from snn_deploy.data.arrays import reading
from snn_deploy.data.text.numbers import is_number
from snn_deploy.messages.errors import DeployError

MAX_BYTES = 2**29
MAX_LINE = 2**24  # characters

Row = tuple[int, list[str]]  # with the number of its line

SPACES = " "
_SEPARATORS = "\t;|,"  # the comma is last, as it may be a decimal one
_HEAD_ROWS, _HEAD_CHARACTERS = 200, 2**17
_QUOTED = re.compile(r'"[^"]*"')


def separator_of(path: Path) -> str:
    """The one that most of the first lines have."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise DeployError(
            f"{path} has {size >> 20:,} MiB, and the limit for text is {MAX_BYTES >> 20} MiB; "
            "split it and give a pattern, or save it as .npz or HDF5"
        )
    filled = (line for line in _lines(path) if line.strip(f'{_SEPARATORS} "\r\n') and line[0] != "#")
    lines = [_QUOTED.sub("0", line[:_HEAD_CHARACTERS]).strip(" \r\n") for line in islice(filled, _HEAD_ROWS)]
    if lines and (hint := re.fullmatch("sep=(.)", lines[0])):  # Excel's
        return hint[1]
    lines = lines[len(lines) // 2 :]  # titles are above
    for separator in _SEPARATORS:
        if _most(separator in line.strip(_SEPARATORS) for line in lines):
            return separator
    if _most(" " in line and _most(map(is_number, line.split()[:_HEAD_ROWS])) for line in lines):
        return SPACES
    return next((each for each in _SEPARATORS if _most(each in line for line in lines)), ",")


def rows_of(path: Path, separator: str) -> Iterator[Row]:
    """Without empty rows."""
    lines = _lines(path)
    if separator == SPACES:
        lines = (" ".join(line.split()) for line in lines)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            if reader.line_num > line and any(cell.count(separator) and "\n" in cell for cell in cells):
                raise csv.Error  # whole rows would vanish in that cell
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DeployError(
            f"line {line:,} of {path} opens a quote that it does not close, or has a huge cell"
        ) from error


def head_of(path: Path, separator: str) -> list[Row]:
    """The first rows, trimmed: enough to tell a title from a header, and text from numbers."""
    head, size = list[Row](), 0
    for line, cells in islice(rows_of(path, separator), _HEAD_ROWS):
        head.append((line, trimmed(cells)))
        if (size := size + sum(map(len, cells)) + len(cells)) > _HEAD_CHARACTERS and len(head) > 8:
            break
    return head


def trimmed(cells: list[str]) -> list[str]:
    found = [cell.strip() for cell in cells]
    while found and not found[-1]:
        found.pop()
    return found


def is_comment(cells: list[str]) -> bool:
    return cells[0] == "#" or cells[0].startswith(("# ", "##"))


def _most(truths: Iterable[bool]) -> bool:
    found = list(truths)
    return 2 * sum(found) > len(found)


def _lines(path: Path) -> Iterator[str]:
    """A byte that is no UTF-8 matters only in a label, and is refused there."""
    with reading(str(path), "text"), path.open(encoding="utf-8-sig", errors="replace") as file:
        while line := file.readline(MAX_LINE + 1):
            if "\0" in line:
                raise DeployError(f"{path} is damaged, or is not UTF-8 text; save it as CSV in UTF-8")
            if len(line) > MAX_LINE:
                raise DeployError(f"{path} has a line of over {MAX_LINE:,} characters, which is the limit")
            yield line
