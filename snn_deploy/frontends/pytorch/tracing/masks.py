"""Elements that the data picks: `v[mask] -= 1`, `v[torch.where(mask)] = 0`.

How many there are differs from sample to sample, and may be none in the traced one. So while tracing, a
mask picks every element, and an assignment through it becomes `where(mask, new, old)`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from snn_deploy.frontends.pytorch.tracing.identities import same_values
from snn_deploy.frontends.pytorch.tracing.labels import LabelStore
from snn_deploy.frontends.pytorch.tracing.program import TracedProgram

MASKED_CALLS = frozenset({"nonzero", "masked_select", "index", "index_put"})
PICKS = "picks elements by the data; use torch.where(mask, a, b), or a product with the mask."


@dataclass(frozen=True, eq=False)
class Selection:
    """A tensor whose size the data sets. With a `mask`, it has a row for each element of that."""

    mask: Tensor | None = None
    indices: bool = False  # it holds where those elements are, and not values


class MaskTracker:
    """Knows which tensors are selections. It is false while there are none."""

    def __init__(self, program: TracedProgram, label_store: LabelStore) -> None:
        self._program, self._label_store = program, label_store
        self._marked: WeakKeyDictionary[torch.UntypedStorage, Selection] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._marked)

    def of(self, value: object) -> Selection | None:
        if self._marked and isinstance(value, Tensor) and value.layout is torch.strided:
            return self._marked.get(value.untyped_storage())
        return None

    def mark(self, tensor: Tensor, selection: Selection) -> Tensor:
        self._marked[tensor.untyped_storage()] = selection
        return tensor

    def rewrite(self, name: str, arguments: dict[str, Any]) -> Tensor | None:
        """The result of a call that picks or assigns by a mask, made of calls that do not."""
        x = arguments.get("self")
        if not isinstance(x, Tensor) or self.of(x):
            return None
        if name == "nonzero" and self._label_store.holds_data(x) and x.ndim:
            return self.mark(torch.ones(x.shape).nonzero(), Selection(x.bool().clone(), indices=True))
        indices = [arguments["mask"]] if name == "masked_select" else arguments.get("indices")
        if (mask := self._mask(x, indices or [])) is None:
            return None
        if name in ("index", "masked_select"):
            return self.mark(x.flatten(0, mask.ndim - 1).clone(), Selection(mask.clone()))
        if (values := self._spread(arguments["values"], x, mask)) is None:
            return None
        mask = mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim))
        return torch.where(mask, x + values if arguments["accumulate"] else values, x)

    def sized_by_data(self, func: Any, name: str, arguments: dict[str, Any]) -> bool:
        holds_data = self._label_store.holds_data
        if name == "index":
            return any(holds_data(index) and index.itemsize == 1 for index in arguments["indices"])
        sizing = arguments.get("mask", arguments.get("repeats", list(arguments.values())))
        return torch.Tag.dynamic_output_shape in func.tags and any(map(holds_data, tree_leaves(sizing)))

    def through(self, operands: Sequence[Tensor]) -> Selection | None:
        """What an element-wise call on these gives, if it does the same as on the whole tensors."""
        picked = [selection for x in operands if (selection := self.of(x))]
        mask = picked[0].mask
        but_for_scalars = (x for x in operands if x.numel() != 1 or self.of(x))
        one_mask = mask is not None and all(self._picks_by(x, mask) for x in but_for_scalars)
        return picked[0] if one_mask else None

    def _mask(self, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
        """The mask over the first axes of `x` that `indices` are, or that `nonzero` made them from."""
        given = [index for index in indices if index is not None]
        if not given or len(given) < len(indices):
            return None
        if (selection := self.of(given[0])) is None:
            mask = given[0] if len(given) == 1 and given[0].dtype is torch.bool else None
        elif selection.indices and selection.mask is not None and all(self.of(i) is selection for i in given):
            wanted = np.indices(selection.mask.shape).reshape(selection.mask.ndim, -1)
            mask = selection.mask if np.array_equal([index.numpy() for index in given], wanted) else None
        else:
            return None
        fits = (
            mask is not None
            and self._label_store.holds_data(mask)
            and mask.ndim
            and x.shape[: mask.ndim] == mask.shape
        )
        return mask if fits else None

    def _spread(self, values: Tensor, x: Tensor, mask: Tensor) -> Tensor | None:
        """The `values` of `x[mask] = values`, as a tensor that broadcasts to `x`."""
        if self._picks_by(values, mask):
            selection = self._marked.pop(values.untyped_storage())
            whole = values.clone()
            self.mark(values, selection)
            return whole.reshape(x.shape) if values.numel() == x.numel() else None
        each_alike = values.numel() == 1 or values.ndim <= x.ndim - mask.ndim
        return values if each_alike and not self.of(values) else None

    def _picks_by(self, x: Tensor, mask: Tensor) -> bool:
        selection = self.of(x)
        if selection is None or selection.mask is None or selection.indices:
            return False
        whole = (
            x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes() and x.shape[:1] == (mask.numel(),)
        )
        # In `v[v > 1] = v[v > 1] - 1` the masks are two tensors, made alike from the same values.
        ours, theirs = self._label_store.read(selection.mask), self._label_store.read(mask)
        return whole and ours.shape == theirs.shape and same_values(self._program, ours, theirs)
