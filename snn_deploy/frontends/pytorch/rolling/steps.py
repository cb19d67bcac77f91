"""How many time steps a traced run of a model shows."""

from collections import Counter
from itertools import islice, pairwise

from snn_deploy.frontends.pytorch.failures import NotRepeated
from snn_deploy.frontends.pytorch.neurons.dataflow import Dataflow
from snn_deploy.frontends.pytorch.neurons.formulas import lift
from snn_deploy.frontends.pytorch.neurons.lif import fit_dynamics
from snn_deploy.frontends.pytorch.neurons.potentials import depends_on, membrane_of
from snn_deploy.frontends.pytorch.rolling.placement import groups
from snn_deploy.frontends.pytorch.tracing.program import ARITHMETIC, Op, OpKind, TracedTensor
from snn_deploy.frontends.pytorch.tracing.run import TracedRun


class RunOverTime:
    """`repeats` has the last call of each threshold that the output needs, and how often it ran."""

    def __init__(self, run: TracedRun) -> None:
        self.tracer, self.output, self.keeps_state = run.tracer, run.output, run.keeps_state
        self.flow = Dataflow(run.program, run.output)
        self.repeats = _count_repeats(self.flow)

    def shows(self, steps: int) -> bool:
        return any(count % steps == 0 for count in self.repeats.values()) or bool(self.padded_lengths(steps))

    def padded_lengths(self, steps: int) -> list[int]:
        """The other numbers of steps for which neurons run, since a convolution along time made them."""
        counts, lengths = set(self.repeats.values()), [steps]
        for op in self.flow.ops:
            if op.kind is OpKind.CONV and steps > 1 and op.shape[0] == 1:
                # With a padding of 2, a kernel of 3 makes 8 steps of 6, and the next neuron runs 8 times.
                lengths += [size for size in op.shape[2:] if size in counts and size % steps and size > 1]
        return list(dict.fromkeys(lengths))[1:]

    def shown_steps(self, surely: bool) -> int | None:
        """The length of the chains that a neuron's calls form; one module may serve several layers.

        Unless `surely`, calls that fit no neuron with a memory count too.
        """
        program, counts = self.tracer.program, Counter(self.repeats.values())
        votes = Counter(
            steps for count in counts.elements() for steps in range(2, count + 1) if count % steps == 0
        )
        possible = []
        for steps in sorted(votes, reverse=True):  # any part of a chain is a chain too
            ops = sorted(
                (op for op, count in self.repeats.items() if count % steps == 0), key=self.repeats.__getitem__
            )
            tried = dict.fromkeys([ops[0], *islice(filter(self.flow.loop, ops), 2)])
            for group, _ in (found for op in tried for found in groups(program, op, steps)):
                if self._cuts_a_longer_chain(group):
                    continue
                remembers, apart = self._evidence(group)
                if remembers and apart:
                    return steps
                if not surely and (remembers or (apart and not self.keeps_state)):
                    possible.append(steps)
        # A neuron that sees no data at step 0 runs T - 1 times, and so votes for T too.
        return max(possible, key=lambda steps: (votes[steps] + counts[steps - 1], steps), default=None)

    def _cuts_a_longer_chain(self, group: list[Op]) -> bool:
        """Whether a potential goes on from that of a call which is not in `group`. To fit those is slow."""
        program, members = self.tracer.program, set(group)
        calls = program.siblings(group[-1])[0]
        for earlier, later in pairwise(calls):
            if later in members and earlier not in members:
                before, after = membrane_of(program, earlier), membrane_of(program, later)
                if before is None or after is None or before is after:
                    continue
                if depends_on(program, after, {before}, ARITHMETIC):
                    return True
        return False

    def _evidence(self, group: list[Op]) -> tuple[bool, bool]:
        """Whether the calls pass on a state, and whether nothing suggests that they are successive layers."""
        program = self.tracer.program
        fit = fit_dynamics(program, group) if group[0].kind is OpKind.THRESHOLD else None
        if fit and fit.remembers and fit.steady:
            return True, True
        if fit:  # judged by the fitted current: with a decay of zero, the code still reads the earlier spike
            feeders = [
                elements.op.whole.positions.moved(elements.op.first_label)
                for elements in fit.currents[-1].terms
            ]
            remembers = fit.remembers
        else:
            try:
                body = lift(self.flow, [op.whole for op in group], len(group))
            except NotRepeated:
                return group[0].kind is OpKind.THRESHOLD, False
            feeders = [labels for steps in body.inputs.values() if (labels := steps[-1].labels)]
            remembers = bool(body.initial)
        # A neuron's input ends at a batch norm, even one that is a part of its membrane's recurrence.
        sources = (op for each in feeders for op in program.sources(TracedTensor((each.count,), each)))
        remembers = remembers or any(op.kind is OpKind.NORM and self.flow.loop(op) for op in sources)
        fed = any(group[0] in program.ancestors(TracedTensor((each.count,), each)) for each in feeders)
        return remembers and (group[0].jumps or not fed), not fed


def _count_repeats(flow: Dataflow) -> dict[Op, int]:
    program = flow.program
    thresholds = [op for op in flow.ops if op.holds_data and op.jumps]
    thresholds = thresholds or [
        op for op in flow.ops if op.holds_data and op.kind is OpKind.FUNCTION and flow.loop(op)
    ]
    # A call that stands alone in its module may be step 0, written apart from the rest.
    apart = {program.siblings(op)[-1][0] for op in thresholds if len(program.siblings(op)[0]) == 1}
    repeated = (program.siblings(op)[-1 if program.siblings(op)[-1][0] in apart else 0] for op in thresholds)
    return {calls[-1]: len(calls) for calls in repeated}
