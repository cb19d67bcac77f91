"""Drop terms that are multiplied by zero, with all that only they need.

A surrogate gradient leaves one in step(u) + (u - u.detach()) * slope(u), and so does a gate that is shut.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from snn_deploy import ir

ZERO = "zero term"


def drop_zero_terms(graph: ir.Graph) -> ir.Graph:
    """Every layer of neurons stays, since a trace records it."""
    nodes = [_simplified(graph, node) for node in graph.nodes]
    if nodes == list(graph.nodes):
        return graph
    simpler = graph.with_nodes(nodes)
    return simpler if len(simpler.spiking) == len(graph.spiking) else graph


def _simplified(graph: ir.Graph, node: ir.Node) -> ir.Node:
    zeros = [graph.bounds[name][:2] == (0, 0) for name in node.inputs]
    if isinstance(node, ir.Add) and any(zeros) and not all(zeros):
        return replace(node, inputs=tuple(n for n, zero in zip(node.inputs, zeros, strict=True) if not zero))
    if not isinstance(node, ir.Cell | ir.Elementwise):
        return node
    given = {argument for argument, zero in zip(node.formula.arguments, zeros, strict=True) if zero}
    same, instructions = _shortcuts(node.formula, given)
    if len(instructions) == len(node.formula.instructions):
        return node
    result = same.get(node.formula.result, node.formula.result)
    updates = {s: same.get(v, v) for s, v in node.updates.items()} if isinstance(node, ir.Cell) else {}
    needed = _needed(result, instructions, updates)
    constants = {**node.formula.constants, ZERO: ir.per_element(0, (1, *node.shape))}
    sources = dict(zip(node.formula.arguments, node.inputs, strict=True))
    sources = {argument: name for argument, name in sources.items() if argument in needed} or sources
    formula = ir.Formula(
        arguments=tuple(sources),
        constants={name: values for name, values in constants.items() if name in needed},
        instructions=tuple(each for each in instructions if each.result in needed),
        result=result,
    )
    if isinstance(node, ir.Elementwise):
        return replace(node, formula=formula, inputs=tuple(sources.values()))
    initial = {state: values for state, values in node.initial.items() if state in needed}
    updates = {state: updates[state] for state in initial}
    return replace(node, formula=formula, inputs=tuple(sources.values()), initial=initial, updates=updates)


def _shortcuts(formula: ir.Formula, zeros: set[str]) -> tuple[dict[str, str], list[ir.Instruction]]:
    """The names that stand for another, or for zero; and the instructions that are still to be computed."""
    same = dict.fromkeys([*zeros, *(name for name, x in formula.constants.items() if not np.any(x))], ZERO)
    instructions = []
    for result, function, operands in formula.instructions:
        match function, *(same.get(name, name) for name in operands):
            case ("mul", a, b) if ZERO in (a, b):
                same[result] = ZERO
            case ("div" | "neg", a, *_) if a == ZERO:
                same[result] = ZERO
            case ("sub", a, b) if a == b:
                same[result] = ZERO
            case ("add" | "sub", a, b) if b == ZERO:
                same[result] = a
            case ("add", a, b) if a == ZERO:
                same[result] = b
            case (_, *rest):
                instructions.append(ir.Instruction(result, function, tuple(rest)))
    return same, instructions


def _needed(result: str, instructions: list[ir.Instruction], updates: Mapping[str, str]) -> set[str]:
    reads = {each.result: each.operands for each in instructions} | {s: (v,) for s, v in updates.items()}
    needed, waiting = set(), [result]
    while waiting:
        if (name := waiting.pop()) not in needed:
            needed.add(name)
            waiting += reads.get(name, ())
    return needed
