"""Decompresses gzip, zstd, bz2 and xz.

A file's first bytes decide which it is. Its name is only a hint for planning.
"""

import bz2
import io
import lzma
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from feedline.errors import DataError, FeedlineError
from feedline.io.formats.zip import Zipped
from feedline.io.stores.file import File

_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
_MEASURED_BYTES = 2 << 20


def without_compression_suffix(path: str) -> str:
    return _SUFFIX.sub("", path)


def looks_compressed(file: File) -> bool:
    return _SUFFIX.search(file.path) is not None or file.path[-4:].lower() == ".tgz"


def is_sequential(file: File) -> bool:
    """Whether the file can be entered at its start only, as far as a listing shows."""
    return looks_compressed(file) or (isinstance(file.store, Zipped) and file.store.compressed)


def _gzip(stream: io.BufferedIOBase) -> Any:
    from isal import igzip

    return igzip.IGzipFile(fileobj=stream, mode="rb")  # type: ignore[no-untyped-call]


def _zstd(stream: Any) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # Corpora written with `--long=31` are common, and the default refuses their window.
    return zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: 31})


_CODECS: dict[str, tuple[re.Pattern[bytes], Callable[[Any], Any]]] = {
    "gzip": (re.compile(rb"\x1f\x8b"), _gzip),
    "zstd": (re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), _zstd),
    "bz2": (re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"), bz2.BZ2File),
    "xz": (re.compile(rb"\xfd7zXZ\x00"), lzma.LZMAFile),
}


def codec_of(head: bytes) -> str | None:
    return next((codec for codec, (magic, _) in _CODECS.items() if magic.match(head)), None)


class _DecompressedStream(io.BufferedIOBase):
    """A codec's stream, whose errors name the file.

    It adds no buffer: each codec has one, and fills a large read without the GIL.
    """

    def __init__(self, file: File, codec: str, stream: Any) -> None:
        self._file, self._codec, self._stream = file, codec, stream

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        return self._guarded(self._stream.read, size)

    def read1(self, size: int = -1) -> bytes:
        return self._guarded(self._stream.read1, size)

    def _guarded(self, read: Callable[[Any], bytes], size: int | None) -> bytes:
        try:
            return read(size)
        except FeedlineError:
            raise
        except Exception as error:  # Each codec has error classes of its own.
            problem = "is cut short" if isinstance(error, EOFError) else f"is damaged ({error})"
            raise DataError(
                f"read: {self._file.path}: the {self._codec} stream {problem}. "
                "Fetch or write the file again."
            ) from error


def inflation(file: File) -> float:
    """How many bytes of content a stored byte gives, as far as the file's start shows."""
    stored = io.BytesIO(head := file.read(0, _MEASURED_BYTES))
    if (codec := codec_of(head)) is None:
        return 1
    stream, size = _DecompressedStream(file, codec, _CODECS[codec][1](stored)), 0
    with suppress(DataError):  # It is cut short.
        while size < 64 * _MEASURED_BYTES and (more := stream.read1(_MEASURED_BYTES)):
            size += len(more)
    return size / stored.tell()


def open_inflated(file: File, stop: int | None = None) -> tuple[io.BufferedIOBase, bool]:
    """The file's content from its start, and whether it is stored compressed."""
    stream = file.stream(0, stop)
    if (codec := codec_of(stream.peek(10))) is None:
        return stream, False
    return _DecompressedStream(file, codec, _CODECS[codec][1](stream)), True
