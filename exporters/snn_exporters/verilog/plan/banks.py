"""Memories, and which of them share a block RAM. One layer runs at a time, so most can."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

import numpy as np

# The widths and depths of an 18-kbit block, as the ECP5 and AMD's 7 series have it.
BLOCK_SHAPES = ((1, 16384), (2, 8192), (4, 4096), (9, 2048), (18, 1024), (36, 512))
MOST_SHARED_BLOCKS = 16  # a deeper memory saves little, and is slow


def address_bits(depth: int) -> int:
    return max((depth - 1).bit_length(), 1)


class Port(NamedTuple):
    """The signals `name`_read or `name`_write of a `layer`. Ports of one `user` never act in one cycle."""

    layer: str
    name: str
    user: str


@dataclass(eq=False)
class Memory:
    """`contents` are bits, [depth, width] with the lowest first, if it is never written."""

    layer: str
    name: str
    width: int
    depth: int
    contents: np.ndarray | None = None
    readers: list[Port] = field(default_factory=list)
    writer: Port | None = None

    @property
    def address_bits(self) -> int:
        return address_bits(self.depth)

    def copy_for(self, reader: Port) -> int:
        """A block has one port to read from, so each further user in a layer needs a copy."""
        users = dict.fromkeys(each.user for each in self.readers if each.layer == reader.layer)
        return list(users).index(reader.user)

    @property
    def copies(self) -> int:
        return 1 + max(map(self.copy_for, self.readers), default=-1)

    @property
    def bits(self) -> int:
        return self.width * self.depth * self.copies


@dataclass(eq=False)
class Bank:
    """One physical memory, with its `parts` one behind another."""

    parts: list[Memory]

    @property
    def width(self) -> int:
        return max(part.width for part in self.parts)

    @property
    def depth(self) -> int:
        return sum(part.depth for part in self.parts)

    @property
    def blocks(self) -> int:
        return min(ceil(self.width / width) * ceil(self.depth / depth) for width, depth in BLOCK_SHAPES)

    @property
    def contents(self) -> np.ndarray | None:
        tables = [part.contents for part in self.parts if part.contents is not None]
        padded = [np.pad(table, ((0, 0), (0, self.width - table.shape[1]))) for table in tables]
        return np.concatenate(padded) if padded else None

    def start_of(self, memory: Memory) -> int:
        return sum(part.depth for part in self.parts[: self.parts.index(memory)])


def in_banks(memories: Iterable[Memory]) -> list[Bank]:
    """Largest first, each joins the bank where it saves the most blocks. What nothing reads is left out."""
    banks: list[Bank] = []
    for memory in sorted((each for each in memories if each.readers), key=lambda each: -each.bits):
        savings = {bank: _saving(bank, memory) for bank in banks}
        if any(savings.values()):
            max(savings, key=savings.__getitem__).parts.append(memory)
        else:
            banks.append(Bank([memory]))
    return banks


def _saving(bank: Bank, memory: Memory) -> int:
    joined = Bank([*bank.parts, memory])
    if joined.blocks > MOST_SHARED_BLOCKS or not all(_can_share(part, memory) for part in bank.parts):
        return 0
    return max(bank.blocks + Bank([memory]).blocks - joined.blocks, 0)


def _can_share(a: Memory, b: Memory) -> bool:
    if (a.writer is None) != (b.writer is None) or max(a.copies, b.copies) > 1:
        return False
    written_at_once = a.writer and b.writer and a.writer.layer == b.writer.layer
    read_at_once = any(x.layer == y.layer and x.user != y.user for x in a.readers for y in b.readers)
    return not (written_at_once or read_at_once)
