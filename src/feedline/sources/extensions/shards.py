"""What the counted and the streamed source of an extension have in common.

feedline plans an extension's shards as if they were files, with row numbers for offsets.
"""

import copy
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa

from feedline import ext
from feedline.data.block import by_name, filled_cells, names_in
from feedline.data.column import Column, cells
from feedline.data.origin import Origin
from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.data.transform import ErrorPolicy, Identity
from feedline.errors import (
    ArgumentError,
    DataError,
    NotFoundError,
    StateError,
    check_columns,
    listed,
)
from feedline.ext.registry import check_named
from feedline.io.formats.base import Parsed
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import File, Store, for_each
from feedline.order.hashing import derive
from feedline.order.spec import ORDER_1, OrderSpec
from feedline.plan.logical import Size
from feedline.plan.read import RowSource
from feedline.sources.extensions.cursor import ShardCursor, blamed_on
from feedline.sources.files import Files, spread, unknown_column
from feedline.sources.objects.base import Content, DataLocation, PythonSource
from feedline.sources.objects.values import stored_bytes
from feedline.sources.streamed.chunks import Parser

_SAMPLE_BYTES = 8 << 20
"""The most that is sampled of one shard. It shapes the order, so it must not change."""


@dataclass(frozen=True)
class ReadSettings:
    """What `read` or `source` was told, besides the extension itself."""

    selected: ColumnNames
    policy: ErrorPolicy
    types: Mapping[str, pa.DataType]
    root: str = ""
    """The folder that the shards' names start from, if they lie in one."""
    context: StorageContext | None = None
    remote: bool = False
    stored: object = None
    """What tells a cache whether the data has changed."""
    partitions: Mapping[str, Sequence[Any]] | None = None
    guessed: bool = False
    """Whether the extension was chosen without a `format` argument."""
    pinned: bool = False
    """Whether the user chose the revision. A saved state then cannot change it."""


@dataclass(frozen=True)
class _NoStore:
    """The store of the file that stands for a shard. feedline itself reads no bytes from it."""

    remote: bool
    context: StorageContext


class FormatSource(ext.Source):
    """A `Format`, as a source that has a shard for each file."""

    def __init__(self, format: ext.Format, files: Sequence[File]) -> None:
        self.format, self._files = format, files
        self.name, self.version = format.name, format.version

    def shards(self) -> list[ext.Shard]:
        return [ext.Shard(f.name, nbytes=f.size, details=ext.File(f)) for f in self._files]

    def read(self, shard: ext.Shard, start: int, stop: int | None, columns: object) -> ext.Rows:
        """It always starts at row 0. The cursor passes over the rows before `start`."""
        return self.format.read(shard.details)


