"""From a graph to the float program."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.bounds import ANY
from snn_deploy.ir.formula import Formula, Instruction
from snn_deploy.passes.pipeline import TO_STREAM, run_passes
from snn_exporters.c.fusing import fused
from snn_exporters.c.program import FOREVER, Pointwise, StepProgram, Synapses, by_channel, copy_of
from snn_exporters.c.timing import needed_steps


def float_program(graph: ir.Graph) -> StepProgram:
    # The code must be right for any input, so the range of the user's data is forgotten.
    graph = run_passes(graph.with_input(levels=None), TO_STREAM)
    names = ir.Names(node.name for node in graph.nodes)
    nodes: list[ir.Node] = [graph.input]
    nodes += [part for node in graph.nodes if node is not graph.input for part in _parts(graph, node, names)]
    output = copy_of(graph[graph.output], names.fresh("output"))
    program = StepProgram(
        nodes=(*nodes, output),
        bounds={},
        recorded=tuple(node.name for node in graph.spiking),
        steps=graph.steps,
        readout=graph.readout,
        time_last=graph.output_layout is ir.Layout.TIME_LAST,
        head=float_program(graph.head) if graph.head else None,
    )
    if graph.latency and needed_steps(program)[graph.input.name].stop > graph.steps:
        program = _with_input_ended(program, names)
    return fused(replace(program, bounds={n.name: graph.bounds.get(n.name, ANY) for n in program.nodes}))


def _with_input_ended(program: StepProgram, names: ir.Names) -> StepProgram:
    """A graph that was lowered elsewhere may rely on zeros after the sample's last step."""
    frame = replace(program.input, name=names.fresh("frame"))
    return program.with_nodes(
        [frame, copy_of(frame, program.input.name, range(program.steps)), *program.nodes[1:]]
    )


def _parts(graph: ir.Graph, node: ir.Node, names: ir.Names) -> Iterator[ir.Node]:
    """A graph's node as nodes of a program. The last one keeps its name."""
    if isinstance(node, Synapses) and node.bias is not None:
        sums = replace(node, name=names.fresh(f"{node.name}.sum"), bias=None)
        bias = ir.per_element(by_channel(node, node.bias), (1, *node.shape))
        yield sums
        yield _pointwise(replace(node, inputs=(sums.name,)), _with_constants(("add", "bias", bias)))
    elif isinstance(node, ir.AvgPool) and (node.divisor != 1).any():
        totals = replace(node, name=names.fresh(f"{node.name}.sum"), divisor=ir.per_element(1, node.shape))
        division = _with_constants(("div", "divisor", node.divisor[None]))
        yield totals
        yield _pointwise(replace(node, inputs=(totals.name,)), division)
    elif isinstance(node, ir.Window):
        # Without latency no step follows the sample's last, so the window stays open for a longer stream.
        stop = FOREVER if not graph.latency and node.stop >= graph.steps else node.stop
        window = copy_of(graph[node.inputs[0]], node.name, range(node.start, stop))
        yield replace(window, path=node.path, lag=node.lag)
    elif isinstance(node, ir.Stateful):
        yield replace(_pointwise(node, node.cell.formula, node.cell.initial, node.cell.updates), cell=True)
    elif isinstance(node, ir.Valid):
        valid = (np.arange(graph.steps + 1) < graph.steps).reshape(-1, *[1] * len(node.shape))
        constants = {"valid": valid.astype(np.float32)}
        formula = Formula(arguments=(), constants=constants, instructions=(), result="valid")
        yield _pointwise(replace(node, lag=0), formula)
    elif isinstance(node, ir.Elementwise):
        yield _pointwise(node, node.formula)
    elif isinstance(node, ir.Affine):
        yield _pointwise(node, _affine(node))
    elif isinstance(node, ir.Add | ir.Product):
        yield _pointwise(node, _combining("add" if isinstance(node, ir.Add) else "mul", len(node.inputs)))
    else:
        yield node


def _affine(node: ir.Affine) -> Formula:
    operations = []
    if (node.scale != 1).any():
        operations.append(("mul", "scale", node.scale))
    if node.offset.any():
        operations.append(("add", "offset", node.offset))
    return _with_constants(*operations)


def _combining(function: str, count: int) -> Formula:
    """The sum or the product of `count` arguments."""
    arguments = tuple(f"x{index}" for index in range(count))
    result, instructions = arguments[0], []
    for index, argument in enumerate(arguments[1:], start=1):
        instructions.append(Instruction(f"y{index}", function, (result, argument)))
        result = f"y{index}"
    return Formula(arguments=arguments, constants={}, instructions=tuple(instructions), result=result)


def _with_constants(*operations: tuple[str, str, np.ndarray]) -> Formula:
    """A formula of one argument. Each operation is a function, with the name and the values of a constant."""
    result, instructions = "x", []
    for function, name, _ in operations:
        instructions.append(Instruction(f"with_{name}", function, (result, name)))
        result = f"with_{name}"
    constants = {name: values for _, name, values in operations}
    return Formula(arguments=("x",), constants=constants, instructions=tuple(instructions), result=result)


def _pointwise(
    node: ir.Node,
    formula: Formula,
    initial: Mapping[str, np.ndarray] | None = None,
    updates: Mapping[str, str] | None = None,
) -> Pointwise:
    """`formula` in the place of `node`, with the node's name put before each of its own."""

    def own(name: str) -> str:
        return f"{node.name}:{name}"

    instructions = [
        Instruction(own(result), function, tuple(map(own, operands)))
        for result, function, operands in formula.instructions
    ]
    return Pointwise(
        name=node.name,
        path=node.path,
        shape=node.shape,
        inputs=node.inputs,
        lag=node.lag,
        formula=Formula(
            arguments=tuple(map(own, formula.arguments)),
            constants={own(name): values for name, values in formula.constants.items()},
            instructions=tuple(instructions),
            result=own(formula.result),
        ),
        initial={own(name): values for name, values in (initial or {}).items()},
        origins={each.result: node.path for each in instructions},
        updates={own(name): own(value) for name, value in (updates or {}).items()},
    )
