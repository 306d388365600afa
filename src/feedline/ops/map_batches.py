"""`map_batches`: a user's function of whole columns."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.block import Block, Columns, by_name
from feedline.data.column import ABSENT, Column
from feedline.data.refs import RowRefs
from feedline.data.transform import Chain, Identity, Outcome, Transform
from feedline.errors import check_choice, check_int
from feedline.ops.map import step_name
from feedline.order.hashing import derive
from feedline.order.spec import FUNCTION_SERIES, OrderSpec
from feedline.plan.apply import SharedOperator, apply, bind
from feedline.plan.logical import Op, Properties, Size, UnaryOp
from feedline.runtime.evaluate import Evaluated, check_task_size
from feedline.runtime.gather import join
from feedline.runtime.run import Run
from feedline.runtime.task import UserCall, check_still_wanted, seed_global_generators, watched


def map_batches(
    op: Op, function: Callable[..., Any], form: str, batch_rows: int, rowwise: bool
) -> Op:
    if not isinstance(function, type) and (own := getattr(function, "_as_transform", None)):
        return apply(op, own())  # An encoder or a model, which knows what columns it touches.
    transform = BatchFunction(function, form, batch_rows, rowwise)
    if rowwise:
        return apply(op, transform)
    bind(op, transform)
    return MapBatches(op, transform)


class BatchFunction(Transform):
    series = FUNCTION_SERIES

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

    def identity(self) -> Identity:
        arguments = {
            "format": self._form,
            "batch_rows": self.batch_rows,
            "rowwise": self.one_to_one,
        }
        return Identity("map_batches", {"fn": self._function, **arguments}, None)

    def apply(self, block: Block) -> Outcome:
        *good, last = self.run_in_slices(block)
        good += [] if last.row_errors and good else [last]
        parents = np.concatenate([each.parents for each in good])
        return Outcome(Block.concat([each.block for each in good]), parents, last.row_errors)

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        """A slice is one call of the function."""
        for start in range(0, len(block), self.batch_rows):
            batch = block.slice(start, min(start + self.batch_rows, len(block)))
            check_still_wanted()
            try:
                with watched(UserCall(self.label, batch.origins.place, len(batch))):
                    result = self._call(batch)
            except Exception as error:
                reason = f"in the batch that starts here, {type(error).__name__}: {error}"
                errors = [self.row_error(block, start, reason, error)]
                yield Outcome(Block({}, block.origins[:0]), np.empty(0, np.int64), errors)
                return
            yield Outcome(result, start + np.arange(len(result)) * self.one_to_one)

    def _call(self, batch: Block) -> Block:
        function = self._instance()
        seed_global_generators(
            int(batch.origins[:1].seeds(derive(FUNCTION_SERIES, self.ordinal))[0])
        )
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


@dataclass(frozen=True, eq=False)
class MapBatches(UnaryOp):
    """A function that may mix rows sees fixed runs of its input, so its results never vary."""

    function: BatchFunction

    @property
    def transforms(self) -> Chain:
        return (self.function,)

    def identity(self) -> Identity:
        return self.function.identity()._replace(signature=f"runs({self.function.batch_rows})")

    def describe(self) -> str:
        return self.function.describe()

    def analyze(self) -> Properties:
        below = self.input.properties
        return Properties(
            schema=self.function.schema(below.schema),
            pending=((),),
            endless=below.endless,
            counted=False,
            grouped=False,
            fixed_order=below.fixed_order,
            fixed_rows=below.fixed_order,
            scatters=below.scatters,
            windowed=True,
            input_order="fixed",
        )

    def count(self) -> None:
        return None

    def size(self, order: OrderSpec) -> Size:
        return self.input.size(order)  # What the function makes of a row is unknown until it runs.

    def lower(self) -> "MapBatchesOperator":
        return MapBatchesOperator(self)


class MapBatchesOperator(SharedOperator):
    def __init__(self, op: MapBatches) -> None:
        super().__init__(op)
        self.unit = op.function.batch_rows

    def evaluate(self, run: Run, rows: RowRefs) -> Evaluated:
        ready = run.evaluate(rows)
        failed = ready.row_errors
        starts = range(
            0, failed[0].row // self.unit * self.unit if failed else len(rows), self.unit
        )
        results, errors, nbytes = [], [], 0
        for start in starts:
            batch = RowRefs.in_memory(join(ready.rows[start : start + self.unit]))
            result = run.evaluate(batch, self.op.transforms)
            results.append(result.rows)
            errors += [replace(error, row=start) for error in result.row_errors]
            check_task_size(nbytes := nbytes + result.nbytes)
        parents = np.repeat(np.array(starts, np.int64), list(map(len, results)))
        return Evaluated(
            RowRefs.concat(results), parents, errors + failed, ready.events, ready.nbytes + nbytes
        )
