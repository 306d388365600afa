"""One file of COCO annotations: which annotations each image has, and where their text lies.

Parsed, a file takes several times its size. So one pass checks the records and keeps only their
offsets, and a record is parsed again for each row that needs it.
"""

import json
import math
from array import array
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TypeAlias

import numpy as np

from feedline.errors import DataError, listed, warn
from feedline.io.formats.base import Options
from feedline.io.formats.compression import is_sequential
from feedline.io.formats.encoding import open_text
from feedline.io.formats.json_members import JsonItem, JsonMembers
from feedline.io.stores.file import File
from feedline.io.stores.local import LocalStore
from feedline.order.indices import Indices, ramps

Record: TypeAlias = dict[str, Any]

_SECTIONS = ("images", "annotations", "categories")
_ID = (int, str, float)
_NUMBER = frozenset([int, float])
_INT64 = range(-(2**63), 2**63)


class _Section:
    """The records of `images` or of `annotations`, by their places in that array."""

    def __init__(self) -> None:
        self.edges = array("q")
        """The start and the stop of each."""
        self.ids: list[Any] = []
        self.key_sets: dict[tuple[str, ...], None] = {}
        self.bad: dict[int, str] = {}

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(self.key_sets)))

    @property
    def spans(self) -> Indices:
        return np.array(self.edges, np.int64).reshape(-1, 2)

    def add(self, item: JsonItem) -> Record:
        """Note where a record lies, and return it. A value that is no object gives an empty one."""
        record = item.value
        if not isinstance(record, dict):
            self.bad[len(self.ids)] = f"it must be an object, but it is {record!r:.40}"
            record = {}
        self.edges.extend(item[1:])
        self.ids.append(_id(record.get("id")))
        self.key_sets[tuple(record)] = None
        return record

    def refuse_last(self, problem: str | None) -> None:
        if problem is not None:
            self.bad.setdefault(len(self.ids) - 1, problem)


