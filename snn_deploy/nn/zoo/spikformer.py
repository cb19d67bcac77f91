"""Spikformer-4-384 (Zhou et al., 2023). Tokens stay a map, so its linear layers are 1x1 convolutions."""

import math

from torch import Tensor, nn

from snn_deploy.nn.zoo.architecture import Architecture
from snn_deploy.nn.zoo.network import Network, Parts, chain

NEURON = {"decay": 0.5, "threshold": 1.0, "gain": 0.5, "surrogate": "sigmoid"}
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

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        channels = parts.channels
        self.heads = math.gcd(channels, HEADS)
        self.query = parts.layer(channels, 1)
        self.key = parts.layer(channels, 1)
        self.value = parts.layer(channels, 1)
        self.neuron = parts.neuron(threshold=ATTENTION_THRESHOLD)
        self.project = parts.layer(channels, 1, shifted=parts.architecture.shift_on == "currents")

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            layer(x).flatten(3).unflatten(2, (self.heads, -1)).transpose(-2, -1)
            for layer in (self.query, self.key, self.value)
        )
        mixed = (query @ key.transpose(-2, -1)) @ value * ATTENTION_SCALE
        return self.project(self.neuron(mixed.transpose(-2, -1).reshape(x.shape)))


def _block(parts: Parts) -> nn.Module:
    channels = parts.channels
    shift = parts.shift() if parts.architecture.shift_on == "spikes" else None
    return chain(
        mix=Residual(chain(shift=shift, attention=Attention(parts))),
        mlp=Residual(chain(up=parts.layer(EXPANSION * channels, 1), down=parts.layer(channels, 1))),
    )


def spikformer(architecture: Architecture) -> Network:
    parts = Parts(architecture, NEURON)
    eighth = parts.scaled(DIMENSION // 8)
    stem = parts.synapse(eighth)
    body = chain(
        neuron=parts.neuron(),
        patches=nn.Sequential(
            parts.layer(2 * eighth),
            parts.layer(4 * eighth),
            parts.pool(nn.MaxPool2d, 3),
            parts.layer(8 * eighth),
            parts.pool(nn.MaxPool2d, 3),
        ),
        position=Residual(parts.layer(8 * eighth)),
        blocks=nn.Sequential(*[_block(parts) for _ in range(BLOCKS)]),
    )
    return Network(architecture, stem, body, parts.head(global_pool=True))
