"""The columns of a packed row, from its tokens and the places where its documents start."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data.column import Column
from feedline.order.indices import Indices

COLUMNS = ("input_ids", "position_ids", "labels")
IGNORED = -100
"""The label that PyTorch's cross-entropy leaves out."""
RESTART = np.iinfo(np.int32).min
"""A label that marks a token at which a document's own positions restart. No batch holds it."""
_LONG = 400
"""From this length on, a copy for each document is faster than arithmetic on all tokens."""


class PackedRows(NamedTuple):
    """Packed rows of one length, from which `columns` makes ids, positions and labels."""

    ids: NDArray[Any]
    """The token ids, as a matrix with a line for each row."""
    labels: NDArray[Any] | None
    """The labels before any shift. None if they are the ids."""
    starts: Callable[[], Indices]
    """Gives the starts of documents in the rows laid end to end. Only some columns need them."""
    filled: Indices
    """The number of tokens in each row. The rest of the row is padding."""
    following: NDArray[Any] | None
    """The label after each row's last token, or `IGNORED`. None if labels are not shifted."""

    def columns(self, projection: Collection[str] | None) -> dict[str, Column]:
        rows, length = self.ids.shape
        names = [name for name in COLUMNS if projection is None or name in projection]
        arrays = {"input_ids": self.ids}
        if "position_ids" in names or "labels" in names:
            begins = np.arange(rows) * length
            ends = (begins + self.filled)[self.filled < length]
            restarts = [begins, self.starts(), ends]
            if self.labels is not None:
                restarts.append(np.flatnonzero(self.labels == RESTART))
            starts = np.sort(np.concatenate(restarts))
            if "position_ids" in names:
                arrays["position_ids"] = positions(starts, self.ids.size)
            if "labels" in names:
                arrays["labels"] = self._labels(starts)
        return {n: pa.FixedSizeListArray.from_arrays(arrays[n].reshape(-1), length) for n in names}

    def _labels(self, starts: Indices) -> NDArray[Any]:
        given, length = self.ids if self.labels is None else self.labels, self.ids.shape[1]
        if self.following is None:
            labels = np.array(given)
            labels.reshape(-1)[starts] = IGNORED
        else:
            labels = np.empty_like(given, order="C")
            labels[:, :-1] = given[:, 1:]
            labels.reshape(-1)[starts - 1] = IGNORED
            labels[:, -1] = np.where(self.following == RESTART, IGNORED, self.following)
        short = np.flatnonzero(self.filled < length)
        real = np.arange(length) < self.filled[short, None]
        labels[short] = np.where(real, labels[short], IGNORED)
        return labels


def positions(starts: Indices, size: int) -> NDArray[np.int32]:
    """For each of `size` tokens, its distance from the latest of `starts`, which begin with 0."""
    lengths = np.diff(starts, append=size)
    if size > _LONG * len(starts):
        ramp = np.arange(lengths.max(), dtype=np.int32)
        return np.concatenate([ramp[:length] for length in lengths.tolist()])
    result = np.arange(size, dtype=np.int32)
    result -= np.repeat(starts.astype(np.int32), lengths)
    return result
