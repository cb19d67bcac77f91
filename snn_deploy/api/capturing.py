"""From a model, in memory or in a file, to a graph."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import nn

from snn_deploy import ir
from snn_deploy.data import Samples, open_samples
from snn_deploy.files.user_code import is_spec
from snn_deploy.frontends.checkpoint import load_checkpoint
from snn_deploy.frontends.model_loader import build_model
from snn_deploy.frontends.pytorch.search import capture_graph
from snn_deploy.frontends.readers import options_taken, reader_of
from snn_deploy.ir.validity import MAX_ELEMENTS, check_steps
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.keywords import public
from snn_deploy.messages.progress import log
from snn_deploy.messages.validation import described, type_checked
from snn_deploy.watch.feeding import Example, Way
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.search import possible_ways
from snn_deploy.watch.settings import Settings, parse_settings
from snn_deploy.watch.sites import modules_of

Choice = TypeVar("Choice", bound=StrEnum)

EXAMPLES = 4
USUAL_SIDES = (32, 28, 34, 64, 48, 128, 224, 16, 8)


@dataclass(frozen=True, kw_only=True)
class CaptureOptions:
    """The keywords of `capture`: how a model in memory takes its data, and what it returns."""

    steps: int | None = None
    layout: str | None = None
    temporal: bool | None = None
    input_kind: str | None = None
    seed: int = 0
    output: int | str | None = None
    settings: Settings = ()

    def __post_init__(self) -> None:
        if self.steps is not None:
            check_steps(self.steps)
        if not isinstance(self.settings, Iterable):
            raise DeployError(
                f"settings must be a mapping such as {{'T': 4}}, not {described(self.settings)}"
            )

    def examples(self, samples: Samples) -> list[Example]:
        """The ways in which the data may be meant: static or with time, and in each likely shape."""
        return list(readings(samples, self.steps, self.temporal, self.input_kind))

    def ways(self, samples: Samples) -> list[Way]:
        """Each of `examples` in each layout that the model may take it in."""
        layout = choice(ir.Layout, self.layout, "layout")
        return possible_ways(self.examples(samples), self.steps, layout)

    def harness(self, model: nn.Module) -> Harness:
        return Harness(model, self.seed, self.output, parse_settings(self.settings))

    def capture(self, model: nn.Module, samples: Samples) -> ir.Graph:
        return _announced(self.graph(model, self.examples(samples)))

    def graph(self, model: nn.Module, examples: Sequence[Example]) -> ir.Graph:
        layout = choice(ir.Layout, self.layout, "layout")
        return capture_graph(self.harness(model), examples, self.steps, layout)


@public
@type_checked
def capture(
    model: nn.Module,
    example_batch: Any,
    steps: int | None = None,
    *,
    layout: str | None = None,
    temporal: bool | None = None,
    input_kind: str | None = None,
    seed: int = 0,
    output: int | str | None = None,
    settings: Settings = (),
) -> ir.Graph:
    """The graph of `model` in eval mode, checked against it. A `Refusal` names each layer that has none.

    `example_batch` is sample-first data in any form that `profile` takes. `steps`, `layout` (b, tb, bt,
    step, merged, batch_merged, last) and `temporal` (axis 1 is time) are found where the model shows them.
    `input_kind` is "spikes" or "analog". `seed` freezes a model's random draws. `output` picks from what
    `forward` returns, by index or key. `settings`, such as {"T": 4}, are attributes to set by their paths.
    The model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise DeployError(f"the model must be a torch.nn.Module, not {described(model)}")
    options = CaptureOptions(
        steps=steps,
        layout=layout,
        temporal=temporal,
        input_kind=input_kind,
        seed=seed,
        output=output,
        settings=settings,
    )
    return options.capture(model, open_samples(example_batch))


@public
@type_checked
def load(
    model: str | Path,
    data: Any = None,
    *,
    weights: str | Path | None = None,
    arguments: Sequence[str] = (),
    steps: int | None = None,
    layout: str | None = None,
    temporal: bool | None = None,
    input_kind: str | None = None,
    input_shape: Sequence[int] | None = None,
    dt: float | None = None,
    seed: int = 0,
    output: int | str | None = None,
    settings: Settings = (),
    nir_reset: str | None = None,
    untrained: bool = False,
    weights_key: str | None = None,
    ignore_keys: Sequence[str] = (),
) -> ir.Graph:
    """The graph of a MODEL as the commands take it: `file.py:name`, a checkpoint of ours, `.nir` or `.net`.

    A model in code needs `data`, or the `input_shape` of one sample; without either, usual shapes are tried.
    Weights that are random are an error, unless it is meant to be `untrained`. `weights_key` picks one of
    several networks in the checkpoint, and `ignore_keys` are patterns of its keys to pass over.
    """
    if steps is not None:
        check_steps(steps)
    if temporal and input_shape:
        check_steps(input_shape[0])
    samples = None if data is None else open_samples(data)
    if samples is not None and samples.temporal:
        temporal = True
    signal, suffix = choice(ir.Signal, input_kind, "input kind"), Path(model).suffix.lower()
    _refuse_for_whole_network(
        model, weights or weights_key or ignore_keys or arguments or settings or output is not None
    )
    reader = reader_of(suffix)
    own = options_taken(reader, dt=dt, nir_reset=nir_reset) if reader else {}
    if nir_reset and "nir_reset" not in own:
        raise DeployError(f"--nir-reset is for a .nir file, and {model} is none")
    if reader:
        return _announced(reader(Path(model), samples, steps=steps, temporal=temporal, signal=signal, **own))
    if suffix == ".safetensors":
        checkpoint = load_checkpoint(model)
        if steps not in (None, checkpoint.steps):
            raise DeployError(f"{model} was trained with {checkpoint.steps} steps; leave out --steps")
        shape = (checkpoint.steps, *checkpoint.input_shape) if checkpoint.temporal else checkpoint.input_shape
        example = _example(samples, shape, checkpoint.temporal, signal)
        taken = ir.Layout.BATCH_TIME if checkpoint.temporal else ir.Layout.BATCH
        graph = capture_graph(Harness(checkpoint.model, seed), [example], checkpoint.steps, taken)
        return _announced(replace(graph, statistics=checkpoint.statistics))
    module = build_module(
        model,
        weights=weights,
        arguments=arguments,
        settings=settings,
        untrained=untrained,
        weights_key=weights_key,
        ignore_keys=ignore_keys,
    )
    if samples is not None:
        return capture(
            module,
            samples,
            steps,
            layout=layout,
            temporal=temporal,
            input_kind=input_kind,
            seed=seed,
            output=output,
        )
    if temporal and not (steps or input_shape):
        raise DeployError("for event data, give --data, --steps or --input-shape")
    time = (steps,) if temporal and steps else ()
    shapes = [tuple(input_shape)] if input_shape else [(*time, *shape) for shape in _usual_shapes(module)]
    examples = [_example(None, shape, bool(temporal), signal) for shape in shapes]
    graph = capture_graph(Harness(module, seed, output), examples, steps, choice(ir.Layout, layout, "layout"))
    assumed = f"Samples of shape {graph.sample_shape} are assumed; give --data or --input-shape for others."
    return _announced(graph if input_shape else replace(graph, notes=(*graph.notes, assumed)))


