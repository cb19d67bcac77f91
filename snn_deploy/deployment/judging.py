"""Measure the loss of a prepared network, tell the user of it, and stop if it is past `--max-loss`."""

from dataclasses import replace
from typing import NamedTuple

from snn_deploy import ir
from snn_deploy.data import Batch
from snn_deploy.data.feeding import spread_batch
from snn_deploy.data.scoring import Scoring
from snn_deploy.deployment.approximation import Approximation
from snn_deploy.deployment.blame import MOST_SAMPLES, blame
from snn_deploy.deployment.calibration import calibration_batch
from snn_deploy.deployment.loss import Loss, loss_between, outputs, report_loss
from snn_deploy.deployment.preparation import Prepared
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.engine.verify import layer_of
from snn_deploy.messages.diagnostics import warn


class Verdict(NamedTuple):
    """A network that is the model itself has neither."""

    loss: Loss | None = None
    approximation: Approximation | None = None


def on_calibration(prepared: Prepared) -> Verdict:
    if prepared.calibration is None or prepared.keeps_its_integers:
        return Verdict()
    return _verdict(prepared, prepared.calibration, prepared.calibration_scoring, "calibration sample")


def on_other_data(prepared: Prepared) -> None:
    """Where the data is not the calibration's, it may have larger values, or alone have labels."""
    if prepared.calibrated_apart and prepared.calibration is not None and not prepared.keeps_its_integers:
        _verdict(
            prepared, calibration_batch(prepared.model, prepared.samples), prepared.scoring, "data sample"
        )


def on_whole_run(prepared: Prepared, whole: Loss, calibration_loss: Loss | None) -> None:
    """The user has been told `calibration_loss`, and is not told the same of the same samples again."""
    if prepared.keeps_its_integers:
        return
    request, most = prepared.request, prepared.request.max_loss
    known = None if prepared.calibrated_apart else calibration_loss
    fails = most is not None and whole.points > most
    is_news = known is None or whole.samples > known.samples
    if not fails and not (is_news and whole.is_past(most)):
        return
    if known and known.at_fault:
        faults = known.at_fault
    else:
        x = spread_batch(prepared.model, prepared.samples, MOST_SAMPLES).x
        faults = blame(prepared.model, prepared.changes, prepared.job.fixed, x)
    what = f"Against the float reference, {request.backend} in {request.precision}"
    report_loss(replace(whole, at_fault=faults), what, "sample", most)


def _verdict(prepared: Prepared, batch: Batch, scoring: Scoring, where: str) -> Verdict:
    graph, network, most = prepared.model, prepared.job.fixed, prepared.request.max_loss
    stored = graph.stored_integers(batch.x)
    if not (stored or prepared.changes or network):
        return Verdict()
    expected = outputs(graph, (stored or graph.source or fastest_engine(graph)).trace, batch.x)
    approximation, causes = None, []
    if stored:
        floats = outputs(graph, fastest_engine(graph).trace, batch.x)
        loss = loss_between(graph, scoring, expected, floats, batch.y)
        causes.append("the float graph")
    if prepared.changes:
        changed = outputs(graph, fastest_engine(prepared.exact).trace, batch.x)
        loss = loss_between(graph, scoring, expected, changed, batch.y)
        approximation = _approximation(prepared, loss)
        causes.append("--approximate")
    if network:
        rounded = prepared.finished(outputs(graph, network.trace, batch.x))
        loss = loss_between(graph, scoring, expected, rounded, batch.y)
        causes.append("fixed point")
    if loss.is_past(most) and (prepared.changes or network):
        loss = replace(loss, at_fault=blame(graph, prepared.changes, network, batch.x))
    judge = "the model" if graph.source else "the file's integers" if stored else "the graph"
    report_loss(
        loss, f"Against {judge}, {' with '.join(causes)}", where, most, prepared.request.limited_by_default
    )
    return Verdict(loss, approximation)


def _approximation(prepared: Prepared, loss: Loss) -> Approximation:
    nodes = [change.node for change in prepared.changes]
    resets, pools = (
        tuple(dict.fromkeys(layer_of(prepared.model, node) for node in nodes if isinstance(node, kind)))
        for kind in (ir.Neuron, ir.MaxPool)
    )
    effect = Approximation(
        resets, loss.samples, loss.agreement, loss.before.accuracy, loss.after.accuracy, pools
    )
    warn(f"This is not the network you trained: {effect.words}.")
    return effect
