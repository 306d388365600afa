"""What a media step knows of each row: its files, its other cells and its random numbers."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from feedline.data.block import Block
from feedline.data.column import Column, cells
from feedline.data.origin import Origins
from feedline.media.fetch import FileCell, MediaFile
from feedline.order.hashing import scramble
from feedline.order.indices import ramps


class MediaRow(NamedTuple):
    """What a decoder knows of a file's row."""

    cells: Mapping[str, Any]
    """The cells of the columns given to `also_read`. A null or absent cell is None."""
    draws: Sequence[float]
    """Random numbers from 0 up to 1. Each file in a list has its own."""
    in_list: bool = False
    files: Mapping[str, Any] = MappingProxyType({})
    """For each column given to `also_fetch`, a file's content or a list of those."""


class RowFiles(NamedTuple):
    """One row's files, which have yet to be fetched."""

    number: int
    cell: FileCell
    others: Mapping[str, FileCell]
    rows: list[MediaRow]
    """One `MediaRow` for each file of `cell`."""

    def in_order(self) -> Iterator[tuple[MediaFile, MediaRow]]:
        """Yield the files of `others` first, so that a long list can be decoded file by file."""
        for cell in self.others.values():
            yield from ((file, _NO_ROW) for file in files_of(cell))
        yield from zip(files_of(self.cell), self.rows, strict=True)


_NO_ROW = MediaRow({}, ())


def files_of(cell: FileCell) -> list[MediaFile]:
    return cell if isinstance(cell, list) else [cell]


def arrived(cell: FileCell, files: Iterator[MediaFile]) -> FileCell:
    """Rebuild the cell with the next of the fetched `files` in place of each of its own."""
    return list(islice(files, len(cell))) if isinstance(cell, list) else next(files)


def rows_of(
    block: Block, files: Sequence[tuple[str, list[FileCell]]], read: Sequence[str], draws: "Draws"
) -> list[RowFiles]:
    """Split a block into its rows' files.

    `files` has the cells of each fetched column, the step's own first. `read` names the further
    columns that a decoder sees.
    """
    (_, own), *others = files
    chosen = block.select(read).columns if read else {}
    values = {name: cells(column, name) for name, column in chosen.items()}
    uniform, rows = iter(draws.of_files(block.origins, own)), []
    for number, cell in enumerate(own):
        known = {name: each[number] for name, each in values.items()}
        each_file = [MediaRow(known, next(uniform), isinstance(cell, list)) for _ in files_of(cell)]
        rows.append(RowFiles(number, cell, {n: each[number] for n, each in others}, each_file))
    return rows


class Draws(NamedTuple):
    """Makes `each` random numbers for every file, from its row's origin and the step's `key`."""

    key: int
    each: int

    def of_files(self, origins: Origins, column: list[FileCell]) -> Sequence[Sequence[float]]:
        counts = np.array([len(files_of(cell)) for cell in column], np.int64)
        if not self.each:
            return [()] * int(counts.sum())
        seeds = origins.seeds(self.key).repeat(counts)
        # A list's files take one run of numbers after another, 2**32 apart.
        words = scramble(seeds[:, None], (ramps(counts)[:, None] << 32) + np.arange(self.each))
        uniform: list[list[float]] = ((words >> np.uint64(11)) / (1 << 53)).tolist()
        return uniform


def regrouped(column: Column, rows: Sequence[RowFiles]) -> list[Any]:
    """Turn a column of results by file into one by row, with a list where the cell was a list."""
    results = iter(cells(column))
    return [
        list(islice(results, len(row.cell))) if isinstance(row.cell, list) else next(results)
        for row in rows
    ]
