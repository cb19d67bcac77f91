"""Print a Lava process for each cell: a module of Python that needs only Lava, NumPy and SciPy.

Every identifier is made here. The user's names appear only as `ascii` literals.
"""

from collections.abc import Iterator
from importlib.resources import files
from math import prod
from typing import Any

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import Blocker
from snn_exporters.loihi.circuit import Circuit
from snn_exporters.synapses.maps import ELSEWHERE

MODULE = "generated/processes.py"  # alone in its folder, since Lava's compiler runs the files beside it

# On float32 arrays. An operand is always a plain name.
EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "min": "np.minimum({0}, {1})",
    "max": "np.maximum({0}, {1})",
    "where": "np.where({0} != 0, {1}, {2})",
    "gt": "np.float32({0} > {1})",
    "ge": "np.float32({0} >= {1})",
    "eq": "np.float32({0} == {1})",
    "round": "np.rint({0})",
    "pow": "np.power({0}, {1})",
    "atan": "np.arctan({0})",
    "sigmoid": "special.expit({0})",
    "erf": "special.erf({0})",
} | {
    name: f"np.{name}({{0}})"
    for name in ("abs", "floor", "ceil", "trunc", "sign", "sqrt", "exp", "log", "tanh", "sin", "cos")
}


def port_name(port: int) -> str:
    """The first is named as that of Lava's own neurons."""
    return f"a_in{port or ''}"


def unknown_functions(circuit: Circuit) -> Iterator[Blocker]:
    for population in circuit.populations:
        for _, function, _ in population.cell.formula.instructions if population.cell else ():
            if function not in EXPRESSIONS:
                yield Blocker(population.path, f"computes {function}, which this target lacks. {ELSEWHERE}")


class ProcessModule:
    """Collects the classes. Layers with one formula share a class, whatever their constants."""

    def __init__(self) -> None:
        self._classes: dict[tuple[int, int, str], str] = {}
        self._paths: dict[str, list[str]] = {}

    def add(self, cell: ir.Cell, shape: ir.Shape) -> dict[str, Any]:
        """The class and its arguments, for a population that holds the cell's elements in `shape`."""
        form = len(cell.inputs), len(cell.initial), "\n        ".join(_statements(cell))
        name = self._classes.setdefault(form, f"Neurons{len(self._classes)}")
        self._paths.setdefault(name, []).append(cell.path)
        return {
            "class": name,
            "constants": [_laid_out(each, cell.shape, shape) for each in cell.formula.constants.values()],
            "initial": [_laid_out(each[None], cell.shape, shape)[..., 0] for each in cell.initial.values()],
        }

    def source(self) -> str:
        base = (files(__package__) / "worker/generated_base.py").read_text(encoding="utf-8")
        classes = (self._printed(name, *form) for form, name in self._classes.items())
        models = ", ".join(f"{name}: {name}Model" for name in ("InstantSynapses", *self._paths))
        return "\n\n".join([base, *classes, f"MODELS = {{{models}}}\n"])

    def _printed(self, name: str, ports: int, states: int, body: str) -> str:
        port_names = tuple(map(port_name, range(ports)))
        members = [f"{port} = LavaPyType(PyInPort.VEC_DENSE, float)" for port in port_names]
        members += [f"state{index} = LavaPyType(np.ndarray, np.float32)" for index in range(states)]
        declarations = "\n    ".join(members)
        return f"""\
class {name}(Neurons):
    layers = {tuple(dict.fromkeys(self._paths[name]))!a}
    port_names = {port_names}


@implements(proc={name}, protocol=LoihiProtocol)
@requires(CPU)
@tag("floating_pt")
class {name}Model(NeuronsModel):
    {declarations}

    def advance(self, x, c):
        {body}
"""


def _statements(cell: ir.Cell) -> Iterator[str]:
    formula = cell.formula
    names = {name: f"x[{index}]" for index, name in enumerate(formula.arguments)}
    names |= {name: f"c[{index}]" for index, name in enumerate(formula.constants)}
    for index, state in enumerate(cell.initial):
        names[state] = f"old{index}"
        yield f"old{index} = self.state{index}.copy()  # {state!a}"
    for index, (result, function, operands) in enumerate(formula.instructions):
        names[result] = f"y{index}"
        yield f"y{index} = {EXPRESSIONS[function].format(*(names[name] for name in operands))}"
    for index, state in enumerate(cell.initial):
        yield f"self.state{index}[:] = {names[cell.updates[state]]}"
    yield f"return {names[formula.result]}"


def _laid_out(rows: np.ndarray, own: ir.Shape, shape: ir.Shape) -> np.ndarray:
    """From [rows, ...] for elements of shape `own`, to Lava's axes of `shape` with the rows last."""
    if prod(rows.shape[1:]) == 1:
        return rows.astype(np.float32).reshape(*[1] * len(shape), -1)
    full = np.broadcast_to(rows, (len(rows), *own)).reshape(len(rows), *shape)
    return ir.per_element(full, full.shape).T
