"""Watch a model's ATen calls, and write them down as a program."""

import linecache
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from snn_deploy.errors import Blocker
from snn_deploy.frontends.pytorch.aten_arithmetic import (
    ARITHMETIC_CALLS,
    COMPARISONS,
    masked_assignment,
    nonlinear,
)
from snn_deploy.frontends.pytorch.aten_layers import LAYER_CALLS
from snn_deploy.frontends.pytorch.call import Call, Unsupported
from snn_deploy.frontends.pytorch.positions import Positions
from snn_deploy.frontends.pytorch.probe import EagerMode, call_name
from snn_deploy.frontends.pytorch.program import Kind, Operand, Program, Site
from snn_deploy.frontends.pytorch.shadows import Shadows, constant

# Calls that only copy elements, so they can be run on the labels. Views need nothing at all.
MOVES = frozenset(
    """cat stack roll flip repeat constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d index index_select index_put index_copy gather slice_scatter select_scatter
    pixel_shuffle pixel_unshuffle channel_shuffle upsample_nearest1d upsample_nearest2d im2col tril
    triu""".split()  # noqa: SIM905
)
COPIES = {"clone": "self", "_to_copy": "self", "copy": "src", "fill": "value"}
FILLS = frozenset({"zero", "new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"})
_INDEX_ARGUMENTS = ("index", "indices")
_TORCH = str(Path(torch.__file__).parent)


