"""Where each row came from, which also decides its random numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedline.order.hashing import Hashes, derive, scramble
from feedline.order.indices import Indices

FILE_BITS = 27
"""The low bits of a file's number, which are its index in its source. The rest name the source."""

_FILE, _OFFSET, _KEY, _DRAW = range(4)


class Origin(NamedTuple):
    """Where a row came from: its file, and its number in that file.

    `Loader.origin` gives these for the rows of a batch. A row that was packed from several
    documents has an origin for each.

    Attributes:
        file: The file that holds the row.
        row: The row's number in that file, counted from 0.
    """

    file: str
    row: int


@dataclass(frozen=True, slots=True)
class Origins:
    """The origins of a block's rows, as an array of four 64-bit words a row.

    The first two words are the row's place: its file's number, and its offset there. The third is
    its key, a hash that is the same in every epoch and decides its part of a split. The fourth
    differs by seed and pass. The last two together seed the row's random numbers.
    """

    words: Hashes

    @classmethod
    def of(cls, file: int, name: str, offsets: Indices, pass_seed: int) -> "Origins":
        """Origins for rows of one file, which has the number `file` and the stable `name`."""
        return cls.across(file, derive(name), offsets, pass_seed)

    @classmethod
    def across(
        cls, files: int | Indices, names: int | Hashes, offsets: Indices, pass_seed: int
    ) -> "Origins":
        """Like `of`, for rows of several files. `names` are the hashes of the files' names."""
        words = np.empty((len(offsets), 4), np.uint64)
        words[:, _FILE] = files
        words[:, _OFFSET] = offsets
        words[:, _KEY] = scramble(names, offsets)
        words[:, _DRAW] = pass_seed
        return cls(words)

    @classmethod
    def concat(cls, origins: Sequence["Origins"]) -> "Origins":
        return cls(np.concatenate([each.words for each in origins]))

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, index: Indices | slice) -> "Origins":
        if isinstance(index, slice):
            return Origins(self.words[index])
        return Origins(self.words.take(index, axis=0))

    def place(self, row: int) -> tuple[int, int]:
        """The file's number, and the offset in it: bytes for text formats, rows for tables."""
        return int(self.words[row, _FILE]), int(self.words[row, _OFFSET])

    def places(self) -> tuple[Hashes, Hashes]:
        """The file numbers and the offsets of all rows."""
        return self.words[:, _FILE], self.words[:, _OFFSET]

    @property
    def keys(self) -> Hashes:
        """A hash of each row's file name, offset and child index: the same in every epoch."""
        return self.words[:, _KEY]

    def seeds(self, step: int) -> Hashes:
        """A seed for each row that also differs by loader seed, pass, mix branch and `step`."""
        return scramble(scramble(step, self.words[:, _DRAW]), self.keys)

    def children(self, parents: Indices, child_index: Indices) -> "Origins":
        """Origins for new rows, each of which is child `child_index` of the row in `parents`."""
        children = self[parents]
        children.words[:, _KEY] = scramble(children.keys, child_index)
        return children

    def redrawn(self, copy_index: Indices) -> "Origins":
        """Origins for copies of the rows, which get random numbers of their own.

        Their keys stay the same, so a split puts all copies of a row into one part.
        """
        words = self.words.copy()
        words[:, _DRAW] = scramble(words[:, _DRAW], copy_index)
        return Origins(words)

    def relocated(self, file: int, offsets: Indices) -> "Origins":
        """Origins with another file and other offsets, but with the same random numbers."""
        words = self.words.copy()
        words[:, _FILE], words[:, _OFFSET] = file, offsets
        return Origins(words)
