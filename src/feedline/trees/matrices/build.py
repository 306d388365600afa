"""`matrix`: one worker's shard of one data set, from blocks to an XGBoost matrix.

Reading needs no other worker. Building does: the workers agree on one layout, make their queries
whole, and let XGBoost agree on the bins.
"""

import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xgboost

from feedline import scan
from feedline.data.block import Block
from feedline.data.column import on_device
from feedline.data.origin import Origins
from feedline.distributed.shards import shard_of
from feedline.errors import ArgumentError, DataError, check_int, check_rank
from feedline.io.stores.local import LocalPath, local_path
from feedline.pipeline import Pipeline, op_of
from feedline.plan.apply import apply, check_whole_pass
from feedline.plan.logical import Op
from feedline.runtime.run import RunOptions
from feedline.runtime.workers import ExecutorChoice, check_workers
from feedline.tabular.conversion import Category, as_data_error
from feedline.trees import collective
from feedline.trees.errors import translate_errors
from feedline.trees.matrices.builders import Batch, Reiterable, Settings, builder_for, join, name_of
from feedline.trees.matrices.columns import (
    GAP,
    SPARSE,
    PrepareColumns,
    PreparedBlock,
    Roles,
    prepare_device_columns,
)
from feedline.trees.matrices.cut_queries import warn_of_split_by_row
from feedline.trees.matrices.layout import DataSummary, Feature, FeatureLayout
from feedline.trees.matrices.ranking import QueryIndex, WholeQueries
from feedline.trees.matrices.scratch import ScratchFile, make_scratch

_BATCH_BYTES = 16 << 20
_SMALL_BLOCKS_A_BATCH = 32
"""A block is small if a batch would hold this many."""
_PAGE_BYTES = 64 << 20
"""In external memory a batch becomes a page, and training pays for each page at each level."""


@dataclass(frozen=True)
class ScratchOptions:
    external_memory: bool = False
    scratch: Path | None = None
    batch_rows: int | None = None
    borrowed: bool = False
    """A worker made the folder, and may remove it at any time. It must not be made again."""

    @classmethod
    def checked(
        cls, external_memory: bool, scratch: LocalPath | None, batch_rows: int | None
    ) -> "ScratchOptions":
        if not isinstance(external_memory, bool):
            raise ArgumentError(
                f"external_memory must be True or False, but it is {external_memory!r}. "
                "Name its folder with scratch."
            )
        return cls(
            external_memory,
            None if scratch is None else local_path("scratch", scratch),
            None if batch_rows is None else check_int("batch_rows", batch_rows, least=1),
        )


def matrix(
    pipeline: Pipeline,
    *,
    label: str,
    features: Iterable[str] | None = None,
    weight: str | None = None,
    group: str | None = None,
    ref: xgboost.DMatrix | None = None,
    device: str = "cpu",
    base_margin: str | None = None,
    categorical: Iterable[str] = (),
    sparse: Iterable[str] = SPARSE,
    missing: float | None = None,
    max_bin: int | None = None,
    external_memory: bool = False,
    scratch: LocalPath | None = None,
    batch_rows: int | None = None,
    seed: int = 0,
    executor: ExecutorChoice = "threads",
    workers: int | None = None,
    rank: int = 0,
    world_size: int = 1,
) -> xgboost.DMatrix:
    """Run a pipeline once, and bin its rows into a matrix for XGBoost.

    The table is never whole in memory. Within XGBoost's communicator, all workers must make the
    call.

    Args:
        pipeline: The rows.
        label: The column to predict. Strings become classes.
        features: The columns to learn from. None is all columns that have no other role.
        weight: The column of weights. For ranking, all rows of a query must have the same.
        group: The column of query ids, for ranking. Each query is kept whole, in whatever order its
            rows come.
        ref: For an evaluation set, the training matrix, whose features, vocabularies and bins it
            gets.
        device: Chooses the `Builder` that makes the matrix.
        base_margin: The column of base margins.
        categorical: Columns of numbers that are to be categories. Strings always are.
        sparse: The two columns of sparse features: their indices, and their values.
        missing: A number that stands for a missing value, besides null and NaN.
        max_bin: The most bins of a feature. None is that of `ref`, or else 256.
        external_memory: Whether the matrix stays on disk.
        scratch: The folder for temporary files. None is the system's.
        batch_rows: The rows that XGBoost gets at a time, which make a page in external memory.
            None chooses them by their size.
        seed: The pipeline's seed.
        executor: Where the pipeline's steps run, as for `Loader`.
        workers: How many of those steps run at once, as for `Loader`.
        rank: Which share of the rows this worker reads.
        world_size: The number of workers that share the rows.

    Returns:
        A `QuantileDMatrix`, or with `external_memory` a matrix that stays on disk.

    Example:
        >>> import feedline as fl
        >>> cars = fl.source([{"make": "Fiat", "age": 2, "price": 9}, {"make": "Kia", "price": 5}])
        >>> built = fl.trees.matrix(cars, label="price")
        >>> built.num_row(), built.feature_names, built.feature_types
        (2, ['make', 'age'], ['c', 'q'])
    """
    op = op_of(pipeline, "matrix")
    roles = Roles.checked(label, features, weight, group, base_margin, categorical, sparse, missing)
    check_whole_pass("matrix", op)
    check_workers(executor, workers)
    check_int("seed", seed, least=0)
    check_rank(rank, world_size)
    if max_bin is None:
        max_bin = getattr(ref, "max_bin", None) or Settings.max_bin
    settings = Settings(max_bin=check_int("max_bin", max_bin, least=2), ref=ref)
    storage = ScratchOptions.checked(external_memory, scratch, batch_rows)
    roles.check("matrix", op.columns)
    warn_of_split_by_row("matrix", [op], roles.group)
    layout = None if ref is None else layout_of(ref, "ref")
    followed = roles if layout is None else layout.follow(roles)
    followed.warn_of_indexes(op.properties.schema)
    with closing(PendingMatrix("matrix", followed, storage, device)) as pending:
        pending.read(op, seed, executor, workers, rank, world_size)
        return pending.build(settings, layout)


