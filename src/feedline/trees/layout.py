"""Which column goes where in the matrix. Training, evaluation and prediction share one layout."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from feedline.data.column import on_device
from feedline.tabular.conversion import CellError, Vocabulary
from feedline.trees.builders import CPU, Builder
from feedline.trees.prepared import Prepared
from feedline.trees.roles import Roles

_FORBIDDEN_IN_NAMES = str.maketrans("[]<", "()_")
_WORDS = {"number": "numbers", "category": "categories", "sparse": "sparse features"}


def shape_of(values: Any) -> tuple[str | None, int]:
    """The kind and the width of a prepared column. Nulls have no kind yet."""
    if not isinstance(values, pa.Array):
        return ("number", 1) if len(values.shape) == 1 else ("vector", values.shape[1])
    if pa.types.is_dictionary(values.type):
        return "category", 1
    return (None, 0) if pa.types.is_null(values.type) else ("sparse", 0)


@dataclass(frozen=True)
class Feature:
    """Sparse features are two of these: the indices, which have the width, and the values."""

    name: str
    kind: str
    """One of "number", "vector", "category" and "sparse"."""
    width: int = 1
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    optional: bool = False
    """Some training rows lacked the column, so other data may lack it too."""

    def check(self, kind: str | None, width: int) -> None:
        if kind is not None and (kind != self.kind or (kind == "vector" and width != self.width)):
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
            return values
        codes = self.vocabulary.encode(self.name, values, -1).astype(np.float32)
        codes[codes < 0] = np.nan
        return codes

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"vocabulary": self.vocabulary.values}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Feature":
        return replace(cls(**saved), vocabulary=Vocabulary(saved["vocabulary"]))


@dataclass(frozen=True)
class Layout:
    features: tuple[Feature, ...]
    """In the order of the matrix. Sparse features come last."""
    label: Feature | None = None
    complete: bool = False
    """The features were all the other columns, so one more column in other data is a mistake."""
    base_margin: str | None = None
    missing: float | None = None

    @classmethod
    def of_names(cls, named: object) -> "Layout | None":
        """For a matrix or a booster that was made elsewhere, if its names tell enough."""
        names, types = (getattr(named, each, None) for each in ("feature_names", "feature_types"))
        if not names or "c" in (types or ()):
            return None
        return cls(tuple(Feature(name, "number") for name in names))

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    @property
    def names(self) -> list[str] | None:
        """XGBoost's name for each column of the matrix. Sparse features may be millions."""
        if self._of_kind("sparse"):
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

    def extends(self, earlier: "Layout") -> bool:
        """Whether every column and code means here what it meant there."""
        return len(self.features) == len(earlier.features) and all(
            (new.name, new.kind, new.width) == (old.name, old.kind, old.width)
            and new.vocabulary.values[: len(old.vocabulary)] == old.vocabulary.values
            for new, old in zip(self.features, earlier.features, strict=True)
        )

    def follow(self, roles: Roles) -> Roles:
        """The roles under which other data comes out as the training data did."""
        classes = self.label is not None and self.label.kind == "category" and roles.label
        chosen = None if self.complete else tuple(feature.name for feature in self.features)
        return replace(
            roles,
            features=roles.features or chosen,
            categorical=(*self._of_kind("category"), *([classes] if classes else [])),
            sparse=self._of_kind("sparse") or roles.sparse,
            missing=self.missing,
        )

    def stack(self, blocks: Sequence[Prepared], builder: Builder) -> Any:
        """The blocks' features as one matrix, on the builder's device if any column is there."""
        if len(blocks) == 1 and blocks[0].names == self._plain_names:
            return blocks[0].table
        dense = [feature for feature in self.features if feature.kind != "sparse"]
        shape = (sum(block.rows for block in blocks), sum(feature.width for feature in dense))
        moved = any(on_device(values) for block in blocks for values in block.rest.values())
        arrays = builder if moved else CPU
        table, top = arrays.empty(shape), 0
        for block in blocks:
            self._fill(table[top : top + block.rows], block, dense, arrays)
            top += block.rows
        if len(dense) == len(self.features):
            return table
        tail = sparse.vstack([self._sparse(block) for block in blocks], "csr")
        return sparse.hstack([_every_cell(builder.host(table)), tail], "csr") if dense else tail

    def _fill(self, table: Any, block: Prepared, dense: list[Feature], arrays: Builder) -> None:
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
        # Neighbours are copied together, since a column at a time would cross every row.
        for shift, places in runs.items():
            for run in np.split(places, np.flatnonzero(np.diff(places) != 1) + 1):
                start, stop = int(run[0]), int(run[-1]) + 1
                table[:, start:stop] = arrays.array(block.table[:, start - shift : stop - shift])

    def _sparse(self, block: Prepared) -> Any:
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
    def from_json(cls, saved: dict[str, Any]) -> "Layout":
        features = tuple(map(Feature.from_json, saved["features"]))
        label = saved["label"] and Feature.from_json(saved["label"])
        return replace(cls(**saved), features=features, label=label)


_NULLS = pa.nulls(0)


def _every_cell(table: Any) -> Any:
    """As a sparse matrix that keeps its zeros: to XGBoost, an absent cell is missing."""
    rows, width = table.shape
    parts = (table.ravel(), np.tile(np.arange(width), rows), np.arange(rows + 1) * width)
    return sparse.csr_matrix(parts, table.shape)
