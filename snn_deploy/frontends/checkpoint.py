"""Zoo networks as safetensors files whose metadata says how to rebuild them."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from snn_deploy.data.preprocessing import StoredPreprocessing
from snn_deploy.files import atomic_output
from snn_deploy.ir import Shape
from snn_deploy.ir.graph import StoredInput
from snn_deploy.messages.errors import DeployError
from snn_deploy.nn import TemporalShift, zoo
from snn_deploy.nn.settings import CheckedSettings
from snn_deploy.nn.zoo.architecture import Architecture
from snn_deploy.nn.zoo.network import Network
from snn_deploy.settling.said import Said

METADATA_KEY = "snn_deploy"
VERSION = 2  # version 1 lacks some options, which its networks had at their defaults
_CHECKSUM = "weights_crc32"  # within `training`, where earlier releases pass over it
_ONLY_FOR_TRAINING = ("training", "momentum")


class _CheckpointMetadata(CheckedSettings):
    version: int
    architecture: Architecture
    split_points: dict[str, tuple[int, int]]
    training: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    """`model` is in eval mode and normalises its own input; `input_shape` is one step of one sample.

    `preprocessing` is the file's own record of what `stored_input` says.
    """

    model: Network
    steps: int
    temporal: bool
    input_shape: tuple[int, ...]
    stored_input: StoredInput | None
    preprocessing: Any

    @classmethod
    def of(cls, model: Network, preprocessing: Any = None) -> "Checkpoint":
        shape, stored = model.architecture, _stored_input(model.architecture, preprocessing)
        return cls(model, shape.steps, shape.temporal, shape.input_shape, stored, preprocessing)

    def read_as(self, said: Said) -> tuple[Said, Shape]:
        """With what the file knows of its time, and the shape of one sample."""
        shape = (self.steps, *self.input_shape) if self.temporal else self.input_shape
        layout = "bt" if self.temporal else "b"
        return replace(said, steps=self.steps, temporal=self.temporal, layout=layout), shape


def save_checkpoint(
    path: str | Path, model: Network, training: Mapping[str, Any] | None = None, force: bool = False
) -> None:
    """`training` is a record of how the weights were made. Its "preprocessing" and checksum are read back."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    metadata = _CheckpointMetadata(
        version=VERSION,
        architecture=model.architecture,
        split_points=_split_points(model),
        training={**(training or {}), _CHECKSUM: _checksum(tensors)},
    )
    with atomic_output(path, force) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, {METADATA_KEY: metadata.model_dump_json()}))


def load_checkpoint(path: str | Path) -> Checkpoint:
    tensors, text = _contents(path)
    metadata = _parse(path, text)
    architecture = metadata.architecture
    # Nothing is allocated for a network that the metadata declares and the file does not hold.
    model = _without_weights(architecture)
    _check_tensors(path, tensors, model.state_dict())
    model.load_state_dict(tensors, assign=True)
    points = _split_points(model)
    in_range = all(0 < first < second < architecture.shift_folds for first, second in points.values())
    if points != metadata.split_points or not in_range:
        raise DeployError(f"{path} is damaged: its split points are out of range or differ from its metadata")
    _check_sum(path, metadata, tensors)
    try:
        return Checkpoint.of(model.eval(), metadata.training.get("preprocessing"))
    except ValueError as error:
        raise DeployError(f"{path} is damaged: its preprocessing cannot be read") from error


def _stored_input(architecture: Architecture, record: Any) -> StoredInput | None:
    """Older checkpoints have only the normalisation that is built into their network."""
    stored = StoredPreprocessing.model_validate(record or {}).stored_input()
    stored = replace(stored, why="the checkpoint was trained")
    if not (architecture.mean or architecture.std) or stored.mean or stored.std:
        return stored if record else None
    mean, std = architecture.mean or None, architecture.std or None
    return replace(stored, why="the checkpoint normalises its own input", mean=mean, std=std, built_in=True)


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """Anyone's file. Only a checkpoint of ours has a checksum."""
    tensors, text = _contents(path)
    if text is not None:
        _check_sum(path, _parse(path, text), tensors)
    return tensors


def _contents(path: str | Path) -> tuple[dict[str, Tensor], str | None]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return tensors, (file.metadata() or {}).get(METADATA_KEY)
    except (OSError, safetensors.SafetensorError) as error:
        raise DeployError(f"cannot read the checkpoint {path}: {error}") from error


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def _check_sum(path: str | Path, metadata: _CheckpointMetadata, tensors: Mapping[str, Tensor]) -> None:
    if _CHECKSUM in metadata.training and metadata.training[_CHECKSUM] != _checksum(tensors):
        raise DeployError(
            f"{path} is damaged: its weights fail their checksum. If you changed them on purpose, "
            f"remove training.{_CHECKSUM} from its metadata"
        )


def first_difference(network: nn.Module, architecture: Architecture) -> str | None:
    """The path of a module or an attribute in which `network` differs from a new one, weights aside.

    A checkpoint stores the options and not the modules, so it would lose that edit.
    """
    found, expected = _described(network), _described(_without_weights(architecture))
    for path in expected | found:
        if path not in found or path not in expected or found[path] != expected[path]:
            return path
    return None


def _described(network: nn.Module) -> dict[str, object]:
    described: dict[str, object] = {}
    for path, module in network.named_modules(prefix="network"):
        described[path] = type(module)
        for name, value in vars(module).items():
            is_setting = isinstance(value, int | float | str | tuple) and not name.startswith("_")
            if (is_setting and name not in _ONLY_FOR_TRAINING) or name == "forward":
                described[f"{path}.{name}"] = value
    return described | {f"network.{name}": value.shape for name, value in network.state_dict().items()}


def _without_weights(architecture: Architecture) -> Network:
    with torch.device("meta"):
        return zoo.build(**architecture.model_dump())


def _split_points(model: Network) -> dict[str, tuple[int, int]]:
    shifts = {name: module for name, module in model.named_modules() if isinstance(module, TemporalShift)}
    return {name: (int(shift.split[0]), int(shift.split[1])) for name, shift in shifts.items()}


def _parse(path: str | Path, text: str | None) -> _CheckpointMetadata:
    if text is None:
        raise DeployError(
            f"{path} holds weights but no architecture, as it was not written by snn-deploy train. "
            f"Give the model too: model.py:Net --weights {path}"
        )
    try:
        fields = json.loads(text)
        version = fields["version"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DeployError(f"{path} is damaged: its metadata cannot be read") from error
    if version not in (1, VERSION):
        raise DeployError(f"{path} has checkpoint version {version}, not 1 or 2; upgrade snn-deploy")
    return _CheckpointMetadata.checked(fields, f"metadata in {path}")


def _check_tensors(path: str | Path, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    def layout(tensors: Mapping[str, Tensor]) -> set[tuple[str, torch.Size, torch.dtype]]:
        return {(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()}

    if wrong := sorted({name for name, _, _ in layout(found) ^ layout(expected)}):
        raise DeployError(
            f"{path} does not match its architecture; missing, extra or of another shape or type: "
            + ", ".join(wrong)
        )
    if broken := [name for name, tensor in found.items() if not tensor.isfinite().all()]:
        raise DeployError(f"{path} holds NaN or infinite values in {', '.join(broken)}; train it again")
