"""Find how much each layer gives: of all ways to save, take the one that harms least for what it saves."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil, inf
from typing import NamedTuple

import torch
from torch import Tensor

from snn_deploy.integers import levels_of
from snn_deploy.tuning.budgets import Resource
from snn_deploy.tuning.estimates import Estimate
from snn_deploy.tuning.weights import Weight

# Of a layer's remaining weights. The large ones are there since a sparse layout pays only past some share.
SHARES = (0.02, 0.06, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95)
LEAST_LEFT = 0.01
HEALING = 4  # training undoes most of what a cut harms at first


class Cut(NamedTuple):
    """The weight at `place` keeps only `kept`, in so many `bits` if that changes."""

    place: int
    harm: float
    saving: float
    kept: Tensor
    bits: int | None = None


def prune(
    weights: list[Weight],
    estimate: Estimate,
    goal: float,
    price: float = inf,
    others: Sequence[Estimate] = (),
) -> None:
    """Down to `goal`, as far as that costs less than `price`.

    What a cut adds to the `others` counts as harm, at their prices: narrow weights take longer to unpack.
    """
    total = estimate.total(weights)
    if total <= goal:
        return
    rates = [(other, other.price / other.total(weights)) for other in others]
    cuts = [list(_cuts(place, weight, estimate, rates)) for place, weight in enumerate(weights)]
    while total > goal and any(cuts):
        # What a cut saves beyond the final budget is worth nothing.
        wanted = total - min(goal, estimate.limit)
        best = min((cut for each in cuts for cut in each), key=lambda cut: cut.harm / min(cut.saving, wanted))
        if best.harm / (best.saving / total) > price:
            return
        weight = weights[best.place]
        weight.kept.copy_(best.kept)
        if best.bits:
            weight.round_to(best.bits)
        total -= best.saving
        cuts[best.place] = list(_cuts(best.place, weight, estimate, rates))


@contextmanager
def gradually(weights: list[Weight], share: float) -> Iterator[None]:
    """Of what is pruned in the block, each weight loses only the least useful, up to `share` of its own.

    A large cut at once shifts the mean current, and a neuron that is far from its threshold cannot learn.
    """
    earlier = [weight.kept.clone() for weight in weights]
    yield
    for weight, before in zip(weights, earlier, strict=True):
        doomed = before & ~weight.kept
        weight.kept.copy_(before)
        harms = (weight.harm * weight.exact().square())[doomed]
        spared = torch.ones_like(harms, dtype=torch.bool)
        spared[harms.argsort(stable=True)[: ceil(share * int(before.sum()))]] = False
        weight.kept[doomed] = spared


def _cuts(
    place: int, weight: Weight, estimate: Estimate, rates: list[tuple[Estimate, float]]
) -> Iterator[Cut]:
    """Those that save anything."""
    values = weight.levels()
    now = estimate.of(place, weight, values)
    if now <= 0:
        return

    def elsewhere(changed: Tensor) -> float:
        return sum(rate * other.of(place, weight, changed) for other, rate in rates)

    usual = elsewhere(values)
    for harm, changed, kept, bits in _changes(weight, estimate, values):
        if (saving := now - estimate.of(place, weight, changed)) > 0:
            yield Cut(place, harm / HEALING + max(elsewhere(changed) - usual, 0), saving, kept, bits)


def _changes(
    weight: Weight, estimate: Estimate, values: Tensor
) -> Iterator[tuple[float, Tensor, Tensor, int | None]]:
    """The harm of each, the values after it, what is kept, and any new width."""
    whole = float(weight.sensitivity)  # the harm of losing every weight, were they independent
    for block in estimate.block_sizes if weight.can_be_pruned else ():
        for harm, kept in _prunings(weight, block, by_traffic=estimate.resource is not Resource.FLASH):
            left = max(1 - harm / whole, LEAST_LEFT) if estimate.falls_in_steps else 1
            yield harm / left, values * kept, kept, None  # the less is left, the less can make up for it
    exact, harms = weight.rows(weight.exact()).cpu(), weight.rows(weight.harm).cpu()
    for bits in (each for each in estimate.widths if each < weight.bits):
        integers, steps, _ = levels_of(exact, bits, bits)
        errors = (integers * steps - exact).square() - (weight.rows(weight.value()).cpu() - exact).square()
        narrow = weight.from_rows(integers).to(values)
        yield max(float((harms * errors).sum()), 0), narrow, weight.kept.clone(), bits


def _prunings(weight: Weight, size: int, by_traffic: bool) -> Iterator[tuple[float, Tensor]]:
    """The harm of losing each share of its blocks, and what is then kept. The least useful go first."""
    blocks = weight.blocks(size)

    def by_block(values: Tensor) -> Tensor:
        sums = values.new_zeros(int(blocks.max()) + 1, dtype=torch.float32)
        return sums.index_add_(0, blocks.flatten(), values.flatten().float())

    present = weight.value() != 0
    harms, costs = by_block(weight.harm * weight.exact().square()), by_block(present)
    if by_traffic:
        costs = by_block(weight.traffic) * (costs > 0)
    [candidates] = torch.where((costs > 0) & (by_block(weight.protected()) == 0))
    order = candidates[(harms[candidates] / costs[candidates]).argsort(stable=True)]
    ranks = torch.full_like(harms, len(order), dtype=torch.long)
    ranks[order] = torch.arange(len(order), device=ranks.device)
    so_far, ranks = harms[order].cumsum(0), ranks[blocks]
    for count in sorted({ceil(share * len(order)) for share in SHARES} - {0}):
        yield float(so_far[count - 1]), weight.kept & (ranks >= count)
