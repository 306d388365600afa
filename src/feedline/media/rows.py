"""A block's rows as a media step works through them: which files each has, and in what order."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from feedline.data.block import Block
from feedline.data.column import Column, cells
from feedline.data.origin import Origins
from feedline.media.fetch import Cell, MediaFile
from feedline.order.hashing import scramble
from feedline.order.indices import ramps


class MediaRow(NamedTuple):
    """What a decoder knows of a file's row."""

    cells: Mapping[str, Any]
    """Of the columns given to `also_read`. None where a cell is null or absent."""
    draws: Sequence[float]
    """Its random numbers, from 0 up to 1. Each file in a list has its own."""
    in_list: bool = False
    files: Mapping[str, Any] = MappingProxyType({})
    """Of the columns given to `also_fetch`: a file's content, or a list of such."""


class RowFiles(NamedTuple):
    """One row's files, which have yet to be fetched."""

    number: int
    cell: Cell
    others: Mapping[str, Cell]
    rows: list[MediaRow]
    """One for each file of `cell`."""

    def in_order(self) -> Iterator[tuple[MediaFile, MediaRow]]:
        """The others come first, so that a long list can be decoded a file at a time."""
        for cell in self.others.values():
            yield from ((file, _NO_ROW) for file in files_of(cell))
        yield from zip(files_of(self.cell), self.rows, strict=True)


_NO_ROW = MediaRow({}, ())


def files_of(cell: Cell) -> list[MediaFile]:
    return cell if isinstance(cell, list) else [cell]


def arrived(cell: Cell, files: Iterator[MediaFile]) -> Cell:
    """The cell, with the next of `files` in place of each of its own."""
    return list(islice(files, len(cell))) if isinstance(cell, list) else next(files)


def rows_of(
    block: Block, files: Sequence[tuple[str, list[Cell]]], read: Sequence[str], draws: "Draws"
) -> list[RowFiles]:
    """`files` has the step's own column first. A decoder sees the columns `read` too."""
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
    """The random numbers of one step."""

    key: int
    each: int

    def of_files(self, origins: Origins, column: list[Cell]) -> Sequence[Sequence[float]]:
        counts = np.array([len(files_of(cell)) for cell in column], np.int64)
        if not self.each:
            return [()] * int(counts.sum())
        seeds = origins.seeds(self.key).repeat(counts)
        # A list's files take one run of numbers after another, 2**32 apart.
        words = scramble(seeds[:, None], (ramps(counts)[:, None] << 32) + np.arange(self.each))
        uniform: list[list[float]] = ((words >> np.uint64(11)) / (1 << 53)).tolist()
        return uniform


def regrouped(column: Column, rows: Sequence[RowFiles]) -> list[Any]:
    """A column of results by file, as one by row, with a list where the row's cell is one."""
    results = iter(cells(column))
    return [
        list(islice(results, len(row.cell))) if isinstance(row.cell, list) else next(results)
        for row in rows
    ]
