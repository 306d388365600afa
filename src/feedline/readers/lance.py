"""Lance. A shard is a fragment, which its library can enter at any row."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

from feedline.errors import require
from feedline.ext import Folder, Rows, Shard, Source

_BATCH_BYTES = 2 << 20
_BATCH_ROWS = 8192
"""A second limit, since values that repeat take far more bytes in memory than in a file."""
_BLOB = "lance.blob.v2"


class Lance(Source):
    """One version of a Lance table, by default the latest."""

    name, version = "lance", 1
    extensions = (".lance",)
    buffer_bytes = 2 * _BATCH_BYTES

    def __init__(self, folder: Folder, revision: int | str | None = None) -> None:
        self._folder, self.revision = folder, revision
        try:
            dataset = self._dataset()
        except ValueError as error:
            if revision is not None or "not found" not in str(error):
                raise
            raise ValueError(
                "it is no Lance table. Name the folder that holds _versions"
            ) from error
        self.revision, self.columns = int(dataset.version), dataset.schema.names
        self._blobs = {
            f.name for f in dataset.schema if getattr(f.type, "extension_name", "") == _BLOB
        }

    def at(self, revision: int | str) -> Self:
        """A version's number, or a tag."""
        return type(self)(self._folder, int(revision) if str(revision).isdigit() else revision)

    def shards(self) -> Iterator[Shard]:
        for fragment in self._dataset().get_fragments():
            stated = fragment.metadata
            rows, nbytes = stated.num_rows, sum(file.file_size_bytes or 0 for file in stated.files)
            yield Shard(f"data/{stated.files[0].path}", rows, nbytes, range(rows), stated.id)

    def read(self, shard: Shard, start: int, stop: int | None, columns: list[str] | None) -> Rows:
        assert shard.rows is not None
        fragment = self._dataset().get_fragment(shard.details)
        rows = (shard.rows if stop is None else stop) - start
        row_bytes = shard.nbytes / shard.rows
        # Blobs lie in files of their own, which a fragment's size leaves out.
        if blobs := [name for name in columns or () if name in self._blobs]:
            some = fragment.to_table(columns=_quoted(blobs), offset=start, limit=min(rows, 1024))
            sizes = (blob["size"] for each in some.columns for blob in each.to_pylist() if blob)
            row_bytes += sum(sizes) / max(1, len(some))
        batches: Rows = fragment.to_batches(
            columns=columns and _quoted(columns),
            offset=start,
            limit=rows,
            batch_size=min(max(1, int(_BATCH_BYTES / max(1, row_bytes))), _BATCH_ROWS),
            batch_readahead=1,
            blob_handling="all_binary",
        )
        return batches

    def _dataset(self) -> Any:
        """The library's dataset. It is opened again whenever the credentials have been renewed."""
        options = self._folder.storage_options()
        if (opened := self._opened.get("last")) is None or opened[0] != options:
            lance = require("lance", extra="lance", purpose='format="lance"')
            dataset = lance.dataset(
                self._folder.path, self.revision, storage_options=options or None
            )
            opened = self._opened["last"] = options, dataset
        return opened[1]

    @cached_property
    def _opened(self) -> dict[str, tuple[dict[str, str], Any]]:
        return {}


def _quoted(names: list[str]) -> list[str] | dict[str, str]:
    """Lance parses names as expressions. Plain names read a third faster without quotes."""
    return names if all(map(str.isidentifier, names)) else {name: f"`{name}`" for name in names}
