"""What each column is for, and the transform that brings it into the form for that.

After it a column is one of: a `float32` array, a dictionary array, Arrow nulls (whose kind only
other blocks can tell), one of the two lists of sparse features, a struct of sparse vectors, or an
array on a device.
"""

import math
import numbers
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data import column
from feedline.data.block import Block
from feedline.data.column import Column, on_device
from feedline.data.schema import Projection, Schema
from feedline.data.spark_vectors import VectorError, Vectors, are_vectors
from feedline.data.stacked import side_by_side
from feedline.data.transform import Identity, Outcome
from feedline.errors import ArgumentError, check_columns, no_such_column, warn
from feedline.tabular.conversion import (
    CellError,
    Conversion,
    as_categories,
    as_numbers,
    check_cells,
    in_one_type,
    is_sequence,
    names_of,
)
from feedline.trees.matrices.builders import CPU, Builder, builder_claiming

SPARSE = ("indices", "values")
GAP = "\0"
"""A column named `GAP + name` holds nulls, and says that some rows lacked the feature `name`."""
_LIBSVM_EXTRAS = ("qid", "weight")
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_WIDEST_DENSE = 1024
"""Longer vectors of Spark's stay sparse. Those of hashed words have 262,144 places."""


def is_unnamed_index(name: str) -> bool:
    """pandas stores it under such a name, which stays with it through other tools."""
    return name.startswith("__") and _UNNAMED_INDEX.fullmatch(name) is not None


@dataclass(frozen=True)
class Roles:
    """Which column is the label, which are features, and so on. Checkpoints store these fields."""

    label: str | None = None
    features: tuple[str, ...] | None = None
    """None stands for every column that has no other role."""
    weight: str | None = None
    group: str | None = None
    base_margin: str | None = None
    categorical: tuple[str, ...] = ()
    sparse: tuple[str, ...] = SPARSE
    missing: float | None = None

    @classmethod
    def checked(
        cls,
        label: str | None,
        features: Iterable[str] | None,
        weight: str | None,
        group: str | None,
        base_margin: str | None,
        categorical: Iterable[str],
        sparse: Iterable[str],
        missing: float | None,
    ) -> "Roles":
        if missing is not None and not isinstance(missing, numbers.Real):
            raise ArgumentError(f"missing must be a number, but it is {missing!r}.")
        roles = cls(
            label,
            None if features is None else names_of("features", features),
            weight,
            group,
            base_margin,
            names_of("categorical", categorical),
            names_of("sparse", sparse),
            None if missing is None or math.isnan(missing) else float(missing),
        )
        if len(roles.sparse) != 2:
            raise ArgumentError(f"sparse must name indices and values, but it is {sparse!r}.")
        if roles.features == ():
            raise ArgumentError("features is empty. Leave it out to use all other columns.")
        given = {"label": label, "weight": weight, "group": group, "base_margin": base_margin}
        taken = dict.fromkeys(roles.features or (), "a feature")
        for role, name in given.items():
            if not isinstance(name, str) and (name is not None or role == "label"):
                raise ArgumentError(f"{role} must be a column name, but it is {name!r:.60}.")
            if name in taken:
                raise ArgumentError(f"The column {name!r} cannot be both {taken[name]} and {role}.")
            taken |= {name: role} if name else {}
        return roles

    @property
    def others(self) -> dict[str, str]:
        """The role of each column that is no feature."""
        names = (self.label, self.weight, self.group, self.base_margin)
        roles = ("label", "weight", "group", "base margin")
        return {name: role for name, role in zip(names, roles, strict=True) if name is not None}

    def features_among(self, names: Collection[str]) -> list[str]:
        if self.features is not None:
            return [name for name in self.features if name in names]
        # A LibSVM file's query ids and weights would let the model cheat, as would rows' numbers.
        extras = _LIBSVM_EXTRAS if all(name in names for name in self.sparse) else ()
        indexes = (n for n in names if is_unnamed_index(n) and n not in self.categorical)
        others = {*self.others, *extras, *indexes}
        return [name for name in names if name not in others]

    def warn_of_indexes(self, schema: Schema) -> None:
        """Warn of a named pandas index. It stays a feature, since it may be meant as one."""
        indexes = [name for name, each in schema.types.items() if each.pandas_index]
        for name in self.features_among(indexes) if self.features is None else ():
            if name not in self.categorical and name in (schema.names or [name]):
                warn(
                    f"Column {name!r} is the index of a pandas frame, and is taken for a feature. "
                    "If it only names the rows, drop it. To confirm it, list it in features=."
                )

    def check(self, operation: str, known: Collection[str] | None) -> None:
        check_columns(operation, [*self.others, *(self.features or ()), *self.categorical], known)


