"""Starts XGBoost's workers on Spark, as the tasks of one barrier stage.

DataFrames reach them as Arrow batches. A stage has one input, so evaluation sets travel with the
training rows, and a column tells them apart.
"""

import io
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import partial, reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import BarrierTaskContext, InheritableThread
from pyspark.sql import functions, types

from feedline.errors import ArgumentError, DataError
from feedline.trees.cluster.worker import WorkerTask
from feedline.trees.matrices.columns import Roles
from feedline.trees.training.job import TrainingJob, WorkerSlot, operation

_SET = "feedline set"
_SCAN = frozenset(["Project", "Filter", "ColumnarToRow", "FileScan", "BatchScan"])


class SparkLauncher:
    def __init__(self, session: Any, job: TrainingJob, frames: Mapping[str | None, Any]) -> None:
        if type(session).__module__.startswith("pyspark.sql.connect"):
            raise ArgumentError(
                "train: workers cannot reach a client of Spark Connect. Use a classic session."
            )
        self._context, workers = session.sparkContext, job.world_size
        self.host: str = session.conf.get("spark.driver.host")
        _check_slots(session, workers)
        self._names, self._columns = list(frames), []
        if not frames:
            self._rows = session.range(0, workers, 1, workers)
            return
        tagged = [
            frame.withColumn(_SET, functions.lit(index).cast("short"))
            for index, frame in enumerate(_aligned(frames, job.roles))
        ]
        rows = reduce(lambda above, below: above.unionByName(below), tagged)
        # With a query's rows on one worker already, none has to cross the collective.
        by = [] if job.roles.group is None else [_column(job.roles.group)]
        if by or not _has_partitions(rows, workers):
            rows = rows.repartition(workers, *by)
        self._columns = rows.columns  # `mapInArrow` takes a dot in a name for a path.
        self._rows = rows.toDF(*(f"c{index}" for index in range(len(self._columns))))

    @contextmanager
    def launch(self, work: WorkerTask) -> Iterator[Callable[[], BaseException | None]]:
        task = partial(_run_worker, work, self._names, self._columns)
        stage = self._rows.mapInArrow(task, "done int", barrier=True)
        tag, failures = f"feedline-{uuid.uuid4().hex}", []

        def run() -> None:
            try:
                self._context.addJobTag(tag)
                stage.collect()
            except Exception as error:
                failures.append(error)

        thread = InheritableThread(run, name="feedline-spark", daemon=True)
        thread.start()
        try:
            yield lambda: next(iter(failures), None)
        except BaseException:
            while thread.is_alive():  # A job that is still being planned cannot be cancelled yet.
                self._context.cancelJobsWithTag(tag)
                thread.join(0.2)
            raise
        thread.join()


def _run_worker(
    work: WorkerTask, names: list[str | None], columns: list[str], batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    task = BarrierTaskContext.get()
    gpu = task.resources().get("gpu")
    streamed = _by_set((batch.rename_columns(columns) for batch in batches), names) if names else ()
    work(WorkerSlot(task.partitionId(), task.cpus(), gpu and gpu.addresses[0], streamed))
    yield from ()


def _by_set(
    batches: Iterator[pa.RecordBatch], names: list[str | None]
) -> Iterator[tuple[str | None, pa.RecordBatch]]:
    for batch in batches:
        sets, rows = batch.column(_SET), batch.drop_columns([_SET])
        present = sets.unique().to_pylist()
        for index in present:
            yield names[index], rows.filter(pc.equal(sets, index)) if present[1:] else rows


def _has_partitions(rows: Any, partitions: int) -> bool:
    """Whether the rows need no shuffle, because a plain scan gives that many partitions.

    A barrier stage refuses some other plans, and an adaptive one may change its mind.
    """
    with redirect_stdout(io.StringIO()) as plan:
        rows.explain()
    steps = re.findall(r"^[\s:+*()\d-]*([A-Za-z]+)", plan.getvalue(), re.MULTILINE)
    return _SCAN.issuperset(steps) and rows.rdd.getNumPartitions() == partitions


def _aligned(frames: Mapping[str | None, Any], roles: Roles) -> list[Any]:
    """The frames with only the columns that are used. A union would hide where they differ."""
    selected = []
    for name, frame in frames.items():
        roles.check(operation(name), frame.columns)
        used = [*roles.features_among(frame.columns), *roles.others]
        selected.append(frame.select([_narrowed(frame.schema[each], roles) for each in used]))
    kinds = [{field.name: _kind(field.dataType) for field in each.schema} for each in selected]
    for name, found in zip(frames, kinds, strict=True):
        for column in {**kinds[0], **found}:
            here, there = (each.get(column, "absent") for each in (found, kinds[0]))
            if here != there:
                raise DataError(
                    f"{operation(name)}: column {column!r} is {here} here, but {there} in the "
                    "training data. Give both frames the same columns, or name the features."
                )
    return selected


def _kind(spark_type: Any) -> str:
    if isinstance(spark_type, types.ArrayType):
        return "a list"
    return "a number" if isinstance(spark_type, types.NumericType) else spark_type.simpleString()


def _narrowed(field: Any, roles: Roles) -> Any:
    """XGBoost works in single precision, so doubles would only double the shuffle."""
    column, kind = _column(field.name), field.dataType
    if kind.simpleString() == "vector":
        from pyspark.ml.functions import vector_to_array

        column = vector_to_array(column, "float32")
    elif isinstance(kind, types.DoubleType | types.DecimalType):
        exact = field.name == roles.group or field.name in roles.categorical
        column = column if exact else column.cast("float")
    return column.alias(field.name)


def _column(name: str) -> Any:
    return functions.col("`{}`".format(name.replace("`", "``")))


def _check_slots(session: Any, workers: int) -> None:
    """A cluster may grow, and Spark gives it ten minutes. A local session never will."""
    if local := re.fullmatch(r"local(?:\[(\d+|\*)(?:,\s*\d+)?\])?", session.sparkContext.master):
        cores = os.cpu_count() or 1 if local[1] == "*" else int(local[1] or 1)
        slots = cores // int(session.conf.get("spark.task.cpus", "1"))
        if workers > slots:
            raise ArgumentError(
                f"workers is {workers}, but this Spark session runs {slots} tasks at a time, and "
                "all workers must run together. Lower workers, or give the session more cores."
            )
