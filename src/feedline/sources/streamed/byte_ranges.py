"""Which bytes of streamed files each shard and interleave slot reads, under `OrderSpec.by_bytes`.

Files that can be entered anywhere are laid end to end, and that run of bytes is cut into equal
ranges. The others are read whole, each in a slot, and as many at once as the window can afford.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.io.formats.base import Fragment
from feedline.io.stores.file import File
from feedline.order.hashing import derive, permutation, permute
from feedline.order.indices import Indices
from feedline.order.shards import Division, Part, Parts
from feedline.order.spec import OrderSpec
from feedline.plan.physical import Scope
from feedline.plan.read import Window

_RANGES_AT_A_TIME = 256
LARGE_DECODERS = (".zst", ".zstd", ".xz", ".bz2")
"""The endings of files whose decompressors hold megabytes while they are open."""


class AssignedFragment(NamedTuple):
    place: tuple[int, ...]
    """Where it comes in its slot. Places ascend, and a place with an offset is a position."""
    file: int
    fragment: Fragment
    part: Part = (0, 1)
    """If several shards read the file, the range of hashes whose rows belong to this shard."""


Slot: TypeAlias = Callable[[Sequence[int]], Iterator[AssignedFragment]]
"""An interleave slot: a function that gives its fragments, from a place on."""


class ByteRanges:
    """Assigns byte ranges and whole files to slots.

    A place is `(the ordinal of a range or of a whole file in its slot, the file's number)`.
    """

    def __init__(
        self, files: Sequence[File], sizes: Indices, whole: NDArray[np.bool_], inflated: Indices
    ) -> None:
        """`sizes` is 0 for the files that are left out, and `whole` marks those that cannot be cut.

        `inflated` estimates the size of each file after decompression.
        """
        self._files = files
        self._starts = np.append(0, np.cumsum(sizes * ~whole))
        self._whole = inflated * (whole & (sizes > 0))
        self._has_large_decoders = any(
            file.path.endswith(LARGE_DECODERS) for file in compress(files, whole)
        )

    def slots(self, scope: Scope, row_bytes: float) -> tuple[list[Slot], list[float]]:
        """The slots of the scope's shard, and how many bytes each of them reads."""
        order, (shard, shards), run = scope.order, scope.shard, int(self._starts[-1])
        parts: Parts = {}
        files, (low, high) = np.flatnonzero(self._whole), (shard / shards, (shard + 1) / shards)
        if shards > 1 and len(files):
            files, parts, (low, high) = _cached_division(
                self, scope.pass_seed, shards, order
            ).shard(shard)
        if scope.scatter:
            files = files[permutation(scope.key(order.files_key), len(files))]
        nbytes = self._whole[files].astype(np.float64)
        for file, (start, stop) in parts.items():
            nbytes[files == file] *= stop - start

        size = scope.fragment_bytes if scope.scatter else order.text_fragment_bytes
        ranges = -(-run // (size * shards)) * shards
        own = range(round(low * ranges), round(high * ranges))
        window_bytes = scope.window_rows * scope.share * row_bytes
        of_files, of_ranges = self.slot_counts(order, scope.share, window_bytes, size)
        count = min(len(files), of_files if scope.scatter else 1)
        slots: list[Slot] = [partial(self._files_of, files[n::count], parts) for n in range(count)]
        weights = [max(1.0, nbytes[n::count].sum()) for n in range(count)]
        count = min(len(own), of_ranges if scope.scatter and shards == 1 else 1)
        slots += [partial(self._ranges_of, scope, ranges, own[n::count]) for n in range(count)]
        weights += [max(1.0, len(own[n::count]) * run / ranges) for n in range(count)]
        return slots, weights

    def slot_counts(
        self, order: OrderSpec, share: float, window_bytes: float, fragment_bytes: int
    ) -> tuple[int, int]:
        """The most slots for whole files, and for ranges. Ranges need several in a small window."""
        a_slot = (
            order.window_bytes_a_costly_slot
            if self._has_large_decoders
            else order.window_bytes_a_slot
        )
        affordable = max(2, int(order.window_bytes * share) // a_slot)
        few = window_bytes < order.max_slots * fragment_bytes
        return (
            min(order.max_compressed_slots, affordable),
            min(order.max_slots, affordable) if few else 1,
        )

    def reach(self, order: OrderSpec, window: Window) -> float:
        """As `RowSource.reach`."""
        run, files = int(self._starts[-1]), int(np.count_nonzero(self._whole))
        nbytes = window.part * (run + int(self._whole.sum()))
        of_files, of_ranges = self.slot_counts(order, window.share, nbytes, window.fragment_bytes)
        ranges = -(-run // window.fragment_bytes)
        return window.reach(files, of_files) + window.reach(ranges, of_ranges)

    def division(self, pass_seed: int, shards: int, order: OrderSpec) -> Division:
        key = derive(pass_seed, order.shards_key)
        return Division.of(key, self._whole, int(self._starts[-1]), shards, order)

    def _files_of(
        self, files: Indices, parts: Parts, start: Sequence[int]
    ) -> Iterator[AssignedFragment]:
        for ordinal in range(start[0] if start else 0, len(files)):
            file = int(files[ordinal])
            yield AssignedFragment(
                (ordinal, file), file, Fragment(self._files[file]), parts.get(file, (0, 1))
            )

    def _ranges_of(
        self, scope: Scope, ranges: int, own: range, start: Sequence[int]
    ) -> Iterator[AssignedFragment]:
        order, starts, run = scope.order, self._starts, int(self._starts[-1])
        key = derive(scope.pass_seed, order.fragments_key)
        for at in range(start[0] if start else 0, len(own), _RANGES_AT_A_TIME):
            numbers = np.array(own[at : at + _RANGES_AT_A_TIME])
            numbers = permute(key, ranges, numbers, order) if scope.scatter else numbers
            for ordinal, number in enumerate(numbers.tolist(), at):
                low, high = (run * each // ranges for each in (number, number + 1))
                while low < high:
                    file = int(np.searchsorted(starts, low, "right")) - 1
                    first, end = starts[file : file + 2].tolist()
                    fragment = Fragment(
                        self._files[file], low - first, high - first if high < end else None
                    )
                    if (ordinal, file) >= tuple(start):
                        yield AssignedFragment((ordinal, file), file, fragment)
                    low = end


_cached_division = lru_cache(16)(ByteRanges.division)
"""All lanes of a rank ask for the same division."""
