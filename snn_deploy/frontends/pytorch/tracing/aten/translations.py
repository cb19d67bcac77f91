"""Which translation an ATen call gets, and those of the calls that only copy or move elements."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from snn_deploy.frontends.pytorch.tracing.aten.arithmetic import (
    ARITHMETIC_CALLS,
    cast,
    unknown_function,
)
from snn_deploy.frontends.pytorch.tracing.aten.layers import LAYER_CALLS, STARTS_A_LAYER
from snn_deploy.frontends.pytorch.tracing.call import ONE, AtenCall, Unsupported
from snn_deploy.frontends.pytorch.tracing.identities import is_count
from snn_deploy.frontends.pytorch.tracing.masks import PICKS
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.probe import COMPARISONS
from snn_deploy.frontends.pytorch.tracing.program import Move, TracedTensor
from snn_deploy.watch.aten import BATCH_NORMS, COPIES, MOVES, OBSERVING_QUANTISER, Operator, operator_of

Translator = Callable[[AtenCall], TracedTensor | None]  # None for a result that holds no data

RANDOM = "draws random numbers that follow the data; draw them outside, and give them with --temporal."
OBSERVES = "has an observer that goes on changing its scale; freeze it with --set '*.observer_enabled=0'."
_MOVES = MOVES | {
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    *("diag_embed", "index_fill", "take", "scatter", "_unsafe_index"),
}
_INDEX_ARGUMENTS = ("index", "indices")


def translation(func: Any, call: AtenCall, called_as: str, serial: int) -> Translator:
    """`called_as` is the function of torch's that the model called, and `serial` counts the calls so far."""
    operator, holds_data = operator_of(func), call.label_store.holds_data
    name = operator.name
    if operator.random:
        overwrites = operator.fills or (operator.in_place and "noise" not in name)  # not rrelu_with_noise
        return _no_data if overwrites and not holds_data(call.arguments.get("p")) else refusing(RANDOM)
    if operator.fills:
        return _no_data
    if name in COPIES:
        return partial(_copy, COPIES[name])
    if name in _MOVES:
        indices = tree_leaves([call.arguments.get(key) for key in _INDEX_ARGUMENTS])
        return refusing(PICKS) if any(map(holds_data, indices)) else partial(_move, func, serial)
    if arithmetic := ARITHMETIC_CALLS.get(name):
        return partial(_in_result_type, arithmetic)
    if translate := LAYER_CALLS.get(name):
        return translate
    if name == OBSERVING_QUANTISER:
        return refusing(OBSERVES)
    if operator.pointwise:
        return unknown_function
    return refusing(f"calls torch's {called_as or name.lstrip('_')}, for which the graph has no operation.")


def refusing(reason: str) -> Translator:
    def refuse(call: AtenCall) -> TracedTensor:
        raise Unsupported(reason)

    return refuse


def is_elementwise(operator: Operator) -> bool:
    name = operator.name
    return operator.pointwise or name in COPIES or (name in ARITHMETIC_CALLS and name not in BATCH_NORMS)


def may_start_a_layer(name: str, args: Sequence[Any]) -> bool:
    """A layer that reads an empty state sees no data yet, but the call is still that layer's step 0."""
    if name in STARTS_A_LAYER:
        return not args[1 if name == "addmm" else 0].any()
    return name in COMPARISONS or name in BATCH_NORMS


def _no_data(call: AtenCall) -> None:
    return None


def _copy(source: str, call: AtenCall) -> TracedTensor:
    operand = cast(call, source)
    exact = not operand.holds_data or call.arguments[source].dtype in (call.result.dtype, torch.bool)
    return operand if exact else _narrowed(call, operand)


def _in_result_type(translate: Callable[[AtenCall], TracedTensor], call: AtenCall) -> TracedTensor:
    return _narrowed(call, translate(call))


def _narrowed(call: AtenCall, operand: TracedTensor) -> TracedTensor:
    """`operand` as the result's type holds it. Any type holds a few spikes."""
    wanted = call.result.dtype
    if not operand.holds_data or wanted is torch.bool or wanted.itemsize > 2:
        return operand
    if is_count(call.program, operand, depth=4):
        return operand
    if wanted.is_floating_point:
        raise Unsupported(f"rounds its values to {wanted}; deploy it in float32.")
    # A narrow integer wraps around.
    low, span = torch.iinfo(wanted).min, 256.0**wanted.itemsize
    turns = call.apply("floor", call.sum((1 / span, operand), (-low / span, ONE)))
    return call.sum((1, operand), (-span, turns))


def _move(func: Any, serial: int, call: AtenCall) -> TracedTensor:
    """Make the same call on the labels."""
    label_store = call.label_store

    def labels(value: Tensor | float) -> Tensor:
        return torch.tensor(label_store.labels_of(label_store.read(value)), dtype=torch.float64)

    arguments = {
        name: value if name in _INDEX_ARGUMENTS else tree_map_only(Tensor, labels, value)
        for name, value in call.arguments.items()
    }
    if arguments.get("accumulate") or arguments.get("reduce"):
        raise Unsupported("accumulates by index; write it as a linear layer.")
    if isinstance(arguments.get("value"), int | float):
        arguments["value"] = labels(arguments["value"]).item()
    moved = Positions.of(func(**arguments).contiguous().long().numpy())
    holds_data = any(map(label_store.holds_data, tree_leaves(call.arguments)))
    return TracedTensor(
        tuple(call.result.shape), moved, None if holds_data else np.zeros(()), Move(serial, call.site.path)
    )
