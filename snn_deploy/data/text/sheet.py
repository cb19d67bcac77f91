"""A table of numbers and text. A bad cell is an error only in a column that is used."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice
from pathlib import Path
from unicodedata import normalize

import numpy as np

from snn_deploy.data.selection import FileSelection
from snn_deploy.data.text import names
from snn_deploy.data.text.header import TableHeader, find_header
from snn_deploy.data.text.numbers import COMMA, POINT, are_whole, is_missing, marks_that_fit, numbers
from snn_deploy.data.text.rows import Row, head_of, is_comment, rows_of, separator_of, trimmed
from snn_deploy.messages.errors import DeployError

MAX_COLUMNS = 2**20

_CELLS_A_BLOCK = 2**14
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average", "median", "min", "max", "std", "sd")
_FEWEST_TERMS = 3  # of a sum that shows a row of totals
_MOST_NAMED = 8
_MOST_LEFT_OFF = 8  # empty cells at the end of a short row


@dataclass(frozen=True)
class Sheet:
    """`values` is NaN where a cell is no number. Text is read from `rows` again when it is asked for."""

    name: str
    header: TableHeader
    values: np.ndarray
    rows: Callable[[], Iterator[Row]]

    def __len__(self) -> int:
        return len(self.values)

    @property
    def columns(self) -> list[int]:
        """All but the empty ones that a spreadsheet leaves beside a table."""
        has_values = ~np.isnan(self.values).all(axis=0)
        kinds = zip(self.header.names, self.header.numeric, has_values, strict=True)
        return [c for c, (name, numeric, filled) in enumerate(kinds) if name or filled or not numeric]

    def named(self, wanted: tuple[str, ...]) -> list[int]:
        return [c for c, name in enumerate(self.header.names) if name and names.plain(name) in wanted]

    def picked(self, text: str) -> list[int]:
        """From names, numbers that count from 1, and ranges of those, as in `ax,ay` and `2-785`."""
        found: list[int] = []
        known = [name.casefold() for name in self.header.names]
        for part in (each.strip().casefold() for each in text.split(",")):
            if span := re.fullmatch(r"([1-9]\d{0,8})(?:-([1-9]\d{0,8}))?", part):
                columns = range(int(span[1]) - 1, int(span[2] or span[1]))
            else:
                columns = (
                    range(known.index(part), known.index(part) + 1) if known.count(part) == 1 else range(0)
                )
            if not columns or columns.stop > len(known):
                listed = [name for name in self.header.names if name]
                held = ", ".join(listed[:_MOST_NAMED]) + ", ..." * (len(listed) > _MOST_NAMED)
                raise DeployError(
                    f"{self.name} has no single column {part}; give a number from 1 to {len(known):,}"
                    + (f", or one of {held}" if held else "")
                )
            found += columns
        return found

    def one(self, text: str) -> int:
        if len(found := self.picked(text)) != 1:
            raise DeployError(f"{text} is {len(found)} columns of {self.name}, where one is needed")
        return found[0]

    def spelled(self, column: int) -> str:
        """As `picked` takes it, and a shell leaves it."""
        name = self.header.names[column]
        is_usable = re.fullmatch(r"[^\W\d]\w*", name) and self.header.names.count(name) == 1
        return name if is_usable else str(column + 1)

    def words(self, column: int) -> str:
        return f"column {self.header.names[column] or column + 1}"

    def numbers(self, columns: list[int]) -> np.ndarray:
        """`[rows, columns]`: int64 if all are whole, else float64."""
        values = self.values[:, columns]
        if not (finite := np.isfinite(values)).all():
            row, place = np.unravel_index(finite.argmin(), finite.shape)
            raise self._bad_cell(int(row), columns[place], "a number")
        return values.astype(np.int64) if are_whole(values) else values

    def row(self, row: int) -> list[str]:
        return [cell.strip() for cell in next(islice(self.rows(), row, None))[1]]

    def cells(self, column: int) -> np.ndarray:
        """As objects, since one long cell would widen every other in an array of strings."""
        return np.array([normalize("NFKC", cells[column]).strip() for _, cells in self.rows()], object)

    def text(self, column: int) -> np.ndarray:
        cells = self.cells(column)
        if (row := next((n for n, cell in enumerate(cells) if is_missing(cell)), None)) is not None:
            raise self._bad_cell(row, column, "a value")
        return cells

    def numbers_or_text(self, columns: list[int]) -> np.ndarray:
        """One column may be text, as labels and ids are, unless it has fractions."""
        values = self.values[:, columns]
        finite = np.isfinite(values)
        if len(columns) == 1 and not finite.all() and are_whole(values[finite]):
            return self.text(columns[0])
        found = self.numbers(columns)
        return found[:, 0] if len(columns) == 1 else found

    def _bad_cell(self, row: int, column: int, wanted: str) -> DeployError:
        line, cells = next(islice(self.rows(), row, None))
        cell = cells[column].strip()
        held = repr(cell[:40]) if cell else "nothing"
        cure = "; the file's other numbers have another decimal mark" if marks_that_fit(cell) else ""
        return DeployError(
            f"line {line:,} of {self.name} has {held} in {self.words(column)}, where {wanted} is needed{cure}"
        )


def read_sheet(path: Path, selection: FileSelection) -> Sheet:
    separator = separator_of(path)
    head = head_of(path, separator)
    if (width := max((len(cells) for _, cells in head), default=0)) > MAX_COLUMNS:
        raise DeployError(f"{path} has {width:,} columns; the limit is {MAX_COLUMNS:,}")
    header = find_header(head, str(path), selection)
    rows = partial(_rows_of_values, path, separator, header)
    mark = _decimal_mark(_blocks(rows(), header), separator, str(path), selection)
    parsed = np.concatenate([np.empty(0), *(numbers(cells, mark) for cells in _blocks(rows(), header))])
    if all(header.numeric):
        values = parsed.reshape(-1, len(header.names))
    else:
        count = len(parsed) // sum(header.numeric) if any(header.numeric) else sum(1 for _ in rows())
        values = np.full((count, len(header.names)), np.nan)
        values[:, np.array(header.numeric)] = parsed.reshape(count, sum(header.numeric))
    if _ends_in_sums(values):
        raise _totals(deque(rows(), 1)[0], path)
    return Sheet(str(path), header, values, rows)


def _ends_in_sums(values: np.ndarray) -> bool:
    """Whatever the row is called. In a single column that may be chance."""
    if len(values) <= _FEWEST_TERMS:
        return False
    above, last = values[:-1], values[-1]
    with np.errstate(all="ignore"):
        fits = np.isclose(above.sum(axis=0), last, rtol=1e-6, atol=0)
    if not fits[np.isfinite(last)].all():
        return False
    return int(np.sum(fits & (np.count_nonzero(above, axis=0) >= _FEWEST_TERMS))) > 1


def _totals(row: Row, path: Path) -> DeployError:
    line, cells = row
    return DeployError(f"line {line:,} of {path} is a row of totals ({cells[0]}), and no sample; remove it")


def _rows_of_values(path: Path, separator: str, header: TableHeader) -> Iterator[Row]:
    """Each as wide as the header."""
    width, summaries, at_the_end = len(header.names), Counter[str](), dict[str, Row]()
    for line, cells in rows_of(path, separator):
        if line < header.first_line or is_comment(cells):
            continue
        if len(cells) != width:
            lacks_most = width - len(cells) > max(len(cells), _MOST_LEFT_OFF)
            if len(filled := trimmed(cells)) > width or lacks_most:
                raise DeployError(
                    f"line {line:,} of {path} has {len(filled):,} values, but the table has {width:,} columns"
                )
            cells = filled + [""] * (width - len(filled))
        if (word := cells[0].strip().lower().rstrip(":")) in _SUMMARIES:
            summaries[word] += 1
            at_the_end[word] = line, cells
        else:
            at_the_end.clear()
        yield line, cells
    if at_the_end and width > 1 and all(summaries[word] == 1 for word in at_the_end):  # else they are labels
        raise _totals(min(at_the_end.values()), path)


def _blocks(rows: Iterator[Row], header: TableHeader) -> Iterator[list[str]]:
    """The cells of the numeric columns, row after row."""
    block: list[str] = []
    for _, cells in rows:
        block += compress(cells, header.numeric)
        if len(block) >= _CELLS_A_BLOCK:
            yield block
            block = []
    yield block


def _decimal_mark(blocks: Iterator[list[str]], separator: str, name: str, selection: FileSelection) -> str:
    """The first number that can be read in only one way settles it."""
    if said := selection.get("decimal"):
        return POINT if said == "point" else COMMA
    doubtful = None
    for block in blocks:
        if POINT not in (joined := "".join(block)) and COMMA not in joined:
            continue
        for cell in (each for each in block if POINT in each or COMMA in each):
            if len(marks := marks_that_fit(cell)) == 1:
                return marks[0]
            # Semicolons are what spreadsheets write where the point stands between thousands.
            if marks and (COMMA in cell or separator == ";"):
                doubtful = doubtful or cell.strip()
    if doubtful is None:
        return POINT
    own, other = ("comma", "point") if COMMA in doubtful else ("point", "comma")
    raise selection.question(
        f"{name} has the number {doubtful}, and no other shows what its {own} means",
        {"it starts the decimals": {"decimal": own}, "it stands between thousands": {"decimal": other}},
    )
