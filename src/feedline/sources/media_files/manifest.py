"""The base class for files that describe media: COCO's annotations and `metadata.csv`.

`read` goes through such files once, as the pipeline is built. So their rows are counted, a shuffle
permutes all of them, and every bad record is known from the start.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from feedline.data.block import Block, Columns
from feedline.data.origin import Origins
from feedline.data.refs import LazyBlock
from feedline.data.schema import ColumnNames, Projection, Schema, sampled_types
from feedline.data.stream import Position, Stream
from feedline.data.transform import ErrorPolicy, RowError
from feedline.errors import DataError, check_columns
from feedline.io.formats.base import Options
from feedline.io.stores.checksums import checksum
from feedline.io.stores.file import File
from feedline.order.hashing import Hashes, derive
from feedline.order.indices import Indices
from feedline.order.spec import OrderSpec
from feedline.plan.logical import Size
from feedline.plan.physical import Scope
from feedline.sources.files import Files
from feedline.sources.random_access import RandomAccess

_SAMPLE_ROWS = 256


class BadRecord(NamedTuple):
    file: int
    offset: int
    """As `whereabouts` takes it."""
    reason: str


class ManifestRecords(NamedTuple):
    """What going through the files has found."""

    names: Sequence[str]
    """The columns' names."""
    file: Indices
    offset: Indices
    """Where each row lies: at this offset in its `file`."""
    bad: Sequence[BadRecord]


class Manifest(RandomAccess, Files):
    """A subclass finds the `ManifestRecords` of its files, and implements `fetch`."""

    def __init__(
        self,
        files: Sequence[File],
        kind: str,
        selected: ColumnNames,
        options: Options,
        policy: ErrorPolicy,
        records: ManifestRecords,
    ) -> None:
        super().__init__(files, kind, selected, {})
        self._options, self._policy, self._records = options, policy, records
        self._names = np.array([derive(file.name) for file in files], np.uint64)
        self._bad = sorted(records.bad, key=lambda record: record[:2])
        self._refuse_bad_records()
        check_columns("read", selected or (), records.names or None)

    @abstractmethod
    def fetch(self, index: Indices, needed: Projection) -> Columns:
        """These rows, with at least the needed columns. Mutable cells are copies."""

    def block(self, index: Indices, projection: Projection, pass_seed: int) -> Block:
        needed = self.needed(projection)
        block = Block(self.fetch(index, needed), self.origins_of(index, pass_seed)).only(needed)
        names = self.selected_among(needed)
        return block.select(names) if names else block

    def origins_of(self, index: Indices, pass_seed: int) -> Origins:
        file, offset = self._records.file[index], self._records.offset[index]
        return Origins.across(self.first_file + file, self._names[file], offset, pass_seed)

    @cached_property
    def schema(self) -> Schema:
        first = self.block(np.arange(min(self.count(), _SAMPLE_ROWS)), None, 0)
        types = sampled_types([(dict(first.columns), len(first))])
        return Schema(self.selected or tuple(self._records.names) or None, types=types)

    def arguments(self) -> dict[str, Any]:
        return {**vars(self._options), **self._policy.arguments, "rows": self._digest}

    def _signature_of(self, files: Sequence[File]) -> str:
        return f"{super()._signature_of(files)}, {self.count()} rows {self._digest:08x}"

    def open(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        for file, offset, reason in () if position else self._bad:
            place = (self.first_file + file, offset)
            scope.run.metrics.log_error(RowError(0, place, "read", reason, self._policy))
        return super().open(scope, projection, position)

    def all_rows(self, scope: Scope, projection: Projection) -> LazyBlock:
        return _ManifestRows(self, scope, projection)

    def count(self) -> int:
        return len(self._records.file)

    def size(self, order: OrderSpec) -> Size:
        return Size(self.count(), order.tree_row_bytes + self.stored_bytes // max(1, self.count()))

    @property
    def _digest(self) -> int:
        """A digest of which rows exist, since that also depends on which media files do."""
        return checksum(self._records.offset.astype("<i8").data)

    def _refuse_bad_records(self) -> None:
        bad, policy = self._bad, self._policy
        if bad and policy.on_error == "raise":
            others = f" There are {len(bad):,} bad records in all." * (len(bad) > 1)
            advice = f"{others} {policy.remedy}"
        elif policy.max_errors is not None and len(bad) > policy.max_errors:
            advice = f" There are {len(bad):,} bad records, and max_errors={policy.max_errors}."
        else:
            return
        (place,) = self.places(bad[0].file, [bad[0].offset])
        raise DataError(f"read: {place}: {bad[0].reason}.{advice}".rstrip())


class _ManifestRows(LazyBlock):
    """All rows of a pass."""

    def __init__(self, source: Manifest, scope: Scope, projection: Projection) -> None:
        self._source, self._projection, self._pass_seed = source, projection, scope.pass_seed
        self.row_bytes = source.size(scope.order).row_bytes

    def keys(self, index: Indices) -> Hashes:
        return self._source.origins_of(index, self._pass_seed).keys

    def take(self, index: Indices) -> Block:
        return self._source.block(index, self._projection, self._pass_seed)
