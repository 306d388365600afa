"""The source for files whose rows are found by reading them: text, JSON, CSV and tar."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Columns, names_in
from feedline.data.origin import Origin
from feedline.data.refs import RowRefs
from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.data.stream import Position, Span, Stream
from feedline.data.transform import ErrorPolicy, RowError
from feedline.io.formats.base import Fragment, StreamedFormat
from feedline.io.formats.compression import is_sequential, looks_compressed
from feedline.io.stores.file import File, for_each
from feedline.ops.interleave import ENDED, in_proportion, interleave
from feedline.order.hashing import derive, permute
from feedline.order.indices import Indices
from feedline.order.spec import ORDER_1, OrderSpec
from feedline.plan.logical import Size
from feedline.plan.physical import Scope
from feedline.plan.read import Window
from feedline.runtime.run import Run
from feedline.sources.files import Files, spread, unknown_column
from feedline.sources.streamed.byte_ranges import AssignedFragment, ByteRanges, Slot
from feedline.sources.streamed.chunks import (
    Blocks,
    Extent,
    Parser,
    UnreadFragment,
    chunks_in_turn,
    opened_ahead,
    parse_tasks,
    suits_a_worker,
    worker_tasks,
)

_SEARCH_FILES, _SEARCH_BYTES = 32, 2 << 20
"""How far to look for a column that was asked for, if the sample lacks it."""
_FRAGMENTS_AT_A_TIME = 256


_Held: TypeAlias = list[tuple[RowRefs, Sequence[Extent]]]


class _FileSample(NamedTuple):
    """What the start of a few files shows. Its counts shape the order."""

    names: tuple[str, ...]
    rows: int
    nbytes: int
    all_files: bool
    all_rows: bool
    blocks: Sequence[tuple[Columns, int]]
    """The rows themselves. They are dropped once they have decided the types."""


class StreamedFiles(Files):
    """The fragments are byte ranges, or whole files where those cannot be entered midway.

    A position is `[*the fragment's place, offset]`, for each interleave slot if there are several.
    """

    counted = False
    scatters = shards_by_bytes = divisible = True

    def __init__(
        self,
        files: Sequence[File],
        kind: str,
        selected: ColumnNames,
        partitions: Mapping[str, Sequence[Any]],
        reader: StreamedFormat,
        policy: ErrorPolicy,
    ) -> None:
        super().__init__(files, kind, selected, partitions)
        self._format, self._policy = reader, policy
        self._look_at_files()
        sample = _sample(reader, self._nonempty, ORDER_1.sample_files, ORDER_1.sample_bytes)
        self._types = self._column_types(sample.blocks, reader.options.types)
        self._sample = sample._replace(blocks=())
        self._samples[ORDER_1.sample_files, ORDER_1.sample_bytes] = self._sample
        self._review_single_rows(sample)
        self._check_names()

    def _look_at_files(self) -> None:
        files = self.files
        self._nonempty = [file for file in files if file.size] or files[:1]
        self._chosen = slice(0, len(files))
        self._compressed = np.array([looks_compressed(file) for file in files])
        # Columns and types are the same in every order, so they come from the first one's sample.
        sample = _some_of(self._nonempty, ORDER_1.sample_files)
        self._format.learn(sample, self._nonempty, self.selected)
        self._samples: dict[tuple[int, int], _FileSample] = {}
        self._firsts: dict[OrderSpec, Indices] = {}
        self._ranges: dict[tuple[OrderSpec, range], ByteRanges] = {}
        self._first_fragments(ORDER_1)

    def _keep_files(self, indices: Sequence[int]) -> None:
        self._format = copy.copy(self._format)
        self._look_at_files()

    def arguments(self) -> dict[str, Any]:
        given = {"companions": self._format.companions(), **vars(self._format.options)}
        return given | self._policy.arguments

    def _signature_of(self, files: Sequence[File]) -> str:
        return super()._signature_of(files) + self._format.options.signature()

    @property
    def schema(self) -> Schema:
        if self.selected is not None or not (self._sample_is_complete and self._sample.names):
            return Schema(self.selected, types=self._types)
        names = tuple(dict.fromkeys([*self._sample.names, *self.partitions]))
        return Schema(names, types=self._types)

    def count(self) -> None:
        return None

    def size(self, order: OrderSpec) -> Size:
        seen = self._sampled(order.sample_files, order.sample_bytes)
        row_bytes = max(1, seen.nbytes // max(1, seen.rows))
        nbytes = int(self._inflated_sizes(order).sum())
        rows = seen.rows if seen.all_rows else max(seen.rows + 1, nbytes // row_bytes)
        return Size(rows, row_bytes)

    def fragments(self, order: OrderSpec) -> int:
        return len(self._fragment_numbers(order))

    def reach(self, order: OrderSpec, window: Window) -> float:
        if order.by_bytes:
            return self._byte_ranges(order).reach(order, window)
        return window.reach(self.fragments(order), self._slot_count(order, window.share, 1))

    def shuffle_advice(self) -> str | None:
        if any(map(is_sequential, self.files)):
            return "decompress the files, or write more of them"
        if self.kind in ("csv", "tsv") and self._format.options.multiline:
            return "pass index= to read, or multiline=False if no cell holds a line break"
        if self._format.options.orient not in (None, "records"):
            return 'write the files with orient="records", lines=True'
        return "pass index= to read" if self._unsplittable(ORDER_1, 0).any() else None

    def open(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        if scope.order.by_bytes and (scope.scatter or scope.shard[1] > 1):
            return self._open_by_bytes(scope, projection, position)
        if scope.scatter:
            return self._open_in_turn(scope, projection, position)
        return self._slot(scope, projection, partial(self._assigned, scope, 0, 1), 1, position)

    def _open_by_bytes(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        """Each slot gives rows in proportion to its bytes, so that all slots end together."""
        order = scope.order
        slots, weights = self._byte_ranges(order).slots(scope, self.size(order).row_bytes)

        def open_slot(slot: int, start: Position) -> Stream:
            return self._slot(scope, projection, slots[slot], weights[slot] / sum(weights), start)

        if len(slots) == 1:
            return open_slot(0, position)
        return in_proportion(open_slot, weights, position, 32 * scope.run.sizes.chunk_bytes)

    def _open_in_turn(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        """Before a shuffle in order 1, each slot gives one row in turn."""
        count = self._slot_count(scope.order, scope.share, scope.shard[1])
        turn, starts = position or (0, [None] * count)

        def open_slot(slot: int, start: Position) -> Stream:
            fragments = partial(self._assigned, scope, slot, len(starts))
            return self._slot(scope, projection, fragments, 1 / len(starts), start)

        streams = [iter(()) if at == ENDED else open_slot(n, at) for n, at in enumerate(starts)]
        return interleave(streams, turn, 4 * scope.run.sizes.chunk_bytes)

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        """Offsets count bytes here, but a user wants row numbers, so the file is parsed again."""
        rows, ends = np.zeros(len(offsets), np.int64), np.array(offsets)
        for chunk in self._format.chunks(Fragment(self.files[file]), repeat(1 << 20), frozenset()):
            parsed = chunk()
            rows += np.searchsorted(parsed.offsets, ends)
            rows += np.searchsorted(sorted(start for start, _ in parsed.bad), ends)
            if len(parsed.offsets) and parsed.offsets[-1] >= ends[-1]:
                break
        return [Origin(self.files[file].path, row) for row in rows.tolist()]

    def whereabouts(self, file: int, offsets: Sequence[int]) -> list[tuple[str, str | None]]:
        path = self.files[file].path
        return [(path, each) for each in self._format.describe(self.files[file], offsets)]

    def parser(self, file: int, needed: Projection, pass_seed: int) -> Parser:
        types = self._format.options.types
        # Rows that `types` refuses must be the same whichever columns are needed.
        columns = None if needed is None else needed | frozenset(types)
        always = self.selected_among(needed)
        name, constants = self.files[file].name, self.constants(file, columns)
        number = self.file_number(file)
        return Parser(number, name, pass_seed, types, constants, columns, needed, always)

    def only(self, file: int) -> "StreamedFiles":
        """One of the files, with the types of them all."""
        one = copy.copy(self)
        one._chosen = slice(file, file + 1)
        return one

    def _slot_count(self, order: OrderSpec, share: float, shards: int) -> int:
        """The number of interleave slots in order 1."""
        most = order.max_compressed_slots if self._compressed.any() else order.max_slots
        affordable = max(2, int(order.window_bytes * share) // order.window_bytes_a_slot)
        return max(1, min(most, affordable, self.fragments(order) // shards))

    def _slot(
        self, scope: Scope, projection: Projection, slot: Slot, part: float, position: Position
    ) -> Stream:
        """The rows of one interleave slot, which may use this `part` of the source's tasks.

        It is not a generator itself, so that every slot has started to read before any is waited
        for.
        """
        run, share = scope.run, scope.task_share * part

        def hold(blocks: Blocks) -> _Held:
            for block, _ in blocks:
                run.metrics.meter("read", len(block), block.nbytes)
            return [(RowRefs.of(run.budget.hold(b), np.arange(len(b))), own) for b, own in blocks]

        chunks = partial(self._chunks, scope, self.needed(projection), slot, share, position)
        return self._spans(run, run.read_ahead(chunks, hold, share=share / 2, io_bound=self.remote))

    def _spans(self, run: Run, reads: Iterator[_Held]) -> Stream:
        for rows, extents in chain.from_iterable(reads):
            for place, file, offsets, bad, failure in extents:
                if failure:
                    raise failure
                span = Span(rows[: len(offsets)], partial(_before, place, offsets))
                for offset, reason in sorted(bad):
                    row_error = RowError(0, (file, offset), "read", reason, self._policy)
                    if error := run.report(row_error):
                        yield span.cut(0, int(np.searchsorted(offsets, offset)))
                        raise error
                rows = rows[len(offsets) :]
                yield span

    def _chunks(
        self,
        scope: Scope,
        needed: Projection,
        slot: Slot,
        share: float,
        position: Position,
        sizes: Iterator[int],
    ) -> Iterator[Callable[[], Blocks]]:
        *first, resume = position or [None]

        def unread(each: AssignedFragment) -> UnreadFragment:
            place, index, fragment, part = each
            parser = replace(self.parser(index, needed, scope.pass_seed), place=place, part=part)
            return UnreadFragment(
                parser, fragment._replace(resume=resume if [*place] == first else None)
            )

        run, reader = scope.run, self._format
        suits = partial(suits_a_worker, run, reader)
        for suited, some in groupby(map(unread, slot(first)), suits):
            if suited:
                yield from worker_tasks(run, reader, some)
            elif self.remote and run.workers.count:
                readers = ((each.nbytes, partial(each.chunks, reader)) for each in some)
                yield from parse_tasks(reader, opened_ahead(run, readers, sizes, share), sizes)
            else:
                yield from parse_tasks(reader, chunks_in_turn(reader, some, sizes), sizes)

    def _byte_ranges(self, order: OrderSpec) -> ByteRanges:
        chosen = range(len(self.files))[self._chosen]
        if (order, chosen) not in self._ranges:
            sizes = np.zeros_like(self.sizes)
            sizes[self._chosen] = self.sizes[self._chosen]
            whole = self._unsplittable(order, order.least_fragment_bytes)
            self._ranges[order, chosen] = ByteRanges(
                self.files, sizes, whole, self._inflated_sizes(order)
            )
        return self._ranges[order, chosen]

    def _inflated_sizes(self, order: OrderSpec) -> Indices:
        return self.sizes * np.where(self._compressed, order.compression_ratio, 1)

    def _unsplittable(self, order: OrderSpec, size: int) -> NDArray[np.bool_]:
        """The files that cannot be cut into fragments of `size`, as far as a sample shows."""
        reader, some = self._format, _some_of(self._nonempty, order.sample_files)
        large = [file for file in some if file.size > size and not is_sequential(file)]
        splits = reader.splittable and (not large or any(for_each(reader.can_split, large)))
        return np.array([not splits or is_sequential(file) for file in self.files])

    def _assigned(
        self, scope: Scope, slot: int, slots: int, place: Sequence[int]
    ) -> Iterator[AssignedFragment]:
        """A `Slot` in order 1 or unshuffled. A place is the fragment's ordinal in the slot."""
        order, (shard, shards) = scope.order, scope.shard
        firsts, numbers = self._first_fragments(order), self._fragment_numbers(order)
        own, stride, first = shard + shards * slot, shards * slots, place[0] if place else 0
        key, size = derive(scope.pass_seed, order.fragments_key), order.text_fragment_bytes
        for at in range(own + first * stride, len(numbers), stride * _FRAGMENTS_AT_A_TIME):
            some = np.arange(at, min(at + stride * _FRAGMENTS_AT_A_TIME, len(numbers)), stride)
            some = permute(key, len(numbers), some, order) if scope.scatter else some
            for ordinal, number in enumerate((numbers.start + some).tolist(), at // stride):
                index = int(np.searchsorted(firsts, number, "right")) - 1
                start = (number - int(firsts[index])) * size
                stop = None if number + 1 == firsts[index + 1] else start + size
                yield AssignedFragment((ordinal,), index, Fragment(self.files[index], start, stop))

    def _fragment_numbers(self, order: OrderSpec) -> range:
        firsts = self._first_fragments(order)
        return range(firsts[self._chosen.start], firsts[self._chosen.stop])

    def _first_fragments(self, order: OrderSpec) -> Indices:
        """The number of each file's first fragment, and last the number of fragments."""
        if order not in self._firsts:
            size = order.text_fragment_bytes
            fragments = np.where(
                self._unsplittable(order, size), self.sizes > 0, -(-self.sizes // size)
            )
            self._firsts[order] = np.append(0, np.cumsum(fragments))
        return self._firsts[order]

    def _sampled(self, files: int, nbytes: int) -> _FileSample:
        if (files, nbytes) not in self._samples:
            sample = _sample(self._format, self._nonempty, files, nbytes)
            self._samples[files, nbytes] = sample._replace(blocks=())
        return self._samples[files, nbytes]

    @property
    def _sample_is_complete(self) -> bool:
        """Whether the sample has every column that there is."""
        per_file = self._sample.all_files and self._format.same_columns
        return self._sample.all_rows or per_file or self.kind == "text"

    def _review_single_rows(self, sample: _FileSample) -> None:
        """If each file is one row, let the format warn that it may be misread.

        There is no need if `columns` shows that the caller knows what such a row holds.
        """
        files = _some_of(self._nonempty, ORDER_1.sample_files)
        rows = [data for data, count in sample.blocks if count == 1]
        names = {*sample.names, *self.partitions}
        known = self.selected is not None and names.issuperset(self.selected)
        if sample.rows == len(rows) == len(files) and not known:
            self._format.review_single_rows(files, rows)

    def _check_names(self) -> None:
        """Refuse a name in `columns` or `types` that not even a larger sample has."""
        declared, seen = self._format.options.types, self._sample
        names = set(seen.names)
        for name in (*(self.selected or ()), *declared):
            if name in names or name in self.partitions or not names:
                continue
            if name in declared and not self._sample_is_complete:
                continue
            if not self._sample_is_complete:
                seen = self._sampled(_SEARCH_FILES, _SEARCH_BYTES)
            if name not in (names := set(seen.names)):
                known = [*seen.names, *self.partitions]
                raise unknown_column(name, known, certain=self._sample_is_complete or seen.all_rows)


def _before(place: tuple[int, ...], offsets: Indices, row: int) -> Position:
    return [*place, int(offsets[row])]


def _some_of(files: Sequence[File], most: int) -> list[File]:
    return [files[index] for index in spread(len(files), most)]


def _sample(reader: StreamedFormat, files: Sequence[File], most: int, nbytes: int) -> _FileSample:
    each = for_each(partial(_sample_file, reader, nbytes), _some_of(files, most))
    return _FileSample(
        tuple(dict.fromkeys(name for sample in each for name in sample.names)),
        sum(sample.rows for sample in each),
        sum(sample.nbytes for sample in each),
        all_files=len(each) == len(files),
        all_rows=len(each) == len(files) and all(sample.all_rows for sample in each),
        blocks=[block for sample in each for block in sample.blocks],
    )


def _sample_file(reader: StreamedFormat, most_bytes: int, file: File) -> _FileSample:
    names: dict[str, None] = {}
    blocks = []
    rows = last = 0
    for chunk in reader.chunks(Fragment(file), repeat(most_bytes), None):
        data, good, bad = chunk()
        names.update(dict.fromkeys(names_in(data)))
        blocks.append((data, len(good)))
        offsets = [*good.tolist(), *(offset for offset, _ in bad)]
        rows, last = rows + len(offsets), max(offsets, default=last)
        if last >= most_bytes // 2:
            break
    nbytes = last * rows // (rows - 1) if rows > 1 else file.size
    return _FileSample(tuple(names), rows, nbytes, True, last < most_bytes // 2, blocks)
