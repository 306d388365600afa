"""A zip archive of media: a row a member, as `path`, `folder` and `bytes`.

Its directory gives the count and the names, so it is a table. A fragment is a run of members.
"""

from collections.abc import Collection, Iterator

import pyarrow as pa

from feedline.errors import DataError
from feedline.io.formats.base import Layout, TableFormat
from feedline.io.formats.cursor import Cursor
from feedline.io.formats.zip_archive import Member, content, list_members
from feedline.io.stores.file import File
from feedline.order.spec import OrderSpec

_SCHEMA = pa.schema(
    {"path": pa.large_string(), "folder": pa.large_string(), "bytes": pa.large_binary()}
)


class ZipMembers(TableFormat):
    def layout(self, file: File, order: OrderSpec) -> Layout:
        fragments: list[list[Member]] = []
        nbytes: list[int] = []
        for member in list_members(file):
            if not fragments or nbytes[-1] >= order.zip_fragment_bytes:
                fragments.append([])
                nbytes.append(0)
            fragments[-1].append(member)
            nbytes[-1] += member.size + order.zip_row_overhead
        return Layout(_SCHEMA, list(map(len, fragments)), nbytes, max(nbytes, default=0), fragments)

    def batches(
        self, file: File, layout: Layout, fragment: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        members: list[Member] = layout.details[fragment]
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
