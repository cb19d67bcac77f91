"""C's names, literals and comments. Whatever a layer is called, its name stays text."""

import re
import textwrap

import numpy as np

from snn_deploy.program import Program

TYPES = {
    np.dtype(np.float32): "float",
    np.dtype(np.int8): "int8_t",
    np.dtype(np.uint8): "uint8_t",
    np.dtype(np.int16): "int16_t",
    np.dtype(np.uint16): "uint16_t",
    np.dtype(np.int32): "int32_t",
    np.dtype(np.uint32): "uint32_t",
    np.dtype(np.int64): "int64_t",
}
LONGEST_NAME = 48
WIDTH = 100


class Identifiers:
    """Hands out distinct identifiers. Callers add a prefix or a suffix, so that none is a keyword."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def fresh(self, text: str) -> str:
        wanted = name = "_".join(re.findall("[A-Za-z0-9]+", text))[-LONGEST_NAME:].strip("_") or "unnamed"
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._uses[name] = 1
        return name


def number_type(program: Program) -> np.dtype:
    """Of sums, states and outputs."""
    return np.dtype(np.int32 if program.integer else np.float32)


def commented(text: str) -> str:
    """Text that cannot end a comment, start one, form a trigraph or join two lines."""
    return re.sub(r"[^A-Za-z0-9 _.,:;#()\[\]=<>+-]", lambda found: f"\\x{ord(found[0]):02x}", text)


def literal(value: np.generic) -> str:
    text = f"{value!s}f" if isinstance(value, np.floating) else str(value)
    return f"({text})" if text.startswith("-") else text


def initialiser(values: np.ndarray) -> str:
    """The lines between the braces of an array."""
    style = "{!s}f," if values.dtype.kind == "f" else "{:#010x}," if values.dtype == np.uint32 else "{},"
    items = [style.format(value) for value in values.ravel()]
    count = max(WIDTH // (max(map(len, items)) + 1), 1)
    rows = (" ".join(items[first : first + count]) for first in range(0, len(items), count))
    return textwrap.indent("\n".join(rows), "    ")


def narrowest(low: float, high: float) -> np.dtype:
    for kind in ("uint8", "int8", "int16"):
        if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max:
            return np.dtype(kind)
    return np.dtype(np.int32)


def unsigned(values: np.ndarray) -> np.ndarray:
    """In the narrowest type."""
    return values.astype(np.min_scalar_type(values.max()))


def in_words(size: int) -> int:
    """Bytes, rounded up so that whatever follows them is aligned."""
    return size + -size % 4


def at(pointer: str, index: str) -> str:
    return pointer if index == "0" else f"{pointer} + {index}"


def offset(*terms: tuple[str, int], start: int = 0) -> str:
    """The C expression of `start` plus each variable times its stride."""
    parts = [
        name if stride == 1 else f"{name} * {stride}" for name, stride in terms if stride and name != "0"
    ]
    if start or not parts:
        parts.append(str(start))
    return " + ".join(parts).replace("+ -", "- ")
