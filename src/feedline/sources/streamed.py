"""Files whose rows are found by reading them: text, JSON and CSV."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.core.block import Block
from feedline.core.node import WINDOW_BYTES, Scope, Size
from feedline.core.order import Indices, derive, permute
from feedline.core.origin import Origin, Origins
from feedline.core.rows import Rows
from feedline.core.stream import Position, Span, Stream
from feedline.core.transform import Fault, Known, Names, Policy
from feedline.formats.base import Chunk, Parsed, Piece, StreamedFormat
from feedline.formats.compression import is_sequential, looks_compressed
from feedline.formats.types import cast
from feedline.sources.files import Files, spread, unknown_column
from feedline.sources.strands import ENDED, MOST_STRANDS, interleave
from feedline.storage.file import File

# These shape the order.
PIECE_BYTES = 8 << 20
_MOST_COMPRESSED_STRANDS = 16
_BYTES_A_STRAND = 1 << 20
_USUAL_INFLATION = 4
_SURVEY_FILES, _SURVEY_BYTES = 4, 128 << 10

_SEARCH_FILES, _SEARCH_BYTES = 32, 2 << 20
_PIECES_AT_A_TIME = 256


class _Survey(NamedTuple):
    """What the start of a few files shows."""

    names: tuple[str, ...]
    rows: int
    nbytes: int
    all_files: bool
    all_rows: bool


class _Read(NamedTuple):
    turn: int
    file: int
    block: Block
    offsets: Indices
    bad: Sequence[tuple[int, str]]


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
        reader.learn(self._some_files(_SURVEY_FILES), self._filled)
        self._compressed = np.array([looks_compressed(file) for file in files])
        self._sizes = np.array([file.size for file in files])
        whole = np.array([is_sequential(file) for file in files]) | (not reader.splittable)
        pieces = np.where(whole, self._sizes > 0, -(-self._sizes // PIECE_BYTES))
        self._first_piece = np.append(0, np.cumsum(pieces))
        self._survey = self._look(_SURVEY_FILES, _SURVEY_BYTES)
        self._check_names()

    def count(self) -> None:
        return None

    @property
    def columns(self) -> Known:
        survey = self._survey
        if self.selected is not None or not (self._closed and survey.names):
            return self.selected
        return tuple(dict.fromkeys([*survey.names, *self.partitions]))

    @property
    def _closed(self) -> bool:
        """Whether the survey saw every column that there is."""
        survey = self._survey
        per_file = survey.all_files and self._format.same_columns
        return survey.all_rows or per_file or self.kind == "text"

    @property
    def size(self) -> Size:
        survey = self._survey
        row_bytes = max(1, survey.nbytes // max(1, survey.rows))
        nbytes = int(np.where(self._compressed, _USUAL_INFLATION * self._sizes, self._sizes).sum())
        rows = survey.rows if survey.all_rows else max(survey.rows + 1, nbytes // row_bytes)
        return Size(rows, row_bytes)

    def open(self, scope: Scope, position: Position) -> Stream:
        if not scope.scatter:
            return self._strand(scope, 0, 1, position)
        most = _MOST_COMPRESSED_STRANDS if self._compressed.any() else MOST_STRANDS
        affordable = max(2, int(WINDOW_BYTES * scope.share) // _BYTES_A_STRAND)
        count = max(1, min(most, affordable, int(self._first_piece[-1])))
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

    def _spans(self, scope: Scope, base: int, reads: Iterator[_Read]) -> Stream:
        for read in reads:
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
    ) -> Iterator[Callable[[], _Read]]:
        first, resume = position or (0, None)
        needed = self.needed(scope.wanted)
        types = self._format.options.types
        # Rows that `types` refuses must be the same whichever columns are wanted.
        parsed = None if needed is None else needed | frozenset(types)
        always = tuple(n for n in self.selected or () if needed is None or n in needed)
        for turn, number in enumerate(self._deal(scope, strand, strands, first), first):
            index, piece = self._piece(number)
            constants = self.constants(index, parsed)
            finish = _Finish(turn, index, base, piece.file.name, scope.salt, types, constants)
            for chunk in self._format.chunks(piece._replace(resume=resume), sizes, parsed):
                yield partial(finish, chunk, needed, always)
            resume = None

    def _deal(self, scope: Scope, strand: int, strands: int, first: int) -> Iterator[int]:
        """The numbers of a strand's pieces, from its `first`."""
        total = int(self._first_piece[-1])
        stride = strands * _PIECES_AT_A_TIME
        for start in range(strand + first * strands, total, stride):
            numbers = np.arange(start, min(start + stride, total), strands)
            if scope.scatter:
                numbers = permute(derive(scope.salt, "pieces"), total, numbers)
            yield from numbers.tolist()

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

    def place(self, file: int, offset: int) -> str:
        return f"{self.files[file].path}, {self._format.describe(self.files[file], offset)}"

    def _some_files(self, most: int) -> list[File]:
        return [self._filled[index] for index in spread(len(self._filled), most)]

    def _look(self, most_files: int, most_bytes: int) -> _Survey:
        names: dict[str, None] = {}
        rows = nbytes = 0
        files = self._some_files(most_files)
        all_files = all_rows = len(files) == len(self._filled)
        for file in files:
            seen = last = 0
            for chunk in self._format.chunks(Piece(file), repeat(most_bytes), None):
                parsed = chunk()
                data = parsed.data
                names.update(dict.fromkeys(data if isinstance(data, dict) else data.schema.names))
                offsets = [*parsed.offsets.tolist(), *(offset for offset, _ in parsed.bad)]
                seen, last = seen + len(offsets), max(offsets, default=last)
                if last >= most_bytes // 2:
                    all_rows = False
                    break
            rows += seen
            nbytes += last * seen // (seen - 1) if seen > 1 else file.size
        return _Survey(tuple(names), rows, nbytes, all_files, all_rows)

    def _check_names(self) -> None:
        declared = self._format.options.types
        survey = self._survey
        for name in (*(self.selected or ()), *declared):
            if name in survey.names or name in self.partitions or not survey.names:
                continue
            if name in declared and not self._closed:
                continue
            if not self._closed:
                survey = self._look(_SEARCH_FILES, _SEARCH_BYTES)
            if name not in survey.names:
                known = [*survey.names, *self.partitions]
                raise unknown_column(name, known, certain=self._closed or survey.all_rows)


