"""Whether a network is still what its options describe. A checkpoint stores those, and not its modules."""

import torch
from torch import nn

from snn_deploy.nn import zoo
from snn_deploy.nn.zoo.architecture import Architecture

_ONLY_FOR_TRAINING = ("training", "momentum")


def first_difference(network: nn.Module, architecture: Architecture) -> str | None:
    """The path of a module or an attribute in which `network` differs from a new one, weights aside."""
    with torch.device("meta"):
        rebuilt = zoo.build(**architecture.model_dump())
    found, expected = _described(network), _described(rebuilt)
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
