"""The tables of a layer's weights, in each layout.

Integers are stored in pairs, one in each half of a word, and raised by half of their range so that none is
negative. A shift and a mask then give two weights, and one 32-bit addition adds both.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import ceil
from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.program import Program, Synapses
from snn_exporters.c import costs
from snn_exporters.c.costs import BLOCK, FLOAT_BITS, WINDOW_BLOCK, InputKind, WeightLayout
from snn_exporters.c.emit.text import unsigned

HALF = 16  # bits
SIGN_BITS = np.uint32(0x80808080)


class Field(NamedTuple):
    """In each half of `word`, `width` bits at `shift` are those of a weight from its bit `place` up."""

    word: int
    shift: int
    width: int
    place: int

    @property
    def mask(self) -> int:
        return ((1 << self.width) - 1) * 0x10001


@dataclass(frozen=True)
class Packing:
    """Where `count` pairs of weights lie in the words of one row."""

    bits: int
    count: int

    @property
    def words(self) -> int:
        return ceil(self.count * self.bits / HALF)

    @property
    def zero(self) -> int:
        return 1 << self.bits - 1

    @cached_property
    def pairs(self) -> list[list[Field]]:
        """Neighbouring pairs lie in neighbouring words, as vectors want. At 6 bits, some are split."""
        whole, words = HALF // self.bits * self.bits, range(self.words)
        starts = range(0, whole, self.bits)
        free = [(word, start + bit) for start in starts for word in words for bit in range(self.bits)]
        free += [(word, bit) for word in words for bit in range(whole, HALF)]
        return [list(_fields(free[pair * self.bits :][: self.bits])) for pair in range(self.count)]

    @property
    def by_word(self) -> list[int]:
        """The pairs, in the order that holds a word in a register for the shortest time."""
        return sorted(range(self.count), key=lambda pair: self.pairs[pair][-1].word)

    def packed(self, pairs: np.ndarray) -> np.ndarray:
        """From [..., count, 2] to [..., words]."""
        raised = (pairs.astype(np.int32) + self.zero).astype(np.uint32)
        both = raised[..., 0] | raised[..., 1] << np.uint32(HALF)
        words = np.zeros((*pairs.shape[:-2], self.words), np.uint32)
        for pair, fields in enumerate(self.pairs):
            for each in fields:
                words[..., each.word] |= (both[..., pair] >> each.place & each.mask) << each.shift
        return words


def _fields(bits: list[tuple[int, int]]) -> Iterator[Field]:
    place = 0
    for word, run in groupby(bits, key=lambda bit: bit[0]):
        shifts = [shift for _, shift in run]
        yield Field(word, shifts[0], len(shifts), place)
        place += len(shifts)


@dataclass(frozen=True, eq=False)
class Weights:
    """A layer's `matrices`, [groups x taps, inputs, outputs]. `density` of its `inputs` are not zero."""

    matrices: np.ndarray
    layout: WeightLayout
    inputs: InputKind
    density: float
    limits: tuple[int, int] | None = None  # that the layer itself must keep its inputs in

    @cached_property
    def bits(self) -> int:
        return costs.bits_of(self.matrices)

    @property
    def is_packed(self) -> bool:
        return self.bits != FLOAT_BITS and self.layout in (
            WeightLayout.ROWS,
            WeightLayout.BLOCKS,
            WeightLayout.WINDOWS,
        )

    @property
    def words(self) -> str:
        """How they are stored."""
        bits = self.bits if self.is_packed else max(self.bits, 8)
        skipped = {WeightLayout.BLOCKS: " without zero blocks", WeightLayout.SINGLE: " without zeros"}.get(
            self.layout, ""
        )
        return f"{'float' if bits == FLOAT_BITS else f'{bits}-bit'} weights{skipped}"

    def row_size(self, width: int) -> int:
        """The items of the table that `width` weights take."""
        return Packing(self.bits, ceil(width / 2)).words if self.is_packed else width

    def rows(self, signed: bool) -> np.ndarray:
        """[matrices, ...]: block after block, and in a block one row for each input."""
        return np.hstack([block.reshape(len(block), -1) for block in self._blocks(signed)])

    def kept_rows(self, signed: bool) -> dict[str, np.ndarray]:
        """The same without zero blocks. An input's slot is 0, or its row in the block, counted from 1."""
        kept, blocks = costs.kept_blocks(self.matrices).swapaxes(1, 2), self._blocks(signed)
        parts = [
            blocks[block][matrix, kept[matrix, block]].ravel() for matrix, block in np.ndindex(kept.shape[:2])
        ]
        starts = np.cumsum([0, *map(len, parts[:-1])])
        return {
            "weight": np.concatenate(parts),
            "starts": unsigned(starts),
            "slots": unsigned(kept.cumsum(2) * kept),
        }

    def singly(self) -> dict[str, np.ndarray]:
        """Compressed sparse rows."""
        rows = self.matrices.reshape(-1, self.matrices.shape[2])
        starts = np.cumsum([0, *np.count_nonzero(rows, axis=1)])
        return {"starts": unsigned(starts), "columns": unsigned(rows.nonzero()[1]), "weight": rows[rows != 0]}

    def windows(self) -> np.ndarray:
        """Block after block, and in a block one row for each two inputs."""
        outputs = self.matrices.shape[2]
        pairs = _even(self.matrices.reshape(-1, outputs).T).reshape(outputs, -1, 2).swapaxes(0, 1)
        blocks = (pairs[:, first : first + WINDOW_BLOCK] for first in range(0, outputs, WINDOW_BLOCK))
        return np.concatenate([Packing(self.bits, block.shape[1]).packed(block).ravel() for block in blocks])

    def _blocks(self, signed: bool) -> list[np.ndarray]:
        """With `signed`, the bytes of whole blocks are not raised."""
        blocks = np.split(self.matrices, range(BLOCK, self.matrices.shape[2], BLOCK), axis=2)
        if not self.is_packed:
            return blocks
        packed = []
        for block in blocks:
            pairs = _even(block).reshape(*block.shape[:2], -1, 2)
            words = Packing(self.bits, pairs.shape[2]).packed(pairs)
            packed.append(words ^ SIGN_BITS if signed and block.shape[2] == BLOCK else words)
        return packed


