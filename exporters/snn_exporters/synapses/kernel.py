"""A convolution as synapses hold it, and the sources of spikes that are not neurons."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import numpy as np

from snn_deploy.ir import Shape, window_sources


class Host(Enum):
    """The sources that are not populations."""

    INPUT = "input"
    CLOCK = "clock"  # one element, which is always 1


@dataclass(frozen=True, kw_only=True, eq=False)
class Kernel:
    """A 2-D cross-correlation. `padding` comes before each axis; `output_shape` decides what follows."""

    weight: np.ndarray  # (out, in / groups, height, width)
    input_shape: Shape
    output_shape: Shape
    stride: Shape = (1, 1)
    padding: Shape = (0, 0)
    dilation: Shape = (1, 1)
    groups: int = 1

    @property
    def geometry(self) -> tuple[object, ...]:
        """All but the weights and the number of input channels."""
        sliding = self.weight.shape[2:], self.stride, self.padding, self.dilation
        return self.input_shape[1:], self.output_shape, self.groups, *sliding

    @property
    def depthwise(self) -> bool:
        return self.groups == self.input_shape[0] == self.output_shape[0]

    @cached_property
    def sources(self) -> np.ndarray:
        """[taps, output positions]: the input position that each tap reads, or -1."""
        planes = self.input_shape[1:], self.output_shape[1:]
        return window_sources(*planes, self.weight.shape[2:], self.stride, self.padding, self.dilation)
