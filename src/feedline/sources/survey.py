"""What the start of a few streamed files shows: their columns, and the size of their rows."""

from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple

from feedline.core.block import by_name
from feedline.formats.base import Piece, StreamedFormat
from feedline.sources.files import spread
from feedline.storage.file import File, for_each


class Survey(NamedTuple):
    """Its counts shape the order."""

    names: tuple[str, ...]
    rows: int
    nbytes: int
    all_files: bool
    all_rows: bool


def some_of(files: Sequence[File], most: int) -> list[File]:
    return [files[index] for index in spread(len(files), most)]


def survey(
    reader: StreamedFormat, files: Sequence[File], most_files: int, most_bytes: int
) -> Survey:
    looks = for_each(partial(_look, reader, most_bytes), some_of(files, most_files))
    all_files = len(looks) == len(files)
    return Survey(
        tuple(dict.fromkeys(name for look in looks for name in look.names)),
        sum(look.rows for look in looks),
        sum(look.nbytes for look in looks),
        all_files,
        all_files and all(look.all_rows for look in looks),
    )


def _look(reader: StreamedFormat, most_bytes: int, file: File) -> Survey:
    names: dict[str, None] = {}
    rows = last = 0
    for chunk in reader.chunks(Piece(file), repeat(most_bytes), None):
        data, good, bad = chunk()
        names.update(dict.fromkeys(by_name(data)))
        offsets = [*good.tolist(), *(offset for offset, _ in bad)]
        rows, last = rows + len(offsets), max(offsets, default=last)
        if last >= most_bytes // 2:
            break
    nbytes = last * rows // (rows - 1) if rows > 1 else file.size
    return Survey(tuple(names), rows, nbytes, True, last < most_bytes // 2)
