"""What tuning gives. Every figure in it is measured."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import nn

from snn_deploy.data.scoring import Score
from snn_deploy.messages.errors import DeployError, VerificationError
from snn_deploy.messages.showing import Shown
from snn_deploy.reading import Reading
from snn_deploy.tuning.budgets import Resource
from snn_deploy.tuning.measuring import Measured

SCHEMA_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Of one sample. Flash and instructions are those of the target's export, if it measures them."""

    energy_j: float
    flash_bytes: int | None = None
    instructions: int | None = None

    def of(self, resource: Resource) -> float | None:
        by_resource = {Resource.FLASH: self.flash_bytes, Resource.INSTRUCTIONS: self.instructions}
        return by_resource.get(resource, self.energy_j)


@dataclass(frozen=True, kw_only=True)
class LayerFigures(Costs):
    """`zeros` is their share of the weights. `bits` is 32 for weights that lie on no grid."""

    firing_rate: float | None
    zeros: float | None
    bits: int | None


@dataclass(frozen=True, kw_only=True)
class NetworkFigures(LayerFigures):
    """The scores are those of the model in float, and `in_integers` those in the target's arithmetic."""

    accuracy: float | None
    mse: float | None
    r2: float | None
    in_integers: Score | None
    timesteps: int


@dataclass(frozen=True)
class TunedLayer:
    path: str
    before: LayerFigures
    after: LayerFigures


@dataclass(frozen=True, kw_only=True)
class Point(Costs):
    """The network after so many updates, on the held-out samples, in the target's integers if there is one.

    `points` is what it has lost against the original in float, as for `--max-loss`.
    """

    update: int
    accuracy: float | None
    r2: float | None
    points: float
    within_budget: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class Tuning(Shown):
    """`model` is a copy of the user's, with the new weights and any `settings`. It is not in the JSON.

    `before`, `after` and `layers` are of the test data or, without any, of the held-out samples. `original`,
    `way` and its `chosen` point are always of the held-out samples, as are the limits in `budget`.
    """

    model: nn.Module = field(repr=False)
    output: str | None
    before: NetworkFigures
    after: NetworkFigures
    measured_on: str
    samples: dict[str, int]
    budget: dict[str, float]
    max_loss: float | None
    original: Point = field(repr=False)
    chosen: Point = field(repr=False)
    way: list[Point] = field(repr=False)
    layers: list[TunedLayer] = field(repr=False)
    target: str | None
    convention: str
    tech: str
    settings: dict[str, str]
    recipe: dict[str, Any] = field(repr=False)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    reading: Reading | None = field(default=None, repr=False)

    @property
    def resources(self) -> list[Resource]:
        """Those that have a budget."""
        return [resource for resource in reversed(Resource) if resource in self.budget]

    def to_dict(self) -> dict[str, Any]:
        """The object that `snn-deploy tune --json` prints."""
        values = asdict(replace(self, model=nn.Identity()))
        del values["model"]
        return {"schema_version": SCHEMA_VERSION, **values}


class BudgetMissed(DeployError):
    """Training did not meet the budget within the loss that was allowed. `result` is how far it came."""

    exit_code = VerificationError.exit_code

    def __init__(self, message: str, result: Tuning) -> None:
        super().__init__(message)
        self.result = result


def costs_of(measured: Measured, path: str | None = None) -> dict[str, Any]:
    """The fields of `Costs`, in all or for one module."""
    names = {
        Resource.ENERGY: "energy_j",
        Resource.FLASH: "flash_bytes",
        Resource.INSTRUCTIONS: "instructions",
    }
    totals = {resource: total for resource in names if (total := measured.total(resource)) is not None}
    return {names[r]: total if path is None else measured.by_path(r)[path] for r, total in totals.items()}


def figures_of(measured: Measured, score: Score, in_integers: Score | None) -> NetworkFigures:
    return NetworkFigures(
        **costs_of(measured),
        **asdict(score),
        in_integers=in_integers,
        firing_rate=measured.profile.firing_rate,
        zeros=None if measured.unread else measured.zeros(),
        bits=None if measured.unread else max(measured.bits.values(), default=None),
        timesteps=measured.profile.timesteps,
    )


def layer_changes(before: Measured, after: Measured) -> list[TunedLayer]:
    """Each module that fires or costs anything, in running order."""
    paths = [path for resource in reversed(Resource) for path in before.by_path(resource)]
    changes = (TunedLayer(path, _layer(before, path), _layer(after, path)) for path in dict.fromkeys(paths))
    return [c for c in changes if c.before.firing_rate is not None or any(map(c.before.of, Resource))]


def _layer(measured: Measured, path: str) -> LayerFigures:
    firing = [layer for layer in measured.profile.layers if layer.path == path and layer.neurons]
    spikes = sum((layer.firing_rate or 0) * layer.neurons for layer in firing)
    return LayerFigures(
        **costs_of(measured, path),
        firing_rate=spikes / sum(layer.neurons for layer in firing) if firing else None,
        zeros=measured.zeros(path),
        bits=measured.bits.get(path),
    )
