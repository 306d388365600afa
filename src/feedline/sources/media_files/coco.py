"""`read(format="coco")`: a row for each image, with a column for each field of its annotations."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Columns
from feedline.data.column import compact
from feedline.data.schema import ColumnNames, Projection
from feedline.data.transform import ErrorPolicy
from feedline.errors import ArgumentError, listed
from feedline.io.formats.base import Options
from feedline.io.formats.coco import CocoFile, Record, whole
from feedline.io.stores.file import File
from feedline.order.indices import Indices, by_key
from feedline.sources.class_names import Classes, ClassNames
from feedline.sources.media_files.manifest import BadRecord, Manifest, ManifestRecords
from feedline.sources.media_files.tree import class_numbers

COCO = "coco"
_IMAGE_COLUMNS = {"image_id": "id", "file_name": "file_name", "width": "width", "height": "height"}
_TASKS = ("bbox", "caption", "keypoints")
_SAME_NAMES = ("area", "iscrowd", "keypoints")
"""Fields whose arrays keep their names as columns."""
_NO_ROW = -1
"""The offset of a bad record, whose reason says where it is."""

_Cell: TypeAlias = Callable[[list[Record]], Any]
"""Makes an image's cell of its annotations."""


class Coco(Manifest):
    """The images of COCO files. An origin's row is the image's index in the list `images`."""

    def __init__(
        self,
        files: Sequence[File],
        selected: ColumnNames,
        options: Options,
        policy: ErrorPolicy,
        classes: Sequence[str] | None,
    ) -> None:
        self._parts = parts = [CocoFile(file, options) for file in files]
        _check_one_task(parts)
        self._classes, self._labels = classes, _labels(parts, classes)
        self._keys = list(dict.fromkeys(key for part in parts for key in part.annotation_keys))
        of_annotations, self._image_columns = list(self._cells(0)), dict(_IMAGE_COLUMNS)
        for key in dict.fromkeys(key for part in parts for key in part.image_keys):
            if key not in _IMAGE_COLUMNS.values():
                taken = key in (*_IMAGE_COLUMNS, *of_annotations)
                self._image_columns[f"image_{key}" if taken else key] = key
        usual, further = list(_IMAGE_COLUMNS), list(self._image_columns)[len(_IMAGE_COLUMNS) :]
        records = ManifestRecords(
            [*usual, *of_annotations, *further],
            np.repeat(np.arange(len(parts)), [len(part.rows) for part in parts]),
            np.concatenate([part.rows for part in parts]),
            [BadRecord(n, _NO_ROW, why) for n, part in enumerate(parts) for why in part.bad],
        )
        super().__init__(files, COCO, selected, options, policy, records)

    def fetch(self, index: Indices, needed: Projection) -> Columns:
        names = [name for name in self._records.names if needed is None or name in needed]
        columns: dict[str, list[Any]] = {name: [None] * len(index) for name in names}
        for number, rows in by_key(self._records.file[index]):
            part, places = self._parts[number], self._records.offset[index[rows]]
            cells = {name: cell for name, cell in self._cells(number).items() if name in columns}
            keys = {name: key for name, key in self._image_columns.items() if name in columns}
            for row, image in zip(rows.tolist(), part.images(places) if keys else (), strict=False):
                for name, key in keys.items():
                    value = image.get(key)
                    columns[name][row] = whole(value) if name in _IMAGE_COLUMNS else value
            for row, own in zip(rows, part.annotations(places) if cells else (), strict=False):
                for name, cell in cells.items():
                    columns[name][row] = cell(own)
        return {name: compact(values) for name, values in columns.items()}

    def class_names(self) -> ClassNames:
        if "category_id" not in self._keys:
            return {}
        each = zip(self._parts, self._labels, strict=True)
        names = {
            own[key]: p.categories[key] for p, own in each for key in p.categories.keys() & own
        }
        ordered = self._classes or [names[label] for label in sorted(names)]
        return {("labels",): Classes(tuple(ordered))} if ordered else {}

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"classes": self._classes and list(self._classes)}

    def whereabouts(self, file: int, offsets: Sequence[int]) -> list[tuple[str, str | None]]:
        return [(self.files[file].path, None if n == _NO_ROW else f"images[{n}]") for n in offsets]

    def _cells(self, number: int) -> dict[str, _Cell]:
        """For each column of annotations, the function that makes its cells in file `number`."""
        keys, parts, cells = set(self._keys), self._parts, dict[str, _Cell]()
        if "bbox" in keys:
            cells["boxes"] = _boxes
        if "category_id" in keys:
            integers = all(type(key) is int for part in parts for key in part.categories)
            names, labels = parts[number].categories, self._labels[number]
            cells["labels"] = lambda own: _integers([labels[each["category_id"]] for each in own])
            cells["category_ids"] = partial(_field, "category_id", _integers if integers else list)
            cells["category_names"] = lambda own: [names[each["category_id"]] for each in own]
        if "caption" in keys:
            cells["captions"] = partial(_field, "caption", list)
        if "id" in keys:
            integers = all(part.whole_ids for part in parts)
            cells["annotation_ids"] = partial(_field, "id", _integers if integers else list)
        if "bbox" in keys:
            cells["area"] = _areas
            cells["iscrowd"] = lambda own: _integers([each.get("iscrowd") or 0 for each in own])
        if "keypoints" in keys:
            cells["keypoints"] = partial(_keypoints, max(part.keypoints for part in parts))
        done = {"image_id", "bbox", "category_id", "caption", "id", *cells.keys() & _SAME_NAMES}
        for key in (key for key in self._keys if key not in done):
            name = f"annotation_{key}" if key in (*_IMAGE_COLUMNS, *cells) else key
            cells[name] = partial(_field, key, list)
        return cells


