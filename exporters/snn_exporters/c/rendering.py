"""Fills the templates of the folder's files."""

from typing import Any

import jinja2

from snn_deploy.program import TABLES
from snn_exporters.c.emit import text
from snn_exporters.c.emit.network import NetworkCode

FORMAT = 2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("snn_exporters.c"),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.globals["TABLES"] = TABLES
_TEMPLATES.filters |= {
    "type": text.TYPES.__getitem__,
    "commented": text.commented,
    "initialiser": text.initialiser,
    "literal": text.literal,
}


def render(template: str, code: NetworkCode, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.jinja").render(
        code=code,
        program=code.program,
        name=code.prefix,
        NAME=code.prefix.upper(),
        number=text.TYPES[code.dtype],
        weight_type="int8_t" if code.program.integer else "float",
        format=FORMAT,
        **values,
    )
