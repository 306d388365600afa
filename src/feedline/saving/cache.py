"""`cache`: run a pipeline once, and from then on read its rows from a folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from feedline.core.block import Block
from feedline.core.errors import ArgumentError, warn
from feedline.core.node import Node, Scope, Size
from feedline.core.order import Indices, by_key, derive, inverse, permute
from feedline.core.origin import Origin
from feedline.core.rows import Rows
from feedline.core.stream import Position, Stream, numbered
from feedline.core.transform import Chain, Known, Names
from feedline.saving.fingerprint import OpaqueError, fingerprint
from feedline.saving.journal import FORMAT, Journal, blaming_the_disk, local_folder, locked
from feedline.saving.part_file import PartFile, write_part
from feedline.saving.parts import Job
from feedline.sources.strands import MOST_STRANDS

_PIECE_BYTES = 128 << 10
"""It shapes the order. A shuffle reads this much at each place, about what a disk reads ahead."""
_SPAN_BYTES, _SPAN_ROWS = 8 << 20, 1 << 16


def cache(job: Job, folder: object) -> Node:
    root = local_folder("cache", folder)
    try:
        digest = fingerprint(job.node, job.key, FORMAT, job.seed)
    except OpaqueError as error:
        raise ArgumentError(
            f"cache: {error}, so a change in it would go unnoticed. Pass key=, such as "
            'key="v1", and change that whenever the code or its data changes.'
        ) from error
    # `read` ignores names that start with an underscore, so the cache may lie among its source.
    home = root / f"_cache-{digest}"
    # A relative path starts at its table's folder, so rows remember which that was. 0 is none.
    folders = {name: n for n, name in enumerate(dict.fromkeys(job.node.folders().values()), 1)}
    with blaming_the_disk("cache", home):
        journal = Journal.read(home)
        if journal is None or not journal.complete:  # A complete cache may be read-only.
            if job.node.waits and job.key is None:
                warn(
                    "cache: a change in the files that a media step reads will not be noticed. "
                    'Pass key=, such as key="v1", and change that whenever they change.'
                )
            with locked(home):
                journal = Journal.read(home) or Journal(home, digest, job.describe())
                if not journal.complete:
                    numbers = {file: folders[f] for file, f in job.node.folders().items()}
                    write = partial(write_part, derive("seed", job.seed), numbers)
                    job.finish(journal, ".arrows", write)
    return Cached(job, journal, list(folders))


class Cached(Node):
    """A position is `[row]`. Neither it nor the order depends on where the parts were cut."""

    counted = True

    def __init__(self, job: Job, journal: Journal, folders: list[str]) -> None:
        self._home, self._fingerprint = journal.folder, journal.fingerprint
        self._parts = [part._replace(after=None) for part in journal.parts]
        self._starts = np.cumsum([0, *(part.rows for part in journal.parts)])
        nbytes = sum(part.nbytes for part in journal.parts)
        self._row_bytes = max(1, nbytes // max(1, self.count()))
        node = job.node
        self._columns, self._tokens, self._folders = node.columns, node.token_columns, folders
        # Later steps keep the random numbers that they would have had without the cache.
        steps = [step for each in node.walk() for step in (each, *getattr(each, "chain", ()))]
        self._steps = {step.series: node.steps_of(step.series) for step in steps if step.series}
        # Not the fingerprint: a state must still load once the data has moved to another machine.
        sources = [each.signature() or "" for each in node.walk()]
        self._signature = f"cache({self.count()} rows, {derive(nbytes, job.seed, *sources):016x})"

    def identity(self) -> object:
        return self._fingerprint

    def open(self, scope: Scope, position: Position) -> Stream:
        file, total = scope.runtime.register(self), self.count()
        step = max(1, min(_SPAN_ROWS, _SPAN_BYTES // self._row_bytes))
        for start in range(position[0] if position else 0, total, step):
            index = np.arange(start, min(start + step, total))
            strands = np.zeros(len(index), np.int64)
            if scope.scatter:
                index, strands = self._scattered(scope.salt, index)
            rows = self._rows(scope, file, index)
            yield numbered(replace(rows, strand=strands.astype(np.uint16)), first=start)

    def _scattered(self, salt: int, places: Indices) -> tuple[Indices, Indices]:
        """The rows at these places of a pass, and their strands.

        Pieces are permuted and laid end to end, and each strand is an equal stretch of that.
        """
        total, length = self.count(), max(1, _PIECE_BYTES // self._row_bytes)
        length = min(length, max(1, total // MOST_STRANDS**2))
        turn, strands = np.divmod(places, MOST_STRANDS)
        each, longer = divmod(total, MOST_STRANDS)
        piece, offset = np.divmod(strands * each + np.minimum(strands, longer) + turn, length)
        whole = piece < total // length
        piece[whole] = permute(derive(salt, "pieces"), total // length, piece[whole])
        # Turning all rows round moves the cuts between pieces, and the short last piece.
        return (piece * length + offset + derive(salt, "turn") % total) % total, strands

    def _rows(self, scope: Scope, file: int, index: Indices) -> Rows:
        numbers = np.searchsorted(self._starts, index, "right") - 1
        rows, order = [], []
        for number, places in by_key(numbers):
            part, first = PartFile(self._home, self._parts[number]), int(self._starts[number])
            for segment, which in by_key(part.segments(index[places] - first)):
                cargo = _Cargo(part, segment, file, first, scope.salt, scope.wanted)
                rows.append(Rows.of(cargo, index[places[which]] - first))
                order.append(places[which])
        return Rows.concat(rows)[inverse(np.concatenate(order))]

    def locate(self, scope: Scope, row: int) -> Position:
        return [row]

    def count(self) -> int:
        return int(self._starts[-1])

    @property
    def size(self) -> Size:
        return Size(self.count(), self._row_bytes)

    @property
    def columns(self) -> Known:
        return self._columns

    @property
    def token_columns(self) -> Mapping[str, int]:
        return self._tokens

    def folders(self) -> dict[int, str]:
        return dict(enumerate(self._folders, self.first_file + 1))

    @property
    def pending(self) -> list[Chain]:
        return [()]

    def steps_of(self, series: str) -> int:
        return self._steps.get(series, 0)

    def describe(self) -> str:
        return f"cache({self.count():,} rows, {self._home})"

    def signature(self) -> str:
        return self._signature

    def origin(self, file: int, offset: int) -> Origin:
        return Origin(str(self._home), offset)

    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        return [f"{self._home}, row {offset}" for offset in offsets]


@dataclass(frozen=True)
class _Cargo:
    part: PartFile
    segment: int
    file: int
    first_row: int
    salt: int
    wanted: Names

    def request(self, index: Indices) -> None:
        pass

    def take(self, index: Indices) -> Block:
        origins = self.part.origins(index, self.file, self.first_row, self.salt)
        return Block(self.part.take(self.segment, index, self.wanted), origins)
