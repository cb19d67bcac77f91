"""Capture a drawn network on quiet samples, and judge its graph on loud ones against PyTorch."""

from typing import NamedTuple

import torch

import snn_deploy
from snn_deploy.engine.sequence import SequenceEngine
from tests.frontends.pytorch.drawn import FRAME, STEERING_TRAPS, DrawnNetwork

SAMPLES = 6
NUDGE = 1e-4


class Verdict(NamedTuple):
    """`outcome` is exact, refused or wrong. A network that the data `steers` has no graph."""

    outcome: str
    detail: str
    steers: bool
    fires: bool


def judge(seed):
    model, generator = DrawnNetwork(seed), torch.Generator().manual_seed(seed)
    shape = (SAMPLES, model.steps, *FRAME) if model.temporal else (SAMPLES, *FRAME)
    quiet = (torch.rand(shape, generator=generator)[:2] < 0.05 * (seed % 3 > 0)).float()
    loud = torch.randint(9, shape, generator=generator) * (torch.rand(shape, generator=generator) < 0.5)
    loud = loud / (1 if model.temporal else 2)
    # In float32, rounding may flip a spike that lies at its threshold. Such samples prove nothing.
    nudged = [model.expected(loud, nudge) for nudge in (NUDGE, -NUDGE)] if model.rounds else []
    expected = model.expected(loud)
    sturdy = torch.ones(SAMPLES, dtype=torch.bool)
    for other in nudged:
        sturdy &= (other == expected).flatten(1).all(1)

    def verdict(outcome, detail=""):
        fires = bool(expected[sturdy].diff(dim=0).any())
        return Verdict(outcome, f"seed {seed} ({model}) {detail}", model.trap in STEERING_TRAPS, fires)

    def captured(layout):
        return snn_deploy.capture(
            model.train(model.quirk == "closure"),
            quiet,
            None if model.layout == "b" else model.steps,
            layout=layout,
            temporal=model.temporal,
            output="second" if model.quirk == "second head" else None,
            input_kind="spikes" if model.temporal else None,
        )

    try:
        try:
            graph = captured(model.layout if seed % 10 else None)
        except snn_deploy.Ambiguous:  # the last axis of the data is as long as time
            graph = captured(model.layout)
    except snn_deploy.DeployError as error:
        return verdict("refused", str(error))
    with torch.no_grad():
        found = graph.read_out(SequenceEngine(graph).run(loud))
    if graph.steps != model.steps or found.shape != expected.shape:
        return verdict("wrong", f"{graph.steps} steps, shape {tuple(found.shape)}")
    if not torch.allclose(found[sturdy], expected[sturdy], rtol=1e-5, atol=1e-5):
        return verdict("wrong", f"differs by {(found - expected)[sturdy].abs().max():.3g}")
    return verdict("exact")
