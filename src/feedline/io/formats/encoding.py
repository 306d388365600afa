"""Opens a text file in any encoding as UTF-8 with line feeds, which is all that parsers know."""

import codecs
import io
import re
from collections.abc import Generator
from functools import partial
from itertools import chain

from feedline.errors import DataError, warn
from feedline.io.formats.compression import open_inflated
from feedline.io.formats.cursor import ByteCursor
from feedline.io.stores.file import ChunkStream, File

HEAD_BYTES = 64 << 10
NOT_UTF8 = 'not valid UTF-8. If the file has another encoding, name it, as in encoding="cp1252"'

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_WESTERN = frozenset(
    "àáâãäåæçèéêëìíîïñòóôõöøùúûüßœÀÁÂÄÅÆÇÈÉÊÍÑÓÖØÚÜ€£¥§©®°±µ·«»¿¡ºª²½×–—‘’“”„…•™\xa0"  # noqa: RUF001
)


class TextStream(ByteCursor):
    """An open text file, whose `head` is the first `HEAD_BYTES`, or all that there is."""

    @property
    def first(self) -> int:
        """The offset after any byte-order mark."""
        return len(codecs.BOM_UTF8) if self.head.startswith(codecs.BOM_UTF8) else 0


def open_text(file: File, encoding: str | None, stop: int | None = None) -> TextStream:
    """Open a file at its start. `stop` is about how far the caller will read before it skips."""
    stream, compressed = open_inflated(file, None if stop is None else max(stop, HEAD_BYTES))
    head = stream.read(HEAD_BYTES)
    encoding = codecs.lookup(encoding or _detect(file, head)).name.removesuffix("-sig")
    sample = codecs.getincrementaldecoder(encoding)("replace").decode(head)
    old_mac = "\n" not in sample and "\r" in sample[:-1]
    if encoding == "utf-8" and not old_mac:
        return TextStream(file, head, not compressed, stream)
    stream = io.BufferedReader(ChunkStream(_recoded(file, head, stream, encoding, old_mac)))
    return TextStream(file, stream.read(HEAD_BYTES), False, stream)


def _detect(file: File, head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0:512:2].count(0), head[1:512:2].count(0)
    if max(even, odd) > 0.3 * min(len(head), 512) and min(even, odd) <= 0.1 * max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    if head.isascii() or not _is_western(head):
        return "utf-8"
    warn(
        f"{file.path} is not UTF-8, and is read as Windows-1252. "
        'Pass encoding="cp1252" to confirm that, or name its real encoding.'
    )
    return "cp1252"


def _is_western(head: bytes) -> bool:
    """Whether no letter is UTF-8, and all are what Western European text would have."""
    if not head.decode(errors="ignore").isascii() or re.search(rb"[\x80-\xff]{4}", head):
        return False
    cut_letter = re.compile(rb"[\xc2-\xf4][\x80-\xbf]{0,2}\Z" if len(head) == HEAD_BYTES else b"$^")
    unusual = {c for c in cut_letter.sub(b"", head).decode("cp1252", "replace") if not c.isascii()}
    return bool(unusual) and unusual <= _WESTERN


def _recoded(
    file: File, head: bytes, rest: io.BufferedIOBase, encoding: str, old_mac: bool
) -> Generator[bytes]:
    errors = "surrogateescape" if encoding == "utf-8" else "strict"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), old_mac)
    line = 1
    for data in chain([head], iter(partial(rest.read, HEAD_BYTES), b""), [b""]):
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError as error:
            line += data[: getattr(error, "start", 0)].decode(encoding, "ignore").count("\n")
            raise DataError(
                f"read: {file.path}, line {line}: not valid {encoding}. "
                "Name the file's real encoding with encoding=."
            ) from error
        line += text.count("\n")
        yield text.encode(errors="surrogateescape")
