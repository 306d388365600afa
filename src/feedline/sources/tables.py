"""Files that state their row counts: Parquet and Arrow.

Their order is arithmetic on those counts, and nothing is read until rows are asked for. Files are
taken a group at a time, so that starting needs the footers of one group and not of all.
"""

import copy
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.core.errors import check_columns
from feedline.core.node import Scope, Size
from feedline.core.order import Indices, derive, permutation
from feedline.core.origin import Origin
from feedline.core.rows import Rows
from feedline.core.stream import Position, Span, Stream, numbered
from feedline.core.transform import Known
from feedline.formats.base import Layout, TableFormat
from feedline.sources.files import Files, spread, unknown_column
from feedline.sources.strands import MOST_STRANDS, interleave
from feedline.sources.table_pieces import PieceReader, read_layout
from feedline.sources.table_types import Shape, unify
from feedline.storage.file import File, for_each

# These shape the order.
GROUP_FILES = 128
_SURVEY_FILES = 16
_STRAND_BYTES = (512 << 20, 80 << 20)
"""What open pieces may hold: to have a few strands, and to have more than that."""
_FEW_STRANDS = 16

_PARTS_IN_ONE_GO = 8
_KEPT_LAYOUTS = 2 * GROUP_FILES


class _Piece(NamedTuple):
    file: int
    layout: Layout
    number: int
    first_row: int


