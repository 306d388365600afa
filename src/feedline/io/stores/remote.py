"""Files that a service holds."""

import io
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pyarrow as pa

from feedline.errors import DeniedError, NotFoundError
from feedline.io.stores.file import File
from feedline.io.stores.ranges import Ranges
from feedline.io.stores.service import Entry, Service, download
from feedline.io.stores.views import Runs

if TYPE_CHECKING:
    from feedline.io.stores.access import Access

_OVERRUN = 1 << 20
_HEAD_BYTES = 512


@dataclass(frozen=True)
class Remote:
    service: Service = field(repr=False)
    access: "Access"

    remote = True

    def file(self, entry: Entry) -> File:
        return File(self, entry.path, entry.path.rpartition("/")[2], entry.size, entry.version)

    def beside(self, file: File, suffix: str) -> File | None:
        store = Remote(self.service.beside(suffix), self.access)
        try:
            return store.file(store.service.describe(file.path + suffix))
        except (NotFoundError, DeniedError):  # Who may not list is told no more than "denied".
            return None

    def read(self, file: File, start: int, stop: int) -> bytes:
        return b"".join(self._chunks(file, start, stop))

    def stream(self, file: File, start: int, stop: int) -> io.RawIOBase:
        def chunks() -> Generator[memoryview, None, None]:
            # A caller that passes `stop` mostly wants the end of one record, and else all the rest.
            end = max(start, stop) if self.service.ranges else file.size
            further = min(file.size, end + _OVERRUN)
            for first, last in ((start, end), (end, further), (further, file.size)):
                if first < last:
                    yield from self._chunks(file, first, last)

        # What arrives before it is asked for waits in the socket: reading ahead costs no thread.
        return Runs(_with_whole_head(chunks()))

    def table_source(self, file: File, ranges: list[tuple[int, int]]) -> pa.NativeFile:
        return pa.PythonFile(Ranges(file, ranges), "r")

    def _chunks(self, file: File, start: int, stop: int) -> Generator[memoryview, None, None]:
        def fetch(first: int, last: int) -> Generator[memoryview, None, None]:
            return download(
                self.service, file.path, first, last, size=file.size, version=file.version
            )

        if self.access.cache is None:
            return fetch(start, stop)
        key = f"{self.service.identity(file.path)} {file.size} {file.version}"
        return self.access.cache.part(key, file.size, start, stop, fetch, self.service.ranges)


def _with_whole_head(chunks: Generator[memoryview]) -> Generator[bytes | memoryview]:
    """A format is told from one `peek`, however the bytes trickle in."""
    with closing(chunks):
        head = next(chunks, memoryview(b""))
        while len(head) < _HEAD_BYTES and (more := next(chunks, None)):
            head = memoryview(b"".join((head, more)))
        yield head
        del head
        yield from chunks
