"""Rows of a cache by reference. A shuffle draws each batch from many parts, a few from each."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feedline.cache.journal import Journal, SavedPart
from feedline.cache.part_file import PartFile, SegmentRows
from feedline.data import column
from feedline.data.block import Block, Columns
from feedline.data.origin import Origins
from feedline.data.refs import LazyBlock
from feedline.data.schema import Projection
from feedline.order.indices import Indices, by_key
from feedline.runtime.metrics import count_read

_LONG_ROW_BYTES = 8 << 10
_KEPT_PARTS, _KEPT_PART_BYTES = 1024, 256 << 10


class FinishedParts(NamedTuple):
    """The parts of a finished cache, and where their rows start."""

    folder: Path
    parts: list[SavedPart]
    starts: Indices
    """Each part's first row, and then the number of all rows."""
    row_bytes: int
    plain: bool
    """No part has rows of several types."""

    @classmethod
    def of(cls, journal: Journal) -> "FinishedParts":
        parts = [part._replace(after=None) for part in journal.parts]
        starts = np.cumsum([0, *(part.rows for part in parts)])
        row_bytes = max(1, sum(part.nbytes for part in parts) // max(1, int(starts[-1])))
        plain = all(len(part.details) == 2 for part in parts if part.rows)
        return cls(journal.folder, parts, starts, row_bytes, plain)


@dataclass(eq=False)
class CachedRows(LazyBlock):
    """The `rows` of a cache. One block for all parts costs far less than one for each.

    A part is mapped when it is first needed, and stays so for as long as this block is in use.
    """

    parts: FinishedParts
    rows: Indices
    first_file: int
    pass_seed: int
    projection: Projection
    kept: dict[int, PartFile]
    """Parts that stay mapped for the whole pass, since little of them is read that way."""
    lazy: frozenset[str] = frozenset()
    mapped: dict[int, PartFile] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.row_bytes = self.parts.row_bytes

    def only(self, columns: frozenset[str], rows: int) -> LazyBlock | None:
        """Lets labels be read without the images beside them. It pays only for long rows."""
        if self.row_bytes < _LONG_ROW_BYTES or not self.parts.plain:
            return None
        chosen = columns if self.projection is None else columns & self.projection
        return replace(self, projection=chosen, kept={}, mapped={})

    def uncopied(self, columns: frozenset[str]) -> LazyBlock:
        return replace(self, lazy=columns) if columns else self

    def take(self, index: Indices) -> Block:
        blocks, places = zip(*self.take_apart(index), strict=True)
        return Block.merge(list(blocks), np.concatenate(places))

    def take_apart(self, index: Indices) -> list[tuple[Block, Indices]]:
        rows, starts = self.rows[index], self.parts.starts
        numbers = starts.searchsorted(rows, "right") - 1
        within, groups = rows - starts[numbers], by_key(numbers)
        alike: dict[bytes, list[SegmentRows]] = defaultdict(list)
        words = []
        for number, places in groups:
            part, own = self._part(number), within[places]
            words.append(part.words(own))
            for piece in part.take(own, places, self.lazy):
                alike[piece.layout].append(piece)

        # A row is filed under its place in the cache, and keeps its key.
        folders, keys, draws = map(np.concatenate, zip(*words, strict=True))
        order = np.concatenate([places for _, places in groups])
        origins = np.empty((len(rows), 4), np.uint64)
        files, offsets = folders + np.uint64(self.first_file), rows[order].astype(np.uint64)
        origins[order] = np.stack([files, offsets, keys, draws ^ np.uint64(self.pass_seed)], 1)
        return [self._joined(pieces, Origins(origins)) for pieces in alike.values()]

    def _joined(self, pieces: list[SegmentRows], origins: Origins) -> tuple[Block, Indices]:
        places = np.concatenate([piece.places for piece in pieces])
        data = _concat([piece.data for piece in pieces])
        block = Block(data, origins[places])
        if (places[1:] < places[:-1]).any():
            block, places = block.take(order := np.argsort(places)), places[order]
        count_read(block.nbytes - block.origins.words.nbytes, requests=0)
        return block.only(self.projection if isinstance(data, dict) else None), places

    def _part(self, number: int) -> PartFile:
        with self.lock:
            if (part := self.kept.get(number) or self.mapped.get(number)) is None:
                part = PartFile(self.parts.folder, self.parts.parts[number], self.projection)
                stays = part.mapped_bytes <= _KEPT_PART_BYTES and len(self.kept) < _KEPT_PARTS
                (self.kept if stays else self.mapped)[number] = part
            return part


def _concat(pieces: Sequence[Columns]) -> Columns:
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], dict):
        return {name: column.concat([each[name] for each in pieces]) for name in pieces[0]}
    return column.arrow_concat(pieces)
