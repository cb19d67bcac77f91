"""Whether a value from the data, which the model stored as a plain Python one, is read again as it runs.

Such a value cannot be followed, so the names that hold it are looked for in all the code that ran.
"""

import ast
import dis
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from snn_deploy.frontends.pytorch.tracing.statements import Place, StatementUse, statements_at, use_of


class _Name(NamedTuple):
    """An attribute is known by its name alone, and a variable within its `file`."""

    name: str
    file: str | None


def code_run_by(run: Callable[[], object]) -> set[CodeType]:
    """All but ours."""
    found, earlier, ours = set[CodeType](), sys.gettrace(), __name__.partition(".")[0]

    def note(frame: FrameType, *_: object) -> None:
        if frame.f_globals.get("__name__", "").partition(".")[0] != ours:
            found.add(frame.f_code)

    sys.settrace(note)
    try:
        run()
    finally:
        sys.settrace(earlier)
    return found


def is_read_again(place: Place, ran: Iterable[CodeType]) -> bool:
    """Printing it is no reading. To store it elsewhere passes the question on to that name."""
    waiting = [name for each in statements_at(place) for name in _stored_under(each, place.file)]
    seen = set(waiting)
    while waiting:
        name = waiting.pop()
        for file, statement in _statements_that_read(name, ran):
            use = StatementUse.STEERS if statement is None else use_of(statement)
            if use is StatementUse.STEERS:
                return True
            if statement and use is StatementUse.KEEPS:
                waiting += (further := set(_stored_under(statement, file)) - seen)
                seen |= further
    return not seen


def _stored_under(node: ast.AST, file: str) -> Iterator[_Name]:
    """`log`, for `self.log[key] = x` and `log.setdefault(key, []).append(x)` alike."""
    match node:
        case ast.Attribute(attr=name):
            yield _Name(name, None)
        case ast.Name(name):
            yield _Name(name, file)
        case (
            ast.Assign([inner])
            | ast.AugAssign(inner)
            | ast.Expr(inner)
            | ast.Subscript(inner)
            | ast.Call(ast.Attribute(inner))
        ):
            yield from _stored_under(inner, file)


def _statements_that_read(name: _Name, ran: Iterable[CodeType]) -> Iterator[tuple[str, ast.stmt | None]]:
    """None stands for a line whose source is missing."""
    for code in ran:
        if name.file not in (None, code.co_filename):
            continue
        for each in dis.get_instructions(code):
            of_attribute = each.opname in ("LOAD_ATTR", "LOAD_METHOD")
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            loads = "LOAD" in each.opname and each.opname not in ("LOAD_CONST", "LOAD_CLOSURE")
            if loads and of_attribute == (name.file is None) and name.name in names:
                place = Place(code.co_filename, (each.positions and each.positions.lineno) or 0)
                found: list[ast.stmt | None] = [*statements_at(place)] or [None]
                yield from ((place.file, statement) for statement in found)