def _field(key: str, join: Callable[[list[Any]], Any], annotations: list[Record]) -> Any:
    return join([each.get(key) for each in annotations])


def _integers(values: list[Any]) -> NDArray[np.int64]:
    return np.array(values, np.int64)


def _boxes(annotations: list[Record]) -> NDArray[np.float32]:
    boxes = (each["bbox"] for each in annotations)
    return np.array([(x, y, x + w, y + h) for x, y, w, h in boxes], np.float32).reshape(-1, 4)


def _areas(annotations: list[Record]) -> NDArray[np.float32]:
    """An annotation that states no area gets that of its box."""
    pairs = ((each.get("area"), each["bbox"]) for each in annotations)
    return np.array([box[2] * box[3] if area is None else area for area, box in pairs], np.float32)


def _keypoints(most: int, annotations: list[Record]) -> NDArray[np.float32]:
    """Zeros are COCO's own mark for a point that is not labelled."""
    points = np.zeros((len(annotations), 3 * most), np.float32)
    for row, each in zip(points, annotations, strict=True):
        own = each.get("keypoints") or ()
        row[: len(own)] = own
    return points.reshape(len(annotations), most, 3)


def _check_one_task(parts: Sequence[CocoFile]) -> None:
    """COCO's folder has files of instances, captions and keypoints, all for the same images."""
    tasks = {
        tuple(key for key in (*_TASKS, "category_id") if key in part.annotation_keys): part.file
        for part in parts
        if part.annotated
    }
    if len(tasks) > 1:
        (one, first), (other, second), *_ = tasks.items()
        raise ArgumentError(
            f"read: the annotations of {first.path} have {listed(one)}, but those of "
            f"{second.path} have {listed(other)}. Name files of one kind."
        )


def _labels(parts: Sequence[CocoFile], classes: Sequence[str] | None) -> list[dict[Hashable, int]]:
    """For each file, the label of each category's id. Categories count even if no box has them."""
    if classes is not None:
        used = [part.categories[key] for part in parts for key in part.used_categories]
        numbers = class_numbers(used, classes, "category")
        return [{key: numbers[p.categories[key]] for key in p.used_categories} for p in parts]
    pairs = {pair for part in parts for pair in part.categories.items()}
    names = {name for _, name in pairs}
    # One file may have a name twice, as Roboflow's do for the parent of all its categories.
    twice = max(len(part.categories) - len(set(part.categories.values())) for part in parts)
    if len(dict(pairs)) < len(pairs) or len(pairs) - len(names) > twice:
        raise ArgumentError(
            f"read: {listed([part.file.path for part in parts], 3)} give their categories "
            "different ids. Pass classes=[...] with their names, in the order of the labels."
        )
    ordered = sorted(dict(pairs), key=lambda key: (isinstance(key, str), key))
    return [{key: label for label, key in enumerate(ordered)}] * len(parts)
