"""One set of columns and types for table files whose own differ."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from feedline.core.block import by_name
from feedline.core.column import is_text, without_views
from feedline.core.errors import DataError
from feedline.formats.types import cast


def unify(schemas: Sequence[pa.Schema]) -> dict[str, pa.DataType]:
    """For each column, the type that holds all its values exactly, where there is one."""
    seen: dict[str, list[pa.DataType]] = {}  # An extension type need not have a hash.
    for schema in schemas:
        for field in schema:
            if (kind := without_views(field.type)) not in seen.setdefault(field.name, []):
                seen[field.name].append(kind)
    unified = {}
    for name, types in seen.items():
        try:
            single = [pa.schema([(name, each)]) for each in types]
            widest = pa.unify_schemas(single, promote_options="permissive").types[0]
        except pa.ArrowException:
            continue
        if all(_holds(widest, each) for each in types):
            unified[name] = widest
    return unified


def _holds(wide: pa.DataType, narrow: pa.DataType) -> bool:
    """Arrow also promotes integers to floats, text to bytes, and uint64 to int64."""
    types = pa.types
    if wide == narrow or types.is_null(narrow):
        return True
    if types.is_struct(narrow):
        return all(_holds(wide.field(field.name).type, field.type) for field in narrow)
    if types.is_dictionary(narrow):
        return _holds(wide.value_type, narrow.value_type)
    if narrow.num_fields:
        return _holds(wide.field(0).type, narrow.field(0).type)
    kinds = (types.is_integer, types.is_floating, is_text)
    return narrow != pa.uint64() and all(is_kind(wide) == is_kind(narrow) for is_kind in kinds)


class Shape(NamedTuple):
    """The columns that a piece's blocks must have."""

    names: list[str]
    types: Mapping[str, pa.DataType]
    declared: Collection[str]
    """The columns whose type the user gave. The others only ever widen."""
    constants: Mapping[str, pa.Scalar]

    def conform(
        self, batch: pa.RecordBatch, where: Callable[[int], str], rows: int
    ) -> pa.RecordBatch:
        found = by_name(batch)
        arrays = []
        for name in self.names:
            if name in found:
                array = found[name]
            elif name in self.constants:
                array = pa.repeat(self.constants[name], rows)
            else:
                array = pa.nulls(rows, self.types.get(name, pa.null()))
            wanted = self.types.get(name)
            if array.type != wanted and name not in self.declared:
                schemas = [pa.schema([(name, each)]) for each in (array.type, wanted or pa.null())]
                wanted = unify(schemas).get(name) or without_views(array.type)
            if array.type != wanted:
                array, misfits = cast(name, array, wanted)
                if misfits:
                    raise DataError(f"read: {where(min(misfits))}: {misfits[min(misfits)]}.")
            arrays.append(array)
        return pa.RecordBatch.from_arrays(arrays, self.names)
