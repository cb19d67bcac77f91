"""Spikformer-4-384 (Zhou et al., 2023). Tokens stay a map, so its linear layers are 1x1 convolutions."""

import math
from functools import partial

from torch import Tensor, nn

from snn_deploy.nn.lif import LIF
from snn_deploy.nn.zoo.architecture import Architecture
from snn_deploy.nn.zoo.network import LayerBuilder, Network, chain

NEURON = partial(LIF, decay=0.5, threshold=1.0, gain=0.5, surrogate="sigmoid")
DIMENSION, BLOCKS, HEADS, EXPANSION = 384, 4, 12, 4
ATTENTION_SCALE, ATTENTION_THRESHOLD = 0.125, 0.5


class Residual(nn.Module):
    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class Attention(nn.Module):
    """Spiking self-attention: (Q K^T) V on spikes, with no softmax."""

    def __init__(self, builder: LayerBuilder) -> None:
        super().__init__()
        channels = builder.channels
        self.heads = math.gcd(channels, HEADS)
        self.query = builder.layer(channels, 1)
        self.key = builder.layer(channels, 1)
        self.value = builder.layer(channels, 1)
        self.neuron = builder.neuron(threshold=ATTENTION_THRESHOLD)
        self.project = builder.layer(channels, 1, shifted=builder.architecture.shift_on == "currents")

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            layer(x).flatten(3).unflatten(2, (self.heads, -1)).transpose(-2, -1)
            for layer in (self.query, self.key, self.value)
        )
        mixed = (query @ key.transpose(-2, -1)) @ value * ATTENTION_SCALE
        return self.project(self.neuron(mixed.transpose(-2, -1).reshape(x.shape)))


def _block(builder: LayerBuilder) -> nn.Module:
    channels = builder.channels
    shift = builder.shift() if builder.architecture.shift_on == "spikes" else None
    return chain(
        mix=Residual(chain(shift=shift, attention=Attention(builder))),
        mlp=Residual(chain(up=builder.layer(EXPANSION * channels, 1), down=builder.layer(channels, 1))),
    )


def spikformer(architecture: Architecture) -> Network:
    builder = LayerBuilder(architecture, NEURON)
    eighth = builder.scaled(DIMENSION // 8)
    stem = builder.synapse(eighth)
    body = chain(
        neuron=builder.neuron(),
        patches=nn.Sequential(
            builder.layer(2 * eighth),
            builder.layer(4 * eighth),
            builder.pool(nn.MaxPool2d, 3),
            builder.layer(8 * eighth),
            builder.pool(nn.MaxPool2d, 3),
        ),
        position=Residual(builder.layer(8 * eighth)),
        blocks=nn.Sequential(*[_block(builder) for _ in range(BLOCKS)]),
    )
    return Network(architecture, stem, body, builder.head(global_pool=True))
