"""Builders turn batches into an XGBoost matrix. Those for other devices are plug-ins."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

import numpy as np
import xgboost
from scipy import sparse

from feedline.data.column import on_device
from feedline.errors import ArgumentError, listed
from feedline.order.indices import Indices

ENTRY_POINTS = "feedline.builders"
_CUDA = EntryPoint("cuda", "feedline.trees.cuda:CudaBuilder", ENTRY_POINTS)
"""Named here, so that it is found also in a checkout that is not installed."""


class Batch(NamedTuple):
    """Some rows for a `Builder`, as arrays that have one entry for each row.

    Each array is on the host, unless it came from columns on a device.
    """

    features: Any
    """A two-dimensional `float32` array with NaN for what is missing, or a CSR matrix."""
    label: Any
    """The labels as numbers. A class is its place among the model's classes."""
    weight: Any = None
    """The weights, or None."""
    base_margin: Any = None
    """The base margins, or None."""
    query: Any = None
    """For ranking, a number for each query. A builder gets whole queries, in ascending order."""

    @property
    def rows(self) -> int:
        """The number of rows."""
        return int(self.features.shape[0])

    def take(self, places: Indices) -> "Batch":
        """Return some of the rows.

        Args:
            places: Their indices.
        """
        return Batch(*(None if part is None else part[places] for part in self))

    @staticmethod
    def concat(batches: Sequence["Batch"]) -> "Batch":
        """Join batches end to end.

        Args:
            batches: At least one batch.
        """
        return Batch(*(join(parts) for parts in zip(*batches, strict=True)))

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for the `input_data` of an `xgboost.DataIter`."""
        weight, qid = self.weight, None
        if self.query is not None:
            # XGBoost cuts ids to 32 bits, and wants one weight a query.
            opens = np.diff(self.query, prepend=-1) != 0
            qid = np.cumsum(opens, dtype=np.uint32)
            weight = None if weight is None else weight[np.flatnonzero(opens)]
        others = {"label": self.label, "weight": weight, "base_margin": self.base_margin}
        return {"data": self.features, "qid": qid, **others}


@dataclass(frozen=True)
class Reiterable:
    """Batches that can be iterated again and again, as XGBoost does. Each pass calls `start`."""

    start: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.start()


def join(parts: Sequence[Any]) -> Any:
    """Arrays end to end. NumPy hands those on a device to their own library."""
    if parts[0] is None or len(parts) == 1:
        return parts[0]
    # cuDF's integers are on the host in blocks that have a null, and on the device in the others.
    moved = [part for part in parts if on_device(part)]
    if 0 < len(moved) < len(parts) and (builder := builder_claiming(moved[0])):
        parts = list(map(builder.array, parts))
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)


@dataclass(frozen=True)
class Settings:
    """What `Builder.build` must respect."""

    device: str = "cpu"
    """The device that was asked for, such as `"cuda:1"`."""
    max_bin: int = 256
    """The most bins of a feature."""
    threads: int | None = None
    """XGBoost's `nthread`. None leaves the choice to XGBoost."""
    ref: xgboost.DMatrix | None = None
    """For an evaluation set, the training matrix, whose bins it must use."""
    cache_prefix: str | None = None
    """For external memory, how the paths of XGBoost's pages start. None for a matrix in memory."""
    feature_types: list[str] | None = None
    """For each feature, `"c"` for a category or `"q"` for a number. None if all are numbers."""
    sparse: bool = False
    """Whether the features of all batches are CSR matrices."""


class Builder:
    """Makes XGBoost's matrix on the CPU. Subclass it to support another device.

    Register the subclass under the entry point group `feedline.builders`. The entry's name is the
    `device` argument that chooses it. It is also chosen if it `claims` a column of the data.
    """

    device = "cpu"
    """What XGBoost calls the device that trains on this builder's matrices."""

    def check(self, device: str) -> None:
        """Raise a `FeedlineError` if the device cannot be used. No data has been read yet.

        Args:
            device: The device that was asked for, such as `"cuda:1"`.
        """

    def claims(self, column: object) -> bool:
        """Return whether a column belongs to this builder's device.

        Args:
            column: A column that is not on the host.
        """
        return False

    def array(self, column: Any) -> Any:
        """Return a column as an array on the device, without a copy where that is possible.

        Args:
            column: An array on the host, or a column that this builder claims.
        """
        return column

    def empty(self, shape: tuple[int, int]) -> Any:
        """Return a new `float32` array on the device, which can be indexed like NumPy's.

        Args:
            shape: Its rows and columns.
        """
        return np.empty(shape, np.float32)

    def host(self, array: Any) -> Any:
        """Return an array as a NumPy array.

        Args:
            array: An array on the device.
        """
        return array

    def build(self, batches: Iterable[Batch], settings: Settings) -> xgboost.DMatrix:
        """Return the matrix.

        Args:
            batches: The rows. You can iterate over them again and again, and there is always at
                least one batch.
            settings: What the matrix must respect.
        """
        passes = BatchIter(batches, settings)
        external = settings.cache_prefix is not None
        kind = xgboost.ExtMemQuantileDMatrix if external else xgboost.QuantileDMatrix
        return kind(
            passes,
            max_bin=settings.max_bin,
            nthread=settings.threads,
            ref=settings.ref,
            enable_categorical=True,
        )


CPU = Builder()


class BatchIter(xgboost.DataIter):
    def __init__(self, batches: Iterable[Batch], settings: Settings) -> None:
        # For a GPU, XGBoost would else join the pages, and keep them in the host's memory.
        super().__init__(settings.cache_prefix, on_host=False, min_cache_page_bytes=0)
        self._batches, self._types = batches, settings.feature_types
        self._rest: Iterator[Batch] | None = None

    def reset(self) -> None:
        self._rest = None

    def next(self, input_data: Callable[..., None]) -> bool:
        self._rest = self._rest or iter(self._batches)
        if (batch := next(self._rest, None)) is not None:
            input_data(**batch.arguments(), feature_types=self._types)
        return batch is not None


def builder_for(device: str) -> Builder:
    """The builder for a device such as "cuda:1", checked."""
    name = device.partition(":")[0] if isinstance(device, str) else None
    if name != "cpu" and name not in _registered():
        raise ArgumentError(
            f"device must be one of {listed(['cpu', *_registered()])}, but it is {device!r}."
        )
    builder = CPU if name == "cpu" else _loaded(name)
    builder.check(device)
    return builder


def builder_claiming(column: object) -> Builder | None:
    """The builder that claims the column, checked."""
    claims = (name for name in _registered() if _loaded(name).claims(column))
    return next(map(builder_for, claims), None)


def name_of(builder: Builder) -> str:
    """The device that chooses the builder."""
    return next((name for name in _registered() if _loaded(name) is builder), "cpu")


@cache
def _registered() -> dict[str, Any]:
    """Other packages' builders come first, so that they can claim columns before ours does."""
    others = [e for e in entry_points(group=ENTRY_POINTS) if not e.module.startswith("feedline.")]
    found = [*others, _CUDA]
    return {entry.name: next(e for e in found if e.name == entry.name) for entry in found}


@cache
def _loaded(name: str) -> Builder:
    builder: Builder = _registered()[name].load()()
    return builder
