"""One weight of the model while it is tuned: pruned and rounded in the model, and exact in the optimiser."""

from functools import cached_property
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn

from snn_deploy.integers import WeightGrid, levels_of

FLOAT_BITS = 32
LEAST_UNIT = 0.01  # of the usual channel's: one that is nearly zero must still be able to learn
UNIT_OF_ZEROS = 0.05


class Trained(nn.Module):
    """The model's `parameter` holds `value()`, and its gradient passes straight through to `latent`.

    The optimiser moves `latent`, which is in units of the parameter's own size. One learning rate then suits
    any network, and outputs in any units.
    """

    unit: Tensor

    def __init__(self, parameter: nn.Parameter, unit: Tensor) -> None:
        super().__init__()
        self._held = (parameter,)  # in a tuple, it is no part of the state
        self.register_buffer("unit", unit)
        self.latent = nn.Parameter(parameter.detach() / unit)

    @classmethod
    def beside(cls, parameter: nn.Parameter, weight: "Weight | None") -> "Trained":
        """A bias or a gain of `weight`, or else of a norm."""
        if weight and weight.unit.numel() == parameter.numel():
            return cls(parameter, weight.unit.reshape(parameter.shape).clone())
        sizes = parameter.detach().abs()
        return cls(parameter, sizes.clamp(min=float(sizes.median()) or UNIT_OF_ZEROS) / 2)

    @property
    def parameter(self) -> nn.Parameter:
        return self._held[0]

    def value(self) -> Tensor:
        return self.latent.detach() * self.unit

    def write(self) -> None:
        self.parameter.data.copy_(self.value())

    def take_gradient(self) -> None:
        """Never None, as every rank must have the same gradients to average."""
        gradient, self.parameter.grad = self.parameter.grad, None
        self.latent.grad = torch.zeros_like(self.latent) if gradient is None else gradient * self.unit


class Weight(Trained):
    """It is pruned to what is `kept`, and rounded to `steps`, up to `most` of them.

    `traffic` is the operations a sample that each element causes, and `harm` what the loss gains when an
    element moves by 1. The output channels lie along `axis`; it is None where two uses disagree on that.
    A weight that `is_computed` from the parameter, as by weight norm, keeps an element in each channel.
    """

    kept: Tensor
    steps: Tensor
    most: Tensor
    bits: Tensor
    traffic: Tensor
    sensitivity: Tensor

    def __init__(
        self, parameter: nn.Parameter, paths: list[str], axis: int | None, groups: int, is_computed: bool
    ) -> None:
        values = parameter.detach()
        within = [each for each in range(values.ndim) if each != axis]
        sizes = values.abs().sum(within, keepdim=True) / (values != 0).sum(within, keepdim=True).clamp(min=1)
        usual = float(sizes[sizes > 0].median()) if sizes.any() else UNIT_OF_ZEROS
        super().__init__(parameter, sizes.clamp(min=LEAST_UNIT * usual))
        self.paths, self.axis, self.groups, self.is_computed = paths, axis, groups, is_computed
        self.takes_spikes, self.signed_input, self.can_be_pruned, self.density = False, True, True, 1.0
        self.register_buffer("kept", values != 0)  # what the user pruned stays so
        self.register_buffer("steps", torch.zeros_like(self.unit))
        self.register_buffer("most", values.new_zeros(()))
        self.register_buffer("bits", torch.tensor(FLOAT_BITS))
        self.register_buffer("traffic", torch.zeros_like(values))
        self.register_buffer("sensitivity", values.new_zeros(()))
        self.harm = torch.zeros_like(values)

    def rows(self, values: Tensor) -> Tensor:
        """One for each output channel."""
        return values.reshape(1, -1) if self.axis is None else values.movedim(self.axis, 0).flatten(1)

    def from_rows(self, rows: Tensor) -> Tensor:
        axis = self.axis or 0
        return rows.reshape(self.parameter.movedim(axis, 0).shape).movedim(0, axis)

    def _by_channel(self, values: Tensor) -> Tensor:
        return values.reshape([-1 if axis == self.axis else 1 for axis in range(self.parameter.ndim)])

    def activity(self, x: Tensor) -> Tensor:
        """How often each input reaches the weights. Only spikes can be made fewer, and have a slope."""
        if not self.takes_spikes:
            return (x.detach() != 0).float()
        return x.abs() if self.signed_input else x

    def exact(self) -> Tensor:
        return super().value() * self.kept

    def levels(self) -> Tensor:
        """Its integers or, if it is not rounded, its values."""
        return (self.exact() / self.steps).round().clamp(-self.most, self.most) if self.most else self.exact()

    def value(self) -> Tensor:
        return self.levels() * self.steps if self.most else self.exact()

    def take_gradient(self) -> None:
        super().take_gradient()
        assert self.latent.grad is not None
        self.latent.grad *= self.kept

    def round_to(self, bits: int) -> None:
        """With the step for each channel that an export with `--bits` would choose."""
        steps = levels_of(self.rows(self.exact()).cpu(), bits, bits).steps.abs()
        self.steps.copy_(self._by_channel(steps))
        self.most.fill_(2 ** (bits - 1) - 1)
        self.bits.fill_(bits)

    def round_as(self, grid: WeightGrid) -> None:
        """As a target did to the values that the model holds. A channel of zeros keeps its step."""
        largest = self.rows(self.parameter.detach()).abs().amax(1)
        steps = self._by_channel(largest / torch.as_tensor(grid.spans).to(largest))
        self.steps.copy_(steps.where(steps.isfinite() & (steps > 0), self.steps))
        self.most.fill_(grid.most)

    def as_layer(self, integers: Tensor) -> np.ndarray:
        """In the order of a torch layer's weight."""
        return integers.movedim(self.axis or 0, 0).clamp(-127, 127).to("cpu", torch.int8).numpy()

    def blocks(self, size: int) -> Tensor:
        """For each element, the number of its block: `size` neighbouring outputs of one input at one tap."""
        channel, inputs, outputs = self._places
        per_group = outputs // self.groups
        block = channel // per_group * ceil(per_group / size) + channel % per_group // size
        return block * (self.latent.numel() // outputs) + inputs

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor, int]:
        """Each element's output channel and its place within that, and the number of channels."""
        axis, moved = self.axis or 0, self.latent.movedim(self.axis or 0, 0)
        index = torch.arange(moved.numel(), device=moved.device).view(moved.shape).movedim(0, axis)
        return index // moved[0].numel(), index % moved[0].numel(), len(moved)

    def protected(self) -> Tensor:
        """The elements that are never pruned: the largest, and of a computed weight each channel's."""
        sizes = self.exact().abs()
        if self.is_computed:
            return (sizes == self._by_channel(self.rows(sizes).amax(1))) & self.kept
        return torch.arange(sizes.numel(), device=sizes.device).view(sizes.shape) == sizes.argmax()


def bits_needed(weight: Tensor) -> int:
    """Of the narrowest grid, with a step for each output channel, that holds it exactly."""
    integers, _, exact = levels_of(weight, 8)
    if not exact.all():
        return FLOAT_BITS
    return max(2, max(int(integers.max()), -1 - int(integers.min())).bit_length() + 1)
