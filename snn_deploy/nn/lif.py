"""The leaky integrate-and-fire neuron."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.validation import type_checked
from snn_deploy.nn.surrogates import SURROGATES, Surrogate, spike_slope


class LIF(nn.Module):
    """Currents [T, B, ...] to spikes of the same shape. No state is kept between calls.

        v[t] = decay * v[t-1] * (1 - s[t-1]) + gain * x[t]
        s[t] = v[t] >= threshold              (> if `strict`)

    The defaults are TS-SNN's neuron; RTE's is `LIF(0.5, 0.5, gain=0.5, strict=True)`.
    Gradients pass through `surrogate`, stretched by `surrogate_width` with its area kept (TS-SNN's `a`).
    Without `detach_reset` they also pass through the reset's s[t-1], as in TS-SNN's Eq. 3.
    """

    @type_checked
    def __init__(
        self,
        decay: float = 0.25,
        threshold: float = 1.0,
        *,
        gain: float = 1.0,
        strict: bool = False,
        surrogate: Surrogate = "rectangular",
        surrogate_width: float = 1.0,
        detach_reset: bool = True,
    ) -> None:
        super().__init__()
        if not 0 <= decay <= 1:
            raise DeployError(f"decay is the share of the potential kept each step, 0 to 1; got {decay}")
        if surrogate not in SURROGATES:
            raise DeployError(f"unknown surrogate {surrogate!r}; choose from {', '.join(SURROGATES)}")
        if not 0 < surrogate_width < math.inf:
            raise DeployError(f"surrogate_width must be a number above 0; got {surrogate_width}")
        self.decay = decay
        self.threshold = threshold
        self.gain = gain
        self.strict = strict
        self.surrogate = surrogate
        self.surrogate_width = surrogate_width
        self.detach_reset = detach_reset

    def forward(self, currents: Tensor) -> Tensor:
        if self.gain != 1:
            currents = currents * self.gain
        return _IntegrateAndFire.apply(currents, self)

    def extra_repr(self) -> str:
        return (
            f"decay={self.decay}, threshold={self.threshold}, gain={self.gain}, "
            f"strict={self.strict}, surrogate={self.surrogate!r}, "
            f"surrogate_width={self.surrogate_width}, detach_reset={self.detach_reset}"
        )


class _IntegrateAndFire(torch.autograd.Function):
    """One autograd node for all steps: it keeps the memory format, and stores only two tensors a step."""

    @staticmethod
    def forward(ctx: Any, currents: Tensor, neuron: LIF) -> Tensor:
        decay, threshold = neuron.decay, neuron.threshold
        spikes = torch.empty_like(currents)
        potentials = [currents[0]]
        not_fired = []
        for step in range(len(currents)):
            potential = potentials[step]
            spikes[step] = potential > threshold if neuron.strict else potential >= threshold
            if step + 1 < len(currents):
                not_fired.append(1 - spikes[step])
                potentials.append(torch.addcmul(currents[step + 1], potential, not_fired[step], value=decay))
        ctx.save_for_backward(*potentials, *not_fired)
        ctx.neuron = decay, threshold, neuron.surrogate, neuron.surrogate_width, neuron.detach_reset
        return spikes

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, spike_gradient: Tensor) -> tuple[Tensor | None, ...]:
        decay, threshold, surrogate, width, detach_reset = ctx.neuron
        steps, saved = len(spike_gradient), ctx.saved_tensors
        potentials, not_fired = saved[:steps], saved[steps:]
        gradient = torch.empty_like(spike_gradient)
        for step in reversed(range(steps)):
            slope = spike_slope(potentials[step] - threshold, surrogate, width)
            torch.mul(spike_gradient[step], slope, out=gradient[step])
            if step + 1 < steps:
                kept = not_fired[step] if detach_reset else not_fired[step] - potentials[step] * slope
                gradient[step].addcmul_(gradient[step + 1], kept, value=decay)
        return gradient, None
