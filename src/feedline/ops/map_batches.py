"""`map_batches`: a user's function of whole columns."""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.block import Block, Columns, by_name
from feedline.data.column import ABSENT, Column
from feedline.data.inference import REFUSALS
from feedline.data.refs import RowRefs
from feedline.data.row_types import (
    UNTYPED,
    RowTypes,
    arrow_types,
    as_arrow,
    as_numpy,
    groups,
    guesses,
    numpy_types,
)
from feedline.data.schema import Schema
from feedline.data.transform import Chain, Identity, Outcome, Transform
from feedline.data.views import ViewCopier
from feedline.errors import check_choice, check_int, warn
from feedline.ops.map import step_name
from feedline.order.hashing import derive
from feedline.order.spec import FUNCTION_SERIES, OrderSpec
from feedline.plan.apply import SharedOperator, apply, bind
from feedline.plan.logical import Op, Properties, Size, UnaryOp
from feedline.runtime.evaluate import Evaluated, check_task_size
from feedline.runtime.gather import join
from feedline.runtime.run import Run
from feedline.runtime.task import UserCall, check_still_wanted, seed_global_generators, watched

_MANY_GROUPS = 48
_FEW_ROWS_A_CALL = (
    "the rows differ so much in their types, nulls or shapes that each call gets only a few of "
    "them. It is faster with read(types=...), before any filter or map, or without rowwise=True."
)


def map_batches(
    op: Op, function: Callable[..., Any], form: str, batch_rows: int, rowwise: bool
) -> Op:
    if not isinstance(function, type) and (own := getattr(function, "_as_transform", None)):
        return apply(op, own())  # An encoder or a model, which knows what columns it touches.
    if rowwise:
        return apply(op, RowwiseFunction(function, form, batch_rows))
    transform = BatchFunction(function, form, batch_rows)
    bind(op, transform)
    return MapBatches(op, transform)


class BatchFunction(Transform):
    """It is given one run of rows at a time, so it may take its types from them."""

    series = FUNCTION_SERIES
    one_to_one = False

    def __init__(self, function: Callable[..., Any], form: str, batch_rows: int) -> None:
        self.name = step_name("map_batches", function)
        check_choice("format", form, ("numpy", "arrow"))
        self.batch_rows = check_int("batch_rows", batch_rows, least=1)
        self._function, self._form = function, form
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
        return self._outcome(block, [dict.fromkeys(block.present())])

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        yield self.apply(block)

    def _outcome(self, batch: Block, attempts: Iterable[Mapping[str, Any]]) -> Outcome:
        """Each attempt gives the columns' types. If the function takes none, the first error."""
        errors = []
        for types in attempts:
            check_still_wanted()
            try:
                with watched(UserCall(self.label, batch.origins.place, len(batch))):
                    result = self._call(batch, types)
            except Exception as error:
                errors.append(error)
            else:
                return Outcome(result, np.arange(len(result)) * self.one_to_one)
        reason = f"in the batch that starts here, {type(errors[0]).__name__}: {errors[0]}"
        return self.stop_at(batch, 0, reason, errors[0])

    def _call(self, batch: Block, types: Mapping[str, Any]) -> Block:
        function = self._instance()
        columns = {name: self._given(name, batch.columns[name], to) for name, to in types.items()}
        seed_global_generators(
            int(batch.origins[:1].seeds(derive(FUNCTION_SERIES, self.ordinal))[0])
        )
        data, rows = batch_columns(
            function(pa.table(columns) if self._form == "arrow" else columns)
        )
        if rows == len(batch):
            return Block(data, batch.origins)
        if self.one_to_one:
            raise ValueError(f"rowwise=True promises {len(batch)} rows, but {rows} came back")
        return Block(data, batch.origins.children(np.zeros(rows, np.int64), np.arange(rows)))

    def _given(self, name: str, values: Column, kind: Any) -> Any:
        try:
            return as_arrow(values, kind) if self._form == "arrow" else as_numpy(values, kind)
        except REFUSALS as error:
            raise TypeError(f"column {name!r} fits no Arrow type ({error})") from error

    def _instance(self) -> Callable[..., Any]:
        """The function, or this worker's own instance if it is a class."""
        inner = self._function
        if not isinstance(inner.func if isinstance(inner, functools.partial) else inner, type):
            return inner
        if not hasattr(self._built, "instance"):
            self._built.instance = inner()
        instance: Callable[..., Any] = self._built.instance
        return instance


class RowwiseFunction(BatchFunction):
    """Its batches are cut by the clock, so a call gets only rows that have the same types."""

    one_to_one = True
    _schema: Schema

    def bind(self, schema: Schema, ordinal: int) -> None:
        super().bind(schema, ordinal)
        self._schema = schema
        nullable = (name for name, each in schema.types.items() if each.nullable)
        self._nullable = frozenset(() if schema.filtered else nullable)

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        """A slice is one call of the function."""
        for first, some in block.narrow_slices():
            given = self._with_nullable(some)
            types = {name: self._types(name, values) for name, values in given.columns.items()}
            found = groups(types, len(given))
            if len(found) > _MANY_GROUPS:
                warn(f"{self.name}: {_FEW_ROWS_A_CALL}")
            for rows, chosen in found:
                present = {name: kind for name, kind in chosen.items() if kind is not ABSENT}
                alike = given if len(rows) == len(given) else given.only(present).take(rows)
                for start in range(0, len(rows), self.batch_rows):
                    batch = alike.slice(start, min(start + self.batch_rows, len(rows)))
                    outcome = self._outcome(batch, self._attempts(present))
                    yield outcome.within(first + rows[start : start + self.batch_rows])
                    if outcome.row_errors:
                        break

    def _with_nullable(self, block: Block) -> Block:
        """With the columns that the plan knows some rows to lack, in the order that it has."""
        if not self._nullable:
            return block if block.uniform else Block(dict(block.columns), block.origins)
        types = self._schema.types
        known = [name for name in types if name in self._nullable or name in block.columns]
        places = iter(known)
        names = [next(places) if name in types else name for name in block.columns]
        return Block({name: block.get(name) for name in [*names, *places]}, block.origins)

    def _types(self, name: str, values: Column) -> RowTypes:
        """`ABSENT` is the type of a cell that a row lacks, unless the plan makes a null of it."""
        planned = self._schema.types[name].arrow if name in self._schema.types else pa.null()
        widen, nullable = not self._schema.filtered, name in self._nullable
        if self._form == "arrow":
            types = arrow_types(values, planned, widen=widen)
        else:
            types = numpy_types(values, planned, widen=widen, nullable=nullable)
        if nullable or not isinstance(values, list) or type(ABSENT) not in map(type, values):
            return types
        absent = np.array([cell is ABSENT for cell in values])
        codes = np.where(absent, len(types.distinct), 0 if types.codes is None else types.codes)
        return RowTypes([*types.distinct, ABSENT], codes)

    def _attempts(self, types: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
        if self._form == "arrow":
            untyped = [name for name, kind in types.items() if kind == pa.null()]
            others = [pa.float64(), pa.large_string()]
        else:
            untyped = [name for name, kind in types.items() if kind is UNTYPED]
            others = [np.dtype(np.float64)]
        return ({**types, **guess} for guess in guesses(untyped, others))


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
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return column.of_arrow(values)
    if isinstance(values, list | tuple):
        return column.compact(ViewCopier().copied(list(values)))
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
