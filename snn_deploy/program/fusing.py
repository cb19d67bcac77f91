"""For a back end that prints loops: weights and pools only add, and each chain of arithmetic is one loop."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from snn_deploy import ir
from snn_deploy.ir.bounds import ANY
from snn_deploy.program.nodes import ALWAYS, COPY, Pointwise, Synapses, by_channel, in_place_of, is_copy
from snn_deploy.program.program import Program

MAX_INSTRUCTIONS = 256  # of one loop; compilers are slow on much longer ones


def fused(program: Program) -> Program:
    """Biases and divisors become `Pointwise` nodes, and those merge, so that a bias is in its neuron's loop.

    A copy is always read through. Any other node without state joins its reader, if it has only one.
    """
    program = _with_bare_sums(program)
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
        elif isinstance(node, Synapses) and _is_open_copy(program, copy := nodes[node.inputs[0]], node):
            node = replace(node, inputs=copy.inputs)
            reads[copy.name] -= 1
            if reads[copy.name]:
                reads.update(copy.inputs)
        nodes[node.name] = node
    kept = {program.input.name, program.result.name, *program.recorded}
    return program.with_nodes(node for name, node in nodes.items() if reads[name] or name in kept)


def _with_bare_sums(program: Program) -> Program:
    names = ir.Names(node.name for node in program.nodes)
    nodes = [part for node in program.nodes for part in _parts(node, names)]
    return program.with_nodes(nodes, {node.name: ANY for node in nodes if node.name not in program.bounds})


def _parts(node: ir.Node, names: ir.Names) -> Iterator[ir.Node]:
    """The last one keeps the node's name."""
    sums: ir.Node
    if isinstance(node, Synapses) and node.bias is not None:
        sums = replace(node, name=names.fresh(f"{node.name}.sum"), bias=None)
        rest = ir.Formula.in_turn(
            ("add", "bias", ir.per_element(by_channel(node, node.bias), (1, *node.shape)))
        )
    elif isinstance(node, ir.AvgPool) and (node.divisor != 1).any():
        sums = replace(node, name=names.fresh(f"{node.name}.sum"), divisor=ir.per_element(1, node.shape))
        rest = ir.Formula.in_turn(("div", "divisor", node.divisor[None]))
    else:
        yield node
        return
    yield from (sums, in_place_of(replace(node, inputs=(sums.name,)), rest))


def _is_open_copy(program: Program, source: ir.Node, reader: ir.Node) -> bool:
    """Whether `source` gives its one input as it is, in every step in which `reader` runs."""
    if not is_copy(source):
        return False
    window, steps = source.windows.get(source.formula.result, ALWAYS), program.statements[reader.name].steps
    return window.start <= steps.start and steps.stop <= window.stop


def _may_join(program: Program, source: Pointwise, reader: Pointwise) -> bool:
    if reader.name == program.result.name:  # in integers, its scale then follows from the result alone
        return False
    runs_as_often = program.statements[source.name].phase is program.statements[reader.name].phase
    reads_same_rows = source.origin == reader.origin or not source.formula.per_step
    length = len(source.formula.instructions) + len(reader.formula.instructions)
    return runs_as_often and reads_same_rows and length <= MAX_INSTRUCTIONS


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
            ir.Instruction(argument, COPY, (first.result,)),
            *second.instructions,
        ),
    )
    windows, paths = {**source.windows, **node.windows}, {**source.paths, **node.paths}
    return replace(node, inputs=tuple(sources.values()), formula=formula, windows=windows, paths=paths)
