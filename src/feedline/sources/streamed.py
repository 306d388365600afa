"""Files whose rows are found by reading them: text, JSON and CSV."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from feedline.core.node import WINDOW_BYTES, Scope, Size
from feedline.core.order import Indices, derive, permute
from feedline.core.origin import Origin
from feedline.core.rows import Rows
from feedline.core.stream import Position, Span, Stream
from feedline.core.transform import Fault, Known, Policy
from feedline.formats.base import Piece, StreamedFormat
from feedline.formats.compression import is_sequential, looks_compressed
from feedline.sources.files import Files, unknown_column
from feedline.sources.lookahead import opened_ahead
from feedline.sources.strands import ENDED, MOST_STRANDS, interleave
from feedline.sources.streamed_blocks import Finish, Read
from feedline.sources.survey import some_of, survey
from feedline.storage.file import File, for_each

# These shape the order.
PIECE_BYTES = 8 << 20
_MOST_COMPRESSED_STRANDS = 16
_BYTES_A_STRAND = 1 << 20
_USUAL_INFLATION = 4
_SURVEY_FILES, _SURVEY_BYTES = 4, 128 << 10

_SEARCH_FILES, _SEARCH_BYTES = 32, 2 << 20
_PIECES_AT_A_TIME = 256


class StreamedFiles(Files):
    """A position is `[piece, offset]`, for each strand if a shuffle follows."""

    counted = False

    def __init__(
        self,
        files: Sequence[File],
        kind: str,
        selected: tuple[str, ...] | None,
        partitions: Mapping[str, Sequence[Any]],
        reader: StreamedFormat,
        policy: Policy,
    ) -> None:
        super().__init__(files, kind, selected, partitions)
        self._format, self._policy = reader, policy
        self._filled = [file for file in files if file.size] or files[:1]
        sample = some_of(self._filled, _SURVEY_FILES)
        reader.learn(sample, self._filled, selected)
        large = [file for file in sample if file.size > PIECE_BYTES and not is_sequential(file)]
        splittable = reader.splittable and (not large or any(for_each(reader.can_split, large)))
        self._compressed = np.array([looks_compressed(file) for file in files])
        self._sizes = np.array([file.size for file in files])
        whole = np.array([is_sequential(file) for file in files]) | (not splittable)
        pieces = np.where(whole, self._sizes > 0, -(-self._sizes // PIECE_BYTES))
        self._first_piece = np.append(0, np.cumsum(pieces))
        self._pieces = range(self._first_piece[-1])
        self._survey = survey(reader, self._filled, _SURVEY_FILES, _SURVEY_BYTES)
        self._check_names()

    def companions(self) -> Sequence[File]:
        return self._format.companions()

    def count(self) -> None:
        return None

    @property
    def pieces(self) -> int:
        return len(self._pieces)

    @property
    def columns(self) -> Known:
        seen = self._survey
        if self.selected is not None or not (self._closed and seen.names):
            return self.selected
        return tuple(dict.fromkeys([*seen.names, *self.partitions]))

    @property
    def _closed(self) -> bool:
        """Whether the survey saw every column that there is."""
        seen = self._survey
        per_file = seen.all_files and self._format.same_columns
        return seen.all_rows or per_file or self.kind == "text"

    @property
    def size(self) -> Size:
        seen = self._survey
        row_bytes = max(1, seen.nbytes // max(1, seen.rows))
        nbytes = int(np.where(self._compressed, _USUAL_INFLATION * self._sizes, self._sizes).sum())
        rows = seen.rows if seen.all_rows else max(seen.rows + 1, nbytes // row_bytes)
        return Size(rows, row_bytes)

    def open(self, scope: Scope, position: Position) -> Stream:
        if not scope.scatter:
            return self._strand(scope, 0, 1, position)
        most = _MOST_COMPRESSED_STRANDS if self._compressed.any() else MOST_STRANDS
        affordable = max(2, int(WINDOW_BYTES * scope.share) // _BYTES_A_STRAND)
        count = max(1, min(most, affordable, self.pieces // scope.hand[1]))
        turn, positions = position or (0, [None] * count)
        strands = [
            iter(()) if start == ENDED else self._strand(scope, index, len(positions), start)
            for index, start in enumerate(positions)
        ]
        return interleave(strands, turn, 4 * scope.runtime.chunk_bytes / self.size.row_bytes)

    def _strand(self, scope: Scope, strand: int, strands: int, position: Position) -> Stream:
        runtime = scope.runtime
        base = runtime.register(self)
        chunks = partial(self._chunks, scope, base, strand, strands, position)
        share = scope.share / (2 * strands)
        # Not a generator itself, so that every strand is reading before any is waited for.
        return self._spans(scope, base, runtime.read_ahead(chunks, share=share, remote=self.remote))

    def _spans(self, scope: Scope, base: int, reads: Iterator[Read]) -> Stream:
        for read in reads:
            scope.runtime.meter("read", rows=len(read.block), nbytes=read.block.nbytes)
            span = Span(Rows.ready(read.block), partial(_before, read.turn, read.offsets))
            for offset, reason in sorted(read.bad):
                fault = Fault(0, (base + read.file, offset), "read", reason, self._policy)
                if error := scope.runtime.report(fault):
                    yield span.cut(0, int(np.searchsorted(read.offsets, offset)))
                    raise error
            yield span

    def _chunks(
        self,
        scope: Scope,
        base: int,
        strand: int,
        strands: int,
        position: Position,
        sizes: Iterator[int],
    ) -> Iterator[Callable[[], Read]]:
        first, resume = position or (0, None)
        needed = self.needed(scope.wanted)
        types = self._format.options.types
        # Rows that `types` refuses must be the same whichever columns are wanted.
        parsed = None if needed is None else needed | frozenset(types)
        always = tuple(n for n in self.selected or () if needed is None or n in needed)

        def read(
            turn: int, index: int, piece: Piece, sizes: Iterator[int]
        ) -> Iterator[Callable[[], Read]]:
            constants = self.constants(index, parsed)
            finish = Finish(turn, index, base, piece.file.name, scope.salt, types, constants)
            piece = piece._replace(resume=resume if turn == first else None)
            for chunk in self._format.chunks(piece, sizes, parsed):
                yield partial(finish, chunk, needed, always)

        dealt = map(self._piece, self._deal(scope, strand, strands, first))
        pieces = (
            ((piece.stop or piece.file.size) - piece.start, partial(read, turn, index, piece))
            for turn, (index, piece) in enumerate(dealt, first)
        )
        if self.remote:
            return opened_ahead(scope.runtime, pieces, sizes, scope.share / strands)
        return (chunk for _, chunks in pieces for chunk in chunks(sizes))

    def _deal(self, scope: Scope, strand: int, strands: int, first: int) -> Iterator[int]:
        """The numbers of a strand's pieces, from its `first`."""
        total, (hand, hands) = self.pieces, scope.hand
        strand, strands = hand + hands * strand, hands * strands
        stride = strands * _PIECES_AT_A_TIME
        for start in range(strand + first * strands, total, stride):
            numbers = np.arange(start, min(start + stride, total), strands)
            if scope.scatter:
                numbers = permute(derive(scope.salt, "pieces"), total, numbers)
            yield from (self._pieces.start + numbers).tolist()

    def _piece(self, number: int) -> tuple[int, Piece]:
        index = int(np.searchsorted(self._first_piece, number, "right")) - 1
        start = (number - int(self._first_piece[index])) * PIECE_BYTES
        last = number + 1 == self._first_piece[index + 1]
        return index, Piece(self.files[index], start, None if last else start + PIECE_BYTES)

    def origin(self, file: int, offset: int) -> Origin:
        row = 0
        for chunk in self._format.chunks(Piece(self.files[file]), repeat(1 << 20), frozenset()):
            parsed = chunk()
            row += int(np.searchsorted(parsed.offsets, offset))
            row += sum(start < offset for start, _ in parsed.bad)
            if len(parsed.offsets) and parsed.offsets[-1] >= offset:
                break
        return Origin(self.files[file].path, row)

    def whereabouts(self, file: int, offsets: Sequence[int]) -> list[tuple[str, str | None]]:
        path = self.files[file].path
        return [(path, each) for each in self._format.describe(self.files[file], offsets)]

    def only(self, file: int) -> "StreamedFiles":
        """One of the files, with the types of them all."""
        one = copy.copy(self)
        one._pieces = range(*self._first_piece[file : file + 2])
        return one

    def _check_names(self) -> None:
        declared = self._format.options.types
        seen = self._survey
        for name in (*(self.selected or ()), *declared):
            if name in seen.names or name in self.partitions or not seen.names:
                continue
            if name in declared and not self._closed:
                continue
            if not self._closed:
                seen = survey(self._format, self._filled, _SEARCH_FILES, _SEARCH_BYTES)
            if name not in seen.names:
                known = [*seen.names, *self.partitions]
                raise unknown_column(name, known, certain=self._closed or seen.all_rows)


def _before(turn: int, offsets: Indices, row: int) -> Position:
    return [turn, int(offsets[row])]
