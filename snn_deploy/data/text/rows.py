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
_COMMENT = re.compile(r"(#+|%+) |##+[^#]|%%+[^%]")  # as Python and MATLAB start one


def separator_of(path: Path) -> str:
    """The one that most of the first lines have."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise DeployError(
            f"{path} has {size >> 20:,} MiB, and the limit for text is {MAX_BYTES >> 20} MiB; "
            "split it and give a pattern, or save it as .npz or HDF5"
        )
    filled = (line for line in _lines(path) if line.strip(f'{_SEPARATORS} "\r\n') and line[0] not in "#%")
    lines = [_QUOTED.sub("0", line[:_HEAD_CHARACTERS]).strip(" \r\n") for line in islice(filled, _HEAD_ROWS)]
    if lines and (hint := re.fullmatch("sep=(.)", lines[0])):  # Excel's
        return hint[1]
    lines = lines[len(lines) // 2 :]  # titles are above
    if _most(map(_has_spaces_and_decimal_commas, lines)):
        return SPACES
    for separator in _SEPARATORS:
        if _most(separator in line.strip(_SEPARATORS) for line in lines):
            return separator
    if _most(" " in line and _most(map(is_number, line.split()[:_HEAD_ROWS])) for line in lines):
        return SPACES
    if _are_names_with_numbers(lines):
        return SPACES
    return next((each for each in _SEPARATORS if _most(each in line for line in lines)), ",")


def _has_spaces_and_decimal_commas(line: str) -> bool:
    words = line.split(" ")[:_HEAD_ROWS]
    return sum(bool(re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", word)) for word in words) > max(
        len(words) // 2, 1
    )


def _are_names_with_numbers(lines: list[str]) -> bool:
    """As "cat/007.png 3" is in a list of labels, and "class 3" is not."""
    rows = [line.split() for line in lines]
    are_pairs = all(len(row) == 2 and is_number(row[1]) for row in rows)
    return are_pairs and len({row[0] for row in rows}) == len(rows) > 1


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
            if separator == SPACES and len(cells) > 1 and not cells[0].strip("#%"):
                cells[:2] = [" ".join(cells[:2])]  # the mark of a comment is no cell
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
    """Beside other cells, # is a column's name, and #### a number too wide for its column."""
    if cells[0] and not cells[0].strip("#%"):
        return not any(cells[1:])
    return bool(_COMMENT.match(cells[0]))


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
