"""A folder of images, with one folder for each class."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageMode

from snn_deploy.data.folders import FileOrder, files_by_class
from snn_deploy.data.store import Chunk, Store, indexed
from snn_deploy.messages.errors import DeployError

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP")


def open_images(folders: Sequence[Path], order: FileOrder, name: str) -> Store:
    """Images come channels-first, with one channel if all are grey and three otherwise."""
    listing = files_by_class(folders, SUFFIXES, order, name)
    files, labels = listing.files, listing.labels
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

    def at(index: int) -> Chunk:
        return pixels(files[index])[None], None if labels is None else labels[index : index + 1]

    store = indexed(name, len(files), at, listing.warnings)
    return replace(store, class_names=listing.class_names, keys=tuple(map(str, files)))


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
