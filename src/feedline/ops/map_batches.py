"""`map_batches`: a user's function of whole columns."""

import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from types import NoneType
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.block import Block, Columns, by_name
from feedline.data.column import Column
from feedline.data.inference import REFUSALS
from feedline.data.refs import RowRefs
from feedline.data.row_types import (
    OBJECTS,
    RowTypes,
    arrow_guesses,
    arrow_types,
    as_arrow,
    as_numpy,
    blanks,
    groups,
    guesses,
    numpy_types,
)
from feedline.data.schema import UNKNOWN, Schema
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

Types: TypeAlias = dict[str, Any]
"""The columns of one call in their order, each with the type to give it in."""

_MANY_GROUPS = 48
_SIZED_INTEGERS = (
    pa.int8(),
    pa.int16(),
    pa.int32(),
    pa.uint8(),
    pa.uint16(),
    pa.uint32(),
    pa.uint64(),
)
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
    """A function that is given fixed runs of rows, so its column types may follow from each run."""

    series = FUNCTION_SERIES
    calls_user = True
    one_to_one = False
    _schema: Schema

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

    def bind(self, schema: Schema, ordinal: int) -> None:
        super().bind(schema, ordinal)
        self._schema = schema

    def apply(self, block: Block) -> Outcome:
        return self._call(block, dict.fromkeys(self._in_order(block.present())))[0]

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        yield self.apply(block)

    def _in_order(self, names: Collection[str]) -> tuple[str, ...]:
        """The names, with those that the plan knows in its order. The others keep their places."""
        known = {n: None for n, each in self._schema.types.items() if n in names and not each.hint}
        places = iter(known)
        return tuple(next(places) if name in known else name for name in names)

    def _call(self, batch: Block, types: Types) -> tuple[Outcome, dict[str, str]]:
        """Call the function once.

        It also returns the columns that came back as the very arrays that went in, as a dict from
        new name to old.
        """
        check_still_wanted()
        try:
            with watched(UserCall(self.label, batch.origins.place, len(batch))):
                function = self._instance()
                given = {name: self._given(name, batch, to) for name, to in types.items()}
                seeds = batch.origins[:1].seeds(derive(FUNCTION_SERIES, self.ordinal))
                seed_global_generators(int(seeds[0]))
                result = function(pa.table(given) if self._form == "arrow" else dict(given))
                block = self._block(batch, result)
        except Exception as error:
            reason = f"in the batch that starts here, {type(error).__name__}: {error}"
            return self.stop_at(batch, 0, reason, error), {}
        names = {id(values): name for name, values in given.items()}
        back = result.items() if isinstance(result, dict) else ()
        passed = {name: names[id(values)] for name, values in back if id(values) in names}
        # Rows of a function that may mix them all count as children of the batch's first row.
        return Outcome(block, np.arange(len(block)) * self.one_to_one), passed

    def _block(self, batch: Block, result: Any) -> Block:
        data, rows = batch_columns(result)
        if rows == len(batch) or (self.one_to_one and not data and not batch.present()):
            return Block(data, batch.origins)
        if self.one_to_one:
            raise ValueError(f"rowwise=True promises {len(batch)} rows, but {rows} came back")
        return Block(data, batch.origins.children(np.zeros(rows, np.int64), np.arange(rows)))

    def _given(self, name: str, batch: Block, kind: Any) -> Any:
        values = batch.get(name)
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
    """A function whose result for a row depends on that row alone, so that it can be deferred.

    Its batches differ from run to run. So that a row's types do not, each call gets only rows that
    have the same types.
    """

    one_to_one = True

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        filled = [name for name, each in self._schema.types.items() if not each.partial]
        for first, some in block.narrow_slices():
            keys = RowTypes([tuple(some.columns)]) if some.uniform else RowTypes.of(some.row_keys())
            keys = keys.replaced(
                [self._in_order(dict.fromkeys([*k, *filled])) for k in keys.distinct]
            )
            names = dict.fromkeys(chain.from_iterable(keys.distinct))
            if not some.uniform or len(names) > some.width:
                some = Block({name: some.get(name) for name in names}, some.origins)
            for name in names:
                self._check_nulls(name, some.get(name))
            types = {name: self._types(name, some.get(name)) for name in names}
            found = groups({None: keys} | types, len(some))
            if len(found) > _MANY_GROUPS:
                warn(f"{self.name}: {_FEW_ROWS_A_CALL}")
            for rows, chosen in found:
                own = {name: chosen[name] for name in chosen[None]}
                alike = some if len(rows) == len(some) else some.only(own).take(rows)
                for start in range(0, len(rows), self.batch_rows):
                    batch = alike.slice(start, min(start + self.batch_rows, len(rows)))
                    outcomes = self._outcomes(batch, own)
                    if outcomes[0].row_errors:
                        outcomes = self._retry_apart(batch, own, outcomes)
                    places = first + rows[start : start + self.batch_rows]
                    yield from (each.within(places) for each in outcomes)
                    if any(each.row_errors for each in outcomes):
                        break

    def _types(self, name: str, values: Column, *, again: bool = False) -> RowTypes:
        """The type of each cell. `again` gives a second choice, in case the plan is outdated."""
        plan = self._schema.types.get(name, UNKNOWN)
        widen = pa.types.is_nested(plan.arrow) if again and plan.partial else not plan.hint
        if self._form == "arrow":
            return arrow_types(values, plan.arrow, widen=widen)
        nullable = plan.nullable and not plan.partial
        return numpy_types(values, plan.arrow, widen=widen, nullable=nullable)

    def _in_doubt(self, name: str) -> bool:
        plan = self._schema.types.get(name, UNKNOWN)
        return plan.hint or pa.types.is_null(plan.arrow)

    def _check_nulls(self, name: str, values: Column) -> None:
        """Warn if the other rows show that a null gets the wrong type. They must not decide it."""
        if not (isinstance(values, list) and self._in_doubt(name)):
            return
        kind, classes = self._schema.types.get(name, UNKNOWN).arrow, set(map(type, values))
        if NoneType not in classes or (self._form == "arrow" and pa.types.is_null(kind)):
            return
        if pa.types.is_floating(kind) and str in classes:
            warn(f"{self.name}: {name!r} was floats, so None counts as one. Rename the text.")
        elif not pa.types.is_floating(kind) and float in classes:
            warn(
                f"{self.name}: {name!r} has None among floats, but is not known to be floats, so "
                'None is not taken for one. Give float("nan") in its place, or read(types=...).'
            )

    def _retry_apart(self, batch: Block, types: Types, failed: list[Outcome]) -> list[Outcome]:
        """After the function has refused `types`, try other types for each group of like rows."""
        others = {("type", n): self._types(n, batch.get(n), again=True) for n in types}
        others |= {("blank", n): blanks(batch.get(n)) for n in types if self._in_doubt(n)}
        outcomes = []
        for rows, found in groups(others, len(batch)):
            blank = {name: kind for name in types if (kind := found.get(("blank", name)))}
            choices = [types, {name: found["type", name] for name in types}]
            tried = {str(types): failed} if len(rows) == len(batch) else {}
            own = self._first_accepted(batch.take(rows), choices, blank, tried)
            outcomes += [each.within(rows) for each in own]
        return outcomes

    def _first_accepted(
        self, batch: Block, choices: list[Types], blank: Types, tried: dict[str, list[Outcome]]
    ) -> list[Outcome]:
        """The outcomes for the first of `choices` that the function accepts, or else for the first.

        Each choice is tried with guesses at the types of the `blank` columns. If the function asks
        for a column that these rows lack, it gets nulls there.
        """
        for types in (each | guess for each in choices for guess in self._guesses(each, blank)):
            if (key := str(types)) not in tried:  # To NumPy, float64 equals None.
                tried[key] = self._outcomes(batch, types)
            if not (errors := tried[key][0].row_errors):
                return tried[key]
            if (name := self._asked_for(errors[0].cause, types)) is not None:
                nulls = {name: self._types(name, batch.get(name)).distinct[0]}
                blank = blank | ({name: NoneType} if self._in_doubt(name) else {})
                return self._first_accepted(batch, [each | nulls for each in choices], blank, tried)
        return tried[str(choices[0])]

    def _guesses(self, types: Types, blank: Types) -> Iterator[Types]:
        if self._form == "arrow":
            return arrow_guesses(blank, [pa.float64(), pa.large_string()])
        nulls = [name for name in blank if blank[name] is NoneType]
        other = {n: np.dtype(np.float64) if types[n] is OBJECTS else OBJECTS for n in nulls}
        return ({name: other[name] for name in guess} for guess in guesses(nulls, [None]))

    def _asked_for(self, error: BaseException | None, given: Collection[str]) -> str | None:
        """The known column whose absence caused the error, if it should be filled with nulls.

        It should not if all rows had it before an earlier function, which then probably removed it.
        """
        key = error.args[0] if isinstance(error, KeyError) and error.args else None
        for name, each in self._schema.types.items() if isinstance(key, str) else ():
            if name not in given and key in (name, f'Field "{name}" does not exist in schema'):
                return name if each.nullable or not each.hint else None
        return None

    def _outcomes(self, batch: Block, types: Types) -> list[Outcome]:
        """Call the function once, and undo the conversions that were made only for that call."""
        outcome, passed = self._call(batch, types)
        if outcome.row_errors or self._form == "arrow":
            return [outcome]
        data, widths = dict(outcome.block.columns), {}
        for name, values in data.items():
            if (old := passed.get(name, name)) not in types:
                continue
            before, kind = batch.get(old), types[old]
            plan = self._schema.types.get(old, UNKNOWN)
            if isinstance(kind, tuple):  # Sequences that were stacked for their equal lengths.
                stacked = isinstance(values, np.ndarray) and values.shape[1:] == kind[-1]
                ragged = not plan.one_shape and (name in passed or not plan.hint)
                if stacked and ragged and len(kind[-1]) in (1, 2):
                    data[name] = list(values)
            elif isinstance(kind, np.dtype):
                guessed = not pa.types.is_floating(plan.arrow) and _first_is_null(before)
                if guessed and (name in passed or pa.types.is_integer(plan.arrow)):
                    data[name] = _without_nan(values)
            elif kind is OBJECTS and name in passed and column.kind(before) in _SIZED_INTEGERS:
                widths[name] = _fitting(values, column.kind(before))
        if not widths:
            return [Outcome(Block(data, batch.origins))]
        outcomes = []
        for rows, chosen in groups(widths, len(batch)):
            block = Block(data, batch.origins).take(rows)
            narrow = {n: pa.array(column.cells(block.get(n)), to) for n, to in chosen.items() if to}
            outcomes.append(Outcome(Block(block.columns_with(narrow), block.origins), rows))
        return outcomes


def _first_is_null(values: Column) -> bool:
    return blanks(values[:1]).distinct[0] is NoneType


def _without_nan(values: Column) -> Column:
    if not (isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind == "f"):
        return values
    return column.compact([None if cell != cell else cell for cell in values.tolist()])


def _fitting(values: Column, kind: pa.DataType) -> RowTypes:
    """`kind` for each cell that this integer type holds, and None for the others."""
    limits = np.iinfo(kind.to_pandas_dtype())
    low, high = limits.min, limits.max
    fit = [v is None or (type(v) is int and low <= v <= high) for v in column.cells(values)]
    found = RowTypes.of(fit)
    return found.replaced([kind if each else None for each in found.distinct])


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
    if hasattr(values, "to_cupy"):  # Of cuDF. CuPy holds only numbers, and no null but NaN.
        if values.dtype.kind not in ("f" if values.null_count else "biuf"):
            return column.of_arrow(values.to_arrow())
        values = values.to_cupy(na_value=np.nan if values.null_count else None)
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
    """Runs a function that may mix rows. It sees fixed runs of its input, so results never vary."""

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
        good = failed[0].row // self.unit * self.unit if failed else len(rows)
        starts = range(0, good, self.unit)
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
