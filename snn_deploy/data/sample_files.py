"""A folder of sounds, tables or arrays, with one folder for each class."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from snn_deploy.data import hdf5, images, text
from snn_deploy.data.contents import all_labels, joined
from snn_deploy.data.folders import ClassFiles, FileOrder, files_by_class, suffixes_in
from snn_deploy.data.labels import label_store, with_labels
from snn_deploy.data.named import FIRST
from snn_deploy.data.readers import TORCH, read_file, try_files
from snn_deploy.data.selection import EACH_ROW, WHOLE_FILE, FileSelection
from snn_deploy.data.store import AS_EVENTS, Chunk, Store, array_store, indexed
from snn_deploy.messages.errors import DeployError
from snn_deploy.reading import Ambiguous, Choice

_ARRAYS_AND_TABLES = ((".npy",), (".npz",), TORCH, (".mat",), hdf5.SUFFIXES, (".csv", ".tsv", ".tab"))


def open_folders(folders: Sequence[Path], order: FileOrder, selection: FileSelection) -> Store:
    """Notes and annotations lie beside images and sounds, so those come first, and .txt comes last."""
    name, present = selection.source, suffixes_in(folders)
    if present & set(images.SUFFIXES):
        selection.allow("a folder of images")
        return images.open_images(folders, order, name)
    listing = _listing(folders, present, order, selection)
    has_classes = listing.labels is not None
    is_sound = listing.files[0].suffix.lower() == ".wav"
    if not (has_classes or is_sound or selection.get("sample") or selection.labels_elsewhere):
        raise _one_or_many(listing, selection)
    try_files(listing.files)
    selection = replace(selection, labels_elsewhere=selection.labels_elsewhere or has_classes)
    if selection.get("sample") in (None, WHOLE_FILE):
        return _a_sample_each(listing, selection, order)
    parts = [read_file(file, selection) for file in listing.files]
    if parts[0].labels is not None or listing.labels is None:
        return replace(joined(name, parts, not order.pairs), warnings=listing.warnings)
    labels = np.repeat(listing.labels, [part.samples.count or 0 for part in parts])
    return _by_folder(joined(name, parts, False), labels, listing)


def _listing(
    folders: Sequence[Path], present: set[str], order: FileOrder, selection: FileSelection
) -> ClassFiles:
    def of(suffixes: tuple[str, ...]) -> ClassFiles:
        return files_by_class(folders, suffixes, order, name).without(selection.labels_file)

    name = selection.source
    for rank in ([(".wav",)], _ARRAYS_AND_TABLES, [(".txt",)]):
        kinds = [found for suffixes in rank if present & set(suffixes) and (found := of(suffixes)).files]
        kinds = [each for each in kinds if each.labels is not None] or kinds
        if len(kinds) > 1:
            one, other = (each.files[0] for each in kinds[:2])
            raise DeployError(
                f"{name} holds both {one} and {other}; keep one kind in it, or name a data file in it"
            )
        if kinds:
            return kinds[0]
    raise DeployError(
        f"{name} holds no folders of images, sounds, tables or arrays; "
        f"name a data file in it, or, {AS_EVENTS}"
    )


def _one_or_many(listing: ClassFiles, selection: FileSelection) -> Ambiguous:
    first = listing.files[0]
    pattern = replace(selection, source=str(first.with_name(f"*{first.suffix}")))
    return Ambiguous(
        f"{listing.name} has no class folders; name a data file in it, or, for all its files",
        [
            Choice("each is one sample", {"data": selection.spelled(sample=WHOLE_FILE)}),
            Choice("each holds several samples", {"data": pattern.spelled()}),
        ],
    )


def _a_sample_each(listing: ClassFiles, selection: FileSelection, order: FileOrder) -> Store:
    """A file's own label counts before its folder's name, which may then be that of a subject."""
    files, whole = listing.files, selection.saying(sample=WHOLE_FILE)
    first = read_file(files[0], whole)
    shape = next(first.samples.chunks(1))[0].shape[1:]
    several = EACH_ROW if files[0].suffix.lower() in text.SUFFIXES else FIRST
    if_several = f"if it holds several, give {selection.spelled(sample=several)}"
    advice = "" if first.samples.sound else f"A file was read as one sample; {if_several}"

    def at(index: int) -> Chunk:
        store = read_file(files[index], whole).samples
        store.check_like(first.samples)
        x, _ = next(store.chunks(1))
        if x.shape[1:] != shape:
            longest = selection.spelled(length=str(max(x.shape[1], shape[0])))
            cure = f"; to cut all to one length or pad them with zeros, give one such as {longest}"
            raise DeployError(
                f"{files[index]} has shape {x.shape[1:]}, but {files[0]} has {shape}"
                + (f"{cure}. {advice}".rstrip(". ") if x.shape[2:] == shape[1:] else "")
            )
        return x, None

    found = indexed(listing.name, len(files), at, listing.warnings)
    store = replace(found, keys=tuple(map(str, files)), sound=first.samples.sound, advice=advice)
    if order.pairs:
        return store
    if first.labels is None:
        return store if listing.labels is None else _by_folder(store, listing.labels, listing)
    if first.labels.size > 1 and not selection.get("sample"):
        raise selection.question(
            f"{files[0]} holds {first.labels.size:,} labels",
            {"it is one sample": {"sample": WHOLE_FILE}, "it holds several": {"sample": several}},
        )
    own = all_labels({str(file): read_file(file, whole).labels for file in files})
    return with_labels(store, label_store(own, listing.name, first.counts_from_one))


def _by_folder(store: Store, labels: np.ndarray, listing: ClassFiles) -> Store:
    named = replace(array_store(labels, listing.name), class_names=listing.class_names)
    return replace(with_labels(store, named), warnings=listing.warnings)
