"""Files in one folder for each class, numbered in sorted order as torchvision does."""

from pathlib import Path

import numpy as np


def files_by_class(
    folder: Path, suffixes: tuple[str, ...]
) -> tuple[list[Path], np.ndarray | None, tuple[str, ...]]:
    """The files, their labels if the folders give any, and warnings."""
    classes = sorted((entry for entry in folder.iterdir() if entry.is_dir() and _visible(entry)), key=str)
    groups = [_files_in(entry, suffixes) for entry in classes]
    filled = [entry.name for entry, group in zip(classes, groups, strict=True) if group]
    if len(filled) < 2:
        return _files_in(folder, suffixes), None, ()
    labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    names, warnings = [entry.name for entry in classes], []
    if all(name.isdecimal() for name in names) and names != sorted(names, key=int):
        warnings.append(
            f"The classes of {folder} are numbered by name, as torchvision does "
            f"({', '.join(names[:4])}, ...), and not by value. For that, pad the names with zeros."
        )
    if empty := [name for name in names[: names.index(filled[-1])] if name not in filled]:
        warnings.append(
            f"{folder / empty[0]} holds no samples, but takes a class number, which raises those after it. "
            "If it is no class, move it away."
        )
    if loose := [each for each in folder.iterdir() if each.suffix.lower() in suffixes and _visible(each)]:
        warnings.append(f"Files beside the class folders, such as {min(loose)}, were left out.")
    if {"train"} < {name.lower() for name in filled} <= {"train", "test", "val", "valid", "validation"}:
        warnings.append(f"{', '.join(filled)} were read as the classes of {folder}; name one of them.")
    return [file for group in groups for file in group], labels, tuple(warnings)


def _visible(path: Path) -> bool:
    return not path.name.startswith((".", "__"))


def _files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    found = (file for file in folder.rglob("*") if file.suffix.lower() in suffixes)
    return sorted(file for file in found if all(map(_visible, map(Path, file.relative_to(folder).parts))))
