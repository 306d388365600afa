"""One worker's share of one data set, from blocks to a matrix.

Reading needs no other worker. Building does: the workers agree on one layout, make their queries
whole, and let XGBoost agree on the bins.
"""

import tempfile
import uuid
from collections.abc import Callable, Iterator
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
from feedline.errors import DataError
from feedline.plan.apply import apply
from feedline.plan.logical import Op
from feedline.runtime.run import RunOptions
from feedline.runtime.workers import ExecutorChoice
from feedline.tabular.conversion import as_data_error
from feedline.trees import collective
from feedline.trees.batch import Batch, join
from feedline.trees.builders import Settings, builder_for, name_of
from feedline.trees.failures import explaining
from feedline.trees.layout import Feature, Layout
from feedline.trees.prepared import Prepared
from feedline.trees.ranking import Queries, WholeQueries
from feedline.trees.roles import GAP, Prepare, Roles, adopt
from feedline.trees.spool import Spool, make_scratch
from feedline.trees.survey import Survey

_BATCH_BYTES = 16 << 20
_SMALL = 32
"""A block is small if a batch would hold this many."""
_PAGE_BYTES = 64 << 20
"""In external memory a batch becomes a page, and training pays for each page at each level."""


@dataclass(frozen=True)
class Storage:
    external_memory: bool = False
    scratch: Path | None = None
    batch_rows: int | None = None


class Intake:
    def __init__(self, operation: str, roles: Roles, storage: Storage, device: str) -> None:
        self._operation, self._roles, self._storage = operation, roles, storage
        self._device, self._builder = device, builder_for(device)
        self._prepare = Prepare(operation, roles)
        self._survey, self._queries = Survey(), Queries()
        self._spool = Spool(storage.scratch)
        self._kept: list[Callable[[], Prepared]] = []
        self._bytes = 0
        self._ordered = False
        if storage.scratch is not None:
            make_scratch(storage.scratch)

    def close(self) -> None:
        self._spool.close()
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
        share = apply(shard_of(op, rank, world_size), self._prepare)
        blocks = scan.blocks(share, RunOptions(executor, workers), seed)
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
        self._survey.gaps.update(name.removeprefix(GAP) for name in given.keys() - columns)
        if any(isinstance(values, list) for values in columns.values()):
            self._convert(Block(columns, block.origins))  # The engine has joined unlike blocks.
        elif len(block):
            self._keep(columns, block.origins)

    def _keep(self, columns: dict[str, Any], origins: Origins) -> None:
        rows, group = len(origins), self._roles.group
        with as_data_error(self._operation):
            builder = adopt(columns, self._roles, self._builder)
            if builder is not self._builder:
                self._device, self._builder = name_of(builder), builder
            self._survey.add(rows, {k: v for k, v in columns.items() if k != group})
            if group is not None:
                columns[group] = self._queries.add(
                    columns[group], origins if self._ordered else None
                )
        self._bytes += sum(values.nbytes for values in columns.values())
        in_place = any(map(on_device, columns.values()))
        prepared = Prepared.packed(rows, columns, self._roles.others)
        self._kept.append(self._spool.keep(prepared, in_place=in_place))

    def build(self, settings: Settings, earlier: Layout | None) -> xgboost.DMatrix:
        """The matrix, with its `layout`. An `earlier` one is the reference's, or a model's."""
        operation, roles, storage = self._operation, self._roles, self._storage
        with as_data_error(operation), closing(self), closing(Spool(storage.scratch)) as regrouped:
            shares = collective.gather((self._survey, self._device))
            layout = self._layout(Survey.merged(survey for survey, _ in shares), settings, earlier)
            if self._device == "cpu":  # A worker without rows cannot tell from its data.
                self._device = next((d for _, d in shares if d != "cpu"), "cpu")
                self._builder = builder_for(self._device)

            rows = self._batch_rows(layout)
            batches: Any = _Replay(partial(self._batches, layout, rows))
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
            )
            with explaining(operation):
                built: Any = self._builder.build(batches, settings)
                built.feature_names, built.feature_types = layout.names, layout.types
        built.layout, built.device = layout, self._builder.device
        result: xgboost.DMatrix = built
        return result

    def _layout(self, survey: Survey, settings: Settings, earlier: Layout | None) -> Layout:
        if not survey.rows:
            raise DataError(f"{self._operation}: there are no rows.")
        if earlier is None:
            return survey.layout(self._operation, self._roles)
        survey.check(earlier, self._roles)
        return earlier if settings.ref is not None else survey.extended(earlier)

    def _batch_rows(self, layout: Layout) -> int:
        sparse = layout.features[-1].kind == "sparse" and self._survey.rows
        row_bytes = self._bytes / self._survey.rows if sparse else 4 * layout.width
        nbytes = _PAGE_BYTES if self._storage.external_memory else _BATCH_BYTES
        return self._storage.batch_rows or max(1, int(nbytes / row_bytes))

    def _batches(self, layout: Layout, most: int) -> Iterator[Batch]:
        """Joining blocks copies them, so only small ones are, unless the size matters."""
        exact = self._storage.external_memory or self._storage.batch_rows
        least = most if exact else most // _SMALL
        held: list[Prepared] = []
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

    def _batch(self, layout: Layout, blocks: list[Prepared]) -> Batch:
        roles, label = self._roles, layout.label or Feature("", "number")

        def joined(name: str | None, convert: Callable[[Any], Any] = lambda values: values) -> Any:
            if name is None:
                return None
            parts = [convert(block.rest[name]) for block in blocks]
            return join(parts or [np.empty(0, np.float32)])

        labels = joined(roles.label, label.numbers)
        return Batch(
            layout.stack(blocks or [Prepared(0, {})], self._builder),
            labels.reshape(len(labels), label.width) if label.kind == "vector" else labels,
            joined(roles.weight),
            joined(roles.base_margin),
            joined(roles.group),
        )


@dataclass(frozen=True)
class _Replay:
    start: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.start()
