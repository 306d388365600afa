"""The names that sources have for the numbers in their label columns.

A source that knows any has a method `class_names`, which gives `ClassNames` and reads nothing.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

_LISTS = ("List", "LargeList", "Sequence")


class Classes(NamedTuple):
    """The names of the classes of one label column."""

    names: tuple[str, ...]
    """In the order of their labels."""
    problem: str = ""
    """If the names no longer fit the column's numbers: why not, and what to do about it."""
    doubt: str = ""
    """If the names may no longer fit: why."""
    dropped: bool = False
    """Whether the problem is only that the column is gone."""


ClassNames: TypeAlias = dict[tuple[str, ...], Classes]
"""For each label column. A key is the column's name, followed by those of nested fields."""


def of_features(features: Mapping[str, Any]) -> ClassNames:
    """The names in the features of a Hugging Face dataset, given in their JSON form."""
    return dict(item for name, each in features.items() for item in _class_labels((name,), each))


def _class_labels(path: tuple[str, ...], feature: Any) -> Iterator[tuple[tuple[str, ...], Classes]]:
    if isinstance(feature, list) and feature:
        yield from _class_labels(path, feature[0])
    elif not isinstance(feature, dict):
        return
    elif (kind := feature.get("_type")) in _LISTS:
        yield from _class_labels(path, feature.get("feature"))
    elif kind == "ClassLabel" and isinstance(names := feature.get("names"), list) and names:
        yield path, Classes(tuple(map(str, names)))
    elif not isinstance(kind, str):
        for name, each in feature.items():
            yield from _class_labels((*path, name), each)


def _of_schema(schema: pa.Schema) -> ClassNames:
    """The names that Hugging Face Datasets notes in the schema of a Parquet or Arrow file."""
    with suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        # Arrow keeps the note when another program takes a column out.
        return of_features({name: features[name] for name in schema.names if name in features})
    return {}


def of_files(schemas: Iterable[tuple[str, pa.Schema]]) -> ClassNames:
    """The names for files that are read together, given each file's path and schema."""
    distinct: dict[object, tuple[str, pa.Schema]] = {}
    for path, schema in schemas:
        key = (schema.metadata or {}).get(b"huggingface"), *schema.names
        distinct.setdefault(key, (path, schema))
    return united(
        [LabeledPart(path, _of_schema(each), each.names) for path, each in distinct.values()]
    )


class LabeledPart(NamedTuple):
    """A file or a pipeline, whose rows join those of others."""

    name: str
    classes: ClassNames
    columns: Iterable[str] | None
    """None if its rows may have any."""


def united(parts: list[LabeledPart]) -> ClassNames:
    """The names for the rows of all parts together, with a `problem` where the parts disagree."""
    paths = dict.fromkeys(path for part in parts for path in part.classes)
    return {path: _united(path, parts) for path in paths}


def _united(path: tuple[str, ...], parts: list[LabeledPart]) -> Classes:
    found = {part.name: part.classes[path] for part in parts if path in part.classes}
    live = {name: each for name, each in found.items() if not each.dropped}
    if not live:
        return next(iter(found.values()))
    if broken := next((each for each in live.values() if each.problem), None):
        return broken
    # A list that only lacks the last classes of another gives every label the same name.
    longest, column = max(live, key=lambda name: len(live[name].names)), ".".join(path)
    names = live[longest].names
    for name, each in live.items():
        if each.names != names[: len(each.names)]:
            label = next(n for n, own in enumerate(each.names) if own != names[n])
            return Classes(
                names,
                f"{column!r} means different things: {label} is {names[label]!r} in {longest}, but "
                f"{each.names[label]!r} in {name}. Give all the same classes, with classes= in "
                "read or with a map",
            )
    doubt = next((each.doubt for each in live.values() if each.doubt), "")
    nameless = [
        part.name
        for part in parts
        if part.name not in live and (part.columns is None or path[0] in part.columns)
    ]
    if nameless and not doubt:
        doubt = (
            f"the names are those of {longest}. None are known for {column!r} in "
            f"{', '.join(nameless[:3])}, so check that its numbers mean the same there"
        )
    return Classes(names, doubt=doubt)
