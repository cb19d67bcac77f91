"""All that the counting rules need to know about a layer's input, from one look at it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_deploy.engine.kernels import native
from snn_deploy.engine.kernels.code import INDEX, INT32, LANES, Array, Code, Value, Variable
from snn_deploy.engine.kernels.layout import SPIKE_DTYPE

LARGEST_COUNT = 2**24  # float32 holds every whole number up to here


class Census(NamedTuple):
    """Integers [steps, batch]. An element's fan-out is the number of weights that it reaches."""

    nonzero: np.ndarray
    reached: np.ndarray  # the fan-out of the non-zero elements
    weighted: np.ndarray  # the same, with a whole number n counting |n| times
    graded: np.ndarray  # elements other than -1, 0 and 1
    negative: np.ndarray


def compiled_census(x: Tensor, fan_out: Tensor) -> Census:
    """For [steps, batch, elements] and int32 [elements], on the CPU. Bytes must be 0 or 1."""
    found = np.zeros((len(Census._fields), len(x) * x.shape[1]), np.int64)
    given = x.contiguous().numpy(), fan_out.contiguous().numpy()
    write, frames = _count_spikes if given[0].dtype == SPIKE_DTYPE else _count, found.shape[1]
    native.Call(write, (), frames, *given, found, frames, x.shape[2], work=x.numel()).run()
    return Census(*found.reshape(-1, *x.shape[:2]))


def torch_census(x: Tensor, fan_out: Tensor) -> Census:
    """The same on any device."""
    nonzero, size = x != 0, x.abs()
    weighted = size.clamp(max=LARGEST_COUNT).long() * fan_out
    terms = nonzero, nonzero * fan_out, weighted, nonzero & (size != 1), x < 0
    return Census(*torch.stack([term.sum(2) for term in terms]).cpu().numpy())


def _count(
    code: Code, frame: Value, x: Array, fan_out: Array, found: Array, frames: Value, size: Value
) -> None:
    row, kinds = x + frame * size, (INT32, INDEX, INDEX, INT32, INT32)
    sums = {width: [Variable(code.number(0, kind).spread(width)) for kind in kinds] for width in (LANES, 1)}
    for at, width in code.in_lanes(size):
        value, reach = row.load(at, width), fan_out.load(at, width).to(INDEX, signed=False)
        active, magnitude = value.differs(0.0), value.intrinsic("fabs")
        events = (magnitude < LARGEST_COUNT).picks(magnitude, LARGEST_COUNT).to(INT32).to(INDEX, signed=False)
        terms = active, active.picks(reach, 0), events * reach, active & magnitude.differs(1.0), value < 0.0
        for total, term, kind in zip(sums[width], terms, kinds, strict=True):
            total.value += term.to(kind)
    for field, (wide, rest) in enumerate(zip(*sums.values(), strict=True)):
        found[frames * field + frame] = wide.value.total() + rest.value.total()


def _count_spikes(
    code: Code, frame: Value, x: Array, fan_out: Array, found: Array, frames: Value, size: Value
) -> None:
    """Nothing is graded or negative, and each spike counts once."""
    row, nonzero = x + frame * size, Variable(code.number(0))
    reached = {width: Variable(code.number(0).spread(width)) for width in (LANES, 1)}
    for at, width in code.in_lanes(size):
        active = row.load(at, width).differs(0)
        nonzero.value += active.as_mask().intrinsic("ctpop")
        reached[width].value += active.picks(fan_out.load(at, width), 0).to(INDEX, signed=False)
    found[frame] = nonzero.value
    found[frames + frame] = found[frames * 2 + frame] = reached[LANES].value.total() + reached[1].value
