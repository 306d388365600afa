"""What one pass learns about prepared columns, and the layout that follows from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from feedline.errors import DataError, listed, warn
from feedline.tabular.conversion import Category, CellError, Vocabulary
from feedline.trees.layout import Feature, Layout, shape_of
from feedline.trees.roles import Roles

_MOST_CATEGORIES = 1 << 24
"""Codes reach XGBoost as `float32`, which counts no further."""
_MANY_CATEGORIES = 1000


@dataclass
class _Seen:
    kind: str | None = None
    width: int = 0
    rows: int = 0
    """Those of the blocks that had the column."""
    values: set[Category] = field(default_factory=set)

    def add(self, name: str, other: "_Seen") -> None:
        if self.kind and other.kind:
            Feature(name, self.kind, self.width).check(other.kind, other.width)
        self.kind, self.width = self.kind or other.kind, max(self.width, other.width)
        self.rows += other.rows
        self.values |= other.values


class Survey:
    def __init__(self) -> None:
        self.rows = 0
        self.columns: dict[str, _Seen] = {}
        self.gaps: set[str] = set()
        """Columns that some rows of a block lacked."""

    def add(self, rows: int, columns: Mapping[str, Any]) -> None:
        self.rows += rows
        for name, values in columns.items():
            seen = _Seen(*shape_of(values), rows)
            if seen.kind == "category":
                seen.values = set(values.dictionary.to_pylist())
            elif seen.kind == "sparse" and pa.types.is_integer(values.type.value_type):
                largest = pc.max(values.flatten()).as_py()
                seen.width = 0 if largest is None else largest + 1
            self.columns.setdefault(name, _Seen()).add(name, seen)

    @classmethod
    def merged(cls, surveys: Iterable["Survey"]) -> "Survey":
        whole = cls()
        for survey in surveys:
            whole.rows += survey.rows
            whole.gaps |= survey.gaps
            for name, seen in survey.columns.items():
                whole.columns.setdefault(name, _Seen()).add(name, seen)
        return whole

    def layout(self, operation: str, roles: Roles) -> Layout:
        """The layout of a new model. Vocabularies are sorted, so no order of rows shows in them."""
        for name in [*(roles.features or ()), *roles.categorical]:
            if name not in self.columns:
                raise CellError(name, "is named as a feature, but no row has it")
        names = roles.features_among(self.columns)
        features = []
        for name in sorted(names, key=lambda name: self.columns[name].kind == "sparse"):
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
        return Layout(
            tuple(features), label, roles.features is None, roles.base_margin, roles.missing
        )

    def check(self, layout: Layout, roles: Roles) -> None:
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

    def extended(self, layout: Layout) -> Layout:
        """The layout of an earlier model, with codes added for new categories."""
        features = (self._grown(f, self.columns.get(f.name, _Seen())) for f in layout.features)
        return replace(layout, features=tuple(features))

    def _grown(self, feature: Feature, seen: _Seen) -> Feature:
        known = feature.vocabulary
        values = [*known.values, *known.unknown(feature.name, seen.values)]
        if len(values) > _MOST_CATEGORIES:
            raise CellError(feature.name, f"has {len(values)} categories, and XGBoost takes 2**24")
        optional = feature.optional or seen.rows < self.rows or feature.name in self.gaps
        return replace(feature, vocabulary=Vocabulary(values), optional=optional)
