"""Find where a running model multiplies a signal by one of its parameters, however it spells that."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

MOST_NODES_SEARCHED = 64  # between a parameter and the weight that is computed from it

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
_MATMULS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm)
_CELLS = (torch.rnn_tanh_cell, torch.rnn_relu_cell, torch.lstm_cell, torch.gru_cell)
_SEQUENCES = (torch.rnn_tanh, torch.rnn_relu, torch.lstm, torch.gru)
_NORMS = (F.batch_norm, F.layer_norm, F.group_norm, F.instance_norm)


class Weighing(NamedTuple):
    """`again` makes it of other operands, without a bias. The first `summed` axes of `given` are samples."""

    given: Tensor
    weight: Tensor
    again: Callable[[Tensor, Tensor], Tensor]
    output_axis: int
    summed: int = 0
    groups: int = 1
    settings: str = ""


@dataclass
class WeightUse:
    """A product, and all that it was `given` in one run: a loop over time makes it at each step."""

    parameter: nn.Parameter
    product: Weighing
    given: list[Tensor]
    path: str

    @property
    def is_computed(self) -> bool:
        return _base(self.product.weight) is not self.parameter

    def laid_out(self, values: Tensor) -> Tensor:
        """From one value for each element of the parameter, to one for each of the weight."""
        weight = self.product.weight
        base = _base(weight)
        alike = values.new_empty_strided(base.shape, base.stride()).copy_(values)
        offset = int(weight.storage_offset()) - int(base.storage_offset())
        return alike.as_strided(weight.shape, weight.stride(), offset)

    @property
    def output_axis(self) -> int:
        """Of the parameter."""
        weight, axis = self.product.weight, self.product.output_axis
        base = _base(weight)
        if (weight.shape, weight.stride()) == (base.shape, base.stride()):
            return axis % base.ndim
        same = (i for i in range(base.ndim) if base.stride(i) == weight.stride(axis))
        return max(same, key=lambda i: (base.shape[i] > 1) == (weight.shape[axis] > 1), default=0)

    def operations(self, activity: Callable[[Tensor], Tensor], present: Tensor) -> Tensor:
        """The pairs of an input's `activity` with a weight that is `present`, over the whole batch."""
        summed = self.product.summed
        if not summed:
            total = sum(map(activity, self.given[1:]), activity(self.given[0]))
        else:
            rows = [x.flatten(0, summed - 1) for x in self.given]
            total = activity(torch.cat(rows) if rows[1:] else rows[0]).sum(0, keepdim=True)
        return self.product.again(total, self.laid_out(present)).sum()


class Products(TorchFunctionMode):
    """Notes the `uses` of `parameters` in one run.

    `others` are the ids of biases, gains and norms, each with the weight of the same call if there is one.
    """

    def __init__(self, parameters: Collection[nn.Parameter], path: Callable[[], str] = str) -> None:
        super().__init__()
        self.uses: dict[object, WeightUse] = {}
        self.others: dict[int, nn.Parameter | None] = {}
        self._parameters, self._path = {id(each): each for each in parameters}, path
        self._shapes = {each.shape for each in parameters}
        self._signals: set[object] = set()  # the autograd nodes of products: no weight is computed from one

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if func not in _WATCHED:
            return result
        found = [
            each for product in _products(func, args, kwargs) if (each := self._note(product)) is not None
        ]
        if found or func in _NORMS or func is F.linear or func in _CONVOLUTIONS:
            tensors = (each for each in (*args[1:], *kwargs.values()) if isinstance(each, Tensor))
            if func in _SEQUENCES:
                tensors = (each for each in args[2] if each.ndim == 1)
            operands = (args[0], *tensors) if func is torch.addmm else tensors
            sources = (id(source) for each in operands for source in self._sources(each))
            self.others |= dict.fromkeys(sources, found[0] if found else None)
        if found and isinstance(result, Tensor):
            self._signals.add(result.grad_fn)
        return result

    def _note(self, product: Weighing) -> nn.Parameter | None:
        given, weight = product.given, product.weight
        base = _base(weight)
        if weight.ndim < 2 or base.shape not in self._shapes or id(_base(given)) in self._parameters:
            return None
        parameter = next((each for each in self._sources(base) if each.shape == base.shape), None)
        if parameter is None:
            return None
        place = weight.shape, weight.stride(), weight.storage_offset()
        key = id(parameter), place, given.shape, product.settings, self._path()
        self.uses.setdefault(key, WeightUse(parameter, product, [], self._path())).given.append(given)
        return parameter

    def _sources(self, tensor: Tensor) -> list[nn.Parameter]:
        """The parameters that it is, or is computed from. There are none for a signal."""
        if id(tensor) in self._parameters:
            return [self._parameters[id(tensor)]]
        found, seen, waiting = [], set[object](), [tensor.grad_fn]
        while waiting:
            node = waiting.pop()
            if node is None or node in seen:
                continue
            if node in self._signals or len(seen) > MOST_NODES_SEARCHED:
                return []
            seen.add(node)
            if id(getattr(node, "variable", None)) in self._parameters:
                found.append(self._parameters[id(node.variable)])  # type: ignore[attr-defined]
            waiting += [following for following, _ in node.next_functions]
        return found


