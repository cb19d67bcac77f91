"""ResNets with membrane or spike-add (SEW) shortcuts, VGG-9, and the demo network."""

import copy

from torch import Tensor, nn

from snn_deploy.nn.zoo.architecture import Architecture
from snn_deploy.nn.zoo.network import RTE_NEURON, TS_NEURON, EachStep, Layers, Network, Parts, chain

# Channels and blocks of each stage.
STAGES = {
    18: ((64, 2), (128, 2), (256, 2), (512, 2)),
    19: ((128, 3), (256, 3), (512, 2)),
    20: ((64, 2), (128, 2), (256, 2), (512, 2)),
    34: ((64, 3), (128, 4), (256, 6), (512, 3)),
}
# The RTE authors' networks: the stem's kernel and stride, then each stage's channels, blocks and stride.
RTE_RESNETS = {
    "sew-resnet19-rte": ((3, 1), ((128, 3, 1), (256, 3, 2), (512, 3, 2))),
    "sew-resnet20-rte": ((7, 2), ((128, 3, 1), (256, 2, 2), (256, 2, 2), (512, 2, 1))),
}
VGG9_STAGES = ((128,), (256, 256), (512, 512), (512, 512))
DEMO_NEURON = {"decay": 0.5, "threshold": 1.0, "strict": True, "surrogate": "triangle"}


class Block(nn.Module):
    """Two convolutions and a shortcut. The shift is in the first, so the shortcut goes round it."""

    def __init__(self, parts: Parts, channels: int, stride: int, sew: bool, pooled: bool = False) -> None:
        super().__init__()
        shortcut = _projection(copy.copy(parts), channels, stride, sew, pooled)
        self.first = parts.layer(channels, stride=stride, shifted=True)
        self.synapse = parts.synapse(channels)
        self.neuron = parts.neuron()
        self.shortcut = shortcut
        self.sew = sew

    def forward(self, x: Tensor) -> Tensor:
        currents = self.synapse(self.first(x))
        if self.sew:
            return self.neuron(currents) + self.shortcut(x)
        return self.neuron(currents + self.shortcut(x))


def _projection(parts: Parts, channels: int, stride: int, sew: bool, pooled: bool) -> nn.Module:
    if stride == 1 and channels == parts.channels:
        return nn.Identity()
    # Padding an odd map makes the pool's output as large as the strided convolution's.
    padding = parts.size[0] % 2, parts.size[1] % 2
    return chain(
        down=EachStep(pool=nn.AvgPool2d(stride, padding=padding)) if pooled else None,
        synapse=parts.synapse(channels, 1, 1 if pooled else stride),
        neuron=parts.neuron() if sew else None,
    )


def _stage(
    parts: Parts, channels: int, count: int, stride: int, sew: bool, pooled: bool = False
) -> nn.Module:
    first = Block(parts, parts.scaled(channels), stride, sew, pooled)
    return nn.Sequential(first, *(Block(parts, parts.channels, 1, sew) for _ in range(count - 1)))


def resnet(architecture: Architecture) -> Network:
    sew, depth = architecture.name.startswith("sew"), int(architecture.name[-2:])
    parts = Parts(architecture, RTE_NEURON if sew else TS_NEURON)
    channels = parts.scaled(STAGES[depth][0][0])
    large_images = depth in (18, 34)
    stem = parts.synapse(channels, 7, 2) if large_images else parts.synapse(channels)
    layers: Layers = {"neuron": parts.neuron()}
    if large_images:
        layers["down"] = parts.pool(nn.MaxPool2d if sew else nn.AvgPool2d, 3)
    elif depth == 20:
        layers |= {"stem2": parts.layer(channels), "stem3": parts.layer(channels), "down": parts.pool()}
    for stage, (channels, count) in enumerate(STAGES[depth], start=1):
        layers[f"stage{stage}"] = _stage(parts, channels, count, 1 if stage == 1 else 2, sew, depth == 20)
    return Network(architecture, stem, chain(**layers), parts.head(global_pool=True))


def rte_resnet(architecture: Architecture) -> Network:
    """The SEW-ResNets of the RTE authors' later code, with its surrogate and its initial weights."""
    (kernel, stride), stages = RTE_RESNETS[architecture.name]
    parts = Parts(architecture, RTE_NEURON | {"surrogate_width": 0.5})
    stem = parts.synapse(parts.scaled(64), kernel, stride)
    layers: Layers = {"neuron": parts.neuron(), "down": parts.pool(kernel=3)}
    for number, stage in enumerate(stages, start=1):
        layers[f"stage{number}"] = _stage(parts, *stage, sew=True)
    network = Network(architecture, stem, chain(**layers), parts.head(global_pool=True))
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return network


def vgg9(architecture: Architecture) -> Network:
    parts = Parts(architecture, RTE_NEURON)
    stem = parts.synapse(parts.scaled(64))
    layers: Layers = {"neuron": parts.neuron()}
    for stage, widths in enumerate(VGG9_STAGES, start=1):
        convolutions = [parts.layer(parts.scaled(channels), shifted=True) for channels in widths]
        layers[f"stage{stage}"] = nn.Sequential(*convolutions, parts.pool())
    return Network(architecture, stem, chain(**layers), parts.head(global_pool=False))


def demo(architecture: Architecture) -> Network:
    parts = Parts(architecture, DEMO_NEURON)
    stem = parts.synapse(parts.scaled(16), 5, 2, padded=False)
    body = chain(
        neuron=parts.neuron(),
        reduce=parts.layer(parts.scaled(32), stride=2, shifted=True),
        block=Block(parts, parts.scaled(32), 1, sew=True),
        down=parts.pool(),
    )
    return Network(architecture, stem, body, parts.head(global_pool=False))
