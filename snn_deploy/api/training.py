"""From a zoo network and data to a checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from snn_deploy.data import Samples, check_labels, distributed, open_samples
from snn_deploy.engine.sequence import choose_device
from snn_deploy.engine.torch_settings import torch_defaults
from snn_deploy.files import check_output
from snn_deploy.frontends.checkpoint import first_difference, load_checkpoint, save_checkpoint
from snn_deploy.messages.diagnostics import collecting, warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.keywords import public
from snn_deploy.messages.validation import described, type_checked
from snn_deploy.nn import zoo
from snn_deploy.nn.zoo.architecture import Architecture
from snn_deploy.nn.zoo.network import Network
from snn_deploy.training.evaluation import accuracy, warn_of_absent_classes, warn_of_silent_layers
from snn_deploy.training.loop import fit
from snn_deploy.training.recipe import Recipe, load_preset
from snn_deploy.training.resume import state_file_of
from snn_deploy.training.sample_cache import ClassifiedSamples
from snn_deploy.training.seeding import seeded

SCHEMA_VERSION = 1
PAPERS_OWN = {"decay", "threshold", "surrogate", "surrogate_width"}  # None stands for the network's own value
NETWORK_OPTIONS = Architecture.model_fields.keys() - {"name"}


@dataclass(frozen=True)
class TrainingResult:
    """`losses` has one mean for each epoch; `accuracy` is on the test data, if there was any."""

    checkpoint: str
    architecture: dict[str, Any]
    recipe: dict[str, Any]
    parameters: int
    samples: int
    losses: list[float]
    accuracy: float | None
    warnings: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, **asdict(self), "warnings": list(self.warnings)}


@public
@torch_defaults()
@type_checked
def train(
    model: str | Network,
    data: Any,
    output: str | Path,
    options: Mapping[str, Any] | None = None,
    *,
    preset: str | Path | None = None,
    test_data: Any = None,
    warm_start: str | Path | None = None,
    device: str | torch.device = "cpu",
    resume: bool = False,
    force: bool = False,
    **keywords: Any,
) -> TrainingResult:
    """Train a network of the zoo on labelled `data`, and write its checkpoint to `output`.

        train("resnet20", (x, y), "net.safetensors", shift="paper", method="rte", epochs=20)

    `model` is a name in `zoo.NAMES`, or a network from `zoo.build`, which is trained in place. The options
    of the network and of the recipe, given as keywords or in the mapping `options`, override the preset's.
    `classes` is their count, or says how class folders are numbered, as for `simulate`.
    `force` also replaces a file that snn-deploy did not write, but never an input.
    """
    _check_types(model, options)
    check_output(output, [data, test_data, preset, warm_start], force=force, weights=True)
    state_file = _state_file(Path(output), resume)
    with collecting() as warnings:
        given = {**(options or {}), **keywords}
        is_numbering = isinstance(given.get("classes"), str | list | tuple)  # and not their count
        samples = open_samples(data, classes=given.pop("classes") if is_numbering else None)
        place = choose_device(device)
        network_options, recipe = _settings(model, given, preset)
        temporal, shape = _fit_to_data(network_options, samples)
        if samples.predict:
            raise DeployError("the zoo's networks give class scores, so train takes no --predict")
        if isinstance(samples.classes, tuple):
            network_options.setdefault("classes", len(samples.classes))
        names = samples.names_for_training()
        examples = ClassifiedSamples(samples, shape, temporal)
        tests = (
            None
            if test_data is None
            else ClassifiedSamples(
                open_samples(test_data, divide_by=samples.divide_by, classes=names), shape, temporal
            )
        )
        labelled = [cache.labels for cache in (examples, tests) if cache is not None]
        network_options.setdefault("classes", max(int(labels.max()) for labels in labelled) + 1)
        network = _network(model, network_options, recipe.seed)
        _warn_of_idle_options(network.architecture, recipe)
        for labels in labelled:
            check_labels(labels, network.architecture.classes)
        _check_range(examples, recipe, temporal)
        warn_of_absent_classes(examples.labels, network.architecture.classes)
        if warm_start:
            _load_weights(network, Path(warm_start))
        losses = fit(network, examples, recipe, device=place, state_file=state_file, resume=resume)
        if distributed.rank() == 0:
            prepared = samples.preprocessing(temporal=temporal, shape=shape).to_dict()
            save_checkpoint(output, network, recipe.model_dump() | {"preprocessing": prepared}, force)
            state_file.unlink()
        warn_of_silent_layers(network, examples, recipe.batch_size, place)
        return TrainingResult(
            checkpoint=str(output),
            architecture=network.architecture.model_dump(),
            recipe=recipe.model_dump(),
            parameters=sum(parameter.numel() for parameter in network.parameters()),
            samples=len(examples),
            losses=losses,
            accuracy=None if tests is None else accuracy(network, tests, recipe.batch_size, place),
            warnings=tuple(warnings),
        )


def _check_types(model: object, options: object) -> None:
    if not isinstance(model, str | Network):
        raise DeployError(
            f"train takes a name in zoo.NAMES or a network from zoo.build, not {described(model)}. "
            "Train a model of your own in PyTorch; snn_deploy.training has the losses"
        )
    if not isinstance(options, Mapping | None):
        raise DeployError(f"options must be a mapping, not {described(options)}; or write epochs=3")


def _state_file(output: Path, resume: bool) -> Path:
    if output.suffix != ".safetensors" or output.is_dir():
        raise DeployError(f"the checkpoint must be a file whose name ends in .safetensors, not {output}")
    return state_file_of(output, resume)


def _settings(
    model: str | Network, options: Mapping[str, Any], preset: str | Path | None
) -> tuple[dict[str, Any], Recipe]:
    """The network's options and the recipe: `options` over the preset's, over a built network's own."""
    network = {"name": model} if isinstance(model, str) else model.architecture.model_dump()
    name = network["name"]
    training: dict[str, Any] = {}
    if preset:
        loaded = load_preset(str(preset))
        network |= loaded.model
        training |= loaded.training
    for key, value in options.items():
        if key in NETWORK_OPTIONS:
            network[key] = value
        elif key in Recipe.model_fields:
            training[key] = value
        else:
            known = sorted([*NETWORK_OPTIONS, *Recipe.model_fields])
            raise DeployError(f"there is no option {key!r}; choose from {', '.join(known)}")
    return network | {"name": name}, Recipe.checked(training, "training options")


