"""From a zoo name and data to a checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from snn_deploy import distributed
from snn_deploy.data import Samples, check_labels, open_samples
from snn_deploy.engine.sequence import choose_device
from snn_deploy.errors import DeployError
from snn_deploy.frontends.checkpoint import load_checkpoint, save_checkpoint
from snn_deploy.nn import zoo
from snn_deploy.nn.zoo.architecture import Architecture
from snn_deploy.nn.zoo.network import Network
from snn_deploy.progress import log
from snn_deploy.training.loop import fit
from snn_deploy.training.recipe import Recipe, load_preset
from snn_deploy.training.seeding import seeded
from snn_deploy.training.spool import Spool

SCHEMA_VERSION = 1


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

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, **asdict(self)}


def train(
    name: str,
    data: Any,
    output: str | Path,
    options: Mapping[str, Any],
    *,
    preset: str | None = None,
    test_data: Any = None,
    warm_start: Path | None = None,
    device: str = "cpu",
    resume: bool = False,
) -> TrainingResult:
    """`options` are fields of `Architecture` and `Recipe`, and override the preset's."""
    state_file = _state_file(Path(output), resume)
    samples, place = open_samples(data), choose_device(device)
    network_options, recipe = _settings(name, options, preset, samples)
    temporal = Architecture.checked(network_options, "network options").temporal
    shape = _sample_shape(samples, temporal)
    examples = Spool(samples, shape, temporal)
    tests = None if test_data is None else Spool(open_samples(test_data), shape, temporal)
    labelled = [spool.labels for spool in (examples, tests) if spool is not None]
    network_options.setdefault("classes", max(int(labels.max()) for labels in labelled) + 1)
    with seeded(recipe.seed):
        model = zoo.build(**network_options)
    for labels in labelled:
        check_labels(labels, model.architecture.classes)
    _check_range(examples, recipe, temporal)
    if warm_start:
        _load_weights(model, warm_start)
    try:
        losses = fit(model, examples, recipe, device=place, state_file=state_file, resume=resume)
    except KeyboardInterrupt:
        if state_file.exists():
            log.warning("to continue, repeat the command with --resume")
        raise
    if distributed.rank() == 0:
        save_checkpoint(output, model, recipe.model_dump())
        state_file.unlink()
    return TrainingResult(
        checkpoint=str(output),
        architecture=model.architecture.model_dump(),
        recipe=recipe.model_dump(),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        samples=len(examples),
        losses=losses,
        accuracy=None if tests is None else _accuracy(model, tests, recipe.batch_size, place),
    )


def _state_file(output: Path, resume: bool) -> Path:
    if output.suffix != ".safetensors" or output.is_dir():
        raise DeployError(f"the checkpoint must be a file whose name ends in .safetensors, not {output}")
    state_file = output.with_suffix(".resume")
    if distributed.gather(state_file.exists())[0] and not resume:
        raise DeployError(f"{state_file} holds an unfinished run; add --resume, or delete it to start again")
    return state_file


def _settings(
    name: str, options: Mapping[str, Any], preset: str | None, samples: Samples
) -> tuple[dict[str, Any], Recipe]:
    network: dict[str, Any] = {}
    training: dict[str, Any] = {}
    if preset:
        loaded = load_preset(preset)
        network, training = dict(loaded.model), dict(loaded.training)
    if samples.temporal:
        network["temporal"] = True
    for key, value in options.items():
        (network if key in Architecture.model_fields else training)[key] = value
    asked = Architecture.checked(network | {"name": name, "mean": None, "std": None}, "network options")
    shape = _sample_shape(samples, asked.temporal)
    if asked.temporal:
        if "steps" in network and asked.steps != shape[0]:
            raise DeployError(
                f"the data has {shape[0]} frames a sample, not {asked.steps}; use --steps {shape[0]}"
            )
        network["steps"] = shape[0]
    return network | {"name": name, "input_shape": shape[-3:]}, Recipe.checked(training, "training options")


def _sample_shape(samples: Samples, temporal: bool) -> tuple[int, ...]:
    for shape in samples.likely_shapes(temporal):
        if len(shape) == 3 + temporal and len(samples.sample_shape) <= len(shape):
            return shape
    raise DeployError(
        f"samples have shape {samples.sample_shape}; zoo networks take images (C, H, W), "
        "or event frames (T, C, H, W) with --temporal"
    )


def _check_range(examples: Spool, recipe: Recipe, temporal: bool) -> None:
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


@torch.no_grad()
def _accuracy(model: Network, tests: Spool, batch_size: int, device: torch.device) -> float:
    correct = 0
    for indices in distributed.shard(torch.arange(len(tests)).split(batch_size)):
        x, labels = tests[indices]
        correct += int((model(x.to(device)).argmax(1).cpu() == labels).sum())
    return sum(distributed.gather(correct)) / len(tests)