class PrepareColumns(Conversion):
    """Brings each column into the form that its role needs.

    A feature that a row lacks is missing there. Whether every row lacks it shows only at the end.
    """

    def __init__(self, operation: str, roles: Roles) -> None:
        self.name, self.roles = operation, roles
        self.reads = frozenset(roles.others)

    def identity(self) -> Identity:
        return Identity(self.name, {"roles": self.roles}, None)

    def needs(self, projection: Projection) -> Projection:
        features = self.roles.features
        return None if features is None else frozenset([*features, *self.roles.others])

    def run(self, block: Block) -> Outcome:
        return self.apply(block)

    def convert(self, block: Block) -> dict[str, Column]:
        roles, given = self.roles, block.present()
        names = roles.features_among(given)
        prepared = _sparse(given, *roles.sparse) if set(roles.sparse) <= set(names) else {}
        for name in names:
            if name not in prepared:
                prepared[name] = self._feature(name, given[name])
            if block.first_without(name) is not None:
                prepared[GAP + name] = pa.nulls(len(block))
        for name, role in roles.others.items():
            if name not in given:
                raise CellError(name, f"is the {role}, but {no_such_column(name, given)}")
            prepared[name] = self._other(name, role, given[name])
        return prepared

    def _feature(self, name: str, values: Column) -> Column:
        if on_device(values):
            return values
        if are_vectors(values):
            values = _of_vectors(name, values, self.roles.missing)
            if isinstance(values, pa.Array):
                return values
        array = values if isinstance(values, np.ndarray) else in_one_type(name, values)
        if name in self.roles.categorical or _is_categorical(array):
            return as_categories(name, values)
        if isinstance(array, pa.Array) and array.null_count == len(array):
            return pa.nulls(len(array))  # Writers give such a column any type, and lists no width.
        numbers = _flat(as_numbers(name, array, np.float32))
        if self.roles.missing is None:
            return numbers
        return np.where(numbers == np.float32(self.roles.missing), np.float32("nan"), numbers)

    def _other(self, name: str, role: str, values: Column) -> Column:
        if on_device(values):
            return values
        array = in_one_type(name, values)
        absent = f"is the {role}, but is null or NaN here. Drop such rows with filter"
        if role == "group" or (role == "label" and self._has_classes(name, array.type)):
            categories = as_categories(name, values)
            check_cells(name, categories.is_null().to_numpy(zero_copy_only=False), absent)
            return categories
        numbers = _flat(as_numbers(name, array, np.float32))
        check_cells(name, np.isnan(numbers), absent)
        if role == "weight":
            if numbers.ndim > 1:
                raise CellError(name, "is the weight, but holds lists. Give one number a row")
            check_cells(name, numbers < 0, "is the weight, but is negative here")
        return numbers

    def _has_classes(self, name: str, kind: pa.DataType) -> bool:
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return name in self.roles.categorical or column.is_text(kind)


def prepare_device_columns(columns: dict[str, Any], roles: Roles, builder: Builder) -> Builder:
    """What `PrepareColumns` left undone for columns on a device. They may choose the builder."""
    for name in [name for name, values in columns.items() if on_device(values)]:
        if not builder.claims(columns[name]):
            if builder is not CPU or (chosen := builder_claiming(columns[name])) is None:
                raise CellError(
                    name, f"is a {type(columns[name]).__name__}, which no builder takes"
                )
            builder = chosen
        array = _flat(builder.array(columns[name]))
        if name == roles.group or name in roles.categorical:
            array = as_categories(name, builder.host(array))  # Vocabularies are on the host.
        elif name in roles.others:
            check_cells(
                name, ~np.isfinite(array), f"is the {roles.others[name]}, but is not finite"
            )
        elif roles.missing is not None:
            array = np.where(array == roles.missing, np.float32("nan"), array)
        columns[name] = array
    return builder


