"""The module that every zoo network is, and the builder that makes its layers."""

from collections import OrderedDict
from functools import partial

import torch
from torch import Tensor, nn

from snn_deploy.messages.errors import DeployError
from snn_deploy.nn.lif import LIF
from snn_deploy.nn.shift import TemporalShift
from snn_deploy.nn.zoo.architecture import Architecture

TS_NEURON = partial(LIF, decay=0.25, threshold=1.0, surrogate="rectangular")
RTE_NEURON = partial(LIF, decay=0.5, threshold=0.5, gain=0.5, strict=True, surrogate="triangle")
NEURON_OPTIONS = {"decay", "threshold", "surrogate", "surrogate_width", "detach_reset"}

Layers = dict[str, nn.Module | None]


def _present(layers: Layers) -> OrderedDict[str, nn.Module]:
    return OrderedDict((name, layer) for name, layer in layers.items() if layer is not None)


def chain(**layers: nn.Module | None) -> nn.Sequential:
    """Named layers in series, skipping any that is None."""
    return nn.Sequential(_present(layers))


class EachStep(nn.Sequential):
    """Stateless layers, applied to every step of [T, B, ...] at once."""

    def __init__(self, **layers: nn.Module | None) -> None:
        super().__init__(_present(layers))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, 1)).unflatten(0, x.shape[:2])


class InputNormalisation(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Network(nn.Module):
    """Images [B, C, H, W] or event frames [B, T, C, H, W] to logits, averaged over time."""

    def __init__(self, architecture: Architecture, stem: EachStep, body: nn.Module, head: EachStep) -> None:
        super().__init__()
        self.architecture = architecture
        self.normalise: nn.Module = nn.Identity()
        if architecture.mean or architecture.std:
            self.normalise = InputNormalisation(architecture.mean or (0.0,), architecture.std or (1.0,))
        self.stem = stem
        self.body = body
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        return self.per_step(x).mean(0)

    def per_step(self, x: Tensor) -> Tensor:
        """The logits of each step, [T, B, classes]."""
        x = self.normalise(x)
        if x.dim() == 5:
            currents = self.stem(x.transpose(0, 1))
        else:  # an image gives the same currents at every step
            currents = self.stem(x.unsqueeze(0)).expand(self.architecture.steps, -1, -1, -1, -1)
        return self.head(self.body(currents))


class LayerBuilder:
    """Makes layers in order, following the channels and the size of the map as it goes."""

    def __init__(self, architecture: Architecture, neuron: partial[LIF]) -> None:
        self.architecture = architecture
        self.channels, *self.size = architecture.input_shape
        self.neuron = partial(neuron, **architecture.model_dump(include=NEURON_OPTIONS, exclude_none=True))

    def scaled(self, channels: int) -> int:
        return max(1, round(channels * self.architecture.width))

    def shift(self) -> TemporalShift | None:
        options = self.architecture
        if options.shift == "none":
            return None
        return TemporalShift(
            options.shift_folds,
            options.shift_alpha,
            order=options.shift_order.replace("L", "R") if options.shift == "past" else options.shift_order,
            random=options.shift_random,
            training_only=options.shift_training_only,
        )

    def synapse(self, channels: int, kernel: int = 3, stride: int = 1, padded: bool = True) -> EachStep:
        """A convolution and its batch norm."""
        padding = kernel // 2 if padded else 0
        conv = nn.Conv2d(self.channels, channels, kernel, stride, padding, bias=False)
        self.channels = channels
        self._slide(kernel, stride, padding)
        return EachStep(conv=conv, norm=nn.BatchNorm2d(channels))

    def layer(self, channels: int, kernel: int = 3, stride: int = 1, shifted: bool = False) -> nn.Sequential:
        """A synapse and its neurons. If `shifted`, the architecture's shift goes before or between them."""
        shift = self.shift() if shifted else None
        synapse = self.synapse(channels, kernel, stride)
        if self.architecture.shift_on == "currents":
            return chain(synapse=synapse, shift=shift, neuron=self.neuron())
        return chain(shift=shift, synapse=synapse, neuron=self.neuron())

    def pool(self, kind: type[nn.AvgPool2d | nn.MaxPool2d] = nn.AvgPool2d, kernel: int = 2) -> EachStep:
        """Halve the map."""
        padding = (kernel - 1) // 2
        self._slide(kernel, 2, padding)
        return EachStep(pool=kind(kernel, 2, padding))

    def head(self, global_pool: bool) -> EachStep:
        features = self.channels if global_pool else self.channels * self.size[0] * self.size[1]
        return EachStep(
            pool=nn.AdaptiveAvgPool2d(1) if global_pool else None,
            flatten=nn.Flatten(),
            linear=nn.Linear(features, self.architecture.classes),
        )

    def _slide(self, kernel: int, stride: int, padding: int) -> None:
        self.size = [(extent + 2 * padding - kernel) // stride + 1 for extent in self.size]
        if min(self.size) < 1:
            name, (_, height, width) = self.architecture.name, self.architecture.input_shape
            raise DeployError(f"a {height}x{width} input is too small for {name}; enlarge or pad the images")
