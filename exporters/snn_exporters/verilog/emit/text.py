"""Names, numbers and tables as Verilog writes them."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

LONGEST_NAME = 40


def identifier(text: str) -> str:
    """In lower case, as files are named after modules. Alone it could be a keyword."""
    name = "_".join(re.findall("[a-z0-9]+", text.lower()))[-LONGEST_NAME:].lstrip("_")
    return name if name[:1].isalpha() else f"n{name}"


class FreshNames:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def fresh(self, text: str) -> str:
        name = wanted = identifier(text)
        count = 1
        while name in self._taken:
            count += 1
            name = f"{wanted}{count}"
        self._taken.add(name)
        return name


def commented(path: str) -> str:
    """A layer's path, for a comment. Spaces are escaped too: tools obey phrases such as `synthesis off`."""
    return re.sub(
        "[^A-Za-z0-9_.#-]", lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), path
    )


def number(value: int, bits: int) -> str:
    """Modulo 2^bits."""
    is_negative = -(1 << bits - 1) <= value < 0
    return f"-{bits}'d{-value}" if is_negative else f"{bits}'d{value % (1 << bits):d}"


def declared(kind: str, name: str, bits: int, signed: bool = False) -> str:
    return " ".join(filter(None, (kind, "signed" * signed, f"[{bits - 1}:0]" * (bits > 1), name)))


def instance(module: str, name: str, parameters: Mapping[str, object], ports: Mapping[str, str]) -> list[str]:
    def listed(pairs: Mapping[str, object]) -> list[str]:
        return ",\n".join(f"    .{key}({value})" for key, value in pairs.items()).splitlines()

    opening = [f"{module} #(", *listed(parameters), f") {name} ("] if parameters else [f"{module} {name} ("]
    return [*opening, *listed(ports), ");"]


def bit_table(fields: Iterable[tuple[np.ndarray, int]]) -> np.ndarray:
    """[rows, bits], lowest first, from fields: values [rows, ...] with their width."""
    columns = [
        np.stack([(values >> bit & 1).astype(np.uint8) for bit in range(bits)], -1).reshape(len(values), -1)
        for values, bits in fields
    ]
    return np.concatenate(columns, axis=1)


def hex_lines(table: np.ndarray, about: str) -> str:
    """A `bit_table` for `$readmemh`."""
    digits = -(-table.shape[1] // 4)
    words = np.packbits(table, axis=1, bitorder="little")[:, ::-1]
    return "\n".join([f"// {about}", *(word.tobytes().hex()[-digits:] for word in words), ""])
