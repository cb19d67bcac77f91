"""Merge chains of per-element nodes, so that each chain is one loop and needs no buffers inside."""

from collections import Counter
from dataclasses import replace

from snn_deploy import ir
from snn_deploy.ir.formula import Instruction
from snn_exporters.c.program import COPY, Pointwise, StepProgram

MAX_INSTRUCTIONS = 256  # of one loop; compilers are slow on much longer ones


def fused(program: StepProgram) -> StepProgram:
    """A copy is always read through. Any other stateless node joins its reader, if it has only one."""
    reads = Counter(name for node in program.nodes for name in node.inputs)
    nodes: dict[str, ir.Node] = {}
    for node in program.nodes:
        if isinstance(node, Pointwise):
            for argument, name in list(node.sources()):
                source = nodes[name]
                if not isinstance(source, Pointwise) or source.cell or argument in node.windows:
                    continue
                if source.formula.result in source.formula.arguments:
                    node = _read_through(node, argument, source)
                elif reads[name] == 1 and _may_join(program, source, node):
                    node = _joined(node, argument, source)
                else:
                    continue
                reads[name] -= 1
                if reads[name]:  # the source stays, so its inputs have gained a reader
                    reads.update(source.inputs)
        nodes[node.name] = node
    kept = {program.input.name, program.output.name, *program.recorded}
    return program.with_nodes(node for name, node in nodes.items() if reads[name] or name in kept)


def _may_join(program: StepProgram, source: Pointwise, reader: Pointwise) -> bool:
    """Not if it would then run at every step in place of once, or read its constants at another step."""
    runs_once = source.name in program.static and reader.name not in program.static
    on_time = source.lag == reader.lag or not source.formula.per_step
    length = len(source.formula.instructions) + len(reader.formula.instructions)
    return on_time and not runs_once and length <= MAX_INSTRUCTIONS


def _read_through(node: Pointwise, argument: str, copy: Pointwise) -> Pointwise:
    """`node` with `argument` taken from what `copy` reads."""
    [original] = (name for each, name in copy.sources() if each == copy.formula.result)
    windows = dict(node.windows)
    if copy.formula.result in copy.windows:
        windows[argument] = copy.windows[copy.formula.result]
    inputs = tuple(original if each == argument else name for each, name in node.sources())
    return replace(node, inputs=inputs, windows=windows)


def _joined(node: Pointwise, argument: str, source: Pointwise) -> Pointwise:
    """`node` with the formula of `source` in the place of `argument`."""
    first, second = source.formula, node.formula
    sources = dict([*source.sources(), *node.sources()])
    del sources[argument]
    formula = replace(
        second,
        arguments=tuple(sources),
        constants={**first.constants, **second.constants},
        instructions=(
            *first.instructions,
            Instruction(argument, COPY, (first.result,)),
            *second.instructions,
        ),
    )
    windows, origins = {**source.windows, **node.windows}, {**source.origins, **node.origins}
    return replace(node, inputs=tuple(sources.values()), formula=formula, windows=windows, origins=origins)
