"""What a graph holds, what its shifts cost, and what stands between it and each target."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from snn_deploy import ir
from snn_deploy.api.arguments import graph_of, refuse_hidden_options
from snn_deploy.data import open_samples
from snn_deploy.data.classes import Classes
from snn_deploy.data.feeding import spread_batch
from snn_deploy.data.scoring import Labels, Predict
from snn_deploy.deployment.blockers import as_given_to, blockers_of
from snn_deploy.deployment.calibration import event_levels
from snn_deploy.deployment.model_check import FEWEST, ModelCheck
from snn_deploy.engine.torch_settings import torch_defaults
from snn_deploy.messages.diagnostics import collecting, warn
from snn_deploy.messages.errors import Blocker, DeployError
from snn_deploy.messages.keywords import public
from snn_deploy.messages.showing import Shown
from snn_deploy.messages.validation import type_checked
from snn_deploy.passes.lower_shifts import buffer_bits, lags_of, lower_shifts
from snn_deploy.plugins.registry import applicable, target_names
from snn_deploy.reading import Reading
from snn_deploy.settling.scores import scoring_of
from snn_deploy.targets import Target, load_target

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class CheckedLayer:
    """`signal` is what it gives; `lag` is how many steps late it runs once the shifts are delay lines."""

    name: str
    path: str
    kind: str
    shape: ir.Shape
    inputs: tuple[str, ...]
    signal: str
    lag: int
    detail: str


@dataclass(frozen=True)
class Check(Shown):
    """`blockers` has an entry for each target that was checked; it is empty if the target takes the graph.

    `caveats` are what to know of a target that is ready.
    """

    timesteps: int
    layout: str
    readout: str
    latency_steps: int
    buffer_bits: int
    layers: tuple[CheckedLayer, ...]
    blockers: Mapping[str, tuple[Blocker, ...]]
    notes: tuple[str, ...]
    head: tuple[str, ...] = ()  # what the model does to the readout
    warnings: tuple[str, ...] = ()
    reading: Reading | None = None
    caveats: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def ready(self) -> bool:
        """Whether every target that was checked takes the graph."""
        return not any(self.blockers.values())

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION} | asdict(self) | {"ready": self.ready}


@public
@torch_defaults()
@type_checked
def check(
    graph: ir.Graph | nn.Module,
    target: str | None = None,
    *,
    data: Any = None,
    classes: Classes = None,
    predict: Predict | str | None = None,
    **options: Any,
) -> Check:
    """Describe `graph`, with every blocker for `target`, or for all targets.

    A model needs `data`. With it, a few samples are run, to warn of layers that never or always fire.
    `options` are those of `target`, as for `export`. `classes` and `predict` are as for `simulate`.
    """
    with collecting() as warnings:
        if target:
            refuse_hidden_options(target, check)
        else:
            applicable(options, (), "a check without --target")
        targets = {target: load_target(target, **options)} if target else _all_targets()
        samples = None if data is None else open_samples(data, classes=classes, predict=predict)
        graph, levels = graph_of(graph, samples), (0, 1)
        scoring = scoring_of(graph, samples, needed=False)
        if scoring.labels is Labels.UNFIT:
            warn(f"An accuracy will need --classes, --output or --predict: {scoring.why}.")
        if samples:
            model_check = ModelCheck(graph)
            model_check.see(spread_batch(graph, samples, FEWEST).x)
            model_check.finish()
        if samples and graph.input.signal is ir.Signal.SPIKES:
            levels = event_levels(graph, samples)
    lags = lags_of(graph)
    layers = tuple(
        CheckedLayer(
            name=node.name,
            path=node.path,
            kind=_kind(node),
            shape=node.shape,
            inputs=node.inputs,
            signal=graph.signals[node.name].value,
            lag=lags[node.name] + node.lag,
            detail=node.describe(),
        )
        for node in graph.nodes
    )
    lowered = lower_shifts(graph)
    blockers, caveats = {}, {}
    for name, each in targets.items():
        given = as_given_to(each, graph, levels)
        blockers[name] = _blockers(each, given)
        caveats[name] = () if blockers[name] else each.caveats(given)
    return Check(
        timesteps=graph.steps,
        layout=graph.layout.value,
        readout=graph.readout.value,
        latency_steps=lowered.latency,
        buffer_bits=sum(buffer_bits(lowered).values()),
        layers=layers,
        blockers=blockers,
        caveats=caveats,
        notes=graph.notes,
        head=graph.head_words,
        reading=scoring.within(graph.reading),
        warnings=tuple(dict.fromkeys((*graph.warnings, *graph.float_warnings, *warnings))),
    )


def _all_targets() -> dict[str, Target]:
    """One broken plug-in must not hide the others."""
    targets = {}
    for name in target_names():
        try:
            targets[name] = load_target(name)
        except DeployError as error:
            warn(f"Not checked, since {error}")
    return targets


def _blockers(target: Target, graph: ir.Graph) -> tuple[Blocker, ...]:
    here = [Blocker("this machine", f"cannot run it: {target.unavailable}.")] if target.unavailable else []
    return (*here, *blockers_of(target, graph))


def _kind(node: ir.Node) -> str:
    return "batchnorm" if isinstance(node, ir.Affine) and node.batch_norm else type(node).__name__.lower()
