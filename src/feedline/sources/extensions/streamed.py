"""Shards whose rows are found by reading them: they state no number, or bad rows are skipped."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from math import inf

from feedline import ext
from feedline.data.schema import Projection
from feedline.io.formats.base import Chunk, Fragment, Options, StreamedFormat
from feedline.io.stores.file import File
from feedline.sources.extensions.shards import ReadSettings, ShardFiles
from feedline.sources.streamed.source import StreamedFiles


class StreamedShards(ShardFiles, StreamedFiles):
    """Shards that are ordered as streamed files are."""

    divisible = False

    def __init__(
        self, source: ext.Source, shards: Sequence[ext.Shard], settings: ReadSettings
    ) -> None:
        ShardFiles.__init__(self, source, shards, settings)
        self._format, self._policy = _ShardFormat(self), settings.policy
        self._look_at_files()


class _ShardFormat(StreamedFormat):
    """Shards as a format of files. A range of a shard's bytes stands for that part of its rows."""

    def __init__(self, source: StreamedShards) -> None:
        super().__init__(Options())
        self._source = source
        self._numbers = {file.name: number for number, file in enumerate(source.files)}
        self.splittable = any(len(shard.starts) > 1 for shard in source.shards)

    def can_split(self, file: File) -> bool:
        return len(self._source.shards[self._numbers[file.name]].starts) > 1

    def chunks(
        self, fragment: Fragment, sizes: Iterator[int], projection: Projection
    ) -> Iterator[Chunk]:
        source, number = self._source, self._numbers[fragment.file.name]
        shard = source.shards[number]
        start, stop = (_row_at(shard, fragment.file, at) for at in (fragment.start, fragment.stop))
        start = start if fragment.resume is None else fragment.resume
        if start is None or start == stop:
            return
        cursor = source.cursor(number, start, stop, projection)
        try:
            while not cursor.ended:
                yield source.chunk(cursor.take(inf, next(sizes)))
        finally:
            cursor.close()

    def describe(self, file: File, offsets: Sequence[int]) -> list[str]:
        return [f"row {offset}" for offset in offsets]


def _row_at(shard: ext.Shard, file: File, byte: int | None) -> int | None:
    """The first of the shard's starts from that byte on, or else its end."""
    if byte == 0:
        return 0
    if byte is None or not shard.rows:
        return shard.rows
    found = bisect_left(shard.starts, -(-byte * shard.rows // file.size))
    return int(shard.starts[found]) if found < len(shard.starts) else shard.rows
