"""Packed rows, whose columns are built only for the rows that a rank takes."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.core.block import Block
from feedline.core.order import Indices, ramps
from feedline.core.origin import Origins
from feedline.core.rows import is_run
from feedline.core.transform import Names

COLUMNS = ("input_ids", "position_ids", "labels")
IGNORED = -100
"""The label that PyTorch's cross-entropy leaves out."""


@dataclass(frozen=True)
class Packed:
    ids: NDArray[np.int32]
    """Rows by length, already padded."""
    labels: NDArray[np.int32] | None
    starts: Indices
    """Where documents start in the flattened rows. Ascending."""
    filled: Indices
    """The tokens in each row that are not padding."""
    origins: Origins
    wanted: Names

    def request(self, index: Indices) -> None:
        pass

    def take(self, index: Indices) -> Block:
        which = slice(index[0], index[-1] + 1) if is_run(index) else index
        length, filled = self.ids.shape[1], self.filled[index]
        names = [name for name in COLUMNS if self.wanted is None or name in self.wanted]
        arrays = {"input_ids": self.ids[which]}
        if "position_ids" in names or "labels" in names:
            restarts = self._restarts(index)
            sizes = np.diff(restarts, append=len(index) * length)
            positions = np.arange(len(index) * length, dtype=np.int32)
            positions -= np.repeat(restarts.astype(np.int32), sizes)
            labels = np.array(arrays["input_ids"] if self.labels is None else self.labels[which])
            labels.reshape(-1)[restarts] = IGNORED
            short = np.flatnonzero(filled < length)
            labels[short] = np.where(
                np.arange(length) < filled[short, None], labels[short], IGNORED
            )
            arrays |= {"position_ids": positions, "labels": labels}
        columns = {
            name: pa.FixedSizeListArray.from_arrays(arrays[name].reshape(-1), length)
            for name in names
        }
        return Block(columns, self.origins[index])

    def _restarts(self, index: Indices) -> Indices:
        """Where a row, a document or padding starts, in the rows `index` laid end to end."""
        length = self.ids.shape[1]
        first, last = (np.searchsorted(self.starts, (index + i) * length) for i in (0, 1))
        starts = self.starts[np.repeat(first, last - first) + ramps(last - first)]
        rows = np.arange(len(index)) * length
        documents = starts % length + np.repeat(rows, last - first)
        return np.unique(np.concatenate([rows, documents, rows + self.filled[index] % length]))
