"""A grid as Markdown, LaTeX or CSV. Whatever a cell holds stays text."""

import csv
import io
import re
import unicodedata

from snn_deploy.report.figures import Grid

COLUMNS_ON_A_PAGE = 7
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
    """It needs no package. A grid that is too wide for a page is transposed, if that makes it narrower."""
    rows = [tuple(row) for row in (grid.columns, *grid.rows)]
    if grid.labels == 1 and len(grid.columns) > max(COLUMNS_ON_A_PAGE, len(rows)):
        rows = list(zip(*rows, strict=True))
    head, *body = (" & ".join(map(_latex, cells)) + r" \\" for cells in rows)
    alignment = "".join("l" if index < grid.labels else "r" for index in range(len(rows[0])))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex(grid.title)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
    ]
    return "\n".join(
        [*lines, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}", ""]
    )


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
