"""Judge by its source whether a statement can let a value from the data steer the model."""

import ast
import linecache
import re
import sys
from enum import Enum, auto
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

from snn_deploy.files.user_code import nearness_to_user

_REPORTS = re.compile(
    r"p?print|warn(ing)?|debug|info|error|critical|write|add_scalar|set_trace|breakpoint|exit"
)


class StatementUse(Enum):
    REPORTS = auto()  # prints or asserts, which changes no result
    KEEPS = auto()  # puts it in an attribute or a list, from where it may or may not be read
    STEERS = auto()


class Place(NamedTuple):
    file: str
    line: int


def current_use() -> tuple[StatementUse, Place]:
    """What the innermost running statement outside torch and this package does with its values, and where."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not nearness_to_user(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name == "<lambda>":
        return StatementUse.STEERS, Place("", 0)
    place = Place(frame.f_code.co_filename, frame.f_lineno)
    linecache.lazycache(place.file, frame.f_globals)
    uses = map(use_of, statements_at(place))
    return max(uses, key=lambda use: use.value, default=StatementUse.STEERS), place


def statements_at(place: Place) -> list[ast.stmt]:
    """Several may share a line."""
    return _statements_on("".join(linecache.getlines(place.file)), place.line)


@lru_cache(maxsize=256)
def _statements_on(source: str, line: int) -> list[ast.stmt]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # the file has changed since it was imported
        return []
    return [node for node in nodes if isinstance(node, ast.stmt) and line in _own_lines(node)]


def _own_lines(statement: ast.stmt) -> range:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return range(0)
    body = getattr(statement, "body", None)
    last = max(body[0].lineno - 1, statement.lineno) if body else statement.end_lineno or statement.lineno
    return range(statement.lineno, last + 1)


def use_of(statement: ast.stmt) -> StatementUse:
    match statement:
        case ast.Assert() | ast.Raise() | ast.Pass() | ast.Import():
            return StatementUse.REPORTS
        case ast.If(body=body, orelse=otherwise):
            idle = all(use_of(each) is StatementUse.REPORTS for each in (*body, *otherwise))
            return StatementUse.REPORTS if idle else StatementUse.STEERS
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))) if _REPORTS.fullmatch(name):
            return StatementUse.REPORTS
        case (
            ast.Expr(ast.Call(ast.Attribute(attr="append")))
            | ast.Assign([ast.Attribute() | ast.Subscript()])
            | ast.AugAssign(ast.Attribute() | ast.Subscript())
        ):
            return StatementUse.KEEPS
    return StatementUse.STEERS