_WATCHED = {F.linear, torch.addmm, torch.einsum, torch.tensordot, *_MATMULS, *_NORMS}
_WATCHED |= {*_CONVOLUTIONS, *_TRANSPOSED, *_CELLS, *_SEQUENCES}


def _products(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Weighing]:
    """Each way in which one operand of a call may be its weight."""
    if func is F.linear or func in _CONVOLUTIONS or func in _TRANSPOSED:
        x, weight = (*args, *(kwargs[name] for name in ("input", "weight")[len(args) :]))[:2]
        yield _linear(x, weight) if func is F.linear else _convolution(func, x, weight, args[3:], kwargs)
    elif func in _CELLS:
        x, state, from_input, from_state = args[:4]
        yield _linear(x, from_input)
        yield _linear(state if isinstance(state, Tensor) else state[0], from_state)
    elif func in _SEQUENCES:
        is_packed = not isinstance(args[3], bool)
        yield from () if is_packed else _recurrent_layers(func, *args)
    elif func is torch.tensordot:
        yield from _tensordots(args[0], args[1], kwargs["dims"])
    elif func is torch.einsum:
        yield from _einsums(*args)
    elif func not in _NORMS and len(args) >= 2:
        left, right = args[-2:]
        yield Weighing(left, right, torch.matmul, -1, left.ndim - 1 if right.ndim == 2 else 0)
        yield Weighing(right, left, lambda x, weight: weight @ x, -2, settings="on the left")


def _linear(x: Tensor, weight: Tensor) -> Weighing:
    return Weighing(x, weight, F.linear, 0, x.ndim - 1)


def _convolution(func: Any, x: Tensor, weight: Tensor, rest: Any, kwargs: dict[str, Any]) -> Weighing:
    named = {name: value for name, value in kwargs.items() if name not in ("input", "weight", "bias")}
    transposed, batched = func in _TRANSPOSED, x.ndim == weight.ndim
    groups = 1 if transposed else named.get("groups", rest[3] if len(rest) > 3 else 1)

    def again(x: Tensor, weight: Tensor) -> Tensor:
        return func(x, weight, None, *rest, **named)

    return Weighing(x, weight, again, int(transposed), int(batched), groups, f"{rest} {named}")


def _recurrent_layers(func: Any, x: Tensor, state: Any, weights: Any, *options: Any) -> Iterator[Weighing]:
    """Each layer is run again, to see what it gives. A diagonal matrix holds decays, and no weights."""
    biased, layers, _, _, both_ways, batch_first = options
    ways, count = 1 + both_ways, len(weights) // layers
    for layer in range(layers):
        own, rows = weights[layer * count : (layer + 1) * count], slice(layer * ways, (layer + 1) * ways)
        start = state[rows] if isinstance(state, Tensor) else [each[rows] for each in state]
        with torch.no_grad():
            output = func(x, start, own, biased, 1, 0.0, False, both_ways, batch_first)[0]
        for first, fed_back in zip(range(0, count, count // ways), output.chunk(ways, -1), strict=True):
            from_input, from_state = own[first : first + 2]
            yield _linear(x, from_input)
            if from_state.triu(1).any() or from_state.tril(-1).any():
                yield _linear(fed_back, from_state)
        x = output


def _tensordots(left: Tensor, right: Tensor, dims: Any) -> Iterator[Weighing]:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    summed = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    for own, (given, weight) in enumerate(((right, left), (left, right))):
        kept = set(range(weight.ndim)) - {axis % weight.ndim for axis in summed[own]}

        def again(x: Tensor, weight: Tensor, own: int = own) -> Tensor:
            return torch.tensordot(*((x, weight) if own else (weight, x)), dims=dims)

        yield Weighing(given, weight, again, min(kept, default=0), settings=f"{dims} {own}")


def _einsums(equation: object, *operands: Any) -> Iterator[Weighing]:
    operands = tuple(operands[0]) if len(operands) == 1 else operands
    if not isinstance(equation, str) or len(operands) != 2:
        return
    letters = equation.replace(" ", "").partition("->")[0].split(",")
    for own in (0, 1):
        alone = (i for i, letter in enumerate(letters[own]) if letter not in letters[1 - own])

        def again(x: Tensor, weight: Tensor, own: int = own) -> Tensor:
            return torch.einsum(equation, *((x, weight) if own else (weight, x)))

        if "." not in letters[own]:
            yield Weighing(operands[1 - own], operands[own], again, next(alone, 0), settings=equation)


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