def _is_categorical(values: Any) -> bool:
    kind = getattr(values, "type", None)
    return kind is not None and (pa.types.is_dictionary(kind) or column.is_text(kind))


def _flat(numbers: Any) -> Any:
    return numbers.reshape(len(numbers), -1) if numbers.ndim > 2 else numbers


def _of_vectors(name: str, values: Column, missing: float | None) -> Column:
    """A matrix, or sparse vectors. Spark stores a row either way, so no zero is kept in those."""
    try:
        vectors = Vectors.of(values)
    except VectorError as error:
        raise CellError(name, str(error), error.row) from None
    if not vectors.present.any():
        return pa.nulls(len(values))
    if vectors.size <= _WIDEST_DENSE:
        return vectors.dense(np.float32)
    try:
        numbers = as_numbers(name, vectors.values, np.float32)
    except CellError as error:
        error.row = int(vectors.rows[error.row])
        raise
    if missing is not None:
        numbers = np.where(numbers == np.float32(missing), np.float32(0), numbers)
    return vectors._replace(values=numbers).sparse()


def _sparse(given: Mapping[str, Column], index_name: str, value_name: str) -> dict[str, Column]:
    """Both columns as lists without nulls, in ascending order of index. Empty if they are none."""
    if on_device(given[index_name]):
        return {}
    indices, values = (in_one_type(name, given[name]) for name in (index_name, value_name))
    if not is_sequence(indices.type) or not is_sequence(values.type):
        return {}
    lengths, others = (pc.list_value_length(a).fill_null(0).to_numpy() for a in (indices, values))
    check_cells(index_name, lengths != others, f"differs in length from {value_name!r}")
    offsets = np.append(0, np.cumsum(lengths))
    rows = np.repeat(np.arange(len(lengths)), lengths)
    try:
        places = as_numbers(index_name, indices.flatten(), np.float64)
        numbers = as_numbers(value_name, values.flatten(), np.float32)
        unfit = ~((places >= 0) & (places < 2**31) & (places == np.floor(places)))
        check_cells(index_name, unfit, "holds an index that is no integer from 0 to 2**31 - 1")
        keys = (rows << 31) + places.astype(np.int64)
        if (np.diff(keys) <= 0).any():  # XGBoost bisects a row's indices without checking.
            order = np.argsort(keys)
            places, numbers = places[order], numbers[order]
            check_cells(index_name, np.diff(keys[order]) == 0, "holds an index twice")
    except CellError as error:
        error.row = int(rows[error.row]) if len(rows) else 0
        raise
    return {
        index_name: pa.LargeListArray.from_arrays(offsets, places.astype(np.int32)),
        value_name: pa.LargeListArray.from_arrays(offsets, numbers),
    }


class PreparedBlock(NamedTuple):
    """Columns that have been through `PrepareColumns`, without their origins.

    Features that are single numbers may lie side by side in `table`. If those turn out to be all
    the features, XGBoost reads it as it is, and no pass copies a value.
    """

    rows: int
    rest: Mapping[str, Any]
    names: tuple[str, ...] = ()
    table: Any = None

    @classmethod
    def packed(
        cls, rows: int, columns: Mapping[str, Any], others: Collection[str]
    ) -> "PreparedBlock":
        numbers = {
            name: values
            for name, values in columns.items()
            if name not in others and isinstance(values, np.ndarray) and values.ndim == 1
        }
        if not numbers:
            return cls(rows, columns)
        rest = {name: values for name, values in columns.items() if name not in numbers}
        # Row by row, which XGBoost bins about 15% faster than column by column.
        side_by_side(list(numbers.values()), table := np.empty((rows, len(numbers)), np.float32))
        return cls(rows, rest, tuple(numbers), table)

    def slice(self, start: int, stop: int) -> "PreparedBlock":
        rest = {name: values[start:stop] for name, values in self.rest.items()}
        return PreparedBlock(
            stop - start, rest, self.names, self.table[start:stop] if self.names else None
        )
