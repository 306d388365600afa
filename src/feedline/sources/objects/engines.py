"""The sources for the frames of Dask, Modin, Polars, Ray and Spark. None of those is imported."""

import copy
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from feedline.data.schema import ColumnNames
from feedline.errors import ArgumentError, check_columns
from feedline.order.spec import MODIN_ROWS
from feedline.plan.read import RowSource
from feedline.sources.objects.frames import index_levels
from feedline.sources.objects.iterables import Replayed
from feedline.sources.objects.partitioned import Partitioned
from feedline.sources.objects.values import check_distinct, is_a

_modin_calls = threading.Lock()


def open_engine_frame(frame: Any, selected: ColumnNames) -> RowSource | None:
    """The source for such a frame, or None if the object is something else."""
    if is_a(frame, "dask", "DataFrame"):
        return _dask(frame, selected)
    if is_a(frame, "modin", "DataFrame"):
        partitions = -(-len(frame) // MODIN_ROWS)
        compute = partial(_modin_rows, frame)
        return Partitioned("Modin frame", partitions, compute, _names(frame, frame.index), selected)
    if is_a(frame, "pyspark", "DataFrame"):
        return _spark(frame.to_spark() if hasattr(type(frame), "to_spark") else frame, selected)
    if is_a(frame, "polars", "LazyFrame"):
        check_columns("source", selected or (), frame.collect_schema().names())
        narrow = frame.select(selected) if selected else frame
        return _Query(partial(_polars_batches, narrow), "Polars LazyFrame", selected)
    if is_a(frame, "ray", "Dataset"):
        return _ray(frame, selected)
    if is_a(frame, "ray", "DataIterator"):
        raise ArgumentError(
            "source: a Ray DataIterator holds one worker's share, and a Loader would share that "
            "out again. Pass the whole Dataset on every rank."
        )
    return None


class _Query(Replayed):
    """A query that an engine runs again from its start for each pass."""

    kind = "query"
    data_lies = "in an engine"


def _names(frame: Any, index: Any) -> list[str]:
    return [str(name) for name in (*index_levels(frame, index), *frame.columns)]


def _dask(frame: Any, selected: ColumnNames) -> RowSource:
    names = _names(frame, frame._meta.index)  # Dask documents `_meta`, underscore and all.
    if selected:
        frame = frame[[name for name in frame.columns if str(name) in selected]]
    # Optimized once, since that may join partitions, and their number must hold.
    partitions = frame.to_delayed()
    compute = partial(_dask_partition, partitions)
    return Partitioned("Dask frame", len(partitions), compute, names, selected)


def _dask_partition(partitions: list[Any], number: int) -> Any:
    return partitions[number].compute()


def _modin_rows(frame: Any, number: int) -> Any:
    with _modin_calls:  # Modin does not promise that threads can share a frame.
        return frame.iloc[number * MODIN_ROWS : (number + 1) * MODIN_ROWS].modin.to_pandas()


def _polars_batches(query: Any) -> Iterator[Any]:
    yield from query.collect_batches(maintain_order=True)


def _ray(dataset: Any, selected: ColumnNames) -> RowSource:
    if selected:
        check_columns("source", selected, dataset.columns())
        dataset = dataset.select_columns(list(selected))
    return _Query(partial(_ray_blocks, dataset), "Ray Dataset", selected)


def _ray_blocks(dataset: Any) -> Iterator[pa.Table]:
    # By default Ray gives blocks as they finish. The option is set on a copy, not on the user's.
    ordered = type(dataset).copy(dataset, _deep_copy=True)
    ordered.context.execution_options = copy.deepcopy(dataset.context.execution_options)
    ordered.context.execution_options.preserve_order = True
    yield from ordered.iter_batches(batch_size=None, batch_format="pyarrow")


def _spark(frame: Any, selected: ColumnNames) -> RowSource:
    if type(frame).__module__.startswith("pyspark.sql.connect"):
        raise ArgumentError(
            "source: Spark Connect cannot hand out one partition of a frame. Use a classic "
            "session, or save the frame as Parquet and use fl.read."
        )
    names = list(frame.columns)
    check_columns("source", selected or (), names)
    check_distinct(names)
    # `mapInArrow` takes a dot in a column's name for a path into a struct.
    plain = {name: f"c{number}" for number, name in enumerate(names)}
    frame = frame.toDF(*plain.values()).select([plain[name] for name in selected or names])

    def serialized(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        # Nested, so that it goes to Spark's workers by value, and they need no feedline.
        for batch in batches:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            yield pa.record_batch({"batch": [sink.getvalue().to_pybytes()]})

    # One RDD for all partitions, so that Spark runs the stages before a shuffle only once.
    rdd = frame.mapInArrow(serialized, "batch binary").rdd
    job = _SparkJob(rdd, list(selected or names))
    return Partitioned("Spark frame", rdd.getNumPartitions(), job, names, selected)


@dataclass(frozen=True)
class _SparkJob:
    """Computes one partition of a Spark frame, as an Arrow table."""

    rdd: Any
    names: list[str]

    def __call__(self, number: int) -> pa.Table:
        rows = self.rdd.context.runJob(self.rdd, lambda rows: rows, [number])
        tables = [pa.ipc.open_stream(row[0]).read_all() for row in rows]
        return pa.concat_tables(tables).rename_columns(self.names) if tables else pa.table({})

    def __reduce__(self) -> tuple[Any, ...]:
        raise ArgumentError(
            "A Spark frame belongs to the process that holds its session, so a pipeline that reads "
            "one cannot be pickled. Save its rows with write_parquet, and read those."
        )
