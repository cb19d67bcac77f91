"""Find how much each layer gives: of all ways to save, take the one that harms least for what it saves."""

from collections.abc import Iterator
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


class Cut(NamedTuple):
    """The weight at `place` keeps only `kept`, in so many `bits` if that changes."""

    place: int
    harm: float
    saving: float
    kept: Tensor
    bits: int | None = None


def prune(weights: list[Weight], estimate: Estimate, goal: float, price: float = inf) -> None:
    """Down to `goal`, as far as that costs less than `price`."""
    _descend(weights, estimate, goal, price, ())


def choose_bits(weights: list[Weight], estimate: Estimate, goal: float) -> None:
    """The widths that it would take to reach `goal` at once. The pruning that goes with them is undone."""
    before = [weight.kept.clone() for weight in weights]
    _descend(weights, estimate, goal, inf, estimate.savings.bits)
    for weight, kept in zip(weights, before, strict=True):
        weight.kept.copy_(kept)
        weight.round_to(int(weight.bits))


def _descend(
    weights: list[Weight], estimate: Estimate, goal: float, price: float, bits: tuple[int, ...]
) -> None:
    total = estimate.total(weights)
    if total <= goal:
        return
    moves = [list(_moves(index, weight, estimate, bits)) for index, weight in enumerate(weights)]
    while total > goal and any(moves):
        # What a move saves beyond the final budget is worth nothing.
        wanted = total - min(goal, estimate.limit)
        best = min((move for each in moves for move in each), key=lambda m: m.harm / min(m.saving, wanted))
        if best.harm / (best.saving / total) > price:
            return
        weight = weights[best.place]
        weight.kept.copy_(best.kept)
        if best.bits:
            weight.round_to(best.bits)
        total -= best.saving
        moves[best.place] = list(_moves(best.place, weight, estimate, bits))


def _moves(index: int, weight: Weight, estimate: Estimate, widths: tuple[int, ...]) -> Iterator[Cut]:
    """Those that save anything."""
    values = estimate.values_of(weight)
    now = estimate.of(index, weight, values)
    if now <= 0:
        return
    for block in estimate.block_sizes if weight.can_be_pruned else ():
        for harm, kept in _prunings(weight, block, by_traffic=estimate.resource is not Resource.FLASH):
            if (saving := now - estimate.of(index, weight, values * kept)) > 0:
                yield Cut(index, harm, saving, kept)
    exact, harms = weight.rows(weight.exact()).cpu(), weight.rows(weight.harm).cpu()
    for bits in (each for each in widths if each < weight.bits):
        integers, steps, _ = levels_of(exact, bits, bits)
        errors = (integers * steps - exact).square() - (weight.rows(weight.value()).cpu() - exact).square()
        if (saving := now - estimate.of(index, weight, weight.from_rows(integers))) > 0:
            yield Cut(index, max(float((harms * errors).sum()), 0), saving, weight.kept.clone(), bits)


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
