"""Changes to a program that give the same bits in fewer instructions."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from snn_deploy import ir
from snn_deploy.program import Pointwise, Program, Synapses
from snn_exporters.c.emit.weights import behind_reshapes

MOST_EVENTS = 2**15 - 1  # in one step, so that any count is an input that the bounds allow for
WORD_RANGE = np.iinfo(np.int32)
LARGEST_WEIGHT = 128


def readers_of(program: Program, source: ir.Node) -> Iterator[ir.Node]:
    """Through any reshapes, which are left out."""
    for node in program.nodes:
        reads_it = any(behind_reshapes(program, name) is source for name in node.inputs)
        if reads_it and not isinstance(node, ir.Reshape):
            yield node


def without_clamps_of_events(program: Program) -> tuple[Program, dict[str, tuple[int, int]]]:
    """A wide layer's input is clamped, lest its sums overflow. That pass over the frame goes.

    By layer, this gives the range that it must itself keep each count in, which costs a silent input nothing.
    A list of events needs no range: it is too short to overflow.
    """
    limits: dict[str, tuple[int, int]] = {}
    bypassed, reach = {}, MOST_EVENTS * LARGEST_WEIGHT
    for node in readers_of(program, program.input):
        ends, layers = _only_clamp(node), list(readers_of(program, node))
        sums = (program.bounds[layer.name] for layer in layers)
        has_room = all(each.low <= -reach and reach <= each.high for each in sums)
        if ends and has_room and all(isinstance(layer, Synapses) for layer in layers):
            limits |= {layer.name: ends for layer in layers}
            bypassed[node.name] = node.inputs[0]
    kept = (node for node in program.nodes if node.name not in bypassed)
    nodes = (replace(node, inputs=tuple(bypassed.get(name, name) for name in node.inputs)) for node in kept)
    return program.with_nodes(nodes), limits


def _only_clamp(node: ir.Node) -> tuple[int, int] | None:
    if not isinstance(node, Pointwise) or node.varies_in_time or len(node.formula.instructions) != 1:
        return None
    [(_, function, (_, *ends))], constants = node.formula.instructions, node.formula.constants
    if function != "clamp" or any(name not in constants or constants[name].size > 1 for name in ends):
        return None
    low, high = (int(constants[name].item()) for name in ends)
    return low, high


def with_weights_in_memory_order(
    program: Program, channels_last: Collection[str]
) -> tuple[Program, set[str]]:
    """A map that is flattened for linear layers stays as it lies, and their weights are reordered instead.

    It also gives those reshapes.
    """
    changed: dict[str, ir.Node] = {}
    unmoved = set()
    for node in program.nodes:
        flattens_map = (
            isinstance(node, ir.Reshape) and len(node.shape) == 1 and node.inputs[0] in channels_last
        )
        readers = [each for each in program.nodes if node.name in each.inputs] if flattens_map else []
        layers = [each for each in readers if isinstance(each, ir.Linear)]
        if layers and len(layers) == len(readers):
            order = np.moveaxis(
                np.arange(node.shape[0]).reshape(program[node.inputs[0]].shape), 0, -1
            ).ravel()
            changed |= {layer.name: replace(layer, weight=layer.weight[:, order]) for layer in layers}
            unmoved.add(node.name)
    return program.with_nodes(changed.get(node.name, node) for node in program.nodes), unmoved


def with_early_biases(node: Pointwise, program: Program) -> ir.Formula:
    """((x + half) >> k) + bias becomes (x + (half + (bias << k))) >> k, where a word holds that."""
    constants = dict(node.formula.constants)
    steps = {each.result: each for each in node.formula.instructions}
    uses = uses_in(node)

    def sole_source(name: str, function: str) -> ir.Instruction | None:
        step = steps.get(name)
        takes_a_constant = step and step.function == function and step.operands[1] in constants
        return step if takes_a_constant and uses[name] == 1 else None

    for result, function, operands in node.formula.instructions:
        if function != "add" or operands[1] not in constants:
            continue
        shift = sole_source(operands[0], "shift")
        rounding = shift and sole_source(shift.operands[0], "add")
        if not shift or not rounding or rounding.operands[0] not in program.bounds:
            continue
        x, half = rounding.operands
        early = constants[half] + (constants[operands[1]].astype(np.int64) << constants[shift.operands[1]])
        low, high, _ = program.bounds[x]
        if WORD_RANGE.min < min(low, 0) + early.min() and max(high, 0) + early.max() <= WORD_RANGE.max:
            constants[name := f"{result} early bias"] = early
            steps[rounding.result] = ir.Instruction(rounding.result, "add", (x, name))
            steps[result] = ir.Instruction(result, "shift", shift.operands)
            del steps[shift.result]
    return replace(node.formula, constants=constants, instructions=tuple(steps.values()))


def uses_in(node: Pointwise) -> Counter[str]:
    """How often each name is read for the result and the states. Compilers warn of any other variable."""
    uses = Counter([node.formula.result, *node.updates.values()])
    for result, _, operands in reversed(node.formula.instructions):
        if result in uses:
            uses.update(operands)
    return uses
