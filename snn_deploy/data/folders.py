"""Files in one folder for each class, numbered in sorted order as torchvision does."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_SPLITS = {"train", "test", "val", "valid", "validation"}


@dataclass(frozen=True)
class ClassFiles:
    """There are `labels` only if two or more folders hold files."""

    files: list[Path]
    labels: np.ndarray | None = None
    warnings: tuple[str, ...] = ()


def files_by_class(folder: Path, suffixes: tuple[str, ...]) -> ClassFiles:
    entries = sorted((entry for entry in folder.iterdir() if _visible(entry.name)), key=str)
    classes = {entry.name: _files_in(entry, suffixes) for entry in entries if entry.is_dir()}
    filled = [name for name, files in classes.items() if files]
    if len(filled) < 2:
        return ClassFiles(_files_in(folder, suffixes))
    loose = [entry for entry in entries if entry.suffix.lower() in suffixes]
    return ClassFiles(
        files=[file for files in classes.values() for file in files],
        labels=np.repeat(np.arange(len(classes)), [len(files) for files in classes.values()]),
        warnings=tuple(_warnings(folder, list(classes), filled, loose)),
    )


def _warnings(folder: Path, names: list[str], filled: list[str], loose: list[Path]) -> Iterator[str]:
    """Of each way in which the labels may not be those that the user meant."""
    if _are_numbers_out_of_order(names):
        yield (
            f"The classes of {folder} are numbered by name, as torchvision does "
            f"({', '.join(names[:4])}, ...), and not by value. For that, pad the names with zeros."
        )
    before_the_last_class = names[: names.index(filled[-1])]
    if empty := [name for name in before_the_last_class if name not in filled]:
        yield (
            f"{folder / empty[0]} holds no samples, but takes a class number, which raises those after it. "
            "If it is no class, move it away."
        )
    if loose:
        yield f"Files beside the class folders, such as {loose[0]}, were left out."
    if _are_splits(filled):
        yield f"{', '.join(filled)} were read as the classes of {folder}; name one of them."


def _are_numbers_out_of_order(names: list[str]) -> bool:
    """As 1, 10 and 2 are."""
    return all(name.isdecimal() for name in names) and names != sorted(names, key=int)


def _are_splits(names: list[str]) -> bool:
    """As train and test are."""
    lower = {name.lower() for name in names}
    return "train" in lower and len(lower) > 1 and lower <= _SPLITS


def _visible(name: str) -> bool:
    return not name.startswith((".", "__"))


def _files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    found = (file for file in folder.rglob("*") if file.suffix.lower() in suffixes)
    return sorted(file for file in found if all(map(_visible, file.relative_to(folder).parts)))
