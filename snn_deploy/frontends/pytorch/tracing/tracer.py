"""Intercept a model's ATen calls, and write them down as a program."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from snn_deploy.frontends.pytorch.tracing.aten.decompositions import (
    DECOMPOSITIONS,
    FUNCTION_DECOMPOSITIONS,
    matrix_by_matrix,
)
from snn_deploy.frontends.pytorch.tracing.aten.translations import (
    Translator,
    is_elementwise,
    may_start_a_layer,
    refusing,
    translation,
)
from snn_deploy.frontends.pytorch.tracing.call import AtenCall, Unsupported
from snn_deploy.frontends.pytorch.tracing.escapes import EscapeTracker
from snn_deploy.frontends.pytorch.tracing.labels import LabelStore, constant
from snn_deploy.frontends.pytorch.tracing.masks import MASKED_CALLS, PICKS, MaskTracker, Selection
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.probe import REDUCTIONS
from snn_deploy.frontends.pytorch.tracing.program import Attributes, Move, OpKind, TracedProgram, TracedTensor
from snn_deploy.frontends.pytorch.tracing.sites import CallCounter, CallNumber, OpSite, SiteFinder
from snn_deploy.ir import Shape
from snn_deploy.messages.errors import Blocker
from snn_deploy.watch.aten import (
    Arguments,
    WatchingMode,
    arguments_by_name,
    can_open,
    operator_of,
    tensors_in,
)
from snn_deploy.watch.hidden import hidden_results
from snn_deploy.watch.storage import is_slice

HIDDEN = "whose kernel does not compute with PyTorch; choose the module's PyTorch back end."


class RandomDraw(NamedTuple):
    site: OpSite
    shape: Shape


class TracedReduction(NamedTuple):
    """A sum, a mean or the like. The check looks for those that reach across the samples of a batch."""

    operand_size: int
    result: TracedTensor


class Tracer(WatchingMode):
    """Run the model on `sample` under this mode and under its `escapes`, and `program` fills.

    Unless `following`, data that leaves PyTorch is not followed, and so is refused at once.
    """

    def __init__(self, model: nn.Module, sample: Tensor, following: bool) -> None:
        super().__init__()
        self._sites, self._counter = SiteFinder(model), CallCounter()
        self.program = TracedProgram(self._sites.root)
        self.label_store = LabelStore(self.program)
        self.escapes = EscapeTracker(self, following)
        self.blockers = self.escapes.blockers  # these hold whether or not the output needs the call
        self.draws: list[RandomDraw] = []
        self.reductions: dict[CallNumber, TracedReduction] = {}
        self._masks = MaskTracker(self.program, self.label_store)
        self._calls = 0
        self._decomposing = False  # calls are being made in place of the model's own
        self._function = ""  # of torch's, as the model called it
        self._calls_in_function = Counter[str]()
        site = OpSite("input", "input", (), "")
        self._input = self.program.add(OpKind.INPUT, tuple(sample.shape), (), site, None, Attributes()).result
        self.label_store.write(sample, self._input)

    def holds_data(self, value: object) -> bool:
        return self.label_store.holds_data(value)

    def has_data_dependent_size(self, value: object) -> bool:
        return self._masks.of(value) is not None

    def site(self, function: str) -> OpSite:
        site = self._sites.here(function)
        if not self._function.endswith("_cell"):
            return site
        # One line runs all the gates of a recurrent cell, so their order must tell them apart.
        self._calls_in_function[function] += 1
        return site._replace(stack=(site.stack, self._calls_in_function[function]))

    def opaque(self, tensor: Tensor, reason: str) -> Tensor:
        """`tensor` depends on the data in a way that no graph holds."""
        site = self.site("opaque")
        attributes = Attributes(reason=_located(reason, site))
        op = self.program.add(OpKind.UNSUPPORTED, tuple(tensor.shape), [self._input], site, None, attributes)
        if op.size:
            self.label_store.write(tensor, op.result)
        return tensor

    def function_call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        """Make a call of torch's Python API, which `escapes` has seen first."""
        self._function = getattr(func, "__name__", "")
        self._calls_in_function.clear()
        result = func(*args, **kwargs)
        if (simpler := FUNCTION_DECOMPOSITIONS.get(func)) and self.holds_data(result):
            with self._decomposition():
                plain = simpler(*args, **kwargs)
            return result if plain is None else plain
        return result

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Arguments | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            operator = operator_of(func)
            if operator.composite:
                return self.call_in_parts(func, args, kwargs or {})
            if operator.custom and can_open(func, args, kwargs or {}):
                return self._custom(func, args, kwargs or {})
            name = operator.name
            number = None if self._decomposing else self._counter.number(name)
            outputs = self._dispatch(func, args, kwargs or {}, number)
            if number and name in REDUCTIONS and self.holds_data(first := tree_leaves(outputs)[0]):
                self.reductions[number] = TracedReduction(args[0].numel(), self.label_store.read(first))
            return outputs

    def _custom(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
        reads_data = any(map(self.holds_data, tree_leaves((args, kwargs))))
        outputs = self.call_opened(func, args, kwargs)
        for result in hidden_results(func, args, kwargs, outputs, self.holds_data) if reads_data else ():
            reason, site = f"calls {operator_of(func).name}, {HIDDEN}", self.site("opaque")
            if _is_plain(result):
                self.opaque(result, reason)
            else:
                self.blockers.append(Blocker(site.path, _located(reason, site)))
        return outputs

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: Arguments, number: CallNumber | None) -> Any:
        """Views and calls on constants leave no operation."""
        operator = operator_of(func)
        self._calls += 1
        given = tensors_in((args, kwargs))
        labelled = any(map(self.label_store.labelled, given))
        picked = bool(self._masks) and any(map(self._masks.of, given))
        if operator.view:
            return self._view(func, args, kwargs, labelled)
        if not labelled and not picked and not may_start_a_layer(operator.name, args):
            outputs = func(*args, **kwargs)
            if operator.random and isinstance(outputs, Tensor):
                self.draws.append(RandomDraw(self.site(operator.name), tuple(outputs.shape)))
            return outputs
        sparse_product = "mm" in operator.name and any(tensor.layout is not torch.strided for tensor in given)
        if sparse_product:
            args = tree_map_only(Tensor, Tensor.to_dense, args)
            func = torch.ops.aten.addmm.default if operator.name == "_sparse_addmm" else func
        return self._trace(func, args, kwargs, number, given if picked else [])

    def _trace(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: Arguments,
        number: CallNumber | None,
        picked: Sequence[Tensor],
    ) -> Any:
        """`picked` are the call's tensors, if the data has picked the elements of any."""
        operator, arguments = operator_of(func), arguments_by_name(func, args, kwargs)
        name = operator.name
        if (outputs := self._in_simpler_calls(func, name, arguments)) is not None:
            return outputs
        call = AtenCall(self.program, self.label_store, self.site(name), arguments, number)
        translate, selection = translation(func, call, self._function, self._calls), None
        if operator.random and "self" in arguments:
            self.draws.append(RandomDraw(call.site, tuple(arguments["self"].shape)))
        if picked or self._masks.sized_by_data(func, name, arguments):
            if picked and is_elementwise(operator):
                selection = self._masks.through(picked)
            if selection is None:
                translate, selection = refusing(PICKS), Selection()
        run = partial(func, *args, **kwargs)
        if operator.in_place:
            call.result = arguments.get("out", args[0])
            return self._trace_in_place(run, call, translate, selection)
        return self._trace_result(run(), call, translate, selection)

    def _trace_in_place(
        self, run: Callable[[], Any], call: AtenCall, translate: Translator, selection: Selection | None
    ) -> Any:
        """It is translated before it runs, while its operands still have their values."""
        if not isinstance(call.result, Tensor) or not _is_plain(call.result):
            return self._refuse_exotic(run(), call)
        if "out" in call.arguments and not call.result.numel():  # the call gives it its shape
            run()
        traced = self._translated(translate, call)
        if selection is None or selection.mask is not None:
            outputs = run()
        else:  # the sizes of its operands, as traced, need not fit each other
            outputs = call.result
            if self._masks.of(outputs):
                self._masks.mark(outputs, selection)
        self._store(call, traced)
        return outputs

    def _trace_result(
        self, outputs: Any, call: AtenCall, translate: Translator, selection: Selection | None
    ) -> Any:
        tensors = tensors_in(outputs)
        if not all(map(_is_plain, tensors)):
            return self._refuse_exotic(outputs, call)
        for tensor in tensors:
            if selection and tensor.ndim:
                self._masks.mark(tensor, selection)
        gives_a_number = not tensors and outputs is not None
        if gives_a_number and (selection or _reads_data(call)):
            self.escapes.number_taken(outputs)
        if filled := [tensor for tensor in tensors if tensor.numel()]:
            call.result, *others = filled
            traced = self._translated(translate, call)
            if traced and traced.holds_data:
                for other in others:
                    self.opaque(other, self._other_result(call, traced))
            self._store(call, traced)
        return outputs

    def _view(self, func: Any, args: Sequence[Any], kwargs: Arguments, labelled: bool) -> Any:
        view = func(*args, **kwargs)
        if labelled and isinstance(view, Tensor) and view.dtype is not args[0].dtype:
            copy = view.clone()
            if self.holds_data(args[0]):
                self.opaque(copy, f"reads its values as {view.dtype}; a graph holds float32 alone.")
            return copy
        return view

    def _refuse_exotic(self, outputs: Any, call: AtenCall) -> Any:
        """Labels cannot follow data into such tensors, so the model is refused even if it never uses them."""
        if _reads_data(call):
            reason = f"calls {self._function} with complex, sparse or quantised tensors; use float32."
            self.blockers.append(Blocker(call.site.path, _located(reason, call.site)))
        return outputs

    def _in_simpler_calls(self, func: Any, name: str, arguments: Arguments) -> Any:
        simpler = DECOMPOSITIONS.get(name)
        if name in MASKED_CALLS:
            simpler = partial(self._masks.rewrite, name)
        elif any(map(self._masks.of, arguments.values())) or "out" in arguments:
            return None
        elif name == "bmm" and self.holds_data(arguments["self"]) != self.holds_data(arguments["mat2"]):
            simpler = partial(
                matrix_by_matrix, fixed="mat2" if self.holds_data(arguments["self"]) else "self"
            )
        if simpler is None:
            return None
        with self, self._decomposition():
            result = simpler(arguments)
            in_place = result is not None and func.overloadpacket.__name__.endswith("_")
            return arguments["self"].copy_(result) if in_place else result

    @contextmanager
    def _decomposition(self) -> Iterator[None]:
        earlier, self._decomposing = self._decomposing, True
        try:
            yield
        finally:
            self._decomposing = earlier

    def _other_result(self, call: AtenCall, first: TracedTensor) -> str:
        """Why a call's further results, such as the indices of a maximum, have no operation."""
        [op, *_] = self.program.sources(first)
        if op.kind is OpKind.UNSUPPORTED:
            return op.attributes.reason
        return f"uses the indices that {self._function or call.site.function} gives; {PICKS}"

    def _translated(self, translate: Translator, call: AtenCall) -> TracedTensor | None:
        try:
            return translate(call) if call.result.numel() else None
        except Unsupported as reason:
            return self._unsupported(call, str(reason))

    def _unsupported(self, call: AtenCall, reason: str) -> TracedTensor:
        given = tree_leaves(call.arguments)
        operands = [self.label_store.read(leaf) for leaf in given if self.holds_data(leaf)]
        if not operands and not any(map(self._masks.of, given)):
            return constant(call.result)
        attributes = Attributes(reason=_located(reason, call.site))
        return call.layer(OpKind.UNSUPPORTED, operands or [self._input], tuple(call.result.shape), attributes)

    def _store(self, call: AtenCall, traced: TracedTensor | None) -> None:
        tensor = call.result
        if traced is not None and traced.labels is not None:
            call.gives(traced)
            if traced.labels.count != tensor.numel():
                labels = np.broadcast_to(self.label_store.labels_of(traced), tuple(tensor.shape))
                traced = replace(traced, labels=Positions.of(labels))
            if is_slice(tensor):  # as in `out[t] = spikes`
                traced = replace(traced, last_move=Move(self._calls, call.site.path))
            self.label_store.write(tensor, traced)
        elif self.label_store.labelled(tensor):
            self.label_store.write(tensor, constant(tensor))


def _reads_data(call: AtenCall) -> bool:
    return any(map(call.label_store.holds_data, tree_leaves(call.arguments)))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_complex() and not tensor.is_quantized


def _located(reason: str, site: OpSite) -> str:
    """The line goes after the cause, and before the cure."""
    if site.where in reason:
        return reason
    cause, _, cure = reason.partition(";")
    return f"{cause}{site.where};{cure}" if cure else f"{cause.removesuffix('.')}{site.where}."
