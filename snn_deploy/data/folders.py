"""Files in one folder for each class, and the order of files whose labels are stored apart."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from snn_deploy.data.classes import NUMBER, TEXT, Classes, ClassNames
from snn_deploy.messages.errors import DeployError
from snn_deploy.reading import Ambiguous, Choice

_SPLITS = {"train", "test", "val", "valid", "validation", "dev"}


@dataclass(frozen=True)
class FileOrder:
    """Several files are read in sorted order. Where that `pairs` them with labels, it must be certain."""

    classes: Classes = None
    pairs: bool = False

    def of(self, paths: Sequence[Path], where: str) -> list[Path]:
        if not self.pairs or self.classes == TEXT:
            return list(paths)
        by_number = sorted(paths, key=_with_numbers)
        if self.classes != NUMBER and by_number != list(paths):
            place = next(index for index, path in enumerate(paths) if path != by_number[index])
            choices = (
                Choice(f"{by_number[place]} comes before {paths[place]}", {"classes": NUMBER}),
                Choice(f"{paths[place]} comes before {by_number[place]}", {"classes": TEXT}),
            )
            raise Ambiguous(
                f"samples meet --labels in the order of {where}, whose names sort two ways", choices
            )
        return by_number


SORTED = FileOrder()


@dataclass(frozen=True)
class ClassFiles:
    """There are `labels`, which are places in `class_names`, only if two or more classes hold files."""

    name: str
    files: list[Path]
    labels: np.ndarray | None = None
    class_names: ClassNames | None = None
    warnings: tuple[str, ...] = ()

    def without(self, labels_file: Path | None) -> "ClassFiles":
        """A table of labels may lie among the tables that it labels."""
        if labels_file is None or self.labels is not None:
            return self
        return replace(self, files=[file for file in self.files if not file.samefile(labels_file)])


def files_by_class(
    roots: Sequence[Path], suffixes: tuple[str, ...], order: FileOrder, name: str
) -> ClassFiles:
    """Several `roots`, such as the matches of a pattern, share their classes."""
    entries = [entry for root in roots for entry in sorted(root.iterdir(), key=str) if _visible(entry.name)]
    held = {entry: _files_in(entry, suffixes) for entry in entries if entry.is_dir()}
    names, filled = sorted({each.name for each in held}), sorted({each.name for each in held if held[each]})
    if len(filled) < 2:
        return ClassFiles(
            name, order.of([file for root in roots for file in _files_in(root, suffixes)], name)
        )
    if "train" in (lower := {each.lower() for each in filled}) and lower <= _SPLITS:
        raise DeployError(f"{name} holds the splits {', '.join(filled)}, and not classes; name one of them")
    files = [file for each in held.values() for file in each]
    loose = [entry for entry in entries if entry.suffix.lower() in suffixes and entry not in held]
    warnings = tuple(f"Files beside the class folders, such as {file}, were left out." for file in loose[:1])
    if order.pairs:  # those labels take the place of the folders'
        return ClassFiles(name, order.of(files, name), warnings=warnings)
    places = {each: place for place, each in enumerate(names)}
    labels = np.repeat([places[each.name] for each in held], [len(each) for each in held.values()])
    return ClassFiles(name, files, labels, ClassNames(name, tuple(names), tuple(filled)), warnings)


def suffixes_in(roots: Sequence[Path]) -> set[str]:
    return {file.suffix.lower() for root in roots for file in root.rglob("*") if _is_shown(file, root)}


def _is_shown(file: Path, root: Path) -> bool:
    return all(map(_visible, file.relative_to(root).parts))


def _with_numbers(path: Path) -> list[list[str | int]]:
    """By this key, part2 comes before part10."""
    pieces = (enumerate(re.split(r"(\d+)", part)) for part in path.parts)
    return [[int(text) if index % 2 else text for index, text in each] for each in pieces]


def _visible(name: str) -> bool:
    return not name.startswith((".", "__"))


def _files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    found = (file for file in folder.rglob("*") if file.suffix.lower() in suffixes)
    return sorted(file for file in found if _is_shown(file, folder))
