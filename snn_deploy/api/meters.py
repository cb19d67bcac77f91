"""Chooses how a graph is counted: as it is, or as a target holds it."""

from dataclasses import replace

from snn_deploy import ir
from snn_deploy.api.pricing import ProfileRequest
from snn_deploy.deployment.counting import TargetMeter
from snn_deploy.deployment.preparation import job_for_counting
from snn_deploy.deployment.request import Request
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.messages.errors import Refusal
from snn_deploy.profiler.meter import Meter
from snn_deploy.profiler.structure import Structure
from snn_deploy.targets import load_target


def meter_for(graph: ir.Graph, structure: Structure, request: ProfileRequest) -> Meter:
    """A cost table for a chip names a target, so that the neurons which its export adds are priced."""
    wanted, chip = request.integers, request.pricing.table.target
    if wanted is None and chip and not request.pricing.rates:
        target = load_target(chip)
        # As it is exported: rounding may leave a relay with no synapses, which is then dropped.
        wanted = Request(chip, target, chip, target, target.precisions[0])
    try:
        if wanted:
            job = job_for_counting(graph, wanted, request.samples, request.calibration)
            return TargetMeter(structure, wanted, job, request.device, in_float=request.integers is None)
    except Refusal as refusal:
        if request.integers:
            raise
        note = (
            f"{refusal.blockers[0].path} cannot run on {chip}, so there is no export, and no relay is priced."
        )
        structure = structure.with_outline(replace(structure.outline, notes=(*structure.outline.notes, note)))
    return Meter(structure, fastest_engine(structure.folded, request.device))
