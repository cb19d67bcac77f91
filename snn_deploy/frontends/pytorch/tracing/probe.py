"""Watch an untraced run of the model, and keep the outputs of its neurons."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from snn_deploy.frontends.pytorch.tracing.sites import CallCounter, CallNumber
from snn_deploy.watch.aten import THRESHOLDS, WatchingMode, operator_of
from snn_deploy.watch.feeding import Feeding
from snn_deploy.watch.harness import Harness

COMPARISONS = frozenset({*THRESHOLDS, "sign"})  # their results may be spikes
REDUCTIONS = frozenset(
    """sum mean max min amax amin aminmax any all count_nonzero logsumexp var std var_mean std_mean norm
    linalg_vector_norm""".split()  # noqa: SIM905
)


class ReducedSizes(NamedTuple):
    """How many elements a sum, a mean or the like read and gave."""

    operand: int
    result: int


class SpikeProbe(WatchingMode):
    """Keeps the results of the `wanted` calls."""

    def __init__(self, wanted: Collection[CallNumber]) -> None:
        super().__init__()
        self.results: dict[CallNumber, np.ndarray] = {}
        self.comparisons = 0
        self._counter = CallCounter()
        self.reduced: dict[CallNumber, ReducedSizes] = {}
        self._wanted, self._names = wanted, {number.name for number in wanted} | REDUCTIONS

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operator, kwargs = operator_of(func), kwargs or {}
        if operator.composite or operator.custom:
            return (self.call_opened if operator.custom else self.call_in_parts)(func, args, kwargs)
        result, name = func(*args, **kwargs), operator.name
        if name in COMPARISONS:
            self.comparisons += 1
        if name in self._names:
            number, first = self._counter.number(name), result[0] if isinstance(result, tuple) else result
            if number in self._wanted:
                self.results[number] = first.detach().numpy().copy()
            if name in REDUCTIONS:
                self.reduced[number] = ReducedSizes(args[0].numel(), first.numel())
        return result


class PlainRun(NamedTuple):
    """What an untraced run gave, and what `SpikeProbe` saw of it."""

    output: np.ndarray
    results: Mapping[CallNumber, np.ndarray]
    comparisons: int  # how many were made
    reduced: Mapping[CallNumber, ReducedSizes]


def run_batch(
    harness: Harness, feeding: Feeding, batch: np.ndarray, wanted: Collection[CallNumber] = ()
) -> PlainRun:
    model, x, probe = harness.fresh(len(batch)), feeding.tensor(batch), SpikeProbe(wanted)
    with harness.isolated(), probe:
        output = harness.call(model, x, feeding)
    return PlainRun(output.detach().float().numpy(), probe.results, probe.comparisons, probe.reduced)