class TableFiles(Files):
    """A position is `[group, strands, row in the group]`."""

    counted = True

    def __init__(
        self,
        files: Sequence[File],
        kind: str,
        selected: tuple[str, ...] | None,
        partitions: Mapping[str, Sequence[Any]],
        reader: TableFormat,
    ) -> None:
        super().__init__(files, kind, selected, partitions)
        self._format = reader
        self._chosen = np.arange(len(files))
        self._groups = -(-len(files) // GROUP_FILES)
        self._rows = np.full(len(files), -1)
        self._kept: OrderedDict[int, Layout] = OrderedDict()
        surveyed = spread(len(files), GROUP_FILES if self._groups == 1 else _SURVEY_FILES)
        layouts = self._layouts(surveyed)
        self._schema = {**unify([layout.schema for layout in layouts]), **reader.options.types}
        found = [name for layout in layouts for name in layout.schema.names]
        self._found = tuple(dict.fromkeys([*found, *partitions]))
        if self._groups == 1:
            check_columns("read", reader.options.types, self._found or None)
        known = [*self._found, *reader.options.types]
        for name in selected or ():
            if known and name not in known:
                raise unknown_column(name, known, certain=self._groups == 1)

        rows = sum(sum(layout.rows) for layout in layouts)
        nbytes = sum(sum(layout.nbytes) for layout in layouts)
        stored = sum(files[index].size for index in surveyed)
        self._size = Size(
            rows * self.stored_bytes // max(1, stored), max(1, nbytes // max(1, rows))
        )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_kept": OrderedDict()}

    @property
    def size(self) -> Size:
        return self._size

    @property
    def columns(self) -> Known:
        return self.selected or (
            self._found if len(self.files) <= GROUP_FILES and self._found else None
        )

    @property
    def pieces(self) -> int:
        """Many files are dealt whole, so that a hand needs the footers of its own only."""
        if self._groups > 1:
            return len(self.files)
        return sum(rows > 0 for each in self._layouts(self._chosen.tolist()) for rows in each.rows)

    def count(self) -> int:
        return self._count(self._chosen)

    def locate(self, scope: Scope, row: int) -> Position:
        for group, files in enumerate(self._grouped(scope)):
            if row < (rows := self._count(files)):
                return [group, self._strands(scope, self._pieces(scope, group, files)), row]
            row -= rows
        raise AssertionError("the row does not exist")

    def open(self, scope: Scope, position: Position) -> Stream:
        first, strands, row = position or (0, None, 0)
        for group, files in enumerate(self._grouped(scope)[first:], first):
            pieces = self._pieces(scope, group, files)
            starts = np.cumsum([0, *(piece.layout.rows[piece.number] for piece in pieces)])
            strands = strands or self._strands(scope, pieces)
            # Strands are equal to within a row, and `row` rows have gone to them in turn.
            edges = np.append(0, np.cumsum(_shares(int(starts[-1]), strands)))
            begins = (edges[:-1] + _shares(row, strands)).tolist()
            streams = [
                self._strand(scope, pieces, starts, strand, begin, int(edges[strand + 1]))
                for strand, begin in enumerate(begins)
            ]
            span_rows = 8 * scope.runtime.chunk_bytes / self._size.row_bytes
            spans = streams[0] if strands == 1 else interleave(streams, row % strands, span_rows)
            for span in spans:
                yield numbered(span.rows, group, strands, first=row)
                row += len(span.rows)
            strands, row = None, 0

    def _strand(
        self, scope: Scope, pieces: list[_Piece], starts: Indices, strand: int, row: int, stop: int
    ) -> Iterator[Span]:
        """The rows `row:stop` of the pieces laid end to end."""
        needed = self.needed(scope.wanted)
        names = [n for n in self.selected or self._found if needed is None or n in needed]
        base = scope.runtime.register(self)
        while row < stop:
            which = int(np.searchsorted(starts, row, "right")) - 1
            piece, start = pieces[which], int(starts[which])
            end = min(stop, int(starts[which + 1]))
            extra = [] if self.selected else piece.layout.schema.names
            shape = Shape(
                list(dict.fromkeys([*names, *(n for n in extra if needed is None or n in needed)])),
                self._schema,
                self._format.options.types,
                self.constants(piece.file, needed),
            )
            file = self.files[piece.file]
            batches = partial(self._format.batches, file, piece.layout, piece.number)
            reader = PieceReader(scope, file, base + piece.file, piece.first_row, batches, shape)
            row_bytes = piece.layout.nbytes[piece.number] / piece.layout.rows[piece.number]
            size = max(1, int(2 * scope.runtime.chunk_bytes / max(1, row_bytes)))
            # An open reader holds several times its pages, so a small piece is read in one go.
            if piece.layout.rows[piece.number] <= _PARTS_IN_ONE_GO * size:
                size = piece.layout.rows[piece.number]
            for cargo, rows in reader.parts(piece.layout, row - start, end - start, size):
                yield numbered(Rows.of(cargo, np.arange(rows), strand=strand))
            row = end

    def _grouped(self, scope: Scope) -> list[Indices]:
        files, (hand, hands) = self._chosen, scope.hand
        if self._groups == 1:
            return [files]
        if scope.scatter:
            files = files[permutation(derive(scope.salt, "files"), len(files))]
        files = files[hand::hands]
        groups = max(1, -(-len(files) // GROUP_FILES))
        return np.split(files, np.cumsum(_shares(len(files), groups))[:-1])

    def _pieces(self, scope: Scope, group: int, files: Indices) -> list[_Piece]:
        pieces = []
        for file, layout in zip(files.tolist(), self._layouts(files.tolist()), strict=True):
            firsts = np.cumsum([0, *layout.rows]).tolist()
            pieces += [_Piece(file, layout, n, firsts[n]) for n, r in enumerate(layout.rows) if r]
        if scope.scatter:
            order = permutation(derive(scope.salt, "pieces", group), len(pieces))
            pieces = [pieces[index] for index in order]
        hand, hands = scope.hand
        return pieces[hand::hands] if self._groups == 1 else pieces

    def _strands(self, scope: Scope, pieces: list[_Piece]) -> int:
        if not scope.scatter or not pieces:
            return 1
        # A piece that two strands share is read twice, so more strands want several pieces each.
        useful = max(min(len(pieces), _FEW_STRANDS), len(pieces) // 4)
        resident = max(1, *(piece.layout.resident for piece in pieces))
        few, many = (int(nbytes * scope.share / resident) for nbytes in _STRAND_BYTES)
        most = max(1, min(MOST_STRANDS, useful, max(min(few, _FEW_STRANDS), many)))
        # A multiple of 8 lets the usual world sizes give each rank whole strands.
        return most if most < _FEW_STRANDS else most // 8 * 8

    def _count(self, files: Indices) -> int:
        unknown = files[self._rows[files] < 0].tolist()
        for start in range(0, len(unknown), GROUP_FILES):
            self._layouts(unknown[start : start + GROUP_FILES])
        return int(self._rows[files].sum())

    def _layouts(self, files: list[int]) -> list[Layout]:
        with _keeping:
            layouts = {index: self._kept[index] for index in files if index in self._kept}
        missing = [index for index in files if index not in layouts]
        read = partial(read_layout, self._format, self.kind)
        layouts.update(zip(missing, for_each(read, [self.files[i] for i in missing]), strict=True))
        with _keeping:
            for index in missing:
                self._kept[index] = layouts[index]
                self._rows[index] = sum(layouts[index].rows)
            while len(self._kept) > _KEPT_LAYOUTS:
                self._kept.popitem(last=False)
        return [layouts[index] for index in files]

    def origin(self, file: int, offset: int) -> Origin:
        return Origin(self.files[file].path, offset)

    def only(self, file: int) -> "TableFiles":
        """One of the files, with the columns and types of them all."""
        one = copy.copy(self)
        one._chosen, one._groups = np.array([file]), 1
        return one


_keeping = threading.Lock()


def _shares(total: int, among: int) -> Indices:
    """How many of `total` things each gets when they are dealt in turn."""
    return (total - np.arange(among) + among - 1) // among