def layout_of(built: object, argument: str) -> FeatureLayout:
    layout = getattr(built, "layout", None) or FeatureLayout.of_names(built)
    if layout is None:
        raise ArgumentError(
            f"{argument} must come from fl.trees, or be XGBoost's own with named numeric features, "
            f"but it is {built!r:.80}. Columns cannot be matched to it."
        )
    return layout


class PendingMatrix:
    """Holds the rows that are read, until `build` makes the matrix of them."""

    def __init__(self, operation: str, roles: Roles, storage: ScratchOptions, device: str) -> None:
        self._operation, self._roles, self._storage = operation, roles, storage
        self._device, self._builder = device, builder_for(device)
        self._prepare = PrepareColumns(operation, roles)
        self._summary, self._queries = DataSummary(), QueryIndex()
        self._scratch = ScratchFile(storage.scratch)
        self._kept: list[Callable[[], PreparedBlock]] = []
        self._bytes = 0
        self._ordered = False
        if storage.scratch is not None and not storage.borrowed:
            make_scratch(storage.scratch)

    @property
    def query_ids(self) -> Set[Category]:
        return self._queries.numbers.keys()

    def close(self) -> None:
        self._scratch.close()
        self._kept.clear()

    def read(
        self,
        op: Op,
        seed: int,
        executor: ExecutorChoice,
        workers: int | None,
        rank: int,
        world_size: int,
    ) -> None:
        """Run the pipeline, once."""
        self._ordered = op.properties.fixed_order
        shard = apply(shard_of(op, rank, world_size), self._prepare)
        blocks = scan.blocks(shard, RunOptions(executor, workers), seed)
        with closing(blocks):
            for block in blocks:
                self._add(block)
        pa.default_memory_pool().release_unused()  # XGBoost's peak is still to come.

    def receive(self, table: pa.RecordBatch) -> None:
        """Take rows that another engine has read."""
        self._convert(Block(table, Origins.of(0, "", np.arange(len(table)), 0)))

    def _convert(self, block: Block) -> None:
        with as_data_error(self._operation):
            columns = self._prepare.convert(block) if len(block) else {}
        self._add(Block(columns, block.origins))

    def _add(self, block: Block) -> None:
        given = block.columns
        columns = {name: values for name, values in given.items() if not name.startswith(GAP)}
        self._summary.gaps.update(name.removeprefix(GAP) for name in given.keys() - columns)
        if any(isinstance(values, list) for values in columns.values()):
            self._convert(Block(columns, block.origins))  # The engine has joined unlike blocks.
        elif len(block):
            self._keep(columns, block.origins)

    def _keep(self, columns: dict[str, Any], origins: Origins) -> None:
        rows, group = len(origins), self._roles.group
        with as_data_error(self._operation):
            builder = prepare_device_columns(columns, self._roles, self._builder)
            if builder is not self._builder:
                self._device, self._builder = name_of(builder), builder
            self._summary.add(rows, {k: v for k, v in columns.items() if k != group})
            if group is not None:
                columns[group] = self._queries.add(
                    columns[group], origins if self._ordered else None
                )
        self._bytes += sum(values.nbytes for values in columns.values())
        in_place = any(map(on_device, columns.values()))
        prepared = PreparedBlock.packed(rows, columns, self._roles.others)
        self._kept.append(self._scratch.store(prepared, in_place=in_place))

    def build(self, settings: Settings, earlier: FeatureLayout | None) -> xgboost.DMatrix:
        """The matrix, with its `layout`. An `earlier` one is the reference's, or a model's."""
        operation, roles, storage = self._operation, self._roles, self._storage
        with (
            as_data_error(operation),
            closing(self),
            closing(ScratchFile(storage.scratch)) as regrouped,
        ):
            shares = collective.gather((self._summary, self._device))
            layout = self._layout(
                DataSummary.merged(summary for summary, _ in shares), settings, earlier
            )
            if self._device == "cpu":  # A worker without rows cannot tell from its data.
                self._device = next((d for _, d in shares if d != "cpu"), "cpu")
                self._builder = builder_for(self._device)

            rows = self._batch_rows(layout)
            batches: Any = Reiterable(partial(self._batches, layout, rows))
            if roles.group is not None:
                batches = WholeQueries(self._queries, roles.group, batches, rows, regrouped)
                self.close()
                if roles.weight is not None:
                    batches.check_weights(roles.weight)
            if not (batches if roles.group is not None else self._kept):
                batches = [self._batch(layout, [])]  # With no batch at all, every worker fails.

            folder = storage.scratch or Path(tempfile.gettempdir())
            prefix = str(folder / f"feedline-{uuid.uuid4().hex}")
            settings = replace(
                settings,
                device=self._device,
                cache_prefix=prefix if storage.external_memory else None,
                feature_types=layout.types,
                sparse=layout.is_sparse,
            )
            with translate_errors(operation):
                built: Any = self._builder.build(batches, settings)
                built.feature_names, built.feature_types = layout.names, layout.types
        built.layout, built.device = layout, self._builder.device
        result: xgboost.DMatrix = built
        return result

    def _layout(
        self, summary: DataSummary, settings: Settings, earlier: FeatureLayout | None
    ) -> FeatureLayout:
        if not summary.rows:
            raise DataError(f"{self._operation}: there are no rows.")
        if earlier is None:
            return summary.layout(self._operation, self._roles)
        summary.check(earlier, self._roles)
        return earlier if settings.ref is not None else summary.extended(earlier)

    def _batch_rows(self, layout: FeatureLayout) -> int:
        sparse = layout.is_sparse and self._summary.rows
        row_bytes = self._bytes / self._summary.rows if sparse else 4 * layout.width
        nbytes = _PAGE_BYTES if self._storage.external_memory else _BATCH_BYTES
        return self._storage.batch_rows or max(1, int(nbytes / row_bytes))

    def _batches(self, layout: FeatureLayout, most: int) -> Iterator[Batch]:
        """Batches of up to `most` rows.

        Joining blocks copies them. So only small ones are joined, unless the size matters.
        """
        exact = self._storage.external_memory or self._storage.batch_rows
        least = most if exact else most // _SMALL_BLOCKS_A_BATCH
        held: list[PreparedBlock] = []
        rows = 0
        for get in self._kept:
            block, start = get(), 0
            while start < block.rows:
                held.append(block.slice(start, min(block.rows, start + most - rows)))
                start, rows = start + held[-1].rows, rows + held[-1].rows
                if rows >= least:
                    batch, held, rows = self._batch(layout, held), [], 0
                    yield batch
        if held:
            yield self._batch(layout, held)

    def _batch(self, layout: FeatureLayout, blocks: list[PreparedBlock]) -> Batch:
        roles, label = self._roles, layout.label or Feature("", "number")

        def joined(name: str | None, convert: Callable[[Any], Any] = lambda values: values) -> Any:
            if name is None:
                return None
            parts = [convert(block.rest[name]) for block in blocks]
            return join(parts or [np.empty(0, np.float32)])

        labels = joined(roles.label, label.numbers)
        return Batch(
            layout.stack(blocks or [PreparedBlock(0, {})], self._builder),
            labels.reshape(len(labels), label.width) if label.kind == "vector" else labels,
            joined(roles.weight),
            joined(roles.base_margin),
            joined(roles.group),
        )
