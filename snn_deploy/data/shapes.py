"""From the shape that one step of a sample is stored in to the shape that a model takes."""

from math import isqrt, prod

from snn_deploy.ir import Shape

MOST_CHANNELS = 4  # of an image or an event frame


def looks_channels_last(stored: Shape) -> bool:
    return len(stored) == 3 and stored[2] <= MOST_CHANNELS < stored[0]


def channels_first(stored: Shape) -> Shape:
    return (stored[-1], *stored[:-1])


def can_reshape(stored: Shape, wanted: Shape) -> bool:
    """Whether keeping the elements in their order is the only reading."""
    given, needed = (tuple(n for n in shape if n != 1) for shape in (stored, wanted))
    if given == needed:
        return True
    if prod(given) != prod(needed):
        return False
    if len(needed) == 1:
        return not looks_channels_last(given)  # the model may have been trained on either order
    return len(given) == 1 and len(needed) == 2  # as 784 to 28 x 28


def can_transpose(stored: Shape, wanted: Shape) -> bool:
    return len(stored) == 3 and channels_first(stored) == wanted


def likely_shapes(stored: Shape, picture: bool) -> list[Shape]:
    """Best first. A `picture` of two axes is a grey image, and not channels by length."""
    flat, side = (prod(stored),), isqrt(prod(stored))
    if looks_channels_last(stored):
        shapes = [channels_first(stored), stored, flat]
    elif len(stored) == 2:
        shapes = [(1, *stored), stored, flat] if picture else [stored, (1, *stored), flat]
    elif len(stored) == 3:
        shapes = [stored, flat, channels_first(stored)]
    else:
        shapes = [stored or flat, flat, (1, side, side), (1, *flat)]
    return [s for s in dict.fromkeys(shapes) if can_reshape(stored, s) or can_transpose(stored, s)]
