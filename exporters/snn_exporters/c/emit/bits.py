"""Spikes as bits, 32 to a word: for delay lines, for lists of events, and for logic such as a shift's."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.program import COPY, Phase, Pointwise, Program, Synapses, copy_of

WORD_BITS = 32
MOST_LOGIC_INPUTS = 4


def with_packed_spikes(program: Program, channels_last: set[str]) -> tuple[Program, set[str]]:
    """The nodes that give words: pure logic, and a new copy of any other spikes for those that want words."""
    stepped = [each.node for each in program.during(Phase.ONCE, Phase.STEP)]
    packed = {node.name for node in stepped[:-1] if _is_logic(program, node, channels_last)}
    names, copies = ir.Names(node.name for node in program.nodes), dict[str, ir.Node]()

    def as_words(name: str) -> str:
        if not _is_binary(program, name) or name in packed or isinstance(program[name], ir.Delay):
            return name
        if name not in copies:
            copies[name] = copy_of(program[name], names.fresh(f"{name}.bits"))
        return copies[name].name

    changed = {
        node.name: replace(node, inputs=tuple(map(as_words, node.inputs)))
        for node in stepped
        if node.name in packed or isinstance(node, ir.Delay | Synapses)
    }
    nodes = (
        each
        for node in program.nodes
        for each in (changed.get(node.name, node), copies.get(node.name))
        if each
    )
    bounds = {copy.name: program.bounds[name] for name, copy in copies.items()}
    return program.with_nodes(nodes, bounds), packed | bounds.keys()


def _is_binary(program: Program, name: str) -> bool:
    """A delay is held as its source is."""
    node = program[name]
    return program.bounds[node.inputs[0] if isinstance(node, ir.Delay) else name].binary


def _is_logic(program: Program, node: ir.Node, channels_last: set[str]) -> bool:
    """Whether each of its spikes depends on nothing but the spikes in the same place of its inputs."""
    if not isinstance(node, Pointwise) or node.cell or node.formula.per_step or node.name in program.recorded:
        return False
    layout = node.shape, node.name in channels_last
    return (
        0 < len(node.inputs) <= MOST_LOGIC_INPUTS
        and all(_is_binary(program, name) for name in (node.name, *node.inputs))
        and all((program[name].shape, name in channels_last) == layout for name in node.inputs)
        and all(each.function == COPY or each.function in ir.FUNCTIONS for each in node.formula.instructions)
    )


def terms_of(node: Pointwise, integer: bool) -> Iterator[tuple[list[str], np.ndarray]]:
    """The formula as an exclusive or of terms. Each is an and of some arguments, within its mask."""
    arguments, dtype = node.formula.arguments, torch.int64 if integer else torch.float32
    constants = {name: torch.tensor(values, dtype=dtype) for name, values in node.formula.constants.items()}

    def apply(function: str, operands: list[torch.Tensor]) -> torch.Tensor:
        return operands[0] if function == COPY else ir.FUNCTIONS[function].evaluate(*operands).to(dtype)

    masks: dict[frozenset[str], np.ndarray] = {}
    for spikes in product((0, 1), repeat=len(arguments)):  # a set of arguments comes after its subsets
        given = dict(zip(arguments, torch.tensor(spikes, dtype=dtype), strict=True))
        result = node.formula.run(constants | given, apply)[node.formula.result]
        firing = [name for name in arguments if given[name]]
        mask = np.broadcast_to(result.numpy() != 0, (1, *node.shape))[0].copy()
        for others, earlier in masks.items():
            if others.issubset(firing):
                mask ^= earlier
        if mask.any():
            masks[frozenset(firing)] = mask
            yield firing, mask


def repeating_words(mask: np.ndarray) -> np.ndarray:
    """The fewest words that give the flat `mask` when they are repeated."""
    padded = np.resize(mask, mask.size + -mask.size % WORD_BITS)
    words = np.packbits(padded, bitorder="little").view("<u4").astype(np.uint32)
    periods = (n for n in np.flatnonzero(words == words[0])[1:] if (words[n:] == words[:-n]).all())
    return words[: next(periods, len(words))]