class ShardFiles(Files):
    """An extension's source, with a `File` standing in for each shard."""

    data_lies: DataLocation = "behind code"

    def __init__(
        self, source: ext.Source, shards: Sequence[ext.Shard], settings: ReadSettings
    ) -> None:
        self.extension, self.shards, self.settings = source, shards, settings
        store = _NoStore(source.remote or settings.remote, settings.context or StorageContext())
        prefix = f"{settings.root}/" if settings.root else ""
        files = [File(cast(Store, store), prefix + s.name, s.name, s.nbytes) for s in shards]
        Files.__init__(self, files, source.name, settings.selected, settings.partitions or {})
        self._take_sample()
        # Sizes weigh the shards, so one that states none gets an estimate.
        self.files = [replace(f, size=self._weight(s)) for f, s in zip(files, shards, strict=True)]

    @property
    def schema(self) -> Schema:
        return Schema(self.selected or self._names, types=self._types)

    def describe(self) -> str:
        revision = self.extension.revision
        at = "" if revision is None else f" at revision {revision}"
        return f"read({len(self.shards):,} {self.kind} shard{'s' * (len(self.shards) != 1)}{at})"

    def arguments(self) -> dict[str, Any]:
        return {"types": self.settings.types, **self.settings.policy.arguments}

    def identity(self) -> Identity:
        """A user's extension also counts by its code, and a built-in one only by its version."""
        own = type(self.content()).__module__.startswith("feedline.")
        arguments = {
            "format": (self.kind, self.extension.version),
            "revision": self.extension.revision,
            "shards": [(shard.name, shard.rows, shard.nbytes) for shard in self.shards],
            "stored": self.settings.stored,
            "code": None if own else Content(cast(PythonSource, self)),
            "columns": self.selected,
            **self.arguments(),
        }
        return Identity("extension", arguments, self._signature)

    def content(self) -> object:
        """As `PythonSource.content`."""
        return self.extension.format if isinstance(self.extension, FormatSource) else self.extension

    def signature(self) -> str:
        return self._signature

    @cached_property
    def _signature(self) -> str:
        digest = derive(*(word for shard in self.shards for word in _signature_words(shard)))
        mode = "counted" if self.counted else "streamed"
        return (
            f"{self._signature_start}{self._revision_text}{len(self.shards)} {mode}, {digest:016x})"
        )

    def as_saved(self, signature: str) -> RowSource:
        """The source at the revision that a saved signature names, unless the user chose one."""
        if self.settings.guessed and re.match(r"read\(\d+ parquet, ", signature):
            raise StateError(
                f"The state was saved while every Parquet file in {self.settings.root} was read, "
                "whatever the table's log said. Only its current rows are read now, so the "
                'position means nothing. To finish that run, pass format="parquet" to read, '
                "and if the table has been written to since, the list of the files that it had."
            )
        found = re.match(
            rf"{re.escape(self._signature_start)}revision (-?\d+|'[^']*'), ", signature
        )
        if not found or self.settings.pinned or self._signature.startswith(found[0]):
            return self
        revision = unquote(found[1][1:-1]) if found[1].startswith("'") else int(found[1])
        try:
            source = at_revision(self.extension, revision, self.settings.root)
            saved = type(self)(source, checked_shards(source, self.settings.root), self.settings)
        except (DataError, NotFoundError, ArgumentError) as error:
            raise StateError(
                f"The state was saved at revision {revision!r}, which cannot be read now: {error}"
            ) from error
        saved.first_file = self.first_file  # Media steps know a source by it.
        return saved

    @property
    def _signature_start(self) -> str:
        return f"read({self.kind} v{self.extension.version}, "

    @property
    def _revision_text(self) -> str:
        """An integer as it is, and a string in quotes."""
        if (revision := self.extension.revision) is None:
            return ""
        text = repr(quote(revision, safe="")) if isinstance(revision, str) else revision
        return f"revision {text}, "

    def size(self, order: OrderSpec) -> Size:
        return self.size_of(order, None)

    def size_of(self, order: OrderSpec, projection: Projection) -> Size:
        row_bytes = self.stored_bytes / max(1, self._rows) * self._byte_share(projection)
        return Size(self._rows, max(1, int(row_bytes)))

    def row_bytes(self, file: int, projection: Projection) -> float:
        """The size of a row of one shard, which may be far larger than in the sample."""
        rows = self.shards[file].rows
        whole = self.files[file].size / rows if rows else self._sampled_row_bytes
        return max(1, whole * self._byte_share(projection))

    def shuffled_bytes(self) -> float:
        return math.inf

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        return Files.origins(self, file, offsets)  # Not by bytes, as in `StreamedFiles`.

    def whereabouts(self, file: int, offsets: Sequence[int]) -> list[tuple[str, str | None]]:
        return Files.whereabouts(self, file, offsets)

    def folders(self) -> dict[int, str]:
        """Relative paths start beside the row's file, or for a source at its folder."""
        if isinstance(self.extension, FormatSource):
            return super().folders()
        return {self.first_file: self.settings.root} if self.settings.root else {}

    def shuffle_advice(self) -> str | None:
        return "write more, smaller shards"

    def cursor(
        self, file: int, start: int, stop: int | None, needed: Projection, *, in_run: bool = True
    ) -> ShardCursor:
        names = self.extension.columns
        if names is not None:
            # Which rows are skipped must not depend on which columns later steps use.
            skips = self.settings.policy.on_error != "raise"
            wanted = self.needed(None if skips else needed)
            kept = [n for n in names if wanted is None or n in wanted or n in self.settings.types]
            names = kept or list(names[:1])
        number = self.file_number(file) if in_run else None
        path = self.files[file].path
        first = 0 if isinstance(self.extension, FormatSource) else start
        cursor = ShardCursor(self.extension, self.shards[file], (first, stop), names, path, number)
        cursor.skip_to(start)
        return cursor

    def parser(self, file: int, needed: Projection, pass_seed: int) -> Parser:
        always = self.selected_among(needed)
        types, name = self.settings.types, self.files[file].name
        constants = self.constants(file, needed)
        return Parser(
            self.file_number(file), name, pass_seed, types, constants, needed, needed, always
        )

    def chunk(self, parsed: Parsed) -> Callable[[], Parsed]:
        """Rows as a chunk for `parser`, which applies `types` only to columns in a dict."""
        if self.settings.types and not isinstance(parsed.data, dict):
            parsed = parsed._replace(data=by_name(parsed.data))
        return partial(copy.copy, parsed)

    def _take_sample(self) -> None:
        """The first rows of a few shards decide the types, and how large a row is taken to be."""
        filled = [number for number, shard in enumerate(self.shards) if shard.rows != 0]
        some = [filled[at] for at in spread(len(filled), ORDER_1.sample_files)] if filled else []
        numbers = {self.files[number].name: number for number in some}
        sampled = for_each(
            lambda f: self._first_rows(numbers[f.name]), [self.files[n] for n in some]
        )
        blocks = [(data, len(offsets)) for parts in sampled for data, offsets, _ in parts]
        self._column_bytes: Counter[str] = Counter()
        for data, _ in blocks:
            self._column_bytes.update({n: _bytes_of(v) for n, v in filled_cells(data).items()})
        rows = sum(rows for _, rows in blocks)
        self._sampled_row_bytes = max(1, self._column_bytes.total() // max(1, rows))
        declared = self.extension.columns
        self._names = None if declared is None else tuple(declared)
        check_columns("read", [*(self.selected or ()), *self.settings.types], self._names)
        self._types = self._column_types(blocks, self.settings.types)
        self._check_selected({name for data, _ in blocks for name in names_in(data)})

    def _first_rows(self, file: int) -> list[Parsed]:
        """Take twice as many rows each time, so that few are read if each is a whole video."""
        rows = self.shards[file].rows
        stop = None if rows is None else min(rows, ORDER_1.sample_rows)
        cursor = self.cursor(file, 0, stop, None, in_run=False)
        parts, nbytes = [], 0
        try:
            while not cursor.ended and cursor.row < ORDER_1.sample_rows and nbytes < _SAMPLE_BYTES:
                parts.append(cursor.take(max(1, cursor.row)))
                nbytes += sum(map(_bytes_of, filled_cells(parts[-1].data).values()))
            return parts
        finally:
            cursor.close()

    def _check_selected(self, seen: set[str]) -> None:
        """If the source declares no columns, check `columns` against those of the sample."""
        known = [*seen, *self.partitions, *self.settings.types]
        for name in self.selected or () if seen and self._names is None else ():
            if name not in known:
                raise unknown_column(name, sorted(known), certain=False)

    def _weight(self, shard: ext.Shard) -> int:
        if shard.rows is None:
            return shard.nbytes or ORDER_1.text_fragment_bytes
        return max(shard.nbytes, shard.rows * self._sampled_row_bytes) if shard.rows else 0

    @cached_property
    def _rows(self) -> int:
        pairs = zip(self.shards, self.files, strict=True)
        return sum(
            f.size // self._sampled_row_bytes if s.rows is None else s.rows for s, f in pairs
        )

    def _byte_share(self, projection: Projection) -> float:
        """The part of a row that the needed columns take, of those that were sampled."""
        if (needed := self.needed(projection)) is None:
            return 1
        return sum(self._column_bytes[n] for n in needed) / max(1, self._column_bytes.total())


def at_revision(source: ext.Source, revision: int | str, root: str) -> ext.Source:
    if type(source).at is ext.Source.at:
        raise ArgumentError(f"read: revision is {revision!r}, but {source.name} has no revisions.")
    with blamed_on(root or source.name):
        return source.at(revision)


def checked_shards(source: ext.Source, root: str) -> list[ext.Shard]:
    check_named(source)
    if not isinstance(source.revision, int | np.integer | str | None):
        raise ArgumentError(
            f"{type(source).__name__}.revision must be an integer or a string, which a state can "
            f"hold, but it is {source.revision!r:.60}."
        )
    place = root or source.name
    with blamed_on(place):
        shards = list(source.shards())
    for shard in shards:
        if problem := _problem_of(shard):
            raise ArgumentError(f"{type(source).__name__}.shards: {problem}: {shard!r:.200}.")
    if twice := [name for name, count in Counter(s.name for s in shards).items() if count > 1]:
        raise DataError(f"read: {place}: several shards have the name {listed(twice, 3)}.")
    return shards


def _problem_of(shard: object) -> str | None:
    if not isinstance(shard, ext.Shard) or not isinstance(shard.name, str):
        return "each must be a Shard, with a string as its name"
    counts = (0 if shard.rows is None else shard.rows, shard.nbytes)
    if not all(isinstance(count, int | np.integer) and count >= 0 for count in counts):
        return "rows and nbytes must be integers of at least 0"
    starts = shard.starts
    ascend = starts.step > 0 if isinstance(starts, range) else (np.diff(starts) > 0).all()
    if len(starts) and not (ascend and starts[0] >= 0 and starts[-1] < (shard.rows or 0)):
        return "starts must ascend, and lie below rows"
    return None


def _signature_words(shard: ext.Shard) -> list[int | str]:
    """Everything about a shard that shapes the order."""
    starts = () if len(shard.starts) == shard.rows else shard.starts
    return [shard.name, *map(int, (shard.rows or 0, shard.nbytes, len(shard.starts), *starts))]


def _bytes_of(values: Column) -> int:
    """A column's size. It shapes the order, and Arrow's `nbytes` differs between versions."""
    if isinstance(values, np.ndarray):
        return values.nbytes
    if isinstance(values, pa.Array) and pa.types.is_primitive(values.type):
        return 0 if pa.types.is_null(values.type) else len(values) * int(values.type.bit_width) // 8
    return stored_bytes(cells(values))