class CocoFile:
    """A row is an image, in the order of `images`. Its annotations keep the file's order."""

    def __init__(self, file: File, options: Options) -> None:
        self.file = file
        self.categories: dict[Hashable, str] = {}
        """The name of each id."""
        self.keypoints = 0
        """The most that an annotation has."""
        stream = open_text(file, options.encoding)
        on_disk = isinstance(file.store, LocalStore) and stream.direct and not is_sequential(file)
        self._text = None if on_disk else bytearray()
        """All of it, where a request for each annotation would be too slow."""

        images, annotations, found = _Section(), _Section(), set[str]()
        targets = _Targets()
        for key in (members := JsonMembers(stream, options, self._text)):
            if key in found.intersection(_SECTIONS):
                raise DataError(f"read: {file.path} has the key {key!r} twice. Join the two lists.")
            found.add(key)
            for item in members.items() if key in _SECTIONS else ():
                if key == "annotations":
                    self._add_annotation(item, annotations, targets)
                elif key == "images":
                    images.refuse_last(_image_problem(images.add(item)))
                else:
                    self._add_category(item.value)
        if "images" not in found:
            raise DataError(
                f"read: {file.path} is no COCO file: it has no 'images', but "
                f"{listed(sorted(found)) or 'nothing'}. Name the file of annotations."
            )

        self.image_keys, self.annotation_keys = images.keys, annotations.keys
        self.annotated = bool(annotations.ids)
        if "annotations" in found and self.categories and not self.annotated:
            self.annotation_keys = ["id", "category_id", "bbox"]
        owners = self._owners(images, annotations, targets)
        self.used_categories = set(targets.categories) & self.categories.keys()
        self.whole_ids = all(type(each) is int and each in _INT64 for each in annotations.ids)
        """Whether the ids of all annotations are integers."""
        self.rows = np.delete(np.arange(len(images.ids)), list(images.bad))
        """The place of each row in `images`."""
        self.bad = [*_reasons("images", images), *_reasons("annotations", annotations)]

        kept = np.flatnonzero(owners >= 0)
        self._images = images.spans
        self._annotations = annotations.spans[kept[np.argsort(owners[kept], kind="stable")]]
        self._firsts = np.cumsum([0, *np.bincount(owners[kept], minlength=len(images.ids))])
        """For each image, its first in `_annotations`."""

    def images(self, places: Indices) -> list[Record]:
        return self._records(self._images[places])

    def annotations(self, places: Indices) -> list[list[Record]]:
        """Those of each of these images."""
        counts = self._firsts[places + 1] - self._firsts[places]
        spans = self._annotations[np.repeat(self._firsts[places], counts) + ramps(counts)]
        records = iter(self._records(spans))
        return [list(islice(records, count)) for count in counts.tolist()]

    def _records(self, spans: Indices) -> list[Record]:
        if self._text is not None:
            texts = [self._text[start:stop] for start, stop in spans.tolist()]
        else:
            assert isinstance(self.file.store, LocalStore)
            texts = [bytearray(stop - start) for start, stop in spans.tolist()]
            self.file.store.read_into(self.file, spans[:, 0].tolist(), texts)
        try:
            records: list[Record] = json.loads(b"[%b]" % b",".join(texts))
        except ValueError as error:
            raise DataError(
                f"read: {self.file.path} has changed since it was opened. Build the pipeline again."
            ) from error
        return records

    def _add_category(self, category: Any) -> None:
        key = _id(category.get("id")) if isinstance(category, dict) else None
        if key is None:
            raise DataError(f"read: {self.file.path}: the category {category!r:.80} has no id.")
        name = str(key if category.get("name") is None else category["name"])
        if self.categories.setdefault(key, name) != name:
            raise DataError(
                f"read: {self.file.path}: the categories {self.categories[key]!r} and {name!r} "
                f"both have the id {key!r}. Give each its own."
            )

    def _add_annotation(self, item: JsonItem, annotations: _Section, targets: "_Targets") -> None:
        record = annotations.add(item)
        targets.add(record)
        annotations.refuse_last(problem := _annotation_problem(record))
        if problem is None and (points := record.get("keypoints")):
            self.keypoints = max(self.keypoints, len(points) // 3)

    def _owners(self, images: _Section, annotations: _Section, targets: "_Targets") -> Indices:
        """For each annotation, the place of its image. -1 if either is bad."""
        counts, places = Counter(images.ids), {}
        for place, key in enumerate(images.ids):
            if key is not None and counts[key] > 1:
                images.bad.setdefault(place, f"{counts[key]} images have that id")
            places[key] = -1 if place in images.bad else place
        places.pop(None, None)

        owners = np.array([places.get(key, -1) for key in targets.images], np.int64)
        for number in np.flatnonzero(owners < 0).tolist():
            key = targets.images[number]
            problem = "is that of a bad image" if key in places else "is not among the images"
            annotations.bad.setdefault(number, f"its image_id {key!r:.60} {problem}")
        if "category_id" in self.annotation_keys:
            for number, key in enumerate(targets.categories):
                if key not in self.categories:
                    problem = f"its category_id {key!r:.60} is not among the categories"
                    annotations.bad.setdefault(number, problem)
        for number in targets.without_box if "bbox" in self.annotation_keys else ():
            annotations.bad.setdefault(number, "it has no bbox, but others have")
        owners[list(annotations.bad)] = -1

        if twice := [k for k, n in Counter(annotations.ids).items() if n > 1 and k is not None]:
            warn(
                f"read: in {self.file.path}, several annotations have the ids {listed(twice, 3)}. "
                "All are kept, but COCO's evaluation would confuse them. Number them anew."
            )
        return owners


class _Targets:
    """Each annotation's image and category, which are checked once all sections have been read."""

    def __init__(self) -> None:
        self.images: list[Any] = []
        self.categories: list[Any] = []
        self.without_box = array("q")

    def add(self, record: Record) -> None:
        if "bbox" not in record:
            self.without_box.append(len(self.images))
        self.images.append(_id(record.get("image_id")))
        self.categories.append(_id(record.get("category_id")))


def whole(value: Any) -> Any:
    """12 for 12.0, which is how pandas or a spreadsheet may have written an id."""
    return int(value) if type(value) is float and value.is_integer() else value


def _id(value: Any) -> Any:
    """The value as an id, or None if it cannot be one."""
    return whole(value) if type(value) in _ID and value == value else None


def _image_problem(image: Record) -> str | None:
    if _id(image.get("id")) is None:
        return "it has no id"
    name = image.get("file_name", image.get("coco_url"))  # LVIS has only the URL.
    return None if name and isinstance(name, str) else "it has no file_name"


def _annotation_problem(record: Record) -> str | None:
    box, points, area = record.get("bbox", ()), record.get("keypoints"), record.get("area")
    if "bbox" in record and not (_are_numbers(box) and len(box) == 4 and min(box[2:]) >= 0):
        return f"its bbox must be x, y, width and height, but it is {box!r:.80}"
    if points is not None and not (_are_numbers(points) and len(points) % 3 == 0):
        return f"its keypoints must be numbers in threes, but they are {points!r:.80}"
    if area is not None and not _are_numbers([area]):
        return f"its area must be a number, but it is {area!r:.40}"
    if (crowd := record.get("iscrowd")) not in (None, 0, 1):
        return f"its iscrowd must be 0 or 1, but it is {crowd!r:.40}"
    return None


def _are_numbers(values: Any) -> bool:
    with suppress(OverflowError):
        if type(values) is list and _NUMBER.issuperset(map(type, values)):
            return math.isfinite(sum(values))
    return False


def _reasons(name: str, section: _Section) -> Iterator[str]:
    for place, problem in sorted(section.bad.items()):
        key = section.ids[place]
        yield f"{name}[{place}]{'' if key is None else f', with the id {key!r:.60}'}: {problem}"
