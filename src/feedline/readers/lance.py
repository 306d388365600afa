"""Lance. A shard is a fragment, which its library can enter at any row."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

from feedline.errors import require
from feedline.ext import Folder, Rows, Shard, Source

_BATCH_BYTES = 2 << 20


class Lance(Source):
    name, version = "lance", 1
    extensions = (".lance",)
    buffer_bytes = 2 * _BATCH_BYTES

    def __init__(self, folder: Folder, revision: int | str | None = None) -> None:
        self._folder, self.revision = folder, revision
        dataset = self._dataset()
        self.revision, self.columns = int(dataset.version), dataset.schema.names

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
        batches: Rows = (
            self._dataset()
            .get_fragment(shard.details)
            .to_batches(
                columns=columns and {name: f"`{name}`" for name in columns},
                offset=start,
                limit=(shard.rows if stop is None else stop) - start,
                batch_size=max(1, _BATCH_BYTES * shard.rows // max(1, shard.nbytes)),
                batch_readahead=1,
                blob_handling="all_binary",
            )
        )
        return batches

    def _dataset(self) -> Any:
        """It is opened again when the credentials have been renewed."""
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
