"""From a model, in memory or in a file, to a graph."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from snn_deploy import ir
from snn_deploy.data import Samples, open_samples
from snn_deploy.data.feeding import as_stored
from snn_deploy.engine.torch_settings import torch_defaults
from snn_deploy.files.trial import try_if_hdf5
from snn_deploy.files.user_code import is_spec
from snn_deploy.frontends.checkpoint import Checkpoint, load_checkpoint
from snn_deploy.frontends.model_loader import build_model
from snn_deploy.frontends.pytorch.capture import capture_graph
from snn_deploy.frontends.readers import options_taken, reader_of
from snn_deploy.ir.validity import MAX_ELEMENTS, check_steps
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.keywords import public
from snn_deploy.messages.progress import log
from snn_deploy.messages.validation import described, type_checked
from snn_deploy.reading import Ambiguous, Evidence, Part
from snn_deploy.settling.graphs import with_reading
from snn_deploy.settling.models import Settled, settle
from snn_deploy.settling.said import Said
from snn_deploy.settling.time import EXAMPLES
from snn_deploy.watch.settings import Settings
from snn_deploy.watch.sites import modules_of

USUAL_SIDES = (32, 28, 34, 64, 48, 128, 224, 16, 8)


@public
@torch_defaults()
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
    call: Settings = (),
    divide_by: float | None = None,
) -> ir.Graph:
    """The graph of `model` in eval mode, checked against it. A `Refusal` names each layer that has none.

    `example_batch` is sample-first data in any form that `profile` takes. `steps`, `layout` (b, tb, bt,
    step, merged, batch_merged, last) and `temporal` (axis 1 is time) are found where the model shows them.
    `input_kind` is "spikes" or "analog". `seed` freezes a model's random draws. `output` picks from what
    `forward` returns, by index or key. `settings`, such as {"T": 4}, are attributes to set by their paths.
    `call` holds further arguments of `forward`. `divide_by` is what the stored numbers are divided by.
    What is not given is settled from evidence, or else raises `Ambiguous`. The model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise DeployError(f"the model must be a torch.nn.Module, not {described(model)}")
    return captured(settle(model, open_samples(example_batch), Said.among(locals())))


@public
@torch_defaults()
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
    call: Settings = (),
    divide_by: float | None = None,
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
    said = Said.among(locals())
    if temporal and input_shape:
        check_steps(input_shape[0])
    samples = None if data is None else open_samples(data).divided_by(divide_by)
    if samples is not None and samples.temporal:
        temporal = True
    suffix = Path(model).suffix.lower()
    for_code = weights or weights_key or ignore_keys or arguments or settings or call or output is not None
    _refuse_for_whole_network(model, for_code)
    reader = reader_of(suffix)
    own = options_taken(reader, dt=dt, nir_reset=nir_reset) if reader else {}
    if nir_reset and "nir_reset" not in own:
        raise DeployError(f"--nir-reset is for a .nir file, and {model} is none")
    if reader:
        try_if_hdf5(Path(model))
        graph = reader(Path(model), samples, steps=steps, temporal=temporal, signal=said.signal, **own)
        return _announced(with_reading(graph, samples))
    if suffix == ".safetensors":
        return _of_checkpoint(model, load_checkpoint(model), samples, said)
    module = build_module(
        model,
        weights=weights,
        arguments=arguments,
        settings=settings,
        untrained=untrained,
        weights_key=weights_key,
        ignore_keys=ignore_keys,
    )
    said = replace(said, settings=())  # the module has them now
    if samples is not None:
        return captured(settle(module, samples, said))
    if temporal and not (steps or input_shape):
        raise DeployError("for event data, give --data, --steps or --input-shape")
    if input_shape:
        return captured(_settled_on_noise(module, [tuple(input_shape)], said))
    time = (steps,) if temporal and steps else ()
    shapes = [(*time, *shape) for shape in _usual_shapes(module)]
    graph = capture_graph(_settled_on_noise(module, shapes, replace(said, temporal=bool(temporal))))
    assumed = f"Samples of shape {graph.sample_shape} are assumed; give --data or --input-shape for others."
    return _announced(replace(graph, notes=(*graph.notes, assumed)))


def captured(settled: Settled) -> ir.Graph:
    return _announced(capture_graph(settled))


def _of_checkpoint(path: str | Path, checkpoint: Checkpoint, samples: Samples | None, said: Said) -> ir.Graph:
    if said.steps not in (None, checkpoint.steps):
        raise DeployError(f"{path} was trained with {checkpoint.steps} steps; leave out --steps")
    (said, shape), stored = checkpoint.read_as(said), checkpoint.stored_input
    if samples is None:
        settled = _settled_on_noise(checkpoint.model, [shape], said)
    else:
        settled = settle(checkpoint.model, as_stored(stored, samples), said, shape)
    parts = settled.reading.parts()
    names = ["time_axis", "shape", "layout", "steps"]
    if stored and stored.stored_as and stored.stored_as == parts["stored_as"].value:
        names.append("divide_by")
    from_file: dict[str, Any] = {name: Part(parts[name].value, Evidence.FILE) for name in names}
    settled = replace(settled, reading=replace(settled.reading, **from_file))
    return _announced(replace(capture_graph(settled), stored_input=stored))


def _settled_on_noise(model: nn.Module, shapes: Sequence[ir.Shape], said: Said) -> Settled:
    """In the first of `shapes` that the model takes."""
    errors = []
    for shape in shapes:
        if not 1 <= np.prod(shape, dtype=float) <= MAX_ELEMENTS or min(shape) < 1:
            raise DeployError(f"a sample of shape {shape} must hold from 1 to {MAX_ELEMENTS:,} values")
        noise = np.random.default_rng(0).random((EXAMPLES, *shape), np.float32)
        spikes = said.signal is ir.Signal.SPIKES or (said.temporal and said.signal is None)
        try:
            settled = settle(model, open_samples(noise.round() if spikes else noise), said, shape)
        except Ambiguous:
            raise
        except DeployError as error:
            errors.append(error)
        else:
            return replace(settled, reading=replace(settled.reading, stored_as=Part(None, Evidence.FILE)))
    raise errors[0]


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
            f"{model} holds the whole network; "
            "--weights, --arg, --set, --call and --output are for a model in code"
        )


def _announced(graph: ir.Graph) -> ir.Graph:
    for note in graph.notes:
        log.warning("note: %s", note)
    for doubt in graph.warnings:
        warn(doubt)
    return graph


def _usual_shapes(model: nn.Module) -> list[ir.Shape]:
    weights = (weight for module in modules_of(model).values() for weight in module._parameters.values())
    first = next(
        (weight.shape for weight in weights if weight is not None and weight.ndim in (2, 3, 4)), None
    )
    if first is None:
        raise DeployError("the model does not show the shape of its input; give --data or --input-shape")
    return list(dict.fromkeys((first[1], *[side] * (len(first) - 2)) for side in USUAL_SIDES))
