"""What a region of element-wise operations computes at each step, in the functions of a formula."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from snn_deploy.frontends.pytorch.neurons.linear import Weight, simplest, values_at
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import Elements, OpKind, TracedProgram, TracedTensor
from snn_deploy.ir.functions import FUNCTIONS

CONSTANT, INPUT, STATE = "constant", "input", "state"


@dataclass(frozen=True, eq=False)
class Expression:
    """A constant, an input with its `labels`, or a function. It was first needed at `step`.

    `known` is its value, if that does not depend on the model's input.
    """

    function: str
    operands: tuple["Expression", ...] = ()
    known: Weight | None = None
    labels: Positions | None = None
    step: int = -1


ZERO, ONE = Expression(CONSTANT, known=0.0), Expression(CONSTANT, known=1.0)


def evaluated(function: str, operands: list[Weight]) -> Weight:
    """In float32, as the model and the graph compute."""
    given = (torch.tensor(operand, dtype=torch.float32) for operand in operands)
    return simplest(FUNCTIONS[function].evaluate(*given).double().numpy())


class ExpressionReader:
    def __init__(self, program: TracedProgram, region: Collection[object]) -> None:
        self._program, self._region = program, region
        self._computed: dict[Elements, Expression] = {}
        self._inputs: dict[Positions, Expression] = {}
        self._step = 0

    def read(self, output: Elements, step: int) -> Expression:
        """Steps must be read in their order."""
        self._step = step
        return self._of(output)

    @property
    def inputs_change(self) -> bool:
        """Whether the last step read an input that no earlier one did."""
        return any(value.step == self._step for value in self._inputs.values())

    def _of(self, elements: Elements) -> Expression:
        if elements not in self._computed:
            self._computed[elements] = self._translated(elements)
        return self._computed[elements]

    def _translated(self, elements: Elements) -> Expression:
        op = elements.op
        if (divisor := op.attributes.divisor) is not None:
            return self._apply("div", *(self._operand(x, elements) for x in (op.operands[0], divisor)))
        operands = [self._operand(operand, elements) for operand in op.operands]
        match op.kind:
            case OpKind.SUM:
                return self._sum(operands, op.attributes.weights)
            case OpKind.PRODUCT:
                return self._apply("mul", *operands)
            case OpKind.NORM:
                return self._apply("add", self._apply("mul", *operands[:2]), operands[2])
            case OpKind.THRESHOLD:
                return self._apply("ge" if op.attributes.inclusive else "gt", operands[0], ZERO)
        return self._apply(op.attributes.function, *operands)

    def _sum(self, operands: list[Expression], weights: tuple[float, ...]) -> Expression:
        total = None
        for operand, weight in zip(operands, weights, strict=True):
            factor = float(weight if total is None else abs(weight))
            term = operand if factor == 1 else self._apply("mul", operand, Expression(CONSTANT, known=factor))
            total = term if total is None else self._apply("sub" if weight < 0 else "add", total, term)
        assert total is not None
        return total

    def _apply(self, function: str, *operands: Expression) -> Expression:
        known = [operand.known for operand in operands if operand.known is not None]
        value = evaluated(function, known) if len(known) == len(operands) else None
        return Expression(function, operands, value, step=self._step)

    def _operand(self, operand: TracedTensor, reader: Elements) -> Expression:
        shape, positions, program = reader.op.shape, reader.positions, self._program
        known = None
        if operand.value is not None:
            known = values_at(operand.value, shape, positions)
            if all(map(program.is_constant, program.sources(operand))):
                return Expression(CONSTANT, known=known)
        assert operand.labels is not None
        labels = operand.labels.take(positions.before_broadcast(operand.shape, shape))
        low, high = labels.bounds()
        if not high:  # of a buffer that is yet to be filled
            return ZERO
        if low > 0 and (op := program.owner(low)) in self._region and program.owner(high) is op:
            read = Elements(op, labels.moved(-op.first_label))
            same_elements = op.size == reader.op.size and read.positions == positions
            if same_elements or read == op.whole:
                return self._of(read)
        return self._inputs.setdefault(labels, Expression(INPUT, (), known, labels, self._step))
