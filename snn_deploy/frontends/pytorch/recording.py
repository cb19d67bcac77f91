"""A recorded run of a model, and how many time steps it shows."""

from collections import Counter
from dataclasses import dataclass

from snn_deploy.frontends.pytorch.dynamics import Fit, fit_dynamics
from snn_deploy.frontends.pytorch.program import Kind, Op, Operand
from snn_deploy.frontends.pytorch.recorder import Recorder
from snn_deploy.frontends.pytorch.series import groups


@dataclass(frozen=True)
class Recording:
    recorder: Recorder
    output: Operand
    keeps_state: bool
    repeats: dict[Op, int]  # the last call of each threshold that the output needs, and how often it ran

    def shows(self, steps: int) -> bool:
        return any(count % steps == 0 for count in self.repeats.values())

    def shown_steps(self, surely: bool) -> int | None:
        """The length of the chains that a neuron's calls form; one module may serve several layers.

        Unless `surely`, calls that fit no neuron with a memory count too.
        """
        program = self.recorder.program
        dividing = Counter(
            steps for count in self.repeats.values() for steps in range(2, count + 1) if count % steps == 0
        )
        candidates = sorted(dividing, key=lambda steps: (-dividing[steps], -steps))
        possible = []
        for steps in candidates:
            op = min(
                (op for op, count in self.repeats.items() if count % steps == 0), key=self.repeats.__getitem__
            )
            for group, _ in groups(program, op, steps):
                fit = fit_dynamics(program, group)
                if fit and fit.remembers and fit.steady:
                    return steps
                if not surely and (fit is None or fit.remembers or self._side_by_side(group[0], fit)):
                    possible.append(steps)
        return next(iter(possible), None)

    def _side_by_side(self, first: Op, fit: Fit) -> bool:
        """Calls without memory are not steps if one feeds the next, or if state waits for another call."""
        if self.keeps_state:
            return False
        # Judged by the fitted current: with a decay of zero, the code still reads the earlier spike.
        feeders = {frame.op for frame in fit.currents[-1].terms}
        ancestors = self.recorder.program.ancestors
        fed = first in feeders or any(first in ancestors(each) for op in feeders for each in op.operands)
        return not fed


def count_repeats(recorder: Recorder, output: Operand) -> dict[Op, int]:
    program = recorder.program
    thresholds = [op for op in program.ancestors(output) if op.kind is Kind.STEP and op.live]
    # A call that stands alone in its module may be step 0, written apart from the rest.
    apart = {program.siblings(op)[-1][0] for op in thresholds if len(program.siblings(op)[0]) == 1}
    repeated = (program.siblings(op)[-1 if program.siblings(op)[-1][0] in apart else 0] for op in thresholds)
    return {calls[-1]: len(calls) for calls in repeated}
