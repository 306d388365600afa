"""`map_batches`: a user's function of whole columns."""

import functools
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core import column
from feedline.core.block import Block, Columns, by_name
from feedline.core.column import ABSENT, Column
from feedline.core.errors import check_choice, check_int
from feedline.core.node import Node, Scope
from feedline.core.order import derive
from feedline.core.process import seed_global_generators
from feedline.core.rows import Rows
from feedline.core.runtime import Evaluated
from feedline.core.transform import Outcome, Transform
from feedline.steps.apply import Shared, apply
from feedline.steps.function import step_name


def map_batches(
    node: Node, function: Callable[..., Any], form: str, batch_rows: int, rowwise: bool
) -> Node:
    if not isinstance(function, type) and (own := getattr(function, "_as_transform", None)):
        return apply(node, own())  # An encoder or a model, which knows what columns it touches.
    transform = BatchFunction(function, form, batch_rows, rowwise)
    if rowwise:
        return apply(node, transform)
    transform.ordinal = node.steps_of("function")
    return Runs(node, transform)


class BatchFunction(Transform):
    series = "function"

    def __init__(
        self, function: Callable[..., Any], form: str, batch_rows: int, rowwise: bool
    ) -> None:
        self.name = step_name("map_batches", function)
        check_choice("format", form, ("numpy", "arrow"))
        self.batch_rows = check_int("batch_rows", batch_rows, least=1)
        self._function, self._form, self.one_to_one = function, form, rowwise
        self._built = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_built": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _built=threading.local())

    def apply(self, block: Block) -> Outcome:
        blocks: list[Block] = []
        for start in range(0, len(block), self.batch_rows):
            batch = block.slice(start, min(start + self.batch_rows, len(block)))
            try:
                blocks.append(self._call(batch))
            except Exception as error:
                reason = f"in the batch that starts here, {type(error).__name__}: {error}"
                good = Block.concat(blocks) if blocks else Block({}, block.origins[:0])
                return Outcome(good, None, [self.fault(block, start, reason, error)])
        result = Block.concat(blocks)
        return Outcome(result, None if self.one_to_one else np.zeros(len(result), np.int64))

    def _call(self, batch: Block) -> Block:
        function = self._instance()
        seed_global_generators(int(batch.origins[:1].seeds(derive("function", self.ordinal))[0]))
        given = batch.present()
        if self._form == "arrow":
            result = function(pa.table({k: column.to_arrow(v) for k, v in given.items()}))
        else:
            result = function({name: _as_array(values) for name, values in given.items()})
        data, rows = batch_columns(result)
        if rows == len(batch):
            return Block(data, batch.origins)
        if self.one_to_one:
            raise ValueError(f"rowwise=True promises {len(batch)} rows, but {rows} came back")
        return Block(data, batch.origins.children(np.zeros(rows, np.int64), np.arange(rows)))

    def _instance(self) -> Callable[..., Any]:
        """The function, or this worker's own instance if it is a class."""
        inner = self._function
        if not isinstance(inner.func if isinstance(inner, functools.partial) else inner, type):
            return inner
        if not hasattr(self._built, "instance"):
            self._built.instance = inner()
        instance: Callable[..., Any] = self._built.instance
        return instance


def _as_array(values: Any) -> Any:
    if column.on_device(values):
        return values.copy()
    if (array := column.to_numpy(values)) is not None:
        return array
    cells = (None if cell is ABSENT else cell for cell in column.cells(values))
    return np.fromiter(cells, object, len(values))


def batch_columns(result: Any) -> tuple[Columns, int]:
    """The columns of a user's batch, and its length."""
    if isinstance(result, pa.Table | pa.RecordBatch):
        result = by_name(result)
    elif hasattr(result, "iloc"):  # A frame of pandas or cuDF.
        result = {name: result[name] for name in result.columns}
    if not isinstance(result, Mapping):
        raise TypeError(f"a dict of columns or an Arrow table must come back, not {result!r:.60}")
    columns = {name: _column(name, values) for name, values in result.items()}
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns that came back differ in length: {lengths}")
    return columns, max(lengths.values(), default=0)


def _column(name: str, values: Any) -> Column:
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, list | tuple):
        return column.compact(list(values))
    if (cupy := sys.modules.get("cupy")) and column.on_device(values):
        on_device: Column = cupy.array(values)
        return on_device
    array = np.asarray(values.cpu() if getattr(values, "is_cuda", False) else values)
    if not array.ndim:
        raise TypeError(f"column {name!r} must have a value for each row, but is {values!r:.60}")
    # A copy, because the function may write the next batch into the same buffer.
    return column.of_array(array.copy())


class Runs(Shared):
    """A function that may mix rows sees fixed runs of its input, so its results never vary."""

    windowed = True

    def __init__(self, source: Node, function: BatchFunction) -> None:
        super().__init__(source, (function,))
        self.unit = function.batch_rows

    def signature(self) -> str:
        return f"runs({self.unit})"

    @property
    def fixed_rows(self) -> bool:
        return self.fixed_order

    def below(self, scope: Scope) -> Scope:
        return replace(scope, wanted=None, scatter=False)

    def evaluate(self, scope: Scope, rows: Rows) -> Evaluated:
        runtime = scope.runtime
        ready = runtime.evaluate(rows)
        usable = len(rows) if not ready.faults else ready.faults[0].row // self.unit * self.unit
        starts = range(0, usable, self.unit)
        runs = [
            runtime.evaluate(
                Rows.ready(runtime.gather(ready.rows[at : at + self.unit])), self.chain
            )
            for at in starts
        ]
        pairs = list(zip(starts, runs, strict=True))
        return Evaluated(
            Rows.concat([run.rows for run in runs]),
            np.repeat(np.array(starts, np.int64), [len(run.rows) for run in runs]),
            [*(replace(f, row=at) for at, run in pairs for f in run.faults), *ready.faults],
            ready.tally,
            ready.nbytes + sum(run.nbytes for run in runs),
        )
