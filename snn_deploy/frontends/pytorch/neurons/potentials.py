"""A neuron's potential at each step, as a linear form, once its own last spikes are assumed."""

from collections.abc import Iterator, Sequence

import numpy as np

from snn_deploy.frontends.pytorch.neurons.expressions import evaluated
from snn_deploy.frontends.pytorch.neurons.linear import LinearExpander, LinearSum, simplest
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import (
    ARITHMETIC,
    ELEMENTWISE,
    Elements,
    Op,
    OpKind,
    TracedProgram,
)


class NeuronCalls:
    """The thresholds of a neuron, or the sums of an integrator: one operation for each step.

    `home` is the module that holds the dynamics. What is computed outside it is input, and is left whole.
    """

    def __init__(self, program: TracedProgram, ops: Sequence[Op], home: str, positions: Positions) -> None:
        self.program, self.ops, self.home, self.positions = program, ops, home, positions
        self.spiking = ops[0].kind is OpKind.THRESHOLD
        # Comparisons that come out the same whichever steps fire.
        self.settled: dict[Elements, LinearSum] = {}
        self.steps = {op: step for step, op in enumerate(ops)}
        self.membranes = [membrane_of(program, op) if step else None for step, op in enumerate(ops)]
        # A batch norm between the membrane and the threshold is part of the neuron; any other is a layer.
        self.norms = {
            found.site
            for op, membrane in zip(ops, self.membranes, strict=True)
            for found in (rescalings(program, op) if membrane else ())
        }

    def at_home(self, op: Op) -> bool:
        return self.home == self.program.root or f"{op.site.path}.".startswith(f"{self.home}.")


class Potentials(LinearExpander):
    """Operations up to index `oldest` are left whole, so the cost of a step does not grow with T."""

    def __init__(self, chain: NeuronCalls, fired: dict[int, bool], oldest: int = -1) -> None:
        super().__init__(chain.program)
        self._chain, self._fired, self._oldest = chain, fired, oldest
        self._looking_ahead = False
        self.outcomes: dict[Elements, LinearSum] = {}

    def excess(self, step: int) -> LinearSum:
        """The potential minus the threshold."""
        elements = Elements(self._chain.ops[step], self._chain.positions)
        return self.argument(elements) if self._chain.spiking else self.expand(elements)

    def shortcut(self, elements: Elements) -> LinearSum | None:
        op, chain = elements.op, self._chain
        step = chain.steps.get(op)
        if step is not None and step in self._fired and elements.positions == chain.positions:
            return LinearSum(constant=float(self._fired[step]))
        if elements in chain.settled:
            return chain.settled[elements]
        layer = op.kind is OpKind.NORM and op.site not in chain.norms
        if op.index <= self._oldest or layer or not chain.at_home(op):
            return LinearSum({elements: 1.0})
        if op.kind is OpKind.THRESHOLD and step is None and (outcome := self._known_outcome(elements)):
            self.outcomes[elements] = outcome
        return self._known_function(elements) if op.kind is OpKind.FUNCTION else self.outcomes.get(elements)

    def _known_function(self, elements: Elements) -> LinearSum | None:
        """A choice by the spike, or a function of it."""
        function, first = elements.op.attributes.function, self.argument(elements)
        if first.terms:
            return None
        others = [self.argument(elements, which) for which in range(1, len(elements.op.operands))]
        if function == "where":
            return others[0] * first.constant + others[1] * (1.0 - first.constant)
        if any(other.terms for other in others):
            return None
        return LinearSum(constant=evaluated(function, [each.constant for each in (first, *others)]))

    def _known_outcome(self, elements: Elements) -> LinearSum | None:
        """A reset is often written with a second comparison: of the spike, or of the same potential."""
        excess, inclusive = self.argument(elements), elements.op.attributes.inclusive
        if not excess.terms:
            fires = np.asarray(excess.constant >= 0 if inclusive else excess.constant > 0)
            return LinearSum(constant=simplest(fires.astype(float)))
        same_comparison = (
            fired
            for step, fired in self._fired.items()
            if self._chain.ops[step].attributes.inclusive == inclusive
            and self._compares(elements.op, excess, step)
        )
        return next((LinearSum(constant=float(fired)) for fired in same_comparison), None)

    def _compares(self, comparison: Op, excess: LinearSum, step: int) -> bool:
        if self._chain.ops[step].index < comparison.index:
            return excess.equals(self.excess(step))
        # A later threshold may depend on this comparison, so look ahead only one level deep.
        if self._looking_ahead:
            return False
        self._looking_ahead = True
        later = self.excess(step)
        self._looking_ahead = False
        return excess.equals(later)


def rescalings(program: TracedProgram, op: Op) -> Iterator[Op]:
    """`op`, and the arithmetic before it for as long as each operation only scales or offsets the last."""
    yield op
    while len(op.data_operands) == 1:
        sources = program.sources(op.data_operands[0])
        if len(sources) != 1 or sources[0].kind not in ARITHMETIC:
            return
        yield (op := sources[0])


def membrane_of(program: TracedProgram, op: Op) -> Op | None:
    """The operation in which the potential that `op` looks at met its past."""
    *_, last = rescalings(program, op)
    return last if len(last.data_operands) > 1 else None


def depends_on(
    program: TracedProgram, op: Op, earlier: set[Op], through: frozenset[OpKind] = ELEMENTWISE
) -> bool:
    """Whether operations of these kinds alone lead from one of `earlier` to `op`."""
    oldest = min((found.index for found in earlier), default=op.index)
    seen, waiting = {op}, [op]
    while waiting:
        if (found := waiting.pop()) in earlier:
            return True
        if found.kind in through and found.index > oldest:
            new = set(program.parents(found)) - seen
            seen |= new
            waiting.extend(new)
    return False
