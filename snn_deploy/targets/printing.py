"""What the targets that print the lowered program have in common."""

from snn_deploy import ir
from snn_deploy.messages.errors import Blocker, Refusal
from snn_deploy.passes.lower_shifts import lags_of
from snn_deploy.passes.pipeline import TO_STREAM
from snn_deploy.targets.target import Target


class ProgramTarget(Target):
    """Its `write` prints `lower(job.graph)`, or `job.fixed.program`. Narrow `operations` to suit."""

    operations = (*Target.operations, ir.Cell, ir.Elementwise, ir.Reduce, ir.Softmax, ir.Normalise, ir.Conv3d)
    passes = TO_STREAM
    holds_head = True

    @property
    def stepped(self) -> bool:
        return True

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        """The shifts that no delay line can hold."""
        try:
            lags_of(graph)
        except Refusal as refusal:
            return list(refusal.blockers)
        return []
