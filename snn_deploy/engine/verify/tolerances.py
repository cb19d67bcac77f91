"""How far two float runs of one network may differ by rounding alone."""

import torch
from torch import Tensor

ROUNDING = 2e-5  # of the size of a potential; see `size_of`
OUTPUT_ROUNDING = 1e-4  # of the size of an output
SYSTEMATIC_TIES = 8  # rounding sends some ties each way; this many, all wrong, mean the other comparison
RARE_FLIPS = 1e-4  # of a layer's updates; chance alone flips about one in a million
LAST_BIT = 2**-23  # of a float32, relative to its value
NOISE_MARGIN = 8  # times the measured effect of that bit, in a network that magnifies it
SPARE_BITS = 2**8 - 1  # where these last bits of every float32 input are zero, sums are not rounded


def size_of(largest: Tensor) -> Tensor:
    """What rounding is measured against, from the largest magnitudes so far, [batch, *shape].

    A small sum may have large terms, so an element borrows from its channel and from the layer's median.
    It does not borrow from an outsized channel, which would hide every fault in the others.
    """
    by_sample = largest.flatten(1)
    channels = [
        largest.amax([a for a in range(largest.ndim) if a != axis], True) for axis in (1, largest.ndim - 1)
    ]
    column = (-1, *[1] * (largest.ndim - 1))
    # A layer that is mostly silent has a median of zero, so zeros are left out.
    typical = by_sample.where(by_sample > 0, torch.nan).nanmedian(1).values.nan_to_num().view(column)
    return torch.minimum(torch.minimum(*channels) + 4 * typical, by_sample.amax(1).view(column))
