"""What each weight costs now. An estimate only steers: every measurement sets it right again."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from snn_deploy.targets import Savings, WeightedLayer
from snn_deploy.tuning.budgets import Resource
from snn_deploy.tuning.measuring import Measured
from snn_deploy.tuning.weights import Weight

COUNTS_ZEROS = ("sop", "paper")  # the conventions in which a weight of zero costs as much as any other


@dataclass
class Estimate:
    """Of one resource: `rest`, plus each weight's own figure times its entry in `factors`.

    `price` is the loss that it is worth to make the total e times smaller. `start` is the first total.
    `spiking` says of each weight whether fewer spikes make it cheaper.
    """

    resource: Resource
    limit: float
    savings: Savings
    counts_zeros: bool = False
    price: float = 0.0
    start: float = 0.0
    rest: float = 0.0
    factors: list[float] = field(default_factory=list)
    spiking: list[bool] = field(default_factory=list)

    def of(self, index: int, weight: Weight, values: Tensor) -> float:
        """With these `values` as its levels."""
        return self.factors[index] * self._own(weight, values)

    def each(self, weights: list[Weight]) -> list[float]:
        return [self.of(index, weight, weight.levels()) for index, weight in enumerate(weights)]

    def total(self, weights: list[Weight]) -> float:
        return self.rest + sum(self.each(weights))

    def calibrate(self, weights: list[Weight], measured: Measured) -> None:
        """A module's cost is shared out among its weights, as their own figures are."""
        profile, own = measured.profile, [self._own(each, each.levels()) for each in weights]
        if self.resource is Resource.FLASH:
            self.factors, self.spiking = [1.0] * len(weights), [False] * len(weights)
        else:
            shares = [figure * self._prior(each, measured) for each, figure in zip(weights, own, strict=True)]
            costs, claims = measured.by_path(self.resource), Counter[str]()
            for weight, share in zip(weights, shares, strict=True):
                claims.update(dict.fromkeys(weight.paths, share))
            self.factors = [
                sum(costs[path] * share / claims[path] for path in weight.paths) / figure if share else 0.0
                for weight, share, figure in zip(weights, shares, own, strict=True)
            ]
            # Under `paper`, a sum of spikes costs dense MACs, however few they are.
            is_dense = self.resource is Resource.ENERGY and self.counts_zeros
            sparse = {layer.path for layer in profile.layers if layer.ac or not is_dense}
            self.spiking = [each.takes_spikes and not sparse.isdisjoint(each.paths) for each in weights]
        total = float(measured.total(self.resource) or 0)
        self.rest = total - sum(factor * figure for factor, figure in zip(self.factors, own, strict=True))
        self.start = self.start or total

    def _prior(self, weight: Weight, measured: Measured) -> float:
        if self.resource is not Resource.ENERGY:
            return 1.0
        return float(measured.profile.tech.price({"ac" if weight.takes_spikes else "mac": 1})) or 1.0

    def _own(self, weight: Weight, values: Tensor) -> float:
        if self.resource is Resource.ENERGY:
            return float((weight.traffic * (values != 0) if self.skips_each_zero else weight.traffic).sum())
        assert self.savings.estimate
        layer = WeightedLayer(weight.as_layer(values), weight.groups, weight.takes_spikes, weight.density)
        cost = self.savings.estimate(layer)
        if self.resource is Resource.FLASH:
            return float(cost.flash_bytes)
        events = float(weight.traffic.sum()) * weight.groups / len(layer.integers)
        return float(cost.instructions) * events

    @property
    def skips_each_zero(self) -> bool:
        """Otherwise a spike has its cost even where its weights are zero."""
        return self.resource is Resource.ENERGY and not self.counts_zeros

    @property
    def falls_in_steps(self) -> bool:
        """A target's sparse layout pays only past some share of zeros. For energy, each zero does."""
        return self.resource is not Resource.ENERGY

    @property
    def widths(self) -> tuple[int, ...]:
        """The numbers of bits that can save it."""
        return self.savings.bits if self.resource is Resource.FLASH else ()

    @property
    def block_sizes(self) -> tuple[int, ...]:
        """Of the zeros that can save it."""
        if self.resource is Resource.ENERGY:
            return () if self.counts_zeros else (1,)
        return tuple(dict.fromkeys((self.savings.block, 1)))