def _before(turn: int, offsets: Indices, row: int) -> Position:
    return [turn, int(offsets[row])]


@dataclass(frozen=True)
class _Finish:
    """Turns the chunks of one piece into blocks, on whichever worker parses them."""

    turn: int
    file: int
    base: int
    name: str
    salt: int
    types: Mapping[str, pa.DataType]
    constants: Mapping[str, pa.Scalar]

    def __call__(self, chunk: Chunk, needed: Names, always: tuple[str, ...]) -> _Read:
        parsed = self._typed(self._with_constants(chunk()))
        origins = Origins.of(self.base + self.file, self.name, parsed.offsets, self.salt)
        block = Block(parsed.data, origins).only(needed)
        if always:
            block = block.select(always)
        return _Read(self.turn, self.file, block, parsed.offsets, parsed.bad)

    def _with_constants(self, parsed: Parsed) -> Parsed:
        if not self.constants:
            return parsed
        data = parsed.data
        columns = dict(
            data if isinstance(data, dict) else zip(data.schema.names, data.columns, strict=True)
        )
        for name, value in self.constants.items():
            columns.setdefault(name, pa.repeat(value, len(parsed.offsets)))
        return parsed._replace(data=columns)

    def _typed(self, parsed: Parsed) -> Parsed:
        if not isinstance(parsed.data, dict):  # The format has applied the types itself.
            return parsed
        columns = dict(parsed.data)
        misfits: dict[int, str] = {}
        for name, arrow_type in self.types.items():
            values = columns.get(name, [None] * len(parsed.offsets))
            columns[name], reasons = cast(name, values, arrow_type)
            misfits = reasons | misfits
        return parsed._replace(data=columns).without(misfits)
