"""An extension's source as feedline plans it: its shards stand for files, and rows for offsets."""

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
from feedline.plan.read import Source
from feedline.sources.extensions.cursor import Cursor, blamed_on
from feedline.sources.files import Files, spread, unknown_column
from feedline.sources.objects.base import Content, DataLocation, PythonSource
from feedline.sources.objects.values import stored_bytes
from feedline.sources.streamed.chunks import Parser

_SAMPLE_BYTES = 8 << 20
"""Of a shard. It shapes the order, and so must stay."""


@dataclass(frozen=True)
class Setting:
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
    """No `format` was given."""
    pinned: bool = False
    """The user chose the revision, so a state does not."""


@dataclass(frozen=True)
class _NoStore:
    """A shard has no bytes that feedline could read."""

    remote: bool
    context: StorageContext


class OfFiles(ext.Source):
    """A `Format`, as a source that has a shard for each file."""

    def __init__(self, format: ext.Format, files: Sequence[File]) -> None:
        self.format, self._files = format, files
        self.name, self.version = format.name, format.version

    def shards(self) -> list[ext.Shard]:
        return [ext.Shard(f.name, nbytes=f.size, details=ext.File(f)) for f in self._files]

    def read(self, shard: ext.Shard, start: int, stop: int | None, columns: object) -> ext.Rows:
        """From the file's start: the cursor passes over the rows before `start`."""
        return self.format.read(shard.details)


