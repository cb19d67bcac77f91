"""A whole plug-in that prints the shared integer program as a NumPy script, with an option of its own."""

import runpy
from typing import Annotated

from pydantic import Field

from snn_deploy import ir
from snn_deploy.integers import integer_program
from snn_deploy.program import ALWAYS, Phase, Pointwise, Widths
from snn_deploy.targets import ProgramTarget, Written

FUNCTIONS = {
    "copy": "{}",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "gt": "1 * ({} > {})",
    "ge": "1 * ({} >= {})",
    "where": "np.where({}, {}, {})",
    "shift": "{} >> {}",
    "clamp": "np.clip({}, {}, {})",
    "scale": "({0} * {1} + (1 << {2}) // 2) >> {2}",
    "scale_clamp": "np.clip(({0} * {1} + (1 << {2}) // 2) >> {2}, *STATE_RANGE)",
}


def lines_of(node):
    """`v` holds the values of this step by name, `past` those of each step, and `state` the neurons'."""
    zeros = f"np.zeros((len(x), *{node.shape}), int)"
    if isinstance(node, ir.Input):
        yield f"v[{node.name!r}] = {'x' if node.static else 'x[:, step]'}"
    elif isinstance(node, ir.Linear):
        yield f"v[{node.name!r}] = v[{node.inputs[0]!r}] @ np.array({node.weight.T.tolist()})"
    elif isinstance(node, ir.Delay):
        earlier = f"past[-{node.steps}][{node.inputs[0]!r}]"
        yield f"v[{node.name!r}] = {earlier} if step >= {node.steps} else {zeros}"
    elif isinstance(node, Pointwise):
        for name, rows in node.formula.constants.items():
            yield f"v[{name!r}] = np.take({rows.tolist()}, step - {node.origin}, 0, mode='clip')"
        for name, first in node.initial.items():
            yield f"v[{name!r}] = state.get({name!r}, np.array({first.tolist()}))"
        for name, source in node.sources():
            yield f"v[{name!r}] = v[{source!r}] if step in {node.windows.get(name, ALWAYS)} else 0"
        for name, function, operands in node.formula.instructions:
            yield f"v[{name!r}] = " + FUNCTIONS[function].format(*(f"v[{each!r}]" for each in operands))
        yield from (f"state[{name!r}] = v[{value!r}]" for name, value in node.updates.items())
        yield f"v[{node.name!r}] = v[{node.formula.result!r}] + {zeros}"


def script_of(program):
    yield from ("import numpy as np", f"STATE_RANGE = {program.widths.state_range}", "def run(x):")
    yield from (" v, state, past = {}, {}, []", f" for step in range({program.steps + program.latency}):")
    for node, _, steps in program.during(Phase.ONCE, Phase.STEP):
        yield f"  if step in {steps}:"
        yield from (f"   {line}" for line in lines_of(node))
    yield "  past.append(dict(v))"
    yield " def kept(name, steps): return np.stack([past[step][name] for step in steps])"
    outputs = f"kept({program.output.name!r}, {program.collect.steps})"
    result = {
        "sum": ".sum(0)",
        "last": "[-1]",
        "steps": f".transpose(1, {'2, 0' if program.collect.time_last else '0, 2'})",
    }
    yield f" spikes = {{name: kept(name, steps) for name, steps in {dict(program.recorded)}.items()}}"
    yield f" return {outputs}{result[program.collect.how]}, spikes"


class PrintedChip(ProgramTarget):
    bits: Annotated[int, Field(ge=2, le=16, description="The bits of a weight.")] = 8

    precisions = ("fixed",)
    operations = (ir.Input, ir.Linear, ir.Neuron, ir.Integrator, ir.Affine, ir.Add, ir.Shift, ir.Delay)
    holds_head = False

    def quantise(self, graph, calibration, precision):
        return integer_program(graph, calibration, Widths(weight=self.bits), cure="Use --target onnx.")

    def write(self, job, path):
        path.write_text("\n".join(script_of(job.fixed.program)) + "\n", encoding="utf-8")
        return Written(notes=("Not run on silicon.",))

    def run(self, job, path, batches, record):
        run = runpy.run_path(str(path))["run"]
        for batch in batches:
            yield job.fixed.decode(*run(job.fixed.encode(batch)))
