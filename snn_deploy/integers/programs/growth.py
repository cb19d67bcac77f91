"""How large values get in a stream that goes on past T. One without a leak grows for as long as it does."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from snn_deploy import ir
from snn_deploy.integers.programs.formats import QuantisationRecord
from snn_deploy.program import FOREVER, Interpreter, Pointwise, Program
from snn_deploy.program.streams import STREAM_SAMPLES, streamed, streams_from

STREAMS = 2
GROWS = 1.5  # times its peak in the first half of a stream, whose second half has the same input


class Filling(NamedTuple):
    """A value of the layer `path` saturates after about so many `steps` of a stream."""

    path: str
    steps: float


class Growth(NamedTuple):
    """By the name of a node or of a state, the `peaks` in a stream of so many `steps`."""

    peaks: Mapping[str, float]
    growing: Mapping[str, str]  # the node of each name that grows
    steps: int

    def state_peak(self, node: ir.Node) -> float:
        assert isinstance(node, Pointwise)
        return max((self.peaks.get(name, 0.0) for name in node.updates), default=0.0)

    def filling(self, program: Program, record: QuantisationRecord) -> Filling | None:
        """The layer that first reaches the end of its integers, if all grow evenly, and the step."""
        limits = [(name, node, record.formats[name].rounding.limit) for name, node in self.growing.items()]
        for (reader, index), bound in record.reads.items():
            if (name := program[reader].inputs[index]) in self.growing:
                limits.append((name, name, bound.limit))
        ends = [(self.steps * float(np.min(limit)) / self.peaks[name], node) for name, node, limit in limits]
        steps, node = min(ends, key=lambda end: end[0], default=(FOREVER, ""))
        return Filling(program[node].path, max(steps, program.steps)) if steps < FOREVER else None


def growth_in(program: Program, samples: np.ndarray) -> Growth:
    if program.latency or not program.temporal:
        return Growth({}, {}, 0)
    half = streams_from(samples, STREAMS, STREAM_SAMPLES // 2)
    streams, seen = np.concatenate([half, half], axis=1), defaultdict(list)

    def observe(node: ir.Node, step: int, values: Mapping[str, Tensor]) -> None:
        if isinstance(node, Pointwise):
            for name, value in (*node.updates.items(), (node.name, node.name)):
                seen[node.name, name].append(float(values[value].abs().max()))

    Interpreter(streamed(program, streams.shape[1])).run(streams, observe=observe)
    peaks, growing = {}, {}
    for (owner, name), sizes in seen.items():
        by_step = np.where(np.isnan(sizes), np.inf, sizes)
        early, peak = by_step[: half.shape[1]].max(), by_step.max()
        peaks[name] = float(peak)
        is_bounded = name == owner and np.isfinite(program.bounds[name][:2]).all()
        if not is_bounded and (peak == np.inf or peak > GROWS * early > 0):
            growing[name] = owner
    return Growth(peaks, growing, streams.shape[1])
