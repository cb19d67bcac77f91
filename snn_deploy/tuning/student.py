"""Make the copy of the user's model trainable: find its weights, and see that a gradient reaches each."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from snn_deploy.files.user_code import running
from snn_deploy.messages.errors import Blocker, DeployError, Refusal
from snn_deploy.profiler.result import Profile
from snn_deploy.settling.models import Settled
from snn_deploy.tuning.aliases import Aliases
from snn_deploy.tuning.products import Products, WeightUse
from snn_deploy.tuning.runner import Runner
from snn_deploy.tuning.surrogates import OurSurrogates
from snn_deploy.tuning.weights import Trained, Weight
from snn_deploy.watch.sites import modules_as_shown, modules_of

MOST_SPIKE_VALUES = 64  # that a sum of spikes takes, where one module has both spiking and analog layers
SAME_OUTPUTS = 0.75  # of the samples: two ways to compute one neuron may differ in a last bit, and so a spike


class Student:
    """`weights` are pruned and rounded. `others`, their biases and norms, are only trained.

    All else stays as it is, such as decays and thresholds: a target may hold only some values of those.
    `x` are a few samples, and `profile` is the model's own.
    """

    def __init__(self, settled: Settled, x: Tensor, profile: Profile, aliases: Aliases) -> None:
        self.run, self._x, self._calls = Runner(settled), x, _Calls()
        aliases.tie(self.run.model)
        self.run.for_gradients.append(aliases.with_gradients)
        self.notes: list[str] = []
        self._candidates = [each for each in _parameters(self.run.model) if each.is_floating_point()]
        for parameter in self._candidates:
            parameter.requires_grad_(True)
        self._let_gradients_through()
        _, products = self._watched()
        by_parameter = defaultdict[int, list[WeightUse]](list)
        for use in products.uses.values():
            by_parameter[id(use.parameter)].append(use)
        self.weights = [self._weight(uses, profile) for uses in by_parameter.values()]
        known = {id(weight.parameter): weight for weight in self.weights}
        self.others = [
            Trained.beside(each, known.get(id(products.others[id(each)])))
            for each in self._candidates
            if id(each) in products.others and id(each) not in known
        ]
        for parameter in self._candidates:
            parameter.requires_grad_(id(parameter) in products.others or id(parameter) in known)

    def values(self) -> list[Tensor]:
        """Of all its parameters."""
        return [each.detach().to("cpu", copy=True) for each in _parameters(self.run.model)]

    def values_if(self, changed: Callable[[Trained], Tensor]) -> list[Tensor]:
        """Those that it would have, if each that is trained were `changed`."""
        with ExitStack() as changes:
            for each in (*self.weights, *self.others):
                changes.enter_context(_changed(each.parameter, changed(each)))
            return self.values()

    def _watched(self) -> tuple[Tensor, Products]:
        products = Products(self._candidates, self._calls.current)
        return self.run(self._x, self._calls.of, lambda _: products), products

    def _let_gradients_through(self) -> None:
        """Each remedy is tried only where those before it fall short."""
        if not self._watched()[1].uses:
            raise DeployError(
                "the model multiplies no signal by a parameter in a way that can be trained. Weights must be "
                "nn.Parameter, and forward must not run under no_grad or inference_mode"
            )
        for remedy in (self._keep_saved_tensors, self._use_training_mode, self._use_our_surrogates):
            if not self._blocker():
                return
            remedy()
        if blocker := self._blocker():
            raise Refusal("be tuned", [blocker])

    def _keep_saved_tensors(self) -> None:
        """Potentials that are changed in place spoil what autograd has saved, unless that is a copy."""

        def copies(_: nn.Module) -> AbstractContextManager[Any]:
            return saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)

        try:
            self._gradients(*self._watched())
        except RuntimeError:
            self.run.for_gradients.append(copies)

    def _use_training_mode(self) -> None:
        """Some libraries drop their surrogate in eval mode. A kind of module is switched if that is all."""
        with torch.no_grad():
            expected, draws = self.run(self._x), self.run.drew_numbers
        for kind in dict.fromkeys(map(type, modules_of(self.run.model).values())):
            self.run.in_training_mode.add(kind)
            same = 0.0
            with suppress(DeployError, RuntimeError):
                close = torch.isclose(self.run(self._x), expected, rtol=1e-4, atol=1e-6)
                same = float(close.reshape(len(close), -1).all(1).float().mean())
            keeps_statistics = issubclass(kind, nn.modules.batchnorm._NormBase)
            if same < SAME_OUTPUTS or self.run.drew_numbers != draws or keeps_statistics:
                self.run.in_training_mode.remove(kind)

    def _use_our_surrogates(self) -> None:
        self.run.for_gradients.append(lambda _: OurSurrogates())
        self.notes.append(
            "Some spikes of the model pass no gradient, so they were given an arctan surrogate."
        )

    def _gradients(self, output: Tensor, products: Products) -> dict[int, Tensor | None]:
        weights = {id(use.parameter): use.parameter for use in products.uses.values()}
        if not output.requires_grad:
            return dict.fromkeys(weights)
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
        found = torch.autograd.grad(output, list(weights.values()), direction, allow_unused=True)
        return dict(zip(weights, found, strict=True))

    def _blocker(self) -> Blocker | None:
        """The last layer on which the output depends, though no gradient reaches it."""
        output, products = self._watched()
        uses, called = list(products.uses.values()), list(self._calls.finished)
        try:
            gradients = self._gradients(output, products)
        except RuntimeError as error:
            fault = str(error).splitlines()[0].rstrip(".")
            return Blocker(self._failing_module(), f"has no backward pass ({fault}). Give it one.")
        for use in reversed(uses):
            gradient = gradients[id(use.parameter)]
            if (gradient is None or not gradient.any()) and self._matters(use.parameter, output):
                weighted = {each.path for each in uses}
                after = called[called.index(use.path) + 1 :]
                neurons = next((path for path in after if path in self._calls.firing - weighted), use.path)
                reason = (
                    f"passes no gradient back to the weights of {use.path}, and has no comparison that could "
                    "be given a surrogate. Fire by `v > threshold`, with no detach before it."
                )
                return Blocker(neurons, reason)
        return None

    def _failing_module(self) -> str:
        """The first whose own output cannot be differentiated."""
        outputs: list[tuple[str, Tensor]] = []
        self.run(self._x, lambda model: self._calls.of(model, outputs))
        for path, output in outputs:
            try:
                torch.autograd.grad(output.sum(), self._candidates, retain_graph=True, allow_unused=True)
            except RuntimeError:
                return path
        return type(self.run.model).__name__

    @torch.no_grad()
    def _matters(self, parameter: nn.Parameter, output: Tensor) -> bool:
        """Not so a head whose output is passed over, or a layer behind silent neurons."""
        with _changed(parameter, -parameter.detach()):
            return not torch.allclose(self.run(self._x), output)

    def _weight(self, uses: list[WeightUse], profile: Profile) -> Weight:
        first, axes = uses[0], {use.output_axis for use in uses}
        paths, is_computed = list(dict.fromkeys(use.path for use in uses)), any(u.is_computed for u in uses)
        axis = first.output_axis if len(axes) == 1 else None
        weight = Weight(first.parameter, paths, axis, first.product.groups if axis == 0 else 1, is_computed)
        given = torch.cat([x.detach().flatten() for use in uses for x in use.given])
        counts = [layer.conventions["events"] for layer in profile.layers if layer.path in paths]
        has_both_kinds = any(each.mac for each in counts)
        weight.takes_spikes = any(each.ac for each in counts) and (
            not has_both_kinds or len(given.unique()) <= MOST_SPIKE_VALUES
        )
        weight.signed_input, weight.density = bool((given < 0).any()), float((given != 0).float().mean())
        weight.can_be_pruned = not is_computed or self._keeps_zeros(weight)
        return weight

    def _keeps_zeros(self, weight: Weight) -> bool:
        """Weight norm does. A weight that has its mean taken off does not."""
        parameter, kept = weight.parameter, weight.protected()
        with _changed(parameter, parameter.detach() * kept):
            uses = [use for use in self._watched()[1].uses.values() if use.parameter is parameter]
            return not any(use.product.weight[use.laid_out(~kept)].any() for use in uses)


def weights_in_use(settled: Settled) -> list[tuple[str, Tensor]]:
    """For a model with no graph: each path with a weight as it is multiplied there, output channels first."""
    run, calls = Runner(settled), _Calls()
    trainable = [each for each in _parameters(run.model) if each.is_floating_point()]
    for parameter in trainable:
        parameter.requires_grad_(True)
    products = Products(trainable, calls.current)
    with torch.enable_grad():
        run(torch.tensor(settled.way.example.batch[:1]), calls.of, lambda _: products)
    found = {(use.path, id(use.parameter), use.product.weight.shape): use for use in products.uses.values()}
    return [
        (use.path, use.product.weight.detach().movedim(use.product.output_axis, 0).clone())
        for use in found.values()
    ]


def _parameters(model: nn.Module) -> list[nn.Parameter]:
    return list(nn.Module.parameters(model))


def load_values(model: nn.Module, values: list[Tensor]) -> None:
    """Those of `Student.values`, into another copy of the model."""
    for parameter, value in zip(_parameters(model), values, strict=True):
        parameter.data.copy_(value)
    with running("load the tuned weights"):  # a class may derive something from its weights as they load
        model.load_state_dict(model.state_dict())


@contextmanager
def _changed(parameter: nn.Parameter, values: Tensor) -> Iterator[None]:
    before = parameter.detach().clone()
    parameter.data.copy_(values)
    try:
        yield
    finally:
        parameter.data.copy_(before)


class _Calls:
    """The paths of the modules that are running, of those that have `finished`, and of those that fire."""

    def __init__(self) -> None:
        self._running: list[str] = []
        self.finished: list[str] = []
        self.firing: set[str] = set()

    def current(self) -> str:
        return self._running[-1]

    @contextmanager
    def of(self, model: nn.Module, outputs: list[tuple[str, Tensor]] | None = None) -> Iterator[None]:
        paths = {id(module): path for path, module in modules_as_shown(model)}
        self._running, self.finished = [paths[id(model)]], []

        def finish(module: nn.Module, _: object, result: object) -> None:
            self.finished.append(path := self._running.pop())
            output = result[0] if isinstance(result, tuple | list) and result else result
            if isinstance(output, Tensor) and bool((output == output.detach().float().round()).all()):
                self.firing.add(path)
            if outputs is not None and isinstance(output, Tensor) and output.requires_grad:
                outputs.append((path, output))

        with ExitStack() as hooks:
            for module in modules_of(model).values():
                enter = module.register_forward_pre_hook(lambda m, _: self._running.append(paths[id(m)]))
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(finish))
            yield
