"""The change in energy, by layer, from an earlier profile."""

from dataclasses import dataclass
from pathlib import Path

from snn_deploy.messages.errors import DeployError
from snn_deploy.profiler.result import Arithmetic, Profile
from snn_deploy.report.figures import Grid, count, joules
from snn_deploy.report.groups import COUNTED_IN, RATES, STATIC_LAYERS
from snn_deploy.report.stored import Amounts, StoredProfile, as_stored, prices, read_run


@dataclass(frozen=True)
class LayerChange:
    """A layer that only one of the two networks has is None in the other."""

    name: str
    before: Arithmetic | None
    after: Arithmetic | None


@dataclass(frozen=True)
class Comparison:
    per_sample: LayerChange
    layers: list[LayerChange]
    warnings: list[str]


def read_earlier(path: Path) -> StoredProfile:
    if not isinstance(earlier := read_run(path, "compare with"), StoredProfile):
        raise DeployError(f"cannot compare with {path}: it is the output of attack, not of profile")
    return earlier


def compare(earlier: StoredProfile, profile: Profile) -> Comparison:
    """Layers are matched by name."""
    before = {layer.name: _arithmetic(layer) for layer in earlier.layers}
    after = {layer.name: _arithmetic(layer) for layer in profile.layers}
    warnings = []
    if earlier.convention != profile.convention:
        warnings.append(
            f"The earlier run used convention {earlier.convention}, and this one {profile.convention}."
        )
    if prices(earlier.tech) != prices(profile.tech):
        warnings.append(f"The earlier run used other costs, from table {earlier.tech.name}.")
    now = as_stored(profile)
    for aspect in (STATIC_LAYERS, RATES, COUNTED_IN):
        was, has = aspect.read(earlier), aspect.read(now)
        if was and has and was != has:
            warnings.append(f"The runs differ in their {aspect.name}: {was} then, {has} now.")
    if earlier.counted_on != profile.counted_on:
        warnings.append(
            f"The earlier run was counted on the {earlier.counted_on}, so its layers may have other names."
        )
    return Comparison(
        LayerChange("Total", _arithmetic(earlier.per_sample), _arithmetic(profile.per_sample)),
        [LayerChange(name, before.get(name), after.get(name)) for name in after | before],
        warnings,
    )


def comparison_grid(comparison: Comparison) -> Grid:
    costly = [c for c in comparison.layers if any(side and side.energy_j for side in (c.before, c.after))]
    columns = ("Layer", "AC change", "MAC change", "Before", "After", "Change")
    return Grid("Change from the earlier run", columns, [_row(c) for c in (*costly, comparison.per_sample)])


def _row(change: LayerChange) -> tuple[str, ...]:
    nothing = Arithmetic(ac=0, mac=0, energy_j=0)
    before, after = change.before or nothing, change.after or nothing
    if change.after is None:
        verdict = "removed"
    else:
        verdict = f"{after.energy_j / before.energy_j - 1:+.1%}" if before.energy_j else "new"
    gaps = (
        f"+{count(gap)}" if gap > 0 else count(gap) for gap in (after.ac - before.ac, after.mac - before.mac)
    )
    return (change.name, *gaps, joules(before.energy_j), joules(after.energy_j), verdict)


def _arithmetic(amounts: Amounts | Arithmetic) -> Arithmetic:
    return Arithmetic(ac=amounts.ac, mac=amounts.mac, energy_j=amounts.energy_j)
