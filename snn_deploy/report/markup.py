"""A grid as Markdown, LaTeX or CSV. Whatever a cell holds stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence

from snn_deploy.report.figures import Grid

Cells = tuple[str, ...]

# In points, for the class `article` at the size \small.
PAGE_WIDTH, COLUMN_GAP, WIDE_SIGN, OTHER_SIGN = 345, 8, 7.5, 4.7
_LATEX = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ they would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "µ": r"$\mu$",
    "±": r"$\pm$",
    "²": "$^2$",
    "ß": r"\ss{}",
}
_ACCENTS = {
    "\u0300": "`",
    "\u0301": "'",
    "\u0302": "^",
    "\u0303": "~",
    "\u0308": '"',
    "\u030c": "v",
    "\u0327": "c",
}


def as_markdown(grid: Grid) -> str:
    def text(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", _one_line(cell))

    rule = ["---" if index < grid.labels else "---:" for index in range(len(grid.columns))]
    lines = [map(text, grid.columns), rule, *(map(text, row) for row in grid.rows)]
    return f"{text(grid.title)}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def as_latex(grid: Grid) -> str:
    """It needs no package. A wide grid is cut into blocks, and transposed if that gives fewer."""
    rows = [grid.columns, *grid.rows]
    blocks = _blocks(list(zip(*rows, strict=True)), grid.labels)
    if grid.labels == 1:
        blocks = min(blocks, _blocks(rows, 1), key=len)
    lines = [
        r"\begin{table}",
        rf"\caption{{{_latex(grid.title)}}}",
        rf"\smallskip\centering\small\setlength{{\tabcolsep}}{{{COLUMN_GAP // 2}pt}}",
        "\n\\par\\medskip\n".join(_tabular(block, grid.labels) for block in blocks),
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])


def _blocks(columns: Sequence[Cells], labels: int) -> list[list[Cells]]:
    """Each starts with the columns of labels, and has as many of the others as fit."""
    blocks = [list(columns[: labels + 1])]
    for column in columns[labels + 1 :]:
        if sum(map(_width, (*blocks[-1], column))) > PAGE_WIDTH:
            blocks.append(list(columns[:labels]))
        blocks[-1].append(column)
    return blocks


def _width(column: Cells) -> float:
    def points(sign: str) -> float:
        return WIDE_SIGN if sign.isupper() or sign in "%&+=<>mw" else OTHER_SIGN

    return COLUMN_GAP + max(sum(map(points, cell)) for cell in column)


def _tabular(columns: Sequence[Cells], labels: int) -> str:
    head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in zip(*columns, strict=True))
    alignment = "l" * labels + "r" * (len(columns) - labels)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}"])


def as_csv(grid: Grid) -> str:
    text = io.StringIO()
    rows = ([*map(inert, row[: grid.labels]), *row[grid.labels :]] for row in grid.rows)
    csv.writer(text, lineterminator="\n").writerows([map(inert, grid.columns), *rows])
    return text.getvalue()


def inert(cell: object) -> object:
    """Spreadsheets run a cell that opens like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def _one_line(cell: str) -> str:
    return "".join(sign if sign.isprintable() else " " for sign in cell)


def _latex(cell: str) -> str:
    def sign(character: str) -> str:
        if character in _LATEX or character.isascii():
            return _LATEX.get(character, character)
        letter, *marks = list(unicodedata.normalize("NFD", character))
        if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
            return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
        return f"U+{ord(character):04X}"  # pdflatex stops at a character that its fonts lack

    return "".join(map(sign, _one_line(cell)))
