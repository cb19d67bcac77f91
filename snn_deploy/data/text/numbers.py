"""Numbers as programs and spreadsheets write them."""

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

POINT, COMMA = ".", ","

_SPACERS = "\u00a0\u202f'\u2019"  # between thousands, in France and Switzerland
_WITHOUT_THOUSANDS = {
    POINT: str.maketrans({"\u2212": "-"} | dict.fromkeys(f"{_SPACERS} ,")),
    COMMA: str.maketrans({"\u2212": "-", COMMA: POINT} | dict.fromkeys(f"{_SPACERS} .")),
}
_SPELLING = {
    mark: re.compile(
        rf"[-+\u2212]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other}{_SPACERS} ]\d{{3}})+|\d*)([{mark}]\d*)?"
        r"([eE][-+]?\d+)?"
    )
    for mark, other in ((POINT, COMMA), (COMMA, POINT))
}
_TRUTH = {"true": 1.0, "false": 0.0}
_MISSING = re.compile(r"|-+|##+|\?|n/?a|nan|[-+]?inf(inity)?|#[a-z/0]+[!?]|#n/a", re.IGNORECASE)
_WITH_UNIT = re.compile(r"[$€£(]?[-+]?\d+([.,]\d+)? ?([^\W\d_]{1,3}(/\w{1,3})?|°\w?|[%)-])?")


def number(cell: str, mark: str) -> float:
    """NaN if it is none. `mark` starts the decimals; the other mark may stand between thousands."""
    cell = cell.strip()
    if _SPELLING[mark].fullmatch(cell):
        return float(cell.translate(_WITHOUT_THOUSANDS[mark]))
    return _TRUTH.get(cell.lower(), np.nan)


def numbers(cells: list[str], mark: str) -> np.ndarray:
    joined = "\0".join(cells)
    is_plain = "_" not in joined and (mark == POINT or POINT not in joined)  # Python takes 1_0 for 10
    if cells and is_plain:
        with suppress(ValueError):
            return np.array(cells if mark == POINT else joined.replace(COMMA, POINT).split("\0"), float)
    return np.array([number(cell, mark) for cell in cells], float)


def marks_that_fit(cell: str) -> list[str]:
    """Both for 12 and for 1,234; one for 1,5."""
    return [mark for mark, spelling in _SPELLING.items() if spelling.fullmatch(cell.strip())]


def is_number(cell: str) -> bool:
    return bool(marks_that_fit(cell)) or cell.lower() in _TRUTH


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_meant_as_number(cell: str) -> bool:
    """As 12 kg is. Its column must be refused, and not passed over as text."""
    return is_number(cell) or bool(_WITH_UNIT.fullmatch(cell))


def are_whole(values: np.ndarray) -> bool:
    return bool(((values == np.rint(values)) & (np.abs(values) <= 2**53)).all())


def count_up(cells: Iterable[str]) -> bool:
    """As 0, 1, 2 and 1, 2, 3 do, which pandas and R write for names."""
    found = list(cells)
    return any(found == [str(start + n) for n in range(len(found))] for start in (0, 1))
