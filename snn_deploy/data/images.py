"""A folder of images, with one folder for each class, numbered in sorted order as torchvision does."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageMode

from snn_deploy.data.store import Chunk, Store
from snn_deploy.errors import DeployError

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP")


def open_images(folder: Path) -> Store:
    """Images come channels-first, with one channel if all are grey and three otherwise."""
    classes = sorted((entry for entry in folder.iterdir() if entry.is_dir() and _visible(entry)), key=str)
    groups = [_images_in(entry) for entry in classes or [folder]]
    files = [file for group in groups for file in group]
    if not files:
        raise DeployError(f"{folder} holds no folders of images; name a data file in it instead")
    labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    mode = "L" if all(map(_is_grey, files)) else "RGB"
    with _opened(files[0]) as first:
        size = first.size

    def pixels(file: Path) -> np.ndarray:
        with _opened(file) as image:
            if image.size != size:
                raise DeployError(
                    f"{file} is {image.width}x{image.height}, but {files[0]} is {size[0]}x{size[1]}. "
                    "Resize the images, or give a Dataset that does as --data file.py:function"
                )
            if ImageMode.getmode(image.mode).typestr[-1] != "1":
                raise DeployError(f"{file} has more than 8 bits a channel; give such data as an array")
            return np.atleast_3d(np.asarray(image.convert(mode))).transpose(2, 0, 1)

    def chunks(count: int) -> Iterator[Chunk]:
        for start in range(0, len(files), count):
            part = slice(start, start + count)
            yield np.stack([pixels(file) for file in files[part]]), labels[part] if classes else None

    return Store(str(folder), len(files), chunks)


def _visible(path: Path) -> bool:
    return not path.name.startswith((".", "__"))


def _images_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES and _visible(file))


def _is_grey(file: Path) -> bool:
    with _opened(file) as image:
        return image.mode in ("1", "L", "LA")


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    too_large = Image.DecompressionBombWarning
    try:
        with warnings.catch_warnings(action="error", category=too_large):
            image = Image.open(file, formats=_FORMATS)
        with image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, too_large) as error:
        raise DeployError(f"cannot read the image {file}: {error}") from error
