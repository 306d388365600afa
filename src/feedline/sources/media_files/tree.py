"""`read(format="files")`: a row for each file of a tree, with its class."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data.block import Block
from feedline.data.origin import Origin, Origins
from feedline.data.refs import LazyBlock
from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.errors import ArgumentError, DataError, check_columns, listed, warn
from feedline.io.stores.patterns import ClassFolders, Listing
from feedline.order.hashing import Hashes, derive
from feedline.order.indices import Indices
from feedline.order.spec import OrderSpec
from feedline.plan.logical import Size
from feedline.plan.physical import Scope
from feedline.sources.class_names import Classes, ClassNames
from feedline.sources.discovery.split_names import warn_if_surely_divided
from feedline.sources.discovery.split_words import are_splits, split_of_name
from feedline.sources.files import Files
from feedline.sources.random_access import RandomAccess

_IMAGES = ("avif", "bmp", "gif", "jfif", "jp2", "jpeg", "jpg", "mpo", "pgm", "png", "ppm", "webp")
_SOUNDS = ("aac", "aif", "aiff", "flac", "m4a", "mp3", "oga", "ogg", "opus", "wav", "webm")
_TIFF = ("tif", "tiff")
_MEDIA = frozenset([*_IMAGES, *_TIFF, *_SOUNDS])
_VIDEOS = frozenset(
    ["3gp", "avi", "flv", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg", "mts", "ogv", "webm", "wmv"]
)


def is_media(path: str) -> bool:
    """Whether the name is that of an image or a sound."""
    return path.rpartition(".")[2].lower() in _MEDIA


def is_image(path: str) -> bool:
    return path.rpartition(".")[2].lower() in _IMAGES + _TIFF


def is_video(path: str) -> bool:
    """Whether the name is that of a video. WebM may be either that or a sound."""
    return path.rpartition(".")[2].lower() in _VIDEOS


def hint_at_videos(left_out: Iterable[str]) -> str:
    """For a warning about these files: how to get the videos among them, if there are any."""
    if not (videos := Counter(posixpath.splitext(p)[1] for p in left_out if is_video(p))):
        return ""
    glob = f"/**/*{videos.most_common(1)[0][0]}"
    return f' For a row for each video, pass format="files" and a glob that ends in "{glob}".'


class Tree(RandomAccess, Files):
    """Each row is a file's `path`, `folder` and `label`. No file is opened."""

    divisible = True

    def __init__(
        self,
        listings: Sequence[Listing],
        selected: ColumnNames,
        partitions: Mapping[str, pa.Array],
        classes: Sequence[str] | None = None,
    ) -> None:
        files = [file for found in listings for file in found.files]
        super().__init__(files, "files", selected, partitions)
        folders = [folder for found in listings for folder in _class_folders(found)]
        if classes is None:
            labelled = selected is None or not {"folder", "label"}.isdisjoint(selected)
            for found in listings:
                _warn_of_splits(found, labelled=labelled)
            classes = _classes_of_train(listings, folders, warns=labelled)
        numbers = class_numbers(folders, classes, "folder")
        self._classes = None if "label" in partitions else tuple(numbers)
        columns = {
            "path": _strings([file.path for file in files]),
            "folder": _strings(folders),
            "label": pa.array([numbers[folder] for folder in folders], pa.int64()),
        }
        # Folders such as `label=3` say outright what their sorted order would only suggest.
        columns |= {name: values for name, values in partitions.items() if name != "path"}
        check_columns("read", selected or (), columns)
        self._table = pa.record_batch({name: columns[name] for name in selected or columns})
        # Keyed by name, so that adding a file leaves the others in their parts of a `split`.
        self._keys = np.array([derive(file.name) for file in files], np.uint64)
        self._indices = np.arange(len(files))
        """Each file's index in the whole listing, of which this source may be a part."""

    def _keep_files(self, indices: Sequence[int]) -> None:
        self._table, self._indices = self._table.take(indices), self._indices[indices]
        self._keys = np.array([derive(file.name) for file in self.files], np.uint64)

    def class_names(self) -> ClassNames:
        known = self._classes is not None and "label" in self._table.schema.names
        return {("label",): Classes(self._classes or ())} if known else {}

    def arguments(self) -> dict[str, Any]:
        return {"rows": self._table}

    def all_rows(self, scope: Scope, projection: Projection) -> LazyBlock:
        names = [n for n in self._table.schema.names if projection is None or n in projection]
        places = (self.first_file, self._indices)
        return _TreeRows(self._table.select(names), self._keys, places, scope.pass_seed)

    def count(self) -> int:
        return len(self.files)

    def size(self, order: OrderSpec) -> Size:
        return Size(len(self.files), order.tree_row_bytes)

    @property
    def schema(self) -> Schema:
        return Schema(tuple(self._table.schema.names))

    def folders(self) -> dict[int, str]:
        return {}  # Its paths are absolute.

    def describe(self) -> str:
        plural = "s" * (len(self.files) != 1)
        return f"read({len(self.files):,} file{plural}, {self.stored_bytes / 1e6:,.1f} MB)"

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        return [Origin(self.files[offset].path, 0) for offset in offsets]

    def whereabouts(self, file: int, offsets: Sequence[int]) -> list[tuple[str, str | None]]:
        return [(self.files[offset].path, None) for offset in offsets]

    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        return [f"row {offset} of the listing" for offset in offsets]


