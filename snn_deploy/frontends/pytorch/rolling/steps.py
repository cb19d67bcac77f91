"""A traced run, with the lengths that convolutions along time give its steps."""

from snn_deploy.frontends.pytorch.neurons.dataflow import Dataflow
from snn_deploy.frontends.pytorch.tracing.program import Op, OpKind
from snn_deploy.frontends.pytorch.tracing.run import TracedRun


class RunOverTime:
    """`repeats` has the last call of each threshold that the output needs, and how often it ran."""

    def __init__(self, run: TracedRun) -> None:
        self.tracer, self.output = run.tracer, run.output
        self.flow = Dataflow(run.program, run.output)
        self.repeats = _count_repeats(self.flow)

    def padded_lengths(self, steps: int) -> list[int]:
        """The other numbers of steps for which neurons run, since a convolution along time made them."""
        counts, lengths = set(self.repeats.values()), [steps]
        for op in self.flow.ops:
            if op.kind is OpKind.CONV and steps > 1 and op.shape[0] == 1:
                # With a padding of 2, a kernel of 3 makes 8 steps of 6, and the next neuron runs 8 times.
                lengths += [size for size in op.shape[2:] if size in counts and size % steps and size > 1]
        return list(dict.fromkeys(lengths))[1:]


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
