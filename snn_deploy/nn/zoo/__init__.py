"""The networks of the TS-SNN and RTE papers, with or without the shift, at any width and T."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from snn_deploy.nn.zoo.architecture import Architecture, Name
from snn_deploy.nn.zoo.convolutional import demo, resnet, rte_resnet, vgg9
from snn_deploy.nn.zoo.network import Network
from snn_deploy.nn.zoo.spikformer import spikformer

__all__ = ["NAMES", "build"]

NAMES: tuple[str, ...] = get_args(Name)

_CONSTRUCTORS: dict[Name, Callable[[Architecture], Network]] = {
    "demo": demo,
    "resnet18": partial(resnet, depth=18),
    "resnet19": partial(resnet, depth=19),
    "resnet20": partial(resnet, depth=20),
    "resnet34": partial(resnet, depth=34),
    "sew-resnet18": partial(resnet, depth=18, sew=True),
    "sew-resnet19": partial(resnet, depth=19, sew=True),
    "sew-resnet20": partial(resnet, depth=20, sew=True),
    "sew-resnet19-rte": partial(rte_resnet, depth=19),
    "sew-resnet20-rte": partial(rte_resnet, depth=20),
    "vgg9": vgg9,
    "spikformer": spikformer,
}


def build(name: str, **options: Any) -> Network:
    """An untrained network. `options` are the fields of `Architecture`, such as

        build("resnet20", classes=100, input_shape=(3, 32, 32), steps=4, width=0.5, shift="paper")

    Only the demo network has the shift by default.
    """
    defaults = {"shift": "paper", "shift_folds": 8, "input_shape": (1, 28, 28)} if name == "demo" else {}
    architecture = Architecture.checked({**defaults, **options, "name": name}, "network options")
    return _CONSTRUCTORS[architecture.name](architecture)