class _TreeRows(LazyBlock):
    def __init__(
        self, table: pa.RecordBatch, keys: Hashes, places: tuple[int, Indices], pass_seed: int
    ) -> None:
        self._table, self._keys, self._pass_seed = table, keys, pass_seed
        self._first_file, self._indices = places
        self.row_bytes = table.nbytes / max(1, len(table))

    def take(self, index: Indices) -> Block:
        # A file's key stands in for the offset that tells a table's rows apart.
        keyed = Origins.of(0, "", self._keys[index].view(np.int64), self._pass_seed)
        origins = keyed.relocated(self._first_file, self._indices[index])
        return Block(self._table.take(index) if self._table.num_columns else {}, origins)


def classes_like_train(found: Listing, train: Listing) -> ClassFolders:
    """Find the folders of a split that are its classes, so that it gets the labels of `train`.

    Both listings must hold only the files that become rows.
    """
    own, names = found.classes or ClassFolders(), sorted(set(_class_folders(train)))
    if not set(_class_folders(found)).isdisjoint(names):
        return ClassFolders(own.level, names)
    # A split with one class, such as `cat/val/1.jpg`, does not show which of its folders is the
    # class. So try each depth until the folders there are classes of `train`.
    depth = found.root.rstrip("/").count("/") + 1
    deepest = max(file.path.count("/") for file in found.files)
    for level in range(train.root.count("/") + 1 - depth, deepest - depth) if names[1:] else ():
        if set(_class_folders(found._replace(classes=ClassFolders(level)))) <= set(names):
            return ClassFolders(level, names)
    return own  # Its classes are its own, as in few-shot learning, or it has none.


def _class_folders(found: Listing) -> list[str]:
    """Each file's class. A file above the classes' level gets the folder that holds it."""
    depth = found.root.rstrip("/").count("/") + 1 + (found.classes or ClassFolders()).level
    return [file.path.split("/", depth + 1)[-2] for file in found.files]


def _classes_of_train(
    listings: Sequence[Listing], folders: Sequence[str], *, warns: bool
) -> list[str] | None:
    """The classes of the training split, followed by those that only these `folders` have.

    So the labels of the training split never depend on another split. None if there is no such
    split.
    """
    known = sorted({name for found in listings if found.classes for name in found.classes.names})
    further = sorted(set(folders).difference(known))
    if known and further and warns:
        warn(
            f"read: the training split lacks the classes {listed(further, 5)} of "
            f"{listings[0].root}, so their labels start after its own, at {len(known)}. To number "
            "them otherwise, pass the same classes= for every split."
        )
    return known + further if known else None


def _warn_of_splits(found: Listing, *, labelled: bool) -> None:
    if found.how == "file" or (found.classes and found.classes.level):
        return
    names = sorted(set(_class_folders(found)))
    if found.split and len(names) > 1:  # Splits within a split have drawn their warning.
        return
    paths = [file.path[len(found.root.rstrip("/")) + 1 :] for file in found.files]
    lone = len(names) == 1 and split_of_name(names[0])
    hides_classes = lone and len({path.split("/")[1] for path in paths if path.count("/") > 1}) > 1
    if labelled and (are_splits(names) or hides_classes):
        warn(
            f"read: the folders {listed(names, 5)} in {found.root} are named like splits, but are "
            "read together and taken for the classes. Give read one of them, or their folder "
            "and split=. Pass classes= if they are the classes."
        )
    elif found.how == "folder":
        warn_if_surely_divided(found.root, paths)


def class_numbers(found: Sequence[str], classes: Sequence[str] | None, what: str) -> dict[str, int]:
    """The label of each class. `what` is the word for a class in errors: "folder" or "category"."""
    if classes is None:
        classes = sorted(set(found))
    elif not isinstance(classes, list | tuple) or not all(isinstance(n, str) for n in classes):
        raise ArgumentError(f"classes must be a list of {what} names, but it is {classes!r:.80}.")
    numbers = {name: number for number, name in enumerate(classes)}
    if len(numbers) < len(classes):
        raise ArgumentError(f"classes must name each {what} once, but it is {listed(classes)}.")
    if unknown := sorted(set(found) - numbers.keys()):
        glob = ", or use a glob that leaves the others out" * (what == "folder")
        raise ArgumentError(f"read: classes lacks {listed(unknown, 5)}. Name every {what}{glob}.")
    return numbers


def _strings(names: list[str]) -> pa.Array:
    try:
        return pa.array(names, pa.large_string())
    except UnicodeEncodeError as error:
        raise DataError(f"read: the name {error.object!r} is not UTF-8. Rename it.") from error
