"""Rows in the form that XGBoost takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from feedline.order.indices import Indices


class Batch(NamedTuple):
    """Arrays with one entry a row. Each is on the host, unless it came from columns on a device."""

    features: Any
    """A two-dimensional `float32` array with NaN for what is missing, or a CSR matrix."""
    label: Any
    weight: Any = None
    base_margin: Any = None
    query: Any = None
    """For ranking, a number for each query. A builder gets whole queries, in ascending order."""

    @property
    def rows(self) -> int:
        return int(self.features.shape[0])

    def take(self, places: Indices) -> "Batch":
        return Batch(*(None if part is None else part[places] for part in self))

    @staticmethod
    def concat(batches: Sequence["Batch"]) -> "Batch":
        return Batch(*(join(parts) for parts in zip(*batches, strict=True)))

    def arguments(self) -> dict[str, Any]:
        """What to pass to the `input_data` of an `xgboost.DataIter`."""
        weight, qid = self.weight, None
        if self.query is not None:
            # XGBoost cuts ids to 32 bits, and wants one weight a query.
            opens = np.diff(self.query, prepend=-1) != 0
            qid = np.cumsum(opens, dtype=np.uint32)
            weight = None if weight is None else weight[np.flatnonzero(opens)]
        others = {"label": self.label, "weight": weight, "base_margin": self.base_margin}
        return {"data": self.features, "qid": qid, **others}


def join(parts: Sequence[Any]) -> Any:
    """Arrays end to end. NumPy hands those on a device to their own library."""
    if parts[0] is None or len(parts) == 1:
        return parts[0]
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)
