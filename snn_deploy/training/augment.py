"""The papers' augmentations, on whole batches [B, C, H, W] with a separate draw for each sample."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Augmentation = Literal["crop", "resized-crop", "flip", "cutout", "image-policy", "event-policy"]
Transform = Callable[[Tensor], Tensor]

MAX_ROTATION = math.radians(30)
MAX_SHEAR = 0.3


def augment(x: Tensor, names: Sequence[Augmentation]) -> Tensor:
    """Event frames [B, T, C, H, W] get the same transform at every step."""
    images = x.flatten(1, -3)
    for name in names:
        images = _TRANSFORMS[name](images)
    return images.reshape(x.shape)


def _uniform(x: Tensor, low: float, high: float) -> Tensor:
    return x.new_empty(len(x)).uniform_(low, high)


def _moved_axes(x: Tensor) -> list[Tensor]:
    """For rows, then columns: each sample's source indices after a move of up to an eighth of the side."""
    return [
        torch.arange(side, device=x.device)
        + torch.randint(-(side // 8), side // 8 + 1, (len(x), 1), device=x.device)
        for side in x.shape[2:]
    ]


def _take(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    x = x.take_along_dim(rows[:, None, :, None] % x.shape[2], dim=2)
    return x.take_along_dim(columns[:, None, None, :] % x.shape[3], dim=3)


def _roll(x: Tensor) -> Tensor:
    return _take(x, *_moved_axes(x))


def _crop(x: Tensor) -> Tensor:
    """A random crop of the zero-padded image: 4 pixels of padding at 32x32."""
    rows, columns = _moved_axes(x)
    return _take(x, rows, columns) * _box(rows == rows % x.shape[2], columns == columns % x.shape[3])


def _box(rows: Tensor, columns: Tensor) -> Tensor:
    """The mask [B, 1, H, W] that is true where both the row's [B, H] and the column's [B, W] are."""
    return rows[:, None, :, None] & columns[:, None, None, :]


def _flip(x: Tensor) -> Tensor:
    return torch.where(_uniform(x, 0, 1).view(-1, 1, 1, 1) < 0.5, x.flip(3), x)


def _cutout(x: Tensor) -> Tensor:
    """Blank a box of half the side, centred anywhere in the image."""
    rows, columns = (
        (torch.arange(side, device=x.device) - _uniform(x, 0, side - 1)[:, None]).abs() < side / 4
        for side in x.shape[2:]
    )
    return x * ~_box(rows, columns)


def _contrast(x: Tensor) -> Tensor:
    grey = x.mean((1, 2, 3), keepdim=True)
    return torch.lerp(grey, x, _uniform(x, 0.5, 1.5).view(-1, 1, 1, 1)).clamp(0, 1)


def _warp(x: Tensor, entries: list[Tensor], mode: str = "nearest") -> Tensor:
    """Resample through each sample's 2x3 matrix. Nearest sampling keeps event counts whole."""
    grid = functional.affine_grid(torch.stack(entries, 1).view(-1, 2, 3), list(x.shape), align_corners=False)
    return functional.grid_sample(x, grid, mode, align_corners=False)


def _rotate(x: Tensor) -> Tensor:
    angle = _uniform(x, -MAX_ROTATION, MAX_ROTATION)
    sin, cos, zero, aspect = angle.sin(), angle.cos(), torch.zeros_like(angle), x.shape[2] / x.shape[3]
    return _warp(x, [cos, -sin * aspect, zero, sin / aspect, cos, zero])


def _shear(x: Tensor) -> Tensor:
    one, zero = x.new_ones(len(x)), x.new_zeros(len(x))
    return _warp(x, [one, _uniform(x, -MAX_SHEAR, MAX_SHEAR), zero, zero, one, zero])


def _resized_crop(x: Tensor) -> Tensor:
    """A window of half to all of the side, enlarged to the whole image."""
    scale, zero = _uniform(x, 0.5, 1), x.new_zeros(len(x))
    left, top = ((1 - scale) * _uniform(x, -1, 1) for _ in range(2))
    return _warp(x, [scale, zero, left, zero, scale, top], "bilinear")


def _some_of(count: int, *transforms: Transform) -> Transform:
    """Apply `count` of the transforms, drawn for each sample."""

    def apply(x: Tensor) -> Tensor:
        ranks = torch.rand(len(transforms), len(x), 1, 1, 1, device=x.device).argsort(0)
        for rank, transform in zip(ranks, transforms, strict=True):
            x = torch.where(rank < count, transform(x), x)
        return x

    return apply


_TRANSFORMS: dict[Augmentation, Transform] = {
    "crop": _crop,
    "resized-crop": _resized_crop,
    "flip": _flip,
    "cutout": _cutout,
    "image-policy": _some_of(2, _contrast, _rotate, _crop),
    "event-policy": _some_of(1, _roll, _rotate, _cutout, _shear),
}