class ShardFiles(Files):
    data_lies: DataLocation = "behind code"

    def __init__(self, source: ext.Source, shards: Sequence[ext.Shard], setting: Setting) -> None:
        self.extension, self.shards, self.setting = source, shards, setting
        store = _NoStore(source.remote or setting.remote, setting.context or StorageContext())
        prefix = f"{setting.root}/" if setting.root else ""
        files = [File(cast(Store, store), prefix + s.name, s.name, s.nbytes) for s in shards]
        Files.__init__(self, files, source.name, setting.selected, setting.partitions or {})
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
        return {"types": self.setting.types, **self.setting.policy.arguments}

    def identity(self) -> Identity:
        """The code of feedline's own readers is known by their name and version alone."""
        own = type(self.content()).__module__.startswith("feedline.")
        arguments = {
            "format": (self.kind, self.extension.version),
            "revision": self.extension.revision,
            "shards": [(shard.name, shard.rows, shard.nbytes) for shard in self.shards],
            "stored": self.setting.stored,
            "code": None if own else Content(cast(PythonSource, self)),
            "columns": self.selected,
            **self.arguments(),
        }
        return Identity("extension", arguments, self._signature)

    def content(self) -> object:
        """As `PythonSource.content`."""
        return self.extension.format if isinstance(self.extension, OfFiles) else self.extension

    def signature(self) -> str:
        return self._signature

    @cached_property
    def _signature(self) -> str:
        digest = derive(*(word for shard in self.shards for word in _words(shard)))
        mode = "counted" if self.counted else "streamed"
        return (
            f"{self._signature_start}{self._revision_text}{len(self.shards)} {mode}, {digest:016x})"
        )

    def as_saved(self, signature: str) -> Source:
        if self.setting.guessed and re.match(r"read\(\d+ parquet, ", signature):
            raise StateError(
                f"The state was saved while every Parquet file in {self.setting.root} was read, "
                "whatever the table's log said. Only its current rows are read now, so the "
                'position means nothing. To finish that run, pass format="parquet" to read, '
                "and if the table has been written to since, the list of the files that it had."
            )
        found = re.match(
            rf"{re.escape(self._signature_start)}revision (-?\d+|'[^']*'), ", signature
        )
        if not found or self.setting.pinned or self._signature.startswith(found[0]):
            return self
        revision = unquote(found[1][1:-1]) if found[1].startswith("'") else int(found[1])
        try:
            source = at_revision(self.extension, revision, self.setting.root)
            saved = type(self)(source, checked_shards(source, self.setting.root), self.setting)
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
        row_bytes = self.stored_bytes / max(1, self._rows) * self._part(projection)
        return Size(self._rows, max(1, int(row_bytes)))

    def row_bytes(self, file: int, projection: Projection) -> float:
        """In one shard, whose rows may be far larger than the sample's."""
        rows = self.shards[file].rows
        whole = self.files[file].size / rows if rows else self._sampled_row_bytes
        return max(1, whole * self._part(projection))

    def shuffled_bytes(self) -> float:
        return math.inf

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        return [Origin(self.files[file].path, offset) for offset in offsets]

    def whereabouts(self, file: int, offsets: Sequence[int]) -> list[tuple[str, str | None]]:
        return Files.whereabouts(self, file, offsets)

    def folders(self) -> dict[int, str]:
        """A format's paths start beside their file, and a source's at its folder."""
        if isinstance(self.extension, OfFiles):
            return super().folders()
        return {self.first_file: self.setting.root} if self.setting.root else {}

    def finer(self) -> str | None:
        return "write more, smaller shards"

    def cursor(
        self, file: int, start: int, stop: int | None, needed: Projection, *, in_run: bool = True
    ) -> Cursor:
        names = self.extension.columns
        if names is not None:
            # Which rows are skipped must not depend on which columns later steps use.
            skips = self.setting.policy.on_error != "raise"
            wanted = self.needed(None if skips else needed)
            kept = [n for n in names if wanted is None or n in wanted or n in self.setting.types]
            names = kept or list(names[:1])
        number = self.file_number(file) if in_run else None
        path = self.files[file].path
        first = 0 if isinstance(self.extension, OfFiles) else start
        cursor = Cursor(self.extension, self.shards[file], (first, stop), names, path, number)
        cursor.skip_to(start)
        return cursor

    def parser(self, file: int, needed: Projection, pass_seed: int) -> Parser:
        always = tuple(n for n in self.selected or () if needed is None or n in needed)
        types, name = self.setting.types, self.files[file].name
        constants = self.constants(file, needed)
        return Parser(
            self.file_number(file), name, pass_seed, types, constants, needed, needed, always
        )

    def chunk(self, parsed: Parsed) -> Callable[[], Parsed]:
        """For `parser`, which applies `types` to columns in a dict."""
        if self.setting.types and not isinstance(parsed.data, dict):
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
        check_columns("read", [*(self.selected or ()), *self.setting.types], self._names)
        self._types = self._column_types(blocks, self.setting.types)
        self._check_selected({name for data, _ in blocks for name in names_in(data)})

    def _first_rows(self, file: int) -> list[Parsed]:
        """Twice as many each time, so that few are read if they are as large as a video."""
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
        """Of a source that does not declare its columns."""
        known = [*seen, *self.partitions, *self.setting.types]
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

    def _part(self, projection: Projection) -> float:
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
        if problem := _problem(shard):
            raise ArgumentError(f"{type(source).__name__}.shards: {problem}: {shard!r:.200}.")
    if twice := [name for name, count in Counter(s.name for s in shards).items() if count > 1]:
        raise DataError(f"read: {place}: several shards have the name {listed(twice, 3)}.")
    return shards


def _problem(shard: object) -> str | None:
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


def _words(shard: ext.Shard) -> list[int | str]:
    """All of it that shapes the order."""
    starts = () if len(shard.starts) == shard.rows else shard.starts
    return [shard.name, *map(int, (shard.rows or 0, shard.nbytes, len(shard.starts), *starts))]


def _bytes_of(values: Column) -> int:
    """Not `nbytes`, which differs between versions of Arrow, since this shapes the order."""
    if isinstance(values, np.ndarray):
        return values.nbytes
    if isinstance(values, pa.Array) and pa.types.is_primitive(values.type):
        return 0 if pa.types.is_null(values.type) else len(values) * int(values.type.bit_width) // 8
    return stored_bytes(cells(values))
