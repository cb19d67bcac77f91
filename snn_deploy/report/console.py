"""The look of results in a terminal. Cells are always text: a layer's name is never read as rich's markup."""

from collections.abc import Iterable, Sequence
from io import StringIO

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text


def table(
    title: str, columns: Sequence[str], rows: Sequence[Sequence[str]], text_columns: Iterable[int] = (0,)
) -> Table:
    """Where the terminal is narrow, `text_columns` wrap. The others are figures, which are never cut."""
    made = Table(
        title=Text(title, style="bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    wrapping = set(text_columns)
    for index, column in enumerate(columns):
        if index in wrapping:
            made.add_column(Text(column), overflow="fold")
        else:
            width = max(len(text) for text in (*column.split(), *(row[index] for row in rows)))
            made.add_column(Text(column), justify="right", width=width, min_width=width)
    for row in rows:
        made.add_row(*map(Text, row))
    return made


def summary(lines: Iterable[tuple[str, str]]) -> Table:
    """Labels and their texts, side by side. A long text wraps under itself."""
    made = Table.grid(padding=(0, 2))
    made.add_column(style="bold", overflow="fold")
    made.add_column(overflow="fold")
    for label, text in lines:
        made.add_row(Text(label), Text(text))
    return made


def as_html(report: RenderableType, warnings: Sequence[str]) -> str:
    """What the terminal would show, for a notebook."""
    console = Console(file=StringIO(), record=True, width=120, force_jupyter=False)
    console.print(report, *(Text(f"warning: {warning}") for warning in warnings), sep="\n")
    return console.export_html(inline_styles=True, code_format="<pre>{code}</pre>")
