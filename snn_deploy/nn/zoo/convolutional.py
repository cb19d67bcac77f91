"""ResNets with membrane or spike-add (SEW) shortcuts, VGG-9, and the demo network."""

import copy
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from snn_deploy.nn.lif import LIF
from snn_deploy.nn.zoo.architecture import Architecture
from snn_deploy.nn.zoo.network import RTE_NEURON, TS_NEURON, EachStep, LayerBuilder, Layers, Network, chain


class _Stage(NamedTuple):
    channels: int
    blocks: int
    stride: int = 2


RESNET_STAGES = {
    18: (_Stage(64, 2, stride=1), _Stage(128, 2), _Stage(256, 2), _Stage(512, 2)),
    19: (_Stage(128, 3, stride=1), _Stage(256, 3), _Stage(512, 2)),
    20: (_Stage(64, 2, stride=1), _Stage(128, 2), _Stage(256, 2), _Stage(512, 2)),
    34: (_Stage(64, 3, stride=1), _Stage(128, 4), _Stage(256, 6), _Stage(512, 3)),
}
RTE_STAGES = {
    19: (_Stage(128, 3, stride=1), _Stage(256, 3), _Stage(512, 3)),
    20: (_Stage(128, 3, stride=1), _Stage(256, 2), _Stage(256, 2), _Stage(512, 2, stride=1)),
}
VGG9_CHANNELS = ((128,), (256, 256), (512, 512), (512, 512))  # of the convolutions between two pools
DEMO_NEURON = partial(LIF, decay=0.5, threshold=1.0, strict=True, surrogate="triangle")


class Block(nn.Module):
    """Two convolutions and a shortcut. The shift is in the first, so the shortcut goes round it."""

    def __init__(
        self, builder: LayerBuilder, channels: int, stride: int, sew: bool, pooled: bool = False
    ) -> None:
        super().__init__()
        # A copy of the builder, as the shortcut starts from the same map as the first convolution.
        shortcut = _projection(copy.copy(builder), channels, stride, sew, pooled)
        self.first = builder.layer(channels, stride=stride, shifted=True)
        self.synapse = builder.synapse(channels)
        self.neuron = builder.neuron()
        self.shortcut = shortcut
        self.sew = sew

    def forward(self, x: Tensor) -> Tensor:
        currents = self.synapse(self.first(x))
        if self.sew:
            return self.neuron(currents) + self.shortcut(x)
        return self.neuron(currents + self.shortcut(x))


def _projection(builder: LayerBuilder, channels: int, stride: int, sew: bool, pooled: bool) -> nn.Module:
    if stride == 1 and channels == builder.channels:
        return nn.Identity()
    # Padding an odd map makes the pool's output as large as the strided convolution's.
    padding = builder.size[0] % 2, builder.size[1] % 2
    return chain(
        down=EachStep(pool=nn.AvgPool2d(stride, padding=padding)) if pooled else None,
        synapse=builder.synapse(channels, 1, 1 if pooled else stride),
        neuron=builder.neuron() if sew else None,
    )


def _stage(builder: LayerBuilder, stage: _Stage, sew: bool, pooled: bool = False) -> nn.Module:
    first = Block(builder, builder.scaled(stage.channels), stage.stride, sew, pooled)
    return nn.Sequential(first, *(Block(builder, builder.channels, 1, sew) for _ in range(stage.blocks - 1)))


def resnet(architecture: Architecture, depth: int, sew: bool = False) -> Network:
    builder = LayerBuilder(architecture, RTE_NEURON if sew else TS_NEURON)
    channels = builder.scaled(RESNET_STAGES[depth][0].channels)
    large_images = depth in (18, 34)
    stem = builder.synapse(channels, 7, 2) if large_images else builder.synapse(channels)
    layers: Layers = {"neuron": builder.neuron()}
    if large_images:
        layers["down"] = builder.pool(nn.MaxPool2d if sew else nn.AvgPool2d, 3)
    elif depth == 20:
        layers |= {"stem2": builder.layer(channels), "stem3": builder.layer(channels), "down": builder.pool()}
    for number, stage in enumerate(RESNET_STAGES[depth], start=1):
        layers[f"stage{number}"] = _stage(builder, stage, sew, pooled=depth == 20)
    return Network(architecture, stem, chain(**layers), builder.head(global_pool=True))


def rte_resnet(architecture: Architecture, depth: int) -> Network:
    """The SEW-ResNets of the RTE authors' later code, with its surrogate and its initial weights."""
    builder = LayerBuilder(architecture, partial(RTE_NEURON, surrogate_width=0.5))
    channels = builder.scaled(64)
    stem = builder.synapse(channels, 7, 2) if depth == 20 else builder.synapse(channels)
    layers: Layers = {"neuron": builder.neuron(), "down": builder.pool(kernel=3)}
    for number, stage in enumerate(RTE_STAGES[depth], start=1):
        layers[f"stage{number}"] = _stage(builder, stage, sew=True)
    network = Network(architecture, stem, chain(**layers), builder.head(global_pool=True))
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return network


def vgg9(architecture: Architecture) -> Network:
    builder = LayerBuilder(architecture, RTE_NEURON)
    stem = builder.synapse(builder.scaled(64))
    layers: Layers = {"neuron": builder.neuron()}
    for stage, widths in enumerate(VGG9_CHANNELS, start=1):
        convolutions = [builder.layer(builder.scaled(channels), shifted=True) for channels in widths]
        layers[f"stage{stage}"] = nn.Sequential(*convolutions, builder.pool())
    return Network(architecture, stem, chain(**layers), builder.head(global_pool=False))


def demo(architecture: Architecture) -> Network:
    builder = LayerBuilder(architecture, DEMO_NEURON)
    stem = builder.synapse(builder.scaled(16), 5, 2, padded=False)
    body = chain(
        neuron=builder.neuron(),
        reduce=builder.layer(builder.scaled(32), stride=2, shifted=True),
        block=Block(builder, builder.scaled(32), 1, sew=True),
        down=builder.pool(),
    )
    return Network(architecture, stem, body, builder.head(global_pool=False))