def _fit_to_data(network: dict[str, Any], samples: Samples) -> tuple[bool, tuple[int, ...]]:
    """Set the options that the data decides. Gives whether a sample has a time axis, and its shape."""
    if samples.temporal:
        network["temporal"] = True
    # The statistics are checked later, once the number of channels is known.
    asked = Architecture.checked(network | {"mean": None, "std": None}, "network options")
    shape = _sample_shape(samples, asked.temporal)
    if asked.temporal:
        if "steps" in network and asked.steps != shape[0]:
            raise DeployError(
                f"the data has {shape[0]} frames a sample, not {asked.steps}; use --steps {shape[0]}"
            )
        network["steps"] = shape[0]
    network["input_shape"] = shape[-3:]
    return asked.temporal, shape


def _network(model: str | Network, options: dict[str, Any], seed: int) -> Network:
    if isinstance(model, str):
        with seeded(seed):
            return zoo.build(**options)
    built, asked = dict(model.architecture), Architecture.checked(options, "network options")
    if edited := first_difference(model, model.architecture):
        raise DeployError(
            f"{edited} was changed after zoo.build, and a checkpoint holds only the options and the weights. "
            "Give the change as an option, or train the network in PyTorch and save its state_dict"
        )
    changed = {key: value for key, value in asked if value != built[key]}
    if changed and (not changed.keys() <= PAPERS_OWN or first_difference(model, asked)):
        differences = (f"{key} is {built[key]}, not {value}" for key, value in changed.items())
        raise DeployError(
            f"the network does not fit the data or the options: its {'; its '.join(differences)}. "
            "Build it to fit, or give its name"
        )
    return model


def _warn_of_idle_options(architecture: Architecture, recipe: Recipe) -> None:
    if architecture.shift == "none" and architecture.shift_on != "spikes":
        warn("shift_on has no effect, since shift is none.")
    for key, method in {"rat_beta": "rat", "mppd_rho": "mppd", "mppd_chi": "mppd"}.items():
        if recipe.method != method and getattr(recipe, key) != Recipe.model_fields[key].default:
            warn(f"{key} has no effect, since the method is {recipe.method}.")


def _sample_shape(samples: Samples, temporal: bool) -> tuple[int, ...]:
    axes = 4 if temporal else 3
    for shape in samples.likely_shapes(temporal):
        if len(samples.sample_shape) <= len(shape) == axes:
            return shape
    raise DeployError(
        f"samples have shape {samples.sample_shape}; zoo networks take images (C, H, W), "
        "or event frames (T, C, H, W) with --temporal"
    )


def _check_range(examples: ClassifiedSamples, recipe: Recipe, temporal: bool) -> None:
    if temporal and examples.highest > 1 and "image-policy" in recipe.augment:
        raise DeployError("image-policy would clip the event counts at 1; use event-policy")
    clips = recipe.adversarial or "image-policy" in recipe.augment
    if clips and (examples.lowest < 0 or (examples.highest > 1 and not temporal)):
        raise DeployError(
            f"this recipe keeps images in [0, 1] and event counts above 0, but the data runs from "
            f"{examples.lowest:g} to {examples.highest:g}; "
            "give raw values, and normalise with --mean and --std"
        )


def _load_weights(model: Network, path: Path) -> None:
    weights = load_checkpoint(path).model.state_dict()
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise DeployError(
            f"{path} holds another network; repeat the options that it was trained with"
        ) from error
