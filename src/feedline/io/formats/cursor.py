"""An open file that knows where it stands, and moves forward by the cheapest means."""

import io
from dataclasses import dataclass

from feedline.io.stores.file import File
from feedline.runtime.task import check_still_wanted

_SKIP_BYTES = 1 << 20
_NEAR = 16 << 10
"""Less than this is read through, since opening a remote file again takes a request."""


@dataclass
class Cursor:
    """Offsets count the bytes that `read` gives, which may be decompressed and recoded."""

    file: File
    head: bytes
    """The first bytes, where they were read already to be looked at."""
    direct: bool
    """Offsets are those of the stored file, so that it can be entered anywhere."""
    _stream: io.BufferedReader
    offset: int = 0

    @classmethod
    def at(cls, file: File, start: int, stop: int) -> "Cursor":
        return cls(file, b"", True, file.stream(start, stop), start)

    def read(self, size: int) -> bytes:
        """`size` bytes, unless the file ends."""
        data = self.head[self.offset : self.offset + size]
        if len(data) < size:
            data += self._stream.read(size - len(data))
        self.offset += len(data)
        return data

    def look_further(self) -> bool:
        """Double `head`, if nothing was read yet. Returns whether there was more."""
        more = self._stream.read(len(self.head))
        self.head += more
        return bool(more)

    def skip_to(self, offset: int, stop: int | None = None) -> None:
        """`stop` is about how far the caller is then going to read."""
        if self.direct and offset > max(self.offset, len(self.head)) + _NEAR:
            self._stream, self.offset = self.file.stream(offset, stop), offset
        while self.offset < offset and self.read(min(_SKIP_BYTES, offset - self.offset)):
            check_still_wanted()  # A resume may have gigabytes to inflate.
