"""The ATen operators that a model's calls come down to: their kinds, and the mode that sees them."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from snn_deploy.watch.storage import has_storage

Arguments = dict[str, Any]

CONVOLUTIONS = ("convolution", "_convolution")
PRODUCTS = ("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "_addmm_activation", "_sparse_addmm")
BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
SOFTMAXES = ("_softmax", "_safe_softmax")
THRESHOLDS = ("gt", "ge", "lt", "le", "heaviside")
OBSERVING_QUANTISER = "_fused_moving_avg_obs_fq_helper"
COPIES = {"clone": "self", "_to_copy": "self", "copy": "src", "fill": "value"}
"""Each gives the values of this argument, in the type and the shape of the result."""
MOVES = frozenset(
    """cat stack roll flip repeat constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d index index_select index_put index_copy gather
    slice_scatter select_scatter pixel_shuffle pixel_unshuffle channel_shuffle upsample_nearest1d
    upsample_nearest2d upsample_nearest3d im2col tril triu""".split()  # noqa: SIM905
)
"""They only copy elements, so they can be run again on whatever is known of each element."""

_PLAIN = frozenset({int, float, bool, str, type(None), torch.dtype})
_FILLS = ("zero", "new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided")
_CPU_KEYS = ("CPU", "CompositeExplicitAutograd")
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


class Operator(NamedTuple):
    """What torch declares of an operator, which is slow to ask for at each call."""

    name: str  # the same for every overload, in place or not
    view: bool
    composite: bool  # it is defined by other operators
    custom: bool  # a library has defined it, by kernels
    cpu_kernel: str | None  # the key that it is registered under; a call by any other crashes torch
    in_place: bool  # it writes to its first argument, or to `out`
    pointwise: bool
    random: bool
    fills: bool  # it takes at most the shape and the type of its argument, as `zeros_like` does


@cache
def operator_of(func: Any) -> Operator:
    name = str(func.overloadpacket.__name__).removesuffix("_")
    view = func.is_view or name in _UNDECLARED_VIEWS or torch.Tag.inplace_view in func.tags
    dispatched = torch._C._dispatch_has_kernel(func.name())  # TorchScript's own operators are not
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    composite = dispatched and has_kernel("CompositeImplicitAutograd")
    custom = dispatched and not composite and func.namespace not in ("aten", "profiler")
    writes_statistics = "batch_norm" in name or name == OBSERVING_QUANTISER
    writes = func._schema.is_mutable and not writes_statistics
    return Operator(
        name=f"{func.namespace}::{name}" if custom else name,
        view=view,
        composite=composite,
        custom=custom,
        cpu_kernel=next(filter(has_kernel, _CPU_KEYS), None) if custom else None,
        in_place=writes and not view,
        pointwise=torch.Tag.pointwise in func.tags,
        random=torch.Tag.nondeterministic_seeded in func.tags,
        fills=name in _FILLS or name.endswith("_like"),
    )


class WatchingMode(TorchDispatchMode):
    """A subclass is given each ATen call in `__torch_dispatch__`, and must make it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and importing Dynamo takes seconds

    def call_in_parts(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
        """Make a composite call so that this mode sees its parts. Under `inference_mode` it arrives whole."""
        with self:
            return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    def call_opened(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
        """Make a custom call on the CPU so that this mode sees what its kernel calls, if that is ATen."""
        if not can_open(func, args, kwargs):
            return func(*args, **kwargs)
        with self:
            return func._op_dk(getattr(torch.DispatchKey, str(operator_of(func).cpu_kernel)), *args, **kwargs)


def can_open(func: Any, args: Sequence[Any], kwargs: Arguments) -> bool:
    return bool(operator_of(func).cpu_kernel) and all(map(is_dense, tensors_in((args, kwargs))))


def tensors_in(values: object) -> list[Tensor]:
    """It is asked at every call, and torch's own search is slow on the usual containers."""
    if isinstance(values, Tensor):
        return [values]
    if type(values) is dict:
        values = list(values.values())
    if isinstance(values, list | tuple):
        return [x for each in values if type(each) not in _PLAIN for x in tensors_in(each)]
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def is_dense(x: Tensor) -> bool:
    return has_storage(x) and not x.is_quantized


def written_by_numpy(x: Tensor) -> bool:
    """Or it may have been: torch cannot resize a storage that it shares with an array."""
    return x.is_cpu and has_storage(x) and not x.untyped_storage().resizable()


def arguments_by_name(func: Any, args: Sequence[Any], kwargs: Arguments) -> Arguments:
    """In the order of the schema, with its defaults filled in."""
    names, defaults = _schema_of(func)
    given = defaults | dict(zip(names, args, strict=False)) | kwargs
    return {name: given[name] for name in names if name in given}


@cache
def _schema_of(func: Any) -> tuple[list[str], Arguments]:
    schema = func._schema.arguments
    defaults = {each.name: each.default_value for each in schema if each.has_default_value()}
    return [each.name for each in schema], defaults


def each_axis(values: Sequence[int], rank: int) -> tuple[int, ...]:
    """ATen lets one value stand for all axes."""
    return tuple(values) * (rank // len(values))


def reduced_axes(dim: int | Sequence[int] | None, rank: int) -> list[int]:
    """In order, from the `dim` of a reduction. None and an empty list both stand for all."""
    listed = [dim] if isinstance(dim, int) else dim or range(rank)
    return sorted({axis % rank for axis in listed}) if rank else []


def adaptive_windows(size: int, windows: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each window of an adaptive pool starts and stops on an axis of this `size`."""
    index = np.arange(windows)
    return index * size // windows, -(-(index + 1) * size // windows)
