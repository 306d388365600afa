"""`cache`: run a pipeline once, and from then on read its rows from a folder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from feedline.cache import format1
from feedline.cache.fingerprint import OpaqueError
from feedline.cache.journal import Journal, local_folder, locked, reporting_disk_errors
from feedline.cache.part_file import PartFile, write_part
from feedline.cache.rows import CachedRows, FinishedParts
from feedline.cache.writer import WriteJob
from feedline.data.column import is_list
from feedline.data.origin import Origin
from feedline.data.refs import RowRefs
from feedline.data.schema import Projection, Schema
from feedline.data.stream import Position, Stream, numbered
from feedline.data.transform import Identity
from feedline.errors import ArgumentError, listed, warn
from feedline.media.audio.step import DecodeAudio
from feedline.media.step import MediaStep
from feedline.order.hashing import derive, permute
from feedline.order.indices import Indices
from feedline.order.slots import slots_of
from feedline.order.spec import DEFAULT_ORDER, OrderSpec
from feedline.plan.logical import Op, Size, is_io_bound
from feedline.plan.passes import WithOrder, asked_order, fuse_transforms
from feedline.plan.physical import Scope
from feedline.plan.read import Read, RowSource, Window, folders_of, sources_of
from feedline.preview.classes import class_names
from feedline.sources.class_names import ClassNames
from feedline.sources.tables.source import TableFiles
from feedline.text.labels import MASKS
from feedline.text.pack import Pack
from feedline.text.tokenize import Tokenize, tokenize_steps
from feedline.text.vocabulary import tokenizers_of

_PREFIX = "_cache-"
"""`read` ignores names that start with an underscore, so a cache may lie among its source."""
_PART_ROWS = 1 << 20
"""While it is written, each row takes about 150 bytes beside its values."""
_SPAN_BYTES, _SPAN_ROWS = 8 << 20, 1 << 16
_LEAST_SPAN_ROWS, _MOST_SPAN_BYTES = 1024, 128 << 20
"""Each span maps its parts anew, which takes as long as reading several images."""


def cache(job: WriteJob, folder: object) -> Op:
    root = local_folder("cache", folder)
    # A relative path starts at its table's folder, so rows remember which that was. 0 is none.
    folders = {name: n for n, name in enumerate(dict.fromkeys(folders_of(job.op).values()), 1)}
    with reporting_disk_errors("cache", root):
        # Hashing may take long, so format 1 is tried only if the folder has a cache of that format.
        has_format1 = any(root.glob(_PREFIX + "?" * format1.DIGITS))
        released = job.format1_fingerprint() if has_format1 else None
        journal = _find(job, root, released)
        if journal.complete:  # It takes no lock, so it may be read-only.
            job.log_state(journal)
        else:
            journal = _build(job, journal, folders)
    order = job.order(journal)
    read = Read(Cached(job, journal, list(folders), released if journal.order == 1 else None))
    return WithOrder(read, order) if asked_order(job.op) or order != DEFAULT_ORDER else read


def _find(job: WriteJob, root: Path, released: str | None) -> Journal:
    """The journal of the job's cache, or an empty one if there is none yet."""
    if released and (journal := Journal.read(root / f"{_PREFIX}{released}")):
        _warn_of_mended_faults(job.op, journal)
        return journal
    try:
        fingerprints = job.fingerprints()
    except OpaqueError as error:
        raise ArgumentError(
            f"cache: {error}, so a change in it would go unnoticed. Pass key=, such as "
            'key="v1", and change that whenever the code or its data changes.'
        ) from error
    found = (Journal.read(root / f"{_PREFIX}{each}") for each in fingerprints)
    new = fingerprints[0]
    return next(filter(None, found), None) or job.new_journal(root / f"{_PREFIX}{new}", new)


def _warn_of_mended_faults(plan: Op, journal: Journal) -> None:
    """Name the faults of release 0.1.0 that may have affected a cache of format 1.

    Only the data could show whether they did, so the cache is not built again.
    """
    folder = journal.folder
    if any(_may_have_skipped_lists(op, journal) for op in plan.walk()):
        warn(
            f"cache: {folder} was made by a version that skipped rows with a list of files, an "
            "array or a PIL image. If the data has such rows, delete that folder."
        )
    media = [step for op in plan.walk() for step in op.transforms if isinstance(step, MediaStep)]
    for step in (step for step in media if step.policy.on_error == "skip" and not step.checked):
        warn(
            f"cache: {folder} was made by a version that lost good rows after one that lacked "
            f"the column {step.column!r}. If some rows have no such key, delete that folder."
        )
    if any(isinstance(step, DecodeAudio) for step in media):
        warn(
            f"cache: {folder} was decoded by a version that cut joined Ogg, MP3 and FLAC files "
            "short, refused some sounds such as a WAV that states no size, and took some that were "
            "cut short for whole. If you have such files, delete that folder."
        )
    if any(_may_add_masks(op.input.branches[""]) for op in plan.walk() if isinstance(op, Pack)):
        warn(
            f"cache: {folder} was packed by a version that ignored {listed(MASKS)}. "
            "If the rows have such a column, delete that folder."
        )
    if any(isinstance(each, TableFiles) and each.has_ray_tensors for each in sources_of(plan)):
        warn(
            f"cache: {folder} was made by a version that lost the shapes of Ray's tensors, unless "
            "ray.data had been imported. If its rows are flat, delete that folder."
        )
    if any(step.tokenizer.prefix and not step.labels for step in tokenize_steps(plan)):
        warn(
            f"cache: {folder} was tokenized by a version that gave a second BOS to a text that "
            "starts with one. If a template has rendered your texts, delete that folder."
        )


