"""What stands in the way of a budget: before training, and after it."""

from collections.abc import Iterable, Mapping
from math import inf

from snn_deploy.deployment.loss import Loss
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import Blocker, DeployError, Refusal
from snn_deploy.messages.words import counted
from snn_deploy.tuning.budgets import Budget, Resource
from snn_deploy.tuning.measuring import Measured
from snn_deploy.tuning.result import Costs, Tuning

LAYERS_NAMED = 3
FLASH_SLACK = 0.02  # compiled code differs by a few bytes with its constants
Limits = Mapping[Resource, float]


def refuse_below_floor(limits: Limits, today: Measured, emptiest: Measured, *rivals: Measured) -> None:
    """`emptiest` is the same network with next to no weights. Only if it is silent is it the cheapest.

    `rivals` are other networks of its shape, which may show that it is not.
    """
    if emptiest.profile.firing_rate:
        return
    for resource, limit in limits.items():
        costs = {each.total(resource) or 0: each for each in (today, *rivals, emptiest)}
        cheapest = costs[floor := min(costs)]
        if limit < floor * (1 - FLASH_SLACK * (resource is Resource.FLASH)):
            how = "With no spike and next to no weight" if cheapest is emptiest else "At its cheapest"
            cure = "Fewer steps (--set T=2) or a smaller network would lower that"
            if resource is Resource.FLASH:
                cure = "That is its code and its neurons' constants, so only a smaller network would lower it"
            raise DeployError(
                f"no network of this shape meets --{resource}, which is {resource.words(limit)}. "
                f"{how} it still takes {resource.words(floor)}, or "
                f"{floor / (today.total(resource) or 1):.2g}x of today's, most of it in "
                f"{_dearest(cheapest.by_path(resource).items())}. {cure}."
            )


def refuse_off_grid(bits: int, rounded: Measured, tuned_paths: set[str]) -> None:
    """`rounded` is the model with each of its parameters on a grid of so many `bits`."""
    computed = (
        "computes its weights from its parameters in a way that leaves no grid, so no checkpoint can "
        "hold them rounded. Store the weights themselves as parameters."
    )
    untuned = (
        "has weights that tuning cannot reach. Make them an nn.Parameter that multiplies the signal "
        "through a linear layer, a convolution or `@`, or leave out --bits."
    )
    off_grid = [path for path, needed in rounded.bits.items() if needed > bits]
    off_grid += [path for path in rounded.unread if path not in tuned_paths]
    if blockers := [Blocker(path, computed if path in tuned_paths else untuned) for path in off_grid]:
        raise Refusal(f"be tuned to {bits} bits", blockers)


def why_missed(result: Tuning, limits: Limits) -> str:
    chosen, original = result.chosen, result.original

    def costs(point: Costs) -> str:
        shares = ((r, point.of(r) or 0, original.of(r) or 1) for r in limits)
        return " and ".join(f"{r.words(cost)} ({cost / today:.2g}x)" for r, cost, today in shares)

    held = counted(result.samples["held_out"], "held-out sample")
    lost = f"{chosen.points:.1f} points on {held}"
    bits = result.budget.get("bits", inf)
    if off_grid := [layer.path for layer in result.layers if (layer.after.bits or 0) > bits]:
        return (
            f"the weights of {', '.join(off_grid)} did not stay on a grid of {bits} bits, as the model "
            "changes them when it runs. Store them as they are used, or leave out --bits. "
            "No weights were written."
        )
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
        if (cost := after.of(resource) or 0) > budget.limit(today := before.of(resource) or 0):
            taken = f"{resource.words(cost)} ({cost / (today or 1):.3g}x)"
            warn(f"The budget is met on the held-out samples, but the test data takes {taken}.")
    deployed = after.in_integers or after
    for name in ("accuracy", "r2"):
        was, now = getattr(before, name), getattr(deployed, name)
        if None not in (was, now, result.max_loss) and 100 * (was - now) > (result.max_loss or 0) + 1e-9:
            warn(f"On the test data it loses {100 * (was - now):.1f} points, which is past --max-loss.")


def warn_if_values(loss: Loss) -> None:
    """Without labels nothing tells class scores from values, of which the largest may never change."""
    if loss.may_be_worse:
        warn(
            f"The loss of {loss.points:.1f} points takes the outputs as class scores. As values they are off "
            f"by {loss.output_error:.0%} of their standard deviation; if they are values, give their targets "
            "as labels."
        )


def _dearest(costs: Iterable[tuple[str, float]]) -> str:
    ranked = sorted((each for each in costs if each[1] > 0), key=lambda each: -each[1])
    total = sum(cost for _, cost in ranked)
    return ", ".join(f"{path} ({cost / total:.0%})" for path, cost in ranked[:LAYERS_NAMED]) or "no layer"
