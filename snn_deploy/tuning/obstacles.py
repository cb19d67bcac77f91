"""What stands in the way of a budget: before training, and after it."""

from collections.abc import Iterable, Mapping

from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import Blocker, DeployError, Refusal
from snn_deploy.messages.words import counted
from snn_deploy.tuning.budgets import Budget, Resource
from snn_deploy.tuning.measuring import Measured
from snn_deploy.tuning.result import Costs, Tuning

LAYERS_NAMED = 3
Limits = Mapping[Resource, float]


def refuse_below_floor(limits: Limits, today: Measured, emptiest: Measured) -> None:
    """`emptiest` is the same network with next to no weights. Only if it is silent is it the cheapest."""
    if emptiest.profile.firing_rate:
        return
    for resource, limit in limits.items():
        if limit < (floor := emptiest.total(resource) or 0):
            cure = "Fewer steps (--set T=2) or a smaller network would lower that"
            if resource is Resource.FLASH:
                cure = "That is its code and its neurons' constants, so only a smaller network would lower it"
            raise DeployError(
                f"no network of this shape meets --{resource}, which is {resource.words(limit)}. "
                f"With no spike and next to no weight it still takes {resource.words(floor)}, or "
                f"{floor / (today.total(resource) or 1):.2g}x of today's, most of it in "
                f"{_dearest(emptiest.by_path(resource).items())}. {cure}."
            )


def refuse_off_grid(bits: int, rounded: Measured, tuned_paths: set[str]) -> None:
    """`rounded` is the model with each of its parameters on a grid of so many `bits`."""
    off_grid = [path for path, needed in rounded.bits.items() if needed > bits]
    reason = (
        "computes its weights from its parameters in a way that leaves no grid, so no checkpoint can "
        "hold them rounded. Store the weights themselves as parameters."
    )
    if blockers := [Blocker(path, reason) for path in off_grid if path in tuned_paths]:
        raise Refusal(f"be tuned to {bits} bits", blockers)
    if off_grid:
        warn(f"The weights of {', '.join(off_grid)} are no parameters, so they were not rounded.")


def why_missed(result: Tuning, limits: Limits) -> str:
    chosen, original = result.chosen, result.original

    def costs(point: Costs) -> str:
        shares = ((r, point.of(r) or 0, original.of(r) or 1) for r in limits)
        return " and ".join(f"{r.words(cost)} ({cost / today:.2g}x)" for r, cost, today in shares)

    held = counted(result.samples["held_out"], "held-out sample")
    lost = f"{chosen.points:.1f} points on {held}"
    if not chosen.within_budget:
        wanted = " and ".join(resource.words(limit) for resource, limit in limits.items())
        lines = [f"the budget of {wanted} was not met. Tuning reached {costs(chosen)}, and lost {lost}."]
    else:
        reached = f"at {costs(chosen)} " if limits else ""
        lines = [f"{reached}the tuned network loses {lost}, which is past --max-loss {result.max_loss:g}."]
    for resource in limits:
        left = ((layer.path, layer.after.of(resource) or 0) for layer in result.layers)
        lines.append(f"Most of the {resource} that is left is in {_dearest(left)}.")
    if result.convention in ("sop", "paper") and Resource.ENERGY in limits:
        lines.append(
            f"Under {result.convention} a pruned weight costs as much as any other: only spikes save."
        )
    allowed = [each for each in result.way if result.max_loss is None or each.points <= result.max_loss]
    if limits and allowed and chosen not in allowed:
        best = min(allowed, key=lambda point: max((point.of(r) or 0) / limit for r, limit in limits.items()))
        lines.append(f"Within that loss, the way passed {costs(best)}.")
    lines.append(
        "Give a wider budget, more --epochs or more data, or raise --max-loss. No weights were written."
    )
    return "\n".join(lines)


def warn_of_test_data(result: Tuning, budgets: Mapping[Resource, Budget]) -> None:
    """It decides nothing, but it may show that the held-out samples were not typical."""
    before, after = result.before, result.after
    if result.measured_on != "test":
        return
    for resource, budget in budgets.items():
        if (cost := after.of(resource) or 0) > budget.limit(before.of(resource) or 0):
            warn(
                f"The budget is met on the held-out samples, but the test data takes {resource.words(cost)}."
            )
    deployed = after.in_integers or after
    for name in ("accuracy", "r2"):
        was, now = getattr(before, name), getattr(deployed, name)
        if None not in (was, now, result.max_loss) and 100 * (was - now) > (result.max_loss or 0) + 1e-9:
            warn(f"On the test data it loses {100 * (was - now):.1f} points, which is past --max-loss.")


def _dearest(costs: Iterable[tuple[str, float]]) -> str:
    ranked = sorted((each for each in costs if each[1] > 0), key=lambda each: -each[1])
    total = sum(cost for _, cost in ranked)
    return ", ".join(f"{path} ({cost / total:.0%})" for path, cost in ranked[:LAYERS_NAMED]) or "no layer"
