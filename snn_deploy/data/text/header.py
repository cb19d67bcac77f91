"""Where a table starts below any title, and what its columns are called."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress

from snn_deploy.data.selection import FileSelection
from snn_deploy.data.text import names
from snn_deploy.data.text.numbers import count_up, is_meant_as_number, is_missing, is_number
from snn_deploy.data.text.rows import Row, is_comment
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.words import counted

_ROWS_FOR_A_KIND = 20


@dataclass(frozen=True)
class TableHeader:
    """`names` are empty where the file gives none. The values start at `first_line`.

    `units` are the cells of a row between the names and the values.
    """

    names: tuple[str, ...]
    numeric: tuple[bool, ...]
    first_line: int
    units: tuple[str, ...]

    def time_unit(self, column: int) -> str | None:
        below = self.units[column] if column < len(self.units) else ""
        return names.name_and_unit(self.names[column])[1] or names.unit_in(below)


def find_header(head: list[Row], name: str, selection: FileSelection) -> TableHeader:
    """`head` is the file's first rows. A row that may be data is never passed over as a title."""
    rows = [row for row in head if not is_comment(row[1]) and not row[1][0].startswith("sep=")]
    if not rows:
        raise DeployError(f"{name} holds no rows")
    lower = [cells for _, cells in rows[len(rows) // 2 :][-_ROWS_FOR_A_KIND:]]
    width = max(Counter(map(len, lower)).items(), key=lambda item: item[::-1])[0]
    numeric = [_holds_numbers([cells[c] for cells in lower if c < len(cells)]) for c in range(width)]
    start = _first_row_of_values(rows, numeric, name, selection)
    first_line = rows[start][0] if start < len(rows) else rows[-1][0] + 1
    above = [(line, _without_hash(cells)) for line, cells in head if line < first_line]

    # Of a row of group names, one of names and one of units, that of names has the most different cells.
    wide = [row for row in above if len(row[1]) >= width and selection.get("header") != "no"]
    header_line, header = max(wide, key=lambda row: _likeness(row[1]), default=(0, []))
    if not header and start and len(short := rows[start - 1][1]) == width - 1 > 1:
        header_line, header = rows[start - 1][0], _with_row_names(short, rows[start:], name)
    if not header and selection.get("header") != "no":
        _refuse_split_decimals(rows, start, width, name)
    for line, cells in rows[:start]:
        is_setting = not header and len(cells) < width and sum(map(is_number, cells)) == 1  # as "rate,100"
        if line > header_line and any(map(is_number, cells)) and not is_setting:
            raise DeployError(f"line {line:,} of {name} has numbers, but is no whole row of its table")
    width = max([width, len(header)] + [len(cells) for _, cells in rows[start:] if not any(numeric)])
    return TableHeader(
        names=(*header, *[""] * (width - len(header))),
        numeric=(*numeric, *[False] * (width - len(numeric))),
        first_line=first_line,
        units=tuple(next((cells for line, cells in above if header and line > header_line), ())),
    )


def _holds_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(is_meant_as_number, filled)) >= len(filled)


def _first_row_of_values(rows: list[Row], numeric: list[bool], name: str, selection: FileSelection) -> int:
    said = selection.get("header")
    if not any(
        numeric
    ):  # such as labels: only a name that we know, and that no other row has, tells a header
        seen = Counter(cell for _, cells in rows for cell in cells)
        known = (n for n, (_, cells) in enumerate(rows) if _has_known_name(c for c in cells if seen[c] == 1))
        return 0 if said == "no" else next(known, -1 if said is None else 0) + 1
    start = next((n for n, (_, cells) in enumerate(rows) if _may_be_values(cells, numeric)), len(rows))
    # Settings above a header, such as "rate,100", look like values if the table is as narrow.
    header = next((n for n, (_, cells) in enumerate(rows) if _are_all_names(cells, numeric)), -1)
    if header > start and not any(is_number(cells[0]) or len(cells) > 2 for _, cells in rows[start:header]):
        return header + 1
    if said == "no" or start == len(rows) or header in range(start):
        return start
    cells, below = rows[start][1], [cells for _, cells in rows[start + 1 :]]
    if said == "yes" or _has_known_name(set(cells).difference(*below)):
        return start + 1
    filled = [cell for cell in compress(cells, numeric) if cell]
    if len(filled) < (3 if cells[0] else 1) or not below or not count_up(filled):
        return start
    if cells[0] == "" or not all(
        re.fullmatch(r"-?\d+", cell) for row in below for cell in compress(row, numeric)
    ):
        return start + 1
    raise selection.question(
        f"the first row of {name} is {', '.join(filled[:3])} and so on, as pandas names columns",
        {"it names the columns": {"header": "yes"}, "it holds values": {"header": "no"}},
    )


def _may_be_values(cells: list[str], numeric: list[bool]) -> bool:
    """Also with a damaged cell, or too few of them, so that the row is refused and not lost."""
    due = [cell for cell, is_due in zip(cells, numeric, strict=False) if is_due and cell]
    found = sum(is_meant_as_number(cell) or is_missing(cell) for cell in due)
    is_setting = any(numeric[len(cells) :]) and not is_number(cells[0])
    is_row_of_units = not any(map(is_number, due)) and not all(map(is_missing, due)) and found < len(due)
    has_only_dashes = all(re.fullmatch("-+", cell) for cell in due)
    return 2 * found >= len(due) and not (is_setting or is_row_of_units or has_only_dashes)


def _are_all_names(cells: list[str], numeric: list[bool]) -> bool:
    has_values = any(is_meant_as_number(cell) or (cell and is_missing(cell)) for cell in cells)
    return len(cells) >= len(numeric) and not has_values


def _has_known_name(cells: Iterable[str]) -> bool:
    """A single letter may be a label, but not t beside x."""
    known = {names.plain(cell) for cell in cells} & names.KNOWN - {"on"}
    return any(len(name) > 1 for name in known) or {"t", "x"} <= known


def _likeness(cells: list[str]) -> tuple[int, bool]:
    return len(set(cells) - {""}), _has_known_name(cells)


def _without_hash(cells: list[str]) -> list[str]:
    """NumPy writes a header as a comment."""
    if not is_comment(cells):
        return cells
    first = cells[0].lstrip("#% ")
    return [first, *cells[1:]] if first else cells[1:]


def _with_row_names(header: list[str], values: list[Row], name: str) -> list[str]:
    """R gives the column of row numbers no name."""
    if not count_up(cells[0] for _, cells in values):
        raise DeployError(
            f"the header of {name} has {len(header)} names, but its rows have {len(header) + 1} values"
        )
    return ["", *header]


def _refuse_split_decimals(rows: list[Row], start: int, width: int, name: str) -> None:
    """Whole numbers right below too few names, as 0,5,1,25 is below a,b."""
    if not 0 < start < len(rows) or rows[start - 1][0] + 1 < rows[start][0]:
        return
    named, widest = len(rows[start - 1][1]), max(width, *(len(cells) for _, cells in rows[start:]))
    are_whole = all(re.fullmatch(r"-?\d+", cell) for _, cells in rows[start:] for cell in cells)
    if are_whole and named < widest <= 2 * named:
        raise DeployError(
            f"{name} has {counted(named, 'name')} above {widest} columns, which may be numbers with decimal "
            "commas; name every column, or save it with decimal points"
        )