def build_module(
    model: str | Path,
    *,
    weights: str | Path | None = None,
    arguments: Sequence[str] = (),
    settings: Settings = (),
    **loading: Any,
) -> nn.Module:
    """The PyTorch module of a MODEL in code or of a checkpoint of ours. `loading` is as for `load`."""
    _refuse_for_whole_network(model, weights or arguments or settings)
    if Path(model).suffix.lower() == ".safetensors":
        return load_checkpoint(model).model
    if not is_spec(str(model)):
        raise DeployError(
            f"{model} is not a model: give file.py:Class (with --weights FILE), package.module:name, "
            "a .safetensors file from snn-deploy train, or a .nir or .net file"
        )
    return build_model(str(model), arguments, Path(weights) if weights else None, settings, **loading)


def _refuse_for_whole_network(model: str | Path, options: object) -> None:
    suffix = Path(model).suffix.lower()
    if options and (suffix == ".safetensors" or reader_of(suffix)):
        raise DeployError(
            f"{model} holds the whole network; --weights, --arg, --set and --output are for a model in code"
        )


def _announced(graph: ir.Graph) -> ir.Graph:
    for note in graph.notes:
        log.warning("note: %s", note)
    for doubt in graph.warnings:
        warn(doubt)
    return graph


def choice(kind: type[Choice], value: str | None, what: str) -> Choice | None:
    allowed = [each.value for each in kind if each is not ir.Signal.SPIKE_SUM]
    if value is not None and value not in allowed:
        raise DeployError(f"there is no {what} {value!r}; choose from {', '.join(allowed)}")
    return None if value is None else kind(value)


def readings(
    samples: Samples, steps: int | None, temporal: bool | None, input_kind: str | None
) -> Iterator[Example]:
    """The ways in which the data may be meant: static or with time, and in each likely shape."""
    signal, temporal = choice(ir.Signal, input_kind, "input kind"), samples.temporal or temporal
    length = samples.sample_shape[0] if len(samples.sample_shape) > 1 else 0
    if temporal is not None:
        possible = [temporal]
    elif length > 1 and steps in (None, length):
        possible = [False, True]
    else:
        possible = [False]
    examples, errors = [], []
    for with_time in possible:
        kind = signal or _usual_signal(samples, with_time)
        for shape in samples.likely_shapes(with_time):
            try:
                example = _example(samples, shape, with_time, kind)
                examples.append(replace(example, signal_given=signal is not None))
            except DeployError as error:  # a mean for each channel fits only some of the readings
                errors.append(error)
    if not examples:
        raise errors[0]
    yield from examples


def _usual_signal(samples: Samples | None, temporal: bool) -> ir.Signal:
    return ir.Signal.SPIKES if temporal and (samples is None or samples.holds_counts()) else ir.Signal.ANALOG


def _example(samples: Samples | None, shape: ir.Shape, temporal: bool, signal: ir.Signal | None) -> Example:
    signal = signal or _usual_signal(samples, temporal)
    if samples is not None:
        return Example(next(samples.batches(EXAMPLES, temporal=temporal, shape=shape)).x, temporal, signal)
    if not 1 <= np.prod(shape, dtype=float) <= MAX_ELEMENTS or min(shape) < 1:
        raise DeployError(f"a sample of shape {shape} must hold from 1 to {MAX_ELEMENTS:,} values")
    noise = np.random.default_rng(0).random((EXAMPLES, *shape), np.float32)
    return Example(noise.round() if signal is ir.Signal.SPIKES else noise, temporal, signal)


def _usual_shapes(model: nn.Module) -> list[ir.Shape]:
    weights = (weight for module in modules_of(model).values() for weight in module._parameters.values())
    first = next(
        (weight.shape for weight in weights if weight is not None and weight.ndim in (2, 3, 4)), None
    )
    if first is None:
        raise DeployError("the model does not show the shape of its input; give --data or --input-shape")
    return list(dict.fromkeys((first[1], *[side] * (len(first) - 2)) for side in USUAL_SIDES))
