"""Where the samples are in what a model returns. Two batch sizes show it, whatever the other lengths are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from snn_deploy.ir import Layout


class SampleAxis(NamedTuple):
    """Axis `dim` has the samples, perhaps merged with the steps: `outer` for [B * T], and not for [T * B].

    It is `confirmed` if the samples gave the same in a larger batch. Without a `dim`, all is one sample's.
    """

    dim: int | None
    outer: bool = True
    confirmed: bool = True

    @classmethod
    def of_single(cls, shape: Sequence[int], layout: Layout) -> "SampleAxis":
        leading = (1, 0) if layout in (Layout.STEP, Layout.TIME_BATCH) else (0, 1)
        return cls(next((dim for dim in leading if dim < len(shape) and shape[dim] == 1), None))

    def first(self, output: Tensor, samples: int) -> np.ndarray:
        """With the samples on axis 0, and any steps that stood before or among them on axis 1."""
        return self.moved_first(output.detach().float().cpu(), samples).numpy()

    def moved_first(self, output: Tensor, samples: int) -> Tensor:
        if self.dim is None:
            return output[None]
        if output.shape[self.dim] == samples:
            return output.movedim(self.dim, 0)
        split = output.unflatten(self.dim, (samples, -1) if self.outer else (-1, samples))
        return split.movedim(self.dim + (not self.outer), 0)


def sample_axis(few: Tensor, more: Tensor, samples: int, layout: Layout) -> SampleAxis | None:
    """From the outputs for so many `samples`, and for those and one more. None if no axis has them."""
    if few.ndim != more.ndim:
        return None
    grown = [dim for dim in range(few.ndim) if few.shape[dim] != more.shape[dim]]
    if len(grown) != 1 or few.shape[grown[0]] * (samples + 1) != more.shape[grown[0]] * samples:
        return None
    likelier = layout is Layout.BATCH_MERGED
    orders = [SampleAxis(grown[0], outer) for outer in (likelier, not likelier)]
    for order in orders:
        ours, theirs = order.first(few, samples), order.first(more, samples + 1)[:samples]
        if _agree(ours, theirs):
            return order
    return orders[0]._replace(confirmed=False)


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool(np.isclose(ours, theirs, rtol=1e-3, atol=1e-5, equal_nan=True).all())
