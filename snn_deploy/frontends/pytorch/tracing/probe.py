"""Watch an untraced run of the model, and keep the outputs of its neurons."""

import sys
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from snn_deploy import frontends, watch
from snn_deploy.watch.feeding import Feeding
from snn_deploy.watch.harness import Harness

_NOT_THE_MODEL = (*torch.__path__, *frontends.__path__, *watch.__path__)

COMPARISONS = frozenset({"gt", "ge", "lt", "le", "heaviside", "sign"})  # their results may be spikes
REDUCTIONS = frozenset(
    """sum mean max min amax amin aminmax any all count_nonzero logsumexp var std var_mean std_mean norm
    linalg_vector_norm""".split()  # noqa: SIM905
)


class CallNumber(NamedTuple):
    """Finds an ATen call again in another run: the `ordinal`-th call of this name from this line."""

    name: str
    file: str
    line: int
    ordinal: int


class ReducedSizes(NamedTuple):
    """How many elements a sum, a mean or the like read and gave."""

    operand: int
    result: int


def call_name(function: Any) -> str:
    """The same for every overload, in place or not."""
    return str(function.overloadpacket.__name__).removesuffix("_")


class CountingMode(TorchDispatchMode):
    """Numbers calls in the same way for the tracer and for the probe."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[Hashable] = Counter()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and importing Dynamo takes seconds

    def number(self, name: str) -> CallNumber:
        """Calls are counted for each line of the model, as torch's own calls differ with the batch size."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name != "forward":
            if not frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
                break
            frame = frame.f_back
        line = (name, frame.f_code.co_filename, frame.f_lineno)
        self._counts[line] += 1
        return CallNumber(*line, self._counts[line])


class SpikeProbe(CountingMode):
    """Keeps the results of the `wanted` calls."""

    def __init__(self, wanted: Collection[CallNumber]) -> None:
        super().__init__()
        self.results: dict[CallNumber, np.ndarray] = {}
        self.comparisons = 0
        self.reduced: dict[CallNumber, ReducedSizes] = {}
        self._wanted, self._names = wanted, {number.name for number in wanted} | REDUCTIONS

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), call_name(func)
        if name in COMPARISONS:
            self.comparisons += 1
        if name in self._names:
            number, first = self.number(name), result[0] if isinstance(result, tuple) else result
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
        output = harness.call(model, x, feeding.layout)
    return PlainRun(output.detach().float().numpy(), probe.results, probe.comparisons, probe.reduced)