class Recorder(EagerMode):
    def __init__(self) -> None:
        super().__init__()
        self.program = Program()
        self.shadows = Shadows(self.program)
        self.branches: list[Blocker] = []
        self.readers: list[str] = []  # modules that turn data into Python numbers
        self._paths: dict[int, str] = {}
        self._comparisons = 0
        self._calls = 0

    def watch(self, model: nn.Module, sample: Tensor) -> None:
        self.program.root = type(model).__name__
        self._paths = {id(module): path or self.program.root for path, module in model.named_modules()}
        op = self.program.add(Kind.INPUT, tuple(sample.shape), (), Site("input", "input", (), ""), None)
        self.shadows.write(sample, Operand(op.shape, Positions(op.first_label, op.size)))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = call_name(func), kwargs or {}
        self._calls += 1
        self._comparisons += name in COMPARISONS
        given = tree_leaves((args, kwargs))
        labelled = any(map(self.shadows.labelled, given))
        if func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags:
            if not labelled or not _is_composite(func):  # reshape may copy
                return func(*args, **kwargs)
        elif not labelled and not _may_start_a_layer(name, args):
            return func(*args, **kwargs)
        if _is_composite(func):  # they arrive whole under inference_mode
            with self:
                return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        call = Call(
            self.program, self.shadows, self._site(name), _by_name(func, args, kwargs), self._comparisons
        )
        translate = self._translation(func, name, call)
        if func._schema.is_mutable and "batch_norm" not in name:
            call.result = call.arguments.get("out", args[0])
            meaning, outputs = self._meaning(translate, call), func(*args, **kwargs)
        else:
            outputs = func(*args, **kwargs)
            tensors = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.numel()]
            if not tensors:
                self._note_escape(call, outputs)
                return outputs
            call.result, *others = tensors
            meaning = self._meaning(translate, call)
            for other in others if meaning and meaning.live else ():
                self.shadows.write(other, _unsupported(call, other, f"uses the indices that {name} gives."))
        self._store(call, meaning)
        return outputs

    def _translation(self, func: Any, name: str, call: Call) -> Callable[[Call], Operand | None]:
        if name in FILLS or name.endswith("_like") or (func._schema.is_mutable and _is_random(func)):
            return lambda call: None
        if name in COPIES:
            return lambda call: self._copy(call, COPIES[name])
        if name in MOVES:
            if not any(
                map(self.shadows.live, tree_leaves([call.arguments.get(k) for k in _INDEX_ARGUMENTS]))
            ):
                return lambda call: self._move(func, call)
            if name == "index_put":
                return masked_assignment
        elif translate := ARITHMETIC_CALLS.get(name) or LAYER_CALLS.get(name):
            return translate
        elif torch.Tag.pointwise in func.tags:
            return nonlinear
        return _unknown

    def _meaning(self, translate: Callable[[Call], Operand | None], call: Call) -> Operand | None:
        try:
            return translate(call) if call.result.numel() else None
        except Unsupported as reason:
            return _unsupported(call, call.result, str(reason))

    def _store(self, call: Call, meaning: Operand | None) -> None:
        tensor = call.result
        if meaning is not None and meaning.labels is not None:
            if meaning.labels.count != tensor.numel():
                labels = np.broadcast_to(self.shadows.labels_of(meaning), tuple(tensor.shape))
                meaning = replace(meaning, labels=Positions.of(labels))
            if tensor.nbytes < tensor.untyped_storage().nbytes():  # an assignment to a slice
                meaning = replace(meaning, mover=(self._calls, call.site.path))
            self.shadows.write(tensor, replace(meaning, shape=tuple(tensor.shape)))
        elif self.shadows.labelled(tensor):
            self.shadows.write(tensor, constant(tensor))

    def _copy(self, call: Call, source: str) -> Operand:
        tensor, result = call.arguments[source], call.result
        narrows = self.shadows.live(tensor) and tensor.is_floating_point() and result.dtype.itemsize < 4
        whole = self.shadows.live(tensor) and tensor.is_floating_point() and not result.is_floating_point()
        if (narrows or whole) and not bool(((tensor == 0) | (tensor == 1)).all()):
            raise Unsupported(f"rounds its values to {result.dtype}; deploy it in float32.")
        return call[source]

    def _move(self, func: Any, call: Call) -> Operand:
        def labels(value: Tensor | float) -> Tensor:
            return torch.tensor(self.shadows.labels_of(self.shadows.read(value)), dtype=torch.float64)

        arguments = {
            name: value if name in _INDEX_ARGUMENTS else tree_map_only(Tensor, labels, value)
            for name, value in call.arguments.items()
        }
        if arguments.get("accumulate"):
            raise Unsupported("accumulates by index; write it as a linear layer.")
        if "value" in arguments:
            arguments["value"] = labels(arguments["value"]).item()
        moved = Positions.of(func(**arguments).contiguous().long().numpy())
        live = any(map(self.shadows.live, tree_leaves(call.arguments)))
        return Operand(
            tuple(call.result.shape), moved, None if live else np.zeros(()), (self._calls, call.site.path)
        )

    def _note_escape(self, call: Call, value: object) -> None:
        if not isinstance(value, bool | int | float) or not any(
            map(self.shadows.live, call.arguments.values())
        ):
            return
        file, _, number = call.site.line.rpartition(":")
        if not isinstance(value, bool):
            self.readers.append(call.site.path)
        elif not linecache.getline(file, int(number or 0)).lstrip().startswith("assert"):
            reason = f"branches on the data ({call.site.line}); a graph must do the same for every sample."
            self.branches.append(Blocker(call.site.path, reason))

    def _site(self, function: str) -> Site:
        stack: list[object] = []
        path = line = ""
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            code = frame.f_code
            owner = (
                self._paths.get(id(frame.f_locals.get("self"))) if code.co_varnames[:1] == ("self",) else None
            )
            path = path or owner or ""
            if not code.co_filename.startswith(_TORCH) and code.co_filename != __file__:
                line = line or f"{code.co_filename}:{frame.f_lineno}"
                stack.append((id(code), frame.f_lasti))
            stack.append(owner)
            frame = frame.f_back
        return Site(path or self.program.root, function, hash(tuple(filter(None, stack))), line)


def _may_start_a_layer(name: str, args: Sequence[Any]) -> bool:
    """A layer that meets a fresh state at step 0 sees no data yet, but it is still that layer's step 0."""
    if name in LAYER_CALLS and name not in ("mean", "sum", "amax", "max"):
        return not args[1 if name == "addmm" else 0].any()
    return name in COMPARISONS or (name in ARITHMETIC_CALLS and "batch_norm" in name)


@cache
def _is_composite(func: Any) -> bool:
    name = func.name()
    return name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, "CompositeImplicitAutograd"
    )


def _is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def _by_name(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = func._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema if argument.has_default_value()}
    return defaults | {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs


def _unknown(call: Call) -> Operand:
    name = call.site.function.lstrip("_")
    cure = " If it is the last step, return the logits: they rank the same." * name.endswith("softmax")
    raise Unsupported(f"calls {name}, which no spiking target has.{cure}")


def _unsupported(call: Call, result: Tensor, reason: str) -> Operand:
    operands = [call.shadows.read(leaf) for leaf in tree_leaves(call.arguments) if call.shadows.live(leaf)]
    if not operands:
        return constant(result)
    return call.emit(Kind.UNSUPPORTED, operands, tuple(result.shape), reason=reason)
