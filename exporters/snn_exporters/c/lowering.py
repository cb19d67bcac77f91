"""From a graph to the float program."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.bounds import ANY
from snn_deploy.ir.formula import Formula, Instruction
from snn_deploy.passes.pipeline import TO_STREAM, run_passes
from snn_exporters.c.fusing import fused
from snn_exporters.c.program import FOREVER, Pointwise, Program, Synapses, copy_of
from snn_exporters.c.timing import needed_steps

PASSES = TO_STREAM


def float_program(graph: ir.Graph) -> Program:
    # The code must be right for any input, so the range of the user's data is forgotten.
    graph = run_passes(graph.with_input(levels=None), PASSES)
    names = ir.Names(node.name for node in graph.nodes)
    nodes: list[ir.Node] = [graph.input]
    nodes += [part for node in graph.nodes if node is not graph.input for part in _parts(graph, node, names)]
    output = copy_of(graph[graph.output], names.fresh("output"))
    program = Program(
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


def _with_input_ended(program: Program, names: ir.Names) -> Program:
    """A graph that was lowered elsewhere may rely on zeros after the sample's last step."""
    frame = replace(program.input, name=names.fresh("frame"))
    return program.with_nodes(
        [frame, copy_of(frame, program.input.name, range(program.steps)), *program.nodes[1:]]
    )


def _parts(graph: ir.Graph, node: ir.Node, names: ir.Names) -> Iterator[ir.Node]:
    """The last part keeps the node's name."""
    if isinstance(node, Synapses) and node.bias is not None:
        yield (sums := replace(node, name=names.fresh(f"{node.name}.sum"), bias=None))
        trailing = len(node.shape) - 1 if isinstance(node, ir.Conv) else 0
        bias = ir.per_element(node.bias.reshape(-1, *[1] * trailing), (1, *node.shape))
        yield _pointwise(replace(node, inputs=(sums.name,)), _chain(("add", "bias", bias)))
    elif isinstance(node, ir.AvgPool) and (node.divisor != 1).any():
        ones = ir.per_element(1, node.shape)
        yield (pool := replace(node, name=names.fresh(f"{node.name}.sum"), divisor=ones))
        yield _pointwise(replace(node, inputs=(pool.name,)), _chain(("div", "divisor", node.divisor[None])))
    elif isinstance(node, ir.Window):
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
    elif formula_of_node := _formula(node):
        yield _pointwise(node, formula_of_node)
    else:
        yield node


def _formula(node: ir.Node) -> Formula | None:
    if isinstance(node, ir.Elementwise):
        return node.formula
    if isinstance(node, ir.Affine):
        links = [("mul", "scale", node.scale)] if (node.scale != 1).any() else []
        return _chain(*links, *([("add", "offset", node.offset)] if node.offset.any() else []))
    if not isinstance(node, ir.Add | ir.Product):
        return None
    arguments = tuple(f"x{index}" for index in range(len(node.inputs)))
    function, result, instructions = "add" if isinstance(node, ir.Add) else "mul", arguments[0], []
    for index, argument in enumerate(arguments[1:], start=1):
        instructions.append(Instruction(f"y{index}", function, (result, argument)))
        result = f"y{index}"
    return Formula(arguments=arguments, constants={}, instructions=tuple(instructions), result=result)


def _chain(*links: tuple[str, str, np.ndarray]) -> Formula:
    """Each link is a function, and the name and the values of its second operand."""
    result, instructions = "x", []
    for function, name, _ in links:
        instructions.append(Instruction(f"with_{name}", function, (result, name)))
        result = f"with_{name}"
    constants = {name: values for _, name, values in links}
    return Formula(arguments=("x",), constants=constants, instructions=tuple(instructions), result=result)


def _pointwise(
    node: ir.Node,
    formula: Formula,
    initial: Mapping[str, np.ndarray] | None = None,
    updates: Mapping[str, str] | None = None,
) -> Pointwise:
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
