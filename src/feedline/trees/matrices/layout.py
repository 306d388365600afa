"""Which column goes where in the matrix, and the summary of the data from which that follows.

Training, evaluation and prediction share one layout.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from feedline.data.column import on_device
from feedline.errors import DataError, listed, warn
from feedline.tabular.conversion import Category, CellError, Vocabulary
from feedline.trees.matrices.builders import CPU, Builder
from feedline.trees.matrices.columns import PreparedBlock, Roles, is_unnamed_index

_FORBIDDEN_IN_NAMES = str.maketrans("[]<", "()_")
_WORDS = {"number": "numbers", "category": "categories", "sparse": "sparse features"}
_SPARSE_VECTOR = "sparse vector"
_VECTORS = ("vector", _SPARSE_VECTOR)
"""A model takes either for the other, if they are equally long."""
_SPARSE_KINDS = (_SPARSE_VECTOR, "sparse")
"""In their order in the matrix, after all other features."""
_MOST_CATEGORIES = 1 << 24
"""Codes reach XGBoost as `float32`, which counts no further."""
_MANY_CATEGORIES = 1000
_NULLS = pa.nulls(0)


def shape_of(values: Any) -> tuple[str | None, int]:
    """The kind and the width of a prepared column. Nulls have no kind yet."""
    if not isinstance(values, pa.Array):
        return ("number", 1) if len(values.shape) == 1 else ("vector", values.shape[1])
    if pa.types.is_dictionary(values.type):
        return "category", 1
    if pa.types.is_struct(values.type):
        return _SPARSE_VECTOR, values.field("size")[0].as_py()
    return (None, 0) if pa.types.is_null(values.type) else ("sparse", 0)


@dataclass(frozen=True)
class Feature:
    """Sparse features are two of these: the indices, which have the width, and the values."""

    name: str
    kind: str
    """One of "number", "vector", "category", "sparse vector" and "sparse"."""
    width: int = 1
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    optional: bool = False
    """Some training rows lacked the column, so other data may lack it too."""

    def check(self, kind: str | None, width: int) -> None:
        vectors = kind in _VECTORS and self.kind in _VECTORS
        if kind is not None and (width != self.width if vectors else kind != self.kind):
            here = _WORDS.get(self.kind, f"lists of {self.width} numbers")
            there = _WORDS.get(kind, f"lists of {width} numbers")
            raise CellError(
                self.name,
                f"holds {here} in one place and {there} in another. "
                "Give it one type, as with read(types=...)",
            )

    def numbers(self, values: Any) -> Any:
        """The prepared column as XGBoost takes it.

        An unseen category is missing. With a code of its own, an evaluation matrix would put it
        into the last category's bin, and prediction would not.
        """
        if self.kind != "category":
            return _of_vectors(values).toarray() if isinstance(values, pa.StructArray) else values
        codes = self.vocabulary.encode(self.name, values, -1).astype(np.float32)
        codes[codes < 0] = np.nan
        return codes

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"vocabulary": self.vocabulary.values}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Feature":
        return replace(cls(**saved), vocabulary=Vocabulary(saved["vocabulary"]))


@dataclass(frozen=True)
class FeatureLayout:
    features: tuple[Feature, ...]
    """In the order of the matrix. Sparse features come last."""
    label: Feature | None = None
    complete: bool = False
    """The features were all the other columns, so one more column in other data is a mistake."""
    base_margin: str | None = None
    missing: float | None = None

    @classmethod
    def of_names(cls, named: object) -> "FeatureLayout | None":
        """For a matrix or a booster that was made elsewhere, if its names tell enough."""
        names, types = (getattr(named, each, None) for each in ("feature_names", "feature_types"))
        if not names or "c" in (types or ()):
            return None
        return cls(tuple(Feature(name, "number") for name in names))

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    @property
    def is_sparse(self) -> bool:
        return self.features[-1].kind in _SPARSE_KINDS

    @property
    def names(self) -> list[str] | None:
        """XGBoost's name for each column of the matrix. Sparse features may be millions."""
        if self.is_sparse:
            return None
        names = [
            (f"{f.name}_{index}" if f.kind == "vector" else f.name).translate(_FORBIDDEN_IN_NAMES)
            for f in self.features
            for index in range(f.width)
        ]
        return names if len(set(names)) == len(names) else None

    @property
    def types(self) -> list[str] | None:
        if not self._of_kind("category"):
            return None
        return ["c" if f.kind == "category" else "q" for f in self.features for _ in range(f.width)]

    def extends(self, earlier: "FeatureLayout") -> bool:
        """Whether every column and code means here what it meant there."""
        return len(self.features) == len(earlier.features) and all(
            (new.name, new.kind, new.width) == (old.name, old.kind, old.width)
            and new.vocabulary.values[: len(old.vocabulary)] == old.vocabulary.values
            for new, old in zip(self.features, earlier.features, strict=True)
        )

    def follow(self, roles: Roles) -> Roles:
        """The roles under which other data comes out as the training data did."""
        classes = self.label is not None and self.label.kind == "category" and roles.label
        names = tuple(feature.name for feature in self.features)
        # A stored model may have an index among its features, which a new one would leave out.
        chosen = None if self.complete and not any(map(is_unnamed_index, names)) else names
        return replace(
            roles,
            features=roles.features or chosen,
            categorical=(*self._of_kind("category"), *([classes] if classes else [])),
            sparse=self._of_kind("sparse") or roles.sparse,
            missing=self.missing,
        )

    def stack(self, blocks: Sequence[PreparedBlock], builder: Builder) -> Any:
        """The blocks' features as one matrix, on the builder's device if any column is there."""
        if len(blocks) == 1 and blocks[0].names == self._plain_names:
            return blocks[0].table
        dense = [feature for feature in self.features if feature.kind not in _SPARSE_KINDS]
        shape = (sum(block.rows for block in blocks), sum(feature.width for feature in dense))
        moved = any(on_device(values) for block in blocks for values in block.rest.values())
        arrays = builder if moved else CPU
        table, top = arrays.empty(shape), 0
        for block in blocks:
            self._fill(table[top : top + block.rows], block, dense, arrays)
            top += block.rows
        if len(dense) == len(self.features):
            return table
        parts = [_every_cell(builder.host(table))] if dense else []
        for feature in (feature for feature in self.features if feature.kind == _SPARSE_VECTOR):
            parts.append(sparse.vstack([_sparse_vector(feature, b) for b in blocks], "csr"))
        if self._of_kind("sparse"):
            parts.append(sparse.vstack([self._sparse(block) for block in blocks], "csr"))
        return sparse.hstack(parts, "csr") if parts[1:] else parts[0]

    def _fill(
        self, table: Any, block: PreparedBlock, dense: list[Feature], arrays: Builder
    ) -> None:
        packed = {name: place for place, name in enumerate(block.names)}
        left, runs = 0, defaultdict(list)
        for feature in dense:
            values = block.rest.get(feature.name, _NULLS)
            kind, width = ("number", 1) if feature.name in packed else shape_of(values)
            feature.check(kind, width)
            cells = table[:, left : left + feature.width]
            if feature.name in packed:
                runs[left - packed[feature.name]].append(left)
            elif kind is None:
                cells[:] = np.nan
            else:
                cells[:] = arrays.array(feature.numbers(values)).reshape(cells.shape)
            left += feature.width
        # Neighbors are copied together, since a column at a time would cross every row.
        for shift, places in runs.items():
            for run in np.split(places, np.flatnonzero(np.diff(places) != 1) + 1):
                start, stop = int(run[0]), int(run[-1]) + 1
                table[:, start:stop] = arrays.array(block.table[:, start - shift : stop - shift])

    def _sparse(self, block: PreparedBlock) -> Any:
        indices, values = self.features[-2:]
        places, numbers = (block.rest.get(f.name, _NULLS) for f in (indices, values))
        indices.check(*shape_of(places))
        if pa.types.is_null(places.type):
            return sparse.csr_matrix((block.rows, indices.width), dtype=np.float32)
        offsets, columns = places.offsets.to_numpy(), places.flatten().to_numpy()
        width = max(indices.width, int(columns.max(initial=0)) + 1)
        parts = (numbers.flatten().to_numpy(), columns, offsets - offsets[0])
        table = sparse.csr_matrix(parts, (block.rows, width))
        # No tree splits on a feature that training never saw.
        return table if width == indices.width else table[:, : indices.width]

    @cached_property
    def _plain_names(self) -> tuple[str, ...] | None:
        """The features' names, if each is a single number."""
        names = self._of_kind("number")
        return names if len(names) == len(self.features) else None

    def _of_kind(self, kind: str) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features if feature.kind == kind)

    def to_json(self) -> dict[str, Any]:
        features = [feature.to_json() for feature in self.features]
        plain = {each.name: getattr(self, each.name) for each in fields(self)}
        return plain | {"features": features, "label": self.label and self.label.to_json()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "FeatureLayout":
        features = tuple(map(Feature.from_json, saved["features"]))
        label = saved["label"] and Feature.from_json(saved["label"])
        return replace(cls(**saved), features=features, label=label)


def _sparse_vector(feature: Feature, block: PreparedBlock) -> Any:
    values = block.rest.get(feature.name, _NULLS)
    kind, width = ("number", 1) if feature.name in block.names else shape_of(values)
    feature.check(kind, width)
    if kind is None:
        return sparse.csr_matrix((block.rows, feature.width), dtype=np.float32)
    return _of_vectors(values) if kind == _SPARSE_VECTOR else sparse.csr_matrix(values)


def _of_vectors(vectors: pa.StructArray) -> Any:
    _, _, places, numbers = vectors.flatten()
    offsets = places.offsets.to_numpy()
    parts = (numbers.flatten().to_numpy(), places.flatten().to_numpy(), offsets - offsets[0])
    return sparse.csr_matrix(parts, (len(vectors), shape_of(vectors)[1]))


def _every_cell(table: Any) -> Any:
    """As a sparse matrix that keeps its zeros: to XGBoost, an absent cell is missing."""
    rows, width = table.shape
    parts = (table.ravel(), np.tile(np.arange(width), rows), np.arange(rows + 1) * width)
    return sparse.csr_matrix(parts, table.shape)


@dataclass
class _ColumnSummary:
    kind: str | None = None
    width: int = 0
    rows: int = 0
    """Those of the blocks that had the column."""
    values: set[Category] = field(default_factory=set)

    def add(self, name: str, other: "_ColumnSummary") -> None:
        if self.kind and other.kind:
            Feature(name, self.kind, self.width).check(other.kind, other.width)
        self.kind, self.width = self.kind or other.kind, max(self.width, other.width)
        self.rows += other.rows
        self.values |= other.values


class DataSummary:
    """What one pass learns about the prepared columns."""

    def __init__(self) -> None:
        self.rows = 0
        self.columns: dict[str, _ColumnSummary] = {}
        self.gaps: set[str] = set()
        """Columns that some rows of a block lacked."""

    def add(self, rows: int, columns: Mapping[str, Any]) -> None:
        self.rows += rows
        for name, values in columns.items():
            seen = _ColumnSummary(*shape_of(values), rows)
            if seen.kind == "category":
                seen.values = set(values.dictionary.to_pylist())
            elif seen.kind == "sparse" and pa.types.is_integer(values.type.value_type):
                largest = pc.max(values.flatten()).as_py()
                seen.width = 0 if largest is None else largest + 1
            self.columns.setdefault(name, _ColumnSummary()).add(name, seen)

    @classmethod
    def merged(cls, summaries: Iterable["DataSummary"]) -> "DataSummary":
        whole = cls()
        for summary in summaries:
            whole.rows += summary.rows
            whole.gaps |= summary.gaps
            for name, seen in summary.columns.items():
                whole.columns.setdefault(name, _ColumnSummary()).add(name, seen)
        return whole

    def layout(self, operation: str, roles: Roles) -> FeatureLayout:
        """The layout of a new model. Vocabularies are sorted, so no order of rows shows in them."""
        for name in [*(roles.features or ()), *roles.categorical]:
            if name not in self.columns:
                raise CellError(name, "is named as a feature, but no row has it")
        names = roles.features_among(self.columns)
        features = []
        places: dict[str | None, int] = {kind: n for n, kind in enumerate(_SPARSE_KINDS, 1)}
        for name in sorted(names, key=lambda name: places.get(self.columns[name].kind, 0)):
            seen = self.columns[name]
            kind = seen.kind or ("category" if name in roles.categorical else "number")
            width = seen.width if seen.kind else 1
            features.append(self._grown(Feature(name, kind, width), seen))
            if len(seen.values) > max(_MANY_CATEGORIES, self.rows / 2):
                warn(
                    f"{operation}: column {name!r} has {len(seen.values)} categories in "
                    f"{self.rows} rows. If it is an id or free text, leave it out of features."
                )
        if not sum(feature.width for feature in features):
            raise DataError(f"{operation}: there is no feature beside {listed(roles.others)}.")
        assert roles.label is not None
        seen = self.columns[roles.label]
        label = self._grown(Feature(roles.label, seen.kind or "number", seen.width), seen)
        return FeatureLayout(
            tuple(features), label, roles.features is None, roles.base_margin, roles.missing
        )

    def check(self, layout: FeatureLayout, roles: Roles) -> None:
        """Refuse data that a model with this layout cannot take."""
        expected = {feature.name: feature for feature in layout.features}
        for feature in layout.features:
            if feature.name not in self.columns and not feature.optional:
                raise CellError(
                    feature.name, "is a feature of the training data, but no row has it"
                )
        for name in roles.features_among(self.columns):
            if name not in expected:
                raise CellError(name, "is no feature of the training data. Drop it with select")
            expected[name].check(self.columns[name].kind, self.columns[name].width)
            expected[name].vocabulary.unknown(name, self.columns[name].values)
        if (label := layout.label) is not None and roles.label is not None:
            seen = self.columns[roles.label]
            replace(label, name=roles.label).check(seen.kind, seen.width)
            if unseen := label.vocabulary.unknown(roles.label, seen.values):
                raise CellError(roles.label, f"has classes that training did not: {listed(unseen)}")

    def extended(self, layout: FeatureLayout) -> FeatureLayout:
        """The layout of an earlier model, with codes added for new categories."""
        features = (
            self._grown(f, self.columns.get(f.name, _ColumnSummary())) for f in layout.features
        )
        return replace(layout, features=tuple(features))

    def _grown(self, feature: Feature, seen: _ColumnSummary) -> Feature:
        known = feature.vocabulary
        values = [*known.values, *known.unknown(feature.name, seen.values)]
        if len(values) > _MOST_CATEGORIES:
            raise CellError(feature.name, f"has {len(values)} categories, and XGBoost takes 2**24")
        optional = feature.optional or seen.rows < self.rows or feature.name in self.gaps
        return replace(feature, vocabulary=Vocabulary(values), optional=optional)