def _may_have_skipped_lists(op: Op, journal: Journal) -> bool:
    for step in op.transforms:
        if isinstance(step, MediaStep) and step.policy.on_error == "skip":
            known = op.inputs[""].properties.schema.types.get(step.column)
            return not journal.rows or (known is not None and is_list(known.arrow))
    return False


def _may_add_masks(op: Op) -> bool:
    """Whether the user's code has the last word on the tokens. Known masks change a fingerprint."""
    if op.columns is not None or any(isinstance(step, Tokenize) for step in op.transforms):
        return False
    if any(step.calls_user and not step.drops_only for step in op.transforms):
        return True
    below = op.inputs.values()
    return any(map(_may_add_masks, below)) if below else not op.properties.schema.types


def _build(job: WriteJob, journal: Journal, folders: Mapping[str, int]) -> Journal:
    if is_io_bound(job.op) and job.key is None:
        warn(
            "cache: a change in the files that a media step reads will not be noticed. "
            'Pass key=, such as key="v1", and change that whenever they change.'
        )
    with locked(journal.folder):
        # Another process may have written it meanwhile.
        journal = Journal.read(journal.folder) or replace(journal, parts=[])
        job.log_state(journal)
        if not journal.complete:
            numbers = {file: folders[name] for file, name in folders_of(job.op).items()}
            pass_seed = derive(job.order(journal).seed_key, job.seed)
            write = partial(write_part, pass_seed, numbers)
            replace(job, part_rows=_PART_ROWS).finish(journal, ".arrows", write)
    return journal


class Cached(RowSource):
    """The source that reads a cache. A position is `[row]`, wherever the parts were cut."""

    counted = scatters = True

    def __init__(
        self, job: WriteJob, journal: Journal, folders: list[str], released: str | None
    ) -> None:
        """`released` is its fingerprint in format 1, by which a cache of this cache is found."""
        self._released = released
        self._home, self._fingerprint = journal.folder, journal.fingerprint
        self._parts = FinishedParts.of(journal)
        self._row_bytes, nbytes = self._parts.row_bytes, sum(part.nbytes for part in journal.parts)
        self._schema, self._folders = job.op.properties.schema, folders
        self.tokenizers = tokenizers_of(job.op)
        self._classes = class_names(job.op, reads=False)
        # Later steps keep the random numbers that they would have had without the cache.
        self.series = list(job.op.ordinals.elements())
        # Not the fingerprint: a state must still load once the data has moved to another machine.
        sources = [each.identity().signature or "" for each in fuse_transforms(job.op).walk()]
        self._signature = f"cache({self.count()} rows, {derive(nbytes, job.seed, *sources):016x})"

    def identity(self) -> Identity:
        arguments = {"fingerprint": self._fingerprint}
        return Identity("cache", arguments, self._signature, {"released": self._released})

    def open(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        total, least = self.count(), min(_LEAST_SPAN_ROWS, _MOST_SPAN_BYTES // self._row_bytes)
        step = max(1, least, min(_SPAN_ROWS, _SPAN_BYTES // self._row_bytes))
        kept: dict[int, PartFile] = {}
        for start in range(position[0] if position else 0, total, step):
            index = np.arange(start, min(start + step, total))
            slots = np.zeros(len(index), np.int64)
            if scope.scatter:
                index, slots = self._scattered(scope, index)
                if scope.order.by_bytes:
                    slots = slots_of(slots, scope.order.max_slots).astype(np.int64)
            lazy = CachedRows(
                self._parts, index, self.first_file, scope.pass_seed, projection, kept
            )
            rows = RowRefs.of(lazy, np.arange(len(index)))
            yield numbered(replace(rows, slot=slots.astype(np.uint16)), first=start)

    def _scattered(self, scope: Scope, places: Indices) -> tuple[Indices, Indices]:
        """The rows at these places of a pass, and their interleave slots.

        Fragments are permuted and laid end to end, and each slot is an equal part of that.
        """
        order, total = scope.order, self.count()
        length = self._fragment_rows(order)
        turn, slots = np.divmod(places, order.max_slots)
        each, longer = divmod(total, order.max_slots)
        fragment, offset = np.divmod(slots * each + np.minimum(slots, longer) + turn, length)
        whole, key = fragment < total // length, derive(scope.pass_seed, order.fragments_key)
        fragment[whole] = permute(key, total // length, fragment[whole], order)
        # Rotating all rows moves the cuts between fragments, and the short last fragment.
        rotation = derive(scope.pass_seed, order.rotation_key) % total
        return (fragment * length + offset + rotation) % total, slots

    def locate(self, scope: Scope, row: int) -> Position:
        return [row]

    def reach(self, order: OrderSpec, window: Window) -> float:
        return window.reach(-(-self.count() // self._fragment_rows(order)), order.max_slots)

    def _fragment_rows(self, order: OrderSpec) -> int:
        length = max(1, order.cache_fragment_bytes // self._row_bytes)
        return min(length, max(1, self.count() // order.max_slots**2))

    def count(self) -> int:
        return int(self._parts.starts[-1])

    def size(self, order: OrderSpec) -> Size:
        return Size(self.count(), self._row_bytes)

    @property
    def schema(self) -> Schema:
        return self._schema

    def class_names(self) -> ClassNames:
        return dict(self._classes)

    def folders(self) -> dict[int, str]:
        return dict(enumerate(self._folders, self.first_file + 1))

    def describe(self) -> str:
        return f"cache({self.count():,} rows, {self._home})"

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        return [Origin(str(self._home), offset) for offset in offsets]

    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        return [f"{self._home}, row {offset}" for offset in offsets]