def _even(values: np.ndarray) -> np.ndarray:
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])


def weights_of(
    program: Program, node: Synapses, input_density: float, limits: tuple[int, int] | None
) -> Weights:
    weight = node.weight.astype(np.int8 if program.integer else np.float32)
    groups = node.groups if isinstance(node, ir.Conv) else 1
    source = behind_reshapes(program, node.inputs[0])
    inputs = _inputs(program, source)
    usual = 1 if inputs is InputKind.ANALOG else costs.USUAL_DENSITY
    density = input_density if source is program.input else usual
    layout = costs.cheapest(weight, inputs, groups, density).layout
    return Weights(costs.matrices_of(weight, groups), layout, inputs, density, limits)


def behind_reshapes(program: Program, name: str) -> ir.Node:
    node = program[name]
    while isinstance(node, ir.Reshape):
        node = program[node.inputs[0]]
    return node


def has_event_input(program: Program) -> bool:
    return isinstance(program.input, ir.Input) and program.input.signal is ir.Signal.SPIKES


def _inputs(program: Program, source: ir.Node) -> InputKind:
    bounds = program.bounds[source.name]
    if bounds.binary:
        return InputKind.SPIKES
    if program.integer and bounds.low >= 0 and bounds.high <= costs.MOST_IN_A_COUNT:
        return InputKind.COUNTS
    return (
        InputKind.VALUES
        if has_event_input(program) or _follows_neurons(program, source)
        else InputKind.ANALOG
    )


def _follows_neurons(program: Program, node: ir.Node) -> bool:
    seen, waiting = {node.name}, [node.name]
    while waiting:
        if (name := waiting.pop()) in program.recorded:
            return True
        waiting += set(program[name].inputs) - seen
        seen.update(program[name].inputs)
    return False
