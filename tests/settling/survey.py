"""Judge accuracy, T and counts of a drawn network against its truth: on the graph, live and in `Profiler`."""

from functools import partial
from typing import NamedTuple

import torch

import snn_deploy
from tests.settling.drawn import SAMPLES, Drawn

FLIPS = 0.01  # rounding may flip a spike that lies at its threshold, and with it some that follow


class Verdict(NamedTuple):
    """`outcome` is right, asked, asked needlessly, refused or wrong. Asked means right, once answered."""

    outcome: str
    detail: str
    fires: bool
    on_graph: bool = False  # `profile` counts some models live by itself


def judge(seed):
    model = Drawn(seed)
    labels, ties, counts = model.truth()
    data = snn_deploy.open_samples(
        (model.stored, labels) if model.labelled else model.stored, **model.statistics
    )
    flags, asked, results = _flags(model), [], {}

    def verdict(outcome, detail=""):
        on_graph = bool(results) and results["graph"].live_because is None
        return Verdict(outcome, f"seed {seed} ({model}) {flags}: {detail}", counts["spikes"] > 0, on_graph)

    def answered(count, said):
        while True:
            try:
                return count(**said)
            except snn_deploy.Ambiguous as question:
                asked.append(question)
                right = [each.keywords for each in question.choices if _holds(model, each.keywords)]
                if not right or len(asked) > 3:
                    raise
                said.update(right[0])

    try:
        results = {
            "graph": answered(partial(snn_deploy.profile, model, data), flags),
            "live": answered(partial(snn_deploy.profile, model, data, live=True), flags),
            "Profiler": answered(partial(_in_own_loop, model), {}),
        }
    except snn_deploy.DeployError as error:
        return verdict("refused", str(error))
    for name, result in results.items():
        found = {"T": result.timesteps, "samples": result.samples} | {
            key: result.total[key] for key in counts
        }
        wanted = {"T": model.steps, "samples": SAMPLES} | counts
        if any(abs(found[key] - value) > FLIPS * value * (key in counts) for key, value in wanted.items()):
            return verdict("wrong", f"{name}: {found}, not {wanted}")
        if model.labelled and name != "Profiler" and (result.accuracy or 0) < 1 - (ties + 1) / SAMPLES - 1e-9:
            return verdict("wrong", f"{name}: accuracy {result.accuracy}")
        sop = result.conventions["sop"].ac * SAMPLES  # of linear layers, and so as many as the events
        rate_has_unread_frame = model.storage == "counts" and model.pace == "T - 1"  # as `sop` defines it
        if abs(sop - counts["ac"]) > FLIPS * counts["ac"] and not rate_has_unread_frame:
            return verdict("wrong", f"{name}: {sop} ACs under sop, not {counts['ac']}")
        if other := _other_conventions(result, results["live"]):
            return verdict("wrong", f"{name} is not as live under {other}")
    if asked:
        return verdict("asked" if _is_open(model) else "asked needlessly", asked[0].question)
    return verdict("right")


def _other_conventions(result, live):
    energies = {
        name: (each.energy_j, live.conventions[name].energy_j) for name, each in result.conventions.items()
    }
    return {name: pair for name, pair in energies.items() if abs(pair[0] - pair[1]) > FLIPS * pair[1]}


def _flags(model):
    """What only the user can know, and at times what is true but not needed."""
    flags = {} if model.series or model.layout == "b" else {"steps": model.steps}
    if model.steps_said:
        flags["steps"] = model.steps
    square = model.stored.shape[1] == model.stored.shape[-1]
    # A model that takes square data as it is stored gets it so, unless it is told otherwise.
    must_be_told = model.layout == "last" and square
    if model.series and not model.stored_last and (must_be_told or model.time_said):
        flags["temporal"] = True
    return flags


def _holds(model, keywords):
    layout = "b" if model.stored_last else model.layout
    truth = {
        "divide_by": model.divisor,
        "input_kind": "spikes" if model.events else "analog",
        "temporal": model.series,
        "steps": model.steps,
        "layout": {"step, state returned": "step", "batch of one": "batch_merged"}.get(layout, layout),
    }
    return all(truth.get(key) == value for key, value in keywords.items())


def _is_open(model):
    """Without labels, nothing shows the scale of wide integers, or which of two equal axes is time."""
    square = model.series and model.layout == "last" and model.stored.shape[1] == model.stored.shape[2]
    return not model.labelled and (model.storage == "pixels as int64" or square)


def _in_own_loop(model, **said):
    with snn_deploy.Profiler(model, **said) as profiler, torch.no_grad():
        model.as_user(model.given)
    return profiler.result()
