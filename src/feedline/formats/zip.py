"""A zip archive of media: a row a member, as `path`, `folder` and `bytes`.

Its directory gives the count and the names, so it is a table. A piece is a run of members.
"""

from collections.abc import Collection, Iterator

import pyarrow as pa

from feedline.core.errors import DataError
from feedline.formats.base import Layout, TableFormat
from feedline.formats.cursor import Cursor
from feedline.formats.zip_archive import Member, content, list_members
from feedline.storage.file import File

# These shape the order.
_PIECE_BYTES = 1 << 20
_ROW_OVERHEAD = 256

_SCHEMA = pa.schema(
    {"path": pa.large_string(), "folder": pa.large_string(), "bytes": pa.large_binary()}
)


class Zip(TableFormat):
    def layout(self, file: File) -> Layout:
        pieces: list[list[Member]] = []
        nbytes: list[int] = []
        for member in list_members(file):
            if not pieces or nbytes[-1] >= _PIECE_BYTES:
                pieces.append([])
                nbytes.append(0)
            pieces[-1].append(member)
            nbytes[-1] += member.size + _ROW_OVERHEAD
        return Layout(_SCHEMA, list(map(len, pieces)), nbytes, max(nbytes, default=0), pieces)

    def batches(
        self, file: File, layout: Layout, piece: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        members: list[Member] = layout.details[piece]
        cells: dict[str, list[str] | list[bytes]] = {
            "path": [member.name for member in members],
            "folder": [member.name.rpartition("/")[0].rpartition("/")[2] for member in members],
        }
        if "bytes" in columns:
            cells["bytes"] = list(self._contents(file, members))
        yield pa.record_batch(
            {name: pa.array(cells[name], _SCHEMA.field(name).type) for name in columns}
        )

    def _contents(self, file: File, members: list[Member]) -> Iterator[bytes]:
        limit = self.options.max_record_bytes
        stream = Cursor.at(file, members[0].offset, members[-1].stop)
        for member in members:
            if member.size > limit:
                raise DataError(
                    f"read: {file.path}/{member.name}: it has {member.size:,} bytes, which is over "
                    f"max_record_bytes={limit:,}. Raise that limit, if it is meant to be so large."
                )
            stream.skip_to(member.offset, members[-1].stop)
            yield b"".join(content(file, member, stream))
