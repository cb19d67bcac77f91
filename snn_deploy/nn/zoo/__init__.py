"""The networks of the TS-SNN and RTE papers, with or without the shift, at any width and T."""

from typing import Any, get_args

from snn_deploy.nn.zoo.architecture import Architecture, Name
from snn_deploy.nn.zoo.convolutional import RTE_RESNETS, demo, resnet, rte_resnet, vgg9
from snn_deploy.nn.zoo.network import Network
from snn_deploy.nn.zoo.spikformer import spikformer

__all__ = ["NAMES", "build"]

NAMES: tuple[str, ...] = get_args(Name)


def build(name: str, **options: Any) -> Network:
    """An untrained network. `options` are the fields of `Architecture`, such as

        build("resnet20", classes=100, input_shape=(3, 32, 32), steps=4, width=0.5, shift="paper")

    Only the demo network has the shift by default.
    """
    defaults = {"shift": "paper", "shift_folds": 8, "input_shape": (1, 28, 28)} if name == "demo" else {}
    architecture = Architecture.checked({**defaults, **options, "name": name}, "network options")
    if name in RTE_RESNETS:
        return rte_resnet(architecture)
    return {"demo": demo, "vgg9": vgg9, "spikformer": spikformer}.get(name, resnet)(architecture)
