"""Shards that state their rows. Their order is arithmetic, and a rank reads only its own."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from feedline.data.block import Block
from feedline.data.refs import LazyBlock
from feedline.data.schema import Projection
from feedline.data.stacked import stacked
from feedline.errors import DataError
from feedline.order.indices import Indices
from feedline.order.spec import OrderSpec
from feedline.plan.physical import Scope
from feedline.sources.counted import CutToWindow, Fragments, cut_fragments
from feedline.sources.extensions.cursor import ShardCursor
from feedline.sources.extensions.shards import ShardFiles
from feedline.sources.sequential_reader import SequentialReader

_BLOCKS_IN_ONE_GO = 4


class CountedShards(ShardFiles, CutToWindow):
    """A fragment is the rows from one of a shard's `starts` to the next.

    If every row is a start, fragments are cut so that a shuffle's window holds many of them.
    """

    def count(self) -> int:
        return self._rows

    def fragments(self, order: OrderSpec) -> int:
        return len(self.all_fragments(order).file)

    def all_fragments(self, order: OrderSpec) -> Fragments:
        return self.fragments_for(order, order.window_bytes / self.size(order).row_bytes)

    def blocks(
        self, scope: Scope, needed: Projection, file: int, number: int, rows: range
    ) -> Iterator[tuple[LazyBlock, int]]:
        row_bytes = self.row_bytes(file, needed)
        size = max(1, int(2 * scope.run.sizes.chunk_bytes / row_bytes))
        size = rows.stop if len(rows) <= _BLOCKS_IN_ONE_GO * size else size
        reader = _ShardReader(scope, self, file, needed)
        return reader.blocks(
            rows.start, rows.stop, size, row_bytes, self._resident_bytes(len(rows) * row_bytes)
        )

    def fragments_for(self, order: OrderSpec, window_rows: float) -> Fragments:
        row_bytes = self.size(order).row_bytes
        # A read costs the same for each column, however few rows it has.
        by_columns = order.shard_column_bytes * len(self._types)
        nbytes = max(order.arrow_fragment_bytes, order.shard_fragment_rows * row_bytes, by_columns)
        least = max(1, int(min(nbytes, order.most_fragment_bytes) / row_bytes))
        edges: list[Indices] = [np.empty((4, 0), np.int64)]
        for file, shard in enumerate(self.shards):
            if not shard.rows:
                continue
            if len(shard.starts) == shard.rows:
                whole = np.array([[file], [0], [0], [shard.rows]], np.int64)
                most = int(window_rows / order.window_fragments)
                edges.append(
                    cut_fragments(whole, np.array([least]), most) if window_rows else whole
                )
            else:
                starts = np.union1d([0], shard.starts).astype(np.int64)
                stops = np.append(starts[1:], shard.rows)
                edges.append(np.stack([np.full_like(starts, file), 0 * starts, starts, stops]))
        file_of, number, start, stop = np.hstack(edges)
        each = (
            self.sizes
            / np.array([shard.rows or 1 for shard in self.shards])
            * self._byte_share(None)
        )
        largest = ((stop - start) * each[file_of]).max(initial=0)
        return Fragments(file_of, number, start, stop, self._resident_bytes(largest))

    def _resident_bytes(self, nbytes: float) -> int:
        """What the reader of a fragment of this size holds at a time."""
        return int(min(nbytes, self.extension.buffer_bytes or nbytes))


class _OpenShard:
    """The budget counts a reader's buffers for as long as this object lives."""

    cursor: ShardCursor | None = None


class _ShardReader(SequentialReader[_OpenShard]):
    def __init__(self, scope: Scope, source: CountedShards, file: int, needed: Projection) -> None:
        super().__init__(scope, source.files[file], _OpenShard())
        self._source, self._number, self._needed, self._scope = source, file, needed, scope

    def _block(self, start: int, stop: int) -> Block:
        source, scope = self._source, self._scope
        cursor = self._cursor_at(start)
        parsed = self._run.in_context(lambda: cursor.take(stop - start))
        if stop == self._stop:
            self._open_file = _OpenShard()
        parser = source.parser(self._number, self._needed, scope.pass_seed)
        block, extent = parser(source.chunk(parsed))
        if extent.bad:
            row, reason = min(extent.bad)
            raise DataError(
                f"read: {self._file.path}, row {row}: {reason.rstrip('.')}. "
                f"{source.settings.policy.remedy}"
            )
        arrays = block.columns.values()
        if scope.scatter and arrays and all(isinstance(each, pa.Array) for each in arrays):
            block = stacked(pa.record_batch(dict(block.columns)), block.origins)
        self._run.metrics.meter("read", len(block), block.nbytes)
        return block

    def _cursor_at(self, row: int) -> ShardCursor:
        """Pass over the rows of other ranks, or start anew if `starts` has one of them."""
        opened, starts = self._open_file, self._source.shards[self._number].starts
        nearest = starts[found - 1] if (found := bisect_right(starts, row)) else 0
        if opened.cursor is None or opened.cursor.row < nearest:
            opened.cursor = self._source.cursor(self._number, row, self._stop, self._needed)
        opened.cursor.skip_to(row)
        return opened.cursor
