"""Dividing files of any number and sizes into shards of equal bytes."""

import heapq
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.order.hashing import derive, permutation
from feedline.order.indices import Indices
from feedline.order.spec import OrderSpec

Part: TypeAlias = tuple[float, float]
"""A part of a file, as the fractions at which it starts and stops. Parts of a file leave no gap."""
Parts: TypeAlias = Mapping[int, Part]
"""By file number, the parts of those files that a shard does not have whole."""


def end_to_end(files: Indices, sizes: Indices, shard: int, shards: int) -> tuple[Indices, Parts]:
    """The files of one shard and their parts, for files that can be read from any point.

    The files are laid end to end and cut into equal shards, so only a shard's first and last are
    cut.
    """
    ends = np.cumsum(sizes)
    low, high = (int(ends[-1]) * each // shards for each in (shard, shard + 1))
    own = np.flatnonzero(np.minimum(ends, high) > np.maximum(ends - sizes, low))
    parts = {}
    for index in (*own[:1], *own[-1:]):
        start, size = int(ends[index] - sizes[index]), int(sizes[index])
        parts[int(files[index])] = (max(0, low - start) / size, min(size, high - start) / size)
    return files[own], parts


class Division(NamedTuple):
    """Shards of files that can be read only from their start, such as compressed ones.

    Every shard that has a part of such a file must read all of it, so as few as possible are
    divided. Beside them there may be a run of bytes that can be cut anywhere, which evens out the
    shards.
    """

    large: list[dict[int, Part]]
    """For each shard, its parts of the large files."""
    small: Indices
    small_edges: Indices
    """Each shard has the `small` files between two of these."""
    run_edges: NDArray[np.float64]
    """Each shard has the part of the run between two of these fractions."""

    @classmethod
    def of(cls, key: int, sizes: Indices, run: int, shards: int, order: OrderSpec) -> "Division":
        files = permutation(key, len(sizes))
        files = files[sizes[files] > 0]
        share = (int(sizes.sum()) + run) / shards
        is_large = sizes[files] * order.fragments_a_shard > share
        large, small = files[is_large], files[~is_large]
        large = large[np.argsort(-sizes[large], kind="stable")].tolist()
        parts, loads = _largest_first(
            derive(key, order.shards_key), large, sizes, shards, share * (1 + order.shard_excess)
        )
        # The small files, and then the run, fill the room that is left.
        ends, nbytes = np.cumsum(sizes[small]), int(sizes[small].sum())
        room = np.append(0, np.cumsum(np.maximum(share - loads, 0)))
        edges = room / (room[-1] or 1) * (nbytes + run)
        edges[-1] = nbytes + run
        small_edges = np.searchsorted(ends - sizes[small] / 2, edges)
        return cls(parts, small, small_edges, np.clip((edges - nbytes) / max(1, run), 0, 1))

    def shard(self, index: int) -> tuple[Indices, Parts, Part]:
        """A shard's files in order, its parts of the divided ones, and its part of the run."""
        whole = self.small[self.small_edges[index] : self.small_edges[index + 1]]
        files = np.sort(np.append(whole, np.fromiter(self.large[index], np.int64)))
        parts = {file: part for file, part in self.large[index].items() if part != (0, 1)}
        return files, parts, (float(self.run_edges[index]), float(self.run_edges[index + 1]))


def _largest_first(
    key: int, files: list[int], sizes: Indices, shards: int, most: float
) -> tuple[list[dict[int, Part]], NDArray[np.float64]]:
    """Give each file to the emptiest shard, and return each shard's parts and bytes.

    If that would take the shard beyond `most` bytes, the file is divided among as few shards as it
    takes, and fills them to one level.
    """
    parts: list[dict[int, Part]] = [{} for _ in range(shards)]
    heap = [(0.0, turn, shard) for turn, shard in enumerate(permutation(key, shards).tolist())]
    for file in files:
        taken = [heapq.heappop(heap)]
        total = int(sizes[file]) + taken[0][0]
        while heap and total / len(taken) > most:
            taken.append(heapq.heappop(heap))
            total += taken[-1][0]
        level = total / len(taken)
        edges = [0, *accumulate(max(0.0, level - load) for load, _, _ in taken)]
        for (_, turn, shard), (low, high) in zip(taken, pairwise(edges), strict=True):
            parts[shard][file] = (low / edges[-1], high / edges[-1])
            heapq.heappush(heap, (level, turn, shard))
    return parts, np.array([load for load, _, _ in sorted(heap, key=lambda each: each[2])])
