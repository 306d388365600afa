"""The base classes of the sources that read Python objects."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from feedline.data.block import Block, Columns, filled_cells
from feedline.data.origin import Origin, Origins
from feedline.data.refs import LazyBlock
from feedline.data.schema import ColumnNames, Projection, Schema, sampled_types
from feedline.data.transform import Identity
from feedline.order.indices import Indices
from feedline.order.spec import PYTHON_FILE, OrderSpec
from feedline.plan.logical import Size
from feedline.plan.physical import Scope
from feedline.plan.read import RowSource
from feedline.sources.class_names import ClassNames
from feedline.sources.objects.values import stored_bytes
from feedline.sources.random_access import RandomAccess

DataLocation: TypeAlias = Literal["here", "behind code", "in an engine"]

_FEW_ROWS, _SAMPLE_ROWS, _SAMPLE_BYTES = 4, 1024, 512 << 10
"""The least and the most rows, and about the most bytes, that decide the types of the columns."""


class PythonSource(RowSource):
    """A source that reads an object which was given to `fl.source`."""

    kind: str
    """The kind of object, by the name under which `cache/format1.py` knows it."""
    selected: ColumnNames = None
    """The `columns` argument, where that does more than choose among the data's columns."""
    data_lies: DataLocation = "here"
    """Whether the source holds its data, which decides how a cache can notice a change in it."""
    classes: ClassNames | None = None
    """The names of classes that the object itself states."""

    @abstractmethod
    def content(self) -> object:
        """What the user gave: the data, or the code that makes it."""

    @abstractmethod
    def signature(self) -> str:
        """The text by which a saved state recognizes the source."""

    def identity(self) -> Identity:
        arguments = {"obj": Content(self), "columns": self.schema.names, "selected": self.selected}
        return Identity("source", arguments, self.signature(), {"kind": self.kind})

    def class_names(self) -> ClassNames:
        return dict(self.classes or {})

    def describe(self) -> str:
        return self.signature()

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        return [Origin(PYTHON_FILE, offset) for offset in offsets]

    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        return [f"row {offset} of the source" for offset in offsets]


class Content(NamedTuple):
    """Stands for `source.content()` in an identity, since getting that may run the user's code."""

    source: PythonSource


class RandomAccessObject(RandomAccess, PythonSource):
    """An object that has a length, and gives any of its rows by index."""

    def __init__(self, length: int, names: ColumnNames) -> None:
        self._length, self._names = length, names
        self._sizes: dict[OrderSpec, Size] = {}

    @abstractmethod
    def fetch(self, index: Indices, projection: Projection) -> Columns:
        """The rows at these indices. They share nothing mutable with the user's object."""

    @abstractmethod
    def row_bytes(self, order: OrderSpec) -> int:
        """The estimated size of a row. It shapes the order."""

    @cached_property
    def schema(self) -> Schema:
        if self.pending or not self._length:  # The user's code would have to run.
            return Schema(self._names)
        few = np.arange(min(self._length, _FEW_ROWS))
        nbytes = 1 + stored_bytes(filled_cells(self.fetch(few, None)))
        rows = min(self._length, _SAMPLE_ROWS, max(_FEW_ROWS, _SAMPLE_BYTES * len(few) // nbytes))
        return Schema(self._names, types=sampled_types([(self.fetch(np.arange(rows), None), rows)]))

    def signature(self) -> str:
        return f"source({self._length} rows)"

    def count(self) -> int:
        return self._length

    def size(self, order: OrderSpec) -> Size:
        if order not in self._sizes:
            self._sizes[order] = Size(self._length, self.row_bytes(order))
        return self._sizes[order]

    def all_rows(self, scope: Scope, projection: Projection) -> LazyBlock:
        return _ObjectRows(self, scope, projection)


class _ObjectRows(LazyBlock):
    def __init__(self, source: RandomAccessObject, scope: Scope, projection: Projection) -> None:
        self._source, self._pass_seed, self._projection = source, scope.pass_seed, projection
        # Where a transform makes the rows, the source gives only their indices.
        self.row_bytes = 0 if source.pending else source.size(scope.order).row_bytes

    def take(self, index: Indices) -> Block:
        origins = Origins.of(self._source.first_file, PYTHON_FILE, index, self._pass_seed)
        return Block(self._source.fetch(index, self._projection), origins)
