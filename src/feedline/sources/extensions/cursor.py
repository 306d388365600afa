"""Taking rows from an extension's `read`, as many at a time as a block wants."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from feedline import ext
from feedline.data import column
from feedline.data.block import Block, Columns, Row, columns_of
from feedline.data.foreign_types import converted
from feedline.data.origin import Origins
from feedline.errors import DataError, FeedlineError
from feedline.io.formats.base import Parsed
from feedline.runtime.task import UserCall, check_still_wanted, watched
from feedline.sources.objects.frames import columns_of_arrays
from feedline.sources.objects.values import as_row

_END = object()
_SKIPPED_BYTES = 4 << 20


@contextmanager
def blamed_on(place: str) -> Iterator[None]:
    """Whatever an extension raises becomes an error that says where it was reading."""
    try:
        yield
    except (FeedlineError, CancelledError):
        raise
    except Exception as error:
        kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
        raise DataError(f"read: {place}: {kind}{str(error).strip().rstrip('.'):.2000}.") from error


class ShardCursor:
    """Reads the rows `start:stop` of a shard, and checks that the source gives exactly those."""

    def __init__(
        self,
        source: ext.Source,
        shard: ext.Shard,
        rows: tuple[int, int | None],
        columns: list[str] | None,
        path: str,
        file_number: int | None,
    ) -> None:
        """`file_number` is the shard's number in origins. It is None while a sample is taken."""
        self.row, self._stop = rows
        self._path, self._asked = path, f"{source.name} was asked for the rows {rows[0]}:{rows[1]}"
        self._items = _items(source, shard, *rows, columns)
        self._held: tuple[Columns, int] | None = None
        self._step = f"read({source.name})"
        self._place = None if file_number is None else lambda row: (file_number, row)
        self.ended = False

    def take(self, count: float, nbytes: float = math.inf) -> Parsed:
        """The next `count` rows, bad ones included, or as many as make up `nbytes`."""
        stop = min(self.row + count, math.inf if self._stop is None else self._stop)
        parts: list[Parsed] = []
        dicts: list[Row] = []
        offsets: list[int] = []
        bad: list[tuple[int, str]] = []

        def end_dicts() -> None:
            if dicts:
                parts.append(Parsed(columns_of(dicts), np.array(offsets, np.int64)))
                del dicts[:], offsets[:]

        with blamed_on(self._path), watched(UserCall(self._step, self._place)) as call:
            while self.row < stop and nbytes > 0 and not self.ended:
                call.row = self.row
                item = self._held or next(self._items, _END)
                if item is _END:
                    self._end()
                elif isinstance(item, tuple):
                    end_dicts()
                    part, size = self._part_of(item[0], item[1], stop - self.row, nbytes)
                    parts.append(part)
                    nbytes -= size
                elif isinstance(item, ext.BadRow):
                    bad.append((self.row, str(item.reason)))
                    self.row += 1
                else:
                    dicts.append(row := as_row(item, None))
                    offsets.append(self.row)
                    self.row += 1
                    if nbytes < math.inf:
                        nbytes -= column.rows_bytes([row])
            # Running the reader to its end lets it make its last checks, such as a checksum.
            if self.row == self._stop and not self.ended:
                if self._held or next(self._items, _END) is not _END:
                    raise ValueError(f"{self._asked}, but gave more")
                self._end()
        end_dicts()
        return _joined(parts)._replace(bad=bad)

    def skip_to(self, row: int) -> None:
        while self.row < row and not self.ended:
            check_still_wanted()
            self.take(row - self.row, _SKIPPED_BYTES)

    def close(self) -> None:
        self._items.close()

    def _end(self) -> None:
        if self._stop is not None and self.row < self._stop:
            raise ValueError(f"{self._asked}, but they end at {self.row}")
        self.ended = True

    def _part_of(
        self, data: Columns, rows: int, most: float, nbytes: float
    ) -> tuple[Parsed, float]:
        """The batch's first rows, and about their size. The rest is held."""
        row_bytes = max(1, _nbytes(data) / rows) if nbytes < math.inf else 1
        used = int(min(rows, most, max(1, nbytes / row_bytes)))
        self._held = (_sliced(data, used, rows), rows - used) if used < rows else None
        self.row += used
        data = _sliced(data, 0, used) if used < rows else data
        return Parsed(data, np.arange(self.row - used, self.row)), used * row_bytes


def _items(source: ext.Source, *arguments: Any) -> Any:
    """Dicts and bad rows as they come, and every batch that has rows as `(columns, length)`."""
    items = source.read(*arguments)
    if items is None or isinstance(items, Mapping | pa.RecordBatch | pa.Table | ext.Columns):
        raise ValueError(
            f"{source.name} must yield its rows, but its read returned a {type(items).__name__}"
        )
    for item in items:
        if isinstance(item, Mapping | ext.BadRow):
            yield item
        elif isinstance(item, pa.RecordBatch | pa.Table):
            if len(set(names := item.schema.names)) < len(names):
                raise ValueError(f"two columns have the same name: {names}")
            for batch in item.to_batches() if isinstance(item, pa.Table) else [item]:
                if len(batch):
                    pairs = zip(batch.columns, batch.schema, strict=True)
                    arrays = [column.of_arrow(converted(*pair)) for pair in pairs]
                    yield pa.RecordBatch.from_arrays(arrays, names) if names else {}, len(batch)
        elif isinstance(item, ext.Columns):
            data = columns_of_arrays(item.arrays)
            lengths = {name: len(values) for name, values in data.items()}
            if len(set(lengths.values())) != 1:
                raise ValueError(f"Columns must be equally long, but have {lengths}")
            if rows := max(lengths.values()):
                yield data, rows
        else:
            raise ValueError(
                f"{source.name} must yield dicts, Arrow batches or tables, Columns or BadRow, "
                f"but gave {item!r:.60}"
            )


def _sliced(data: Columns, start: int, stop: int) -> Columns:
    if isinstance(data, dict):
        return {name: values[start:stop] for name, values in data.items()}
    return data.slice(start, stop - start)


def _nbytes(data: Columns) -> int:
    return sum(map(column.nbytes, data.values())) if isinstance(data, dict) else int(data.nbytes)


def _joined(parts: list[Parsed]) -> Parsed:
    if len(parts) < 2:
        return parts[0] if parts else Parsed({}, np.empty(0, np.int64))
    offsets = np.concatenate([part.offsets for part in parts])
    batches = [part.data for part in parts if isinstance(part.data, pa.RecordBatch)]
    if len(batches) == len(parts) and all(each.schema == batches[0].schema for each in batches):
        return Parsed(column.arrow_concat(batches), offsets)
    blocks = [Block(part.data, Origins.of(0, "", part.offsets, 0)) for part in parts]
    return Parsed(Block.concat(blocks).columns_with({}), offsets)
