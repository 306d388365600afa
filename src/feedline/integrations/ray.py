"""Ray: an executor over its tasks, and a pipeline as a Ray Dataset."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, InvalidStateError
from concurrent.futures import wait as wait_for
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.block import Block
from feedline.data.column import Column
from feedline.distributed.shards import shard_of
from feedline.errors import check_int, require
from feedline.pipeline import Pipeline, op_of
from feedline.plan.apply import check_whole_pass
from feedline.plan.passes import order_of
from feedline.runtime.run import RunOptions
from feedline.runtime.task import GRACE_SECONDS
from feedline.scan import blocks

P = ParamSpec("P")
T = TypeVar("T")

_MOST_SLOTS = 64
_RETRIES = 5
_BYTES_A_TASK = 64 << 20
_connecting = threading.Lock()


def connect() -> Any:
    """The module `ray`, connected as `ray.init()` does it if the program has not done so."""
    ray = require("ray", extra="ray", purpose="Running on Ray")
    with _connecting:
        if not ray.is_initialized():
            ray.init()
    return ray


def executor(*, slots: int | None = None, **options: Any) -> "RayExecutor":
    """Return the executor that `executor="ray"` stands for, with options of your choice.

    Tasks are spread over the nodes that have CPUs. They reserve none, so they run even when
    trainers hold them all. Ray runs a task again if its worker or its node dies.

    Args:
        slots: The number of tasks in flight. None is this rank's part of the cluster's CPUs, up
            to 64.
        **options: Ray's options for a task, such as `label_selector={"role": "feeder"}`.
    """
    return RayExecutor(None if slots is None else check_int("slots", slots, least=1), options)


class RayExecutor(Executor):
    one_task_a_process = reads_files = True

    def __init__(self, slots: int | None, options: dict[str, Any]) -> None:
        self._arguments = (slots, options)
        self._ray = ray = connect()
        nodes = [node for node in ray.nodes() if node["Alive"]]
        cpus = sum(node["Resources"].get("CPU", 0) for node in nodes)
        ranks = int(size) if (size := os.environ.get("WORLD_SIZE", "")).isdigit() else 1
        self.slots = slots or max(1, min(_MOST_SLOTS, math.ceil(cpus / max(1, ranks))))
        # Naming a strategy also keeps tasks out of the placement group of a Ray Train worker.
        usual = {"num_cpus": 0, "scheduling_strategy": "SPREAD", "max_retries": _RETRIES}
        # A head node is given no CPUs to keep work off it, which a task that wants none ignores.
        if cpus and (idle := [node["NodeID"] for node in nodes if "CPU" not in node["Resources"]]):
            usual["label_selector"] = {"ray.io/node-id": f"!in({','.join(idle)})"}
        self._task = ray.remote(**{"name": "feedline", **usual, **options})(_call)
        self._lock = threading.Lock()
        self._running: dict[Future[Any], Any] = {}
        self._shut_down = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RayExecutor, self._arguments

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._running[future] = reference = self._task.remote(partial(fn, *args, **kwargs))
        future.add_done_callback(self._forget)
        reference.future().add_done_callback(partial(self._settle, future))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._shut_down = True
            futures, references = list(self._running), list(self._running.values())
        if cancel_futures:
            if references and self._ray.is_initialized():  # This spares most workers their end.
                self._ray.wait(
                    references,
                    num_returns=len(references),
                    timeout=GRACE_SECONDS,
                    fetch_local=False,
                )
            for future in futures:
                future.cancel()
        elif wait:
            wait_for(futures)

    def _forget(self, future: Future[Any]) -> None:
        with self._lock:
            reference = self._running.pop(future)
        if future.cancelled():
            future.set_running_or_notify_cancel()  # Wakes `concurrent.futures.wait`.
            if self._ray.is_initialized():
                # Without force, Ray raises KeyboardInterrupt in the worker and then uses it again.
                # One that lands in an import can leave Python's import lock held for good.
                self._ray.cancel(reference, force=True)

    def _settle(self, future: Future[T], outcome: Future[T]) -> None:
        error = outcome.exception()
        with suppress(InvalidStateError):  # It was cancelled.
            if error is None:
                future.set_result(outcome.result())
            elif isinstance(error, self._ray.exceptions.RayTaskError):
                # It is an instance of the task's own exception too, and holds the traceback.
                future.set_exception(error)
            else:
                broken = BrokenExecutor(f"Ray gave up on a task: {error}")
                broken.__cause__ = error
                future.set_exception(broken)


def _call(work: Callable[[], T]) -> T:
    return work()


def to_ray(pipeline: Pipeline, seed: int = 0) -> Any:
    """The first epoch as a lazy Ray Dataset, for `Pipeline.to_ray`."""
    op = op_of(pipeline, "to_ray")
    check_whole_pass("to_ray", op)
    check_int("seed", seed, least=0)
    cpus = int(connect().cluster_resources().get("CPU", 1))
    tasks = 1
    if op.properties.counted and (rows := op.count()):
        tasks = min(
            rows, max(cpus, math.ceil(rows * op.size(order_of(op)).row_bytes / _BYTES_A_TASK))
        )

    def read(numbers: dict[str, Any]) -> Iterator[Any]:
        for number in numbers["id"].tolist():
            # The pipeline, and not its plan, knows how to be pickled.
            shard = shard_of(op_of(pipeline, "to_ray"), number, tasks)
            yield from map(_batch, blocks(shard, RunOptions(workers=1), seed))

    data = require("ray.data", extra="ray", purpose="to_ray")
    dataset = data.range(tasks, override_num_blocks=tasks).map_batches(read, batch_size=None)
    dataset.context.execution_options.preserve_order = True
    return dataset


def _batch(block: Block) -> Any:
    columns = block.present()
    if all(isinstance(values, pa.Array) for values in columns.values()):
        return pa.table(columns)
    return {name: _for_ray(values) for name, values in columns.items()}


def _for_ray(values: Column) -> Any:
    """Ray has types of its own for tensors and for objects, and picks them for NumPy and lists."""
    if isinstance(values, np.ndarray):
        return values
    if (array := column.dense(values)) is not None:
        return array
    return column.absent_as_none(column.cells(values))
