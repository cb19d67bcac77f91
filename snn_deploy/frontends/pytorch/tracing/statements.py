"""Judge by its source whether a statement can let a value from the data steer the model."""

import ast
import linecache
import re
import sys
from enum import Enum, auto
from functools import lru_cache
from types import FrameType

from snn_deploy.files.user_code import nearness_to_user

_REPORTS = re.compile(
    r"p?print|warn(ing)?|debug|info|error|critical|write|add_scalar|set_trace|breakpoint|exit"
)


class StatementUse(Enum):
    REPORTS = auto()  # prints or asserts, which changes no result
    KEEPS = auto()  # puts it in an attribute or a list, from where it may or may not be read
    STEERS = auto()


def current_use() -> StatementUse:
    """What the innermost running statement outside torch and this package does with its values."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not nearness_to_user(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return StatementUse.STEERS
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return _use(source, frame.f_lineno, frame.f_code.co_name)


@lru_cache(maxsize=256)
def _use(source: str, line: int, function: str) -> StatementUse:
    if function == "<lambda>":
        return StatementUse.STEERS
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # the file has changed since it was imported
        return StatementUse.STEERS
    # Several statements may share a line.
    uses = {_use_of(node) for node in nodes if isinstance(node, ast.stmt) and line in _own_lines(node)}
    return max(uses, key=lambda use: use.value, default=StatementUse.STEERS)


def _own_lines(statement: ast.stmt) -> range:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return range(0)
    body = getattr(statement, "body", None)
    last = max(body[0].lineno - 1, statement.lineno) if body else statement.end_lineno or statement.lineno
    return range(statement.lineno, last + 1)


def _use_of(statement: ast.stmt) -> StatementUse:
    match statement:
        case ast.Assert() | ast.Raise() | ast.Pass() | ast.Import():
            return StatementUse.REPORTS
        case ast.If(body=body, orelse=otherwise):
            idle = all(_use_of(each) is StatementUse.REPORTS for each in (*body, *otherwise))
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
