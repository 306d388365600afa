"""`fit`, and the encoder that it returns: a function of columns that saves as JSON."""

import dataclasses
import json
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeAlias

from feedline.data.block import Block
from feedline.data.column import Column
from feedline.data.schema import ColumnNames, Projection
from feedline.data.transform import Identity, Transform
from feedline.errors import ArgumentError, DataError, StateError, unknown_format
from feedline.io.stores.local import LocalPath, local_path, read_whole, write_whole
from feedline.plan.apply import apply, check_whole_pass
from feedline.plan.logical import Op
from feedline.tabular.categories import Categories, Numbering
from feedline.tabular.conversion import Category, Conversion, as_data_error
from feedline.tabular.scale import Scale, Scaling

FORMAT = 1

Rule: TypeAlias = Scaling | Numbering
_KINDS: dict[str, type[Rule]] = {"scale": Scaling, "categories": Numbering}


class Encoder:
    """Replaces the columns that it was fitted on, and leaves the others as they are.

    Give it to `map_batches`, or call it on a dict of columns or an Arrow table.

    >>> import feedline as fl
    >>> cars = fl.source([{"make": "Fiat", "age": 2}, {"make": "Audi", "age": 6}])
    >>> encoder = cars.fit(fl.Scale("age"), fl.Categories("make"))
    >>> list(cars.map_batches(encoder).rows())
    [{'make': 1, 'age': -1.0}, {'make': 0, 'age': 1.0}]
    >>> encoder.sizes
    {'make': 3}
    """

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self._rules = dict(rules)

    @property
    def categories(self) -> dict[str, list[Category]]:
        """For each column of categories, its values in the order of their ids."""
        return {n: list(r.values) for n, r in self._rules.items() if isinstance(r, Numbering)}

    @property
    def sizes(self) -> dict[str, int]:
        """For each column of categories, the rows that its embedding needs: one is reserved."""
        return {name: len(values) + 1 for name, values in self.categories.items()}

    @property
    def scales(self) -> dict[str, tuple[Any, Any]]:
        """For each scaled column, what is subtracted from it and what it is then divided by."""
        return {n: (r.center, r.spread) for n, r in self._rules.items() if isinstance(r, Scaling)}

    def __call__(self, batch: Any) -> dict[str, Any]:
        return _Encode(self._rules).call(batch)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoder) and self._rules == other._rules

    def __repr__(self) -> str:
        return f"<Encoder: {', '.join(self._rules)}>"

    def save(self, path: LocalPath) -> None:
        """Write one JSON file, atomically."""
        text = json.dumps({"feedline_encoder": FORMAT, "columns": _saved(self._rules)}, indent=1)
        write_whole("save", local_path("path", path), text.encode())

    @classmethod
    def load(cls, path: LocalPath) -> "Encoder":
        content = read_whole("load", local_path("path", path))
        try:
            saved = json.loads(content)
            if (found := saved["feedline_encoder"]) == FORMAT:
                columns = saved["columns"].items()
                return cls({name: _KINDS[rule.pop("kind")](**rule) for name, rule in columns})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise StateError(
                f"load: {path} is damaged, or holds no encoder ({error!r})."
            ) from error
        raise StateError(unknown_format(f"load: {path}", found, FORMAT))

    def _identity(self) -> Identity:
        """For the fingerprint of a function that uses the encoder."""
        return Identity("encoder", {"columns": _saved(self._rules)}, None)

    def _as_transform(self) -> Transform:
        return _Encode(self._rules)


def _saved(rules: Mapping[str, Rule]) -> dict[str, Any]:
    kinds = {kind: name for name, kind in _KINDS.items()}
    return {name: {"kind": kinds[type(r)], **dataclasses.asdict(r)} for name, r in rules.items()}


class _Encode(Conversion):
    name = "map_batches(Encoder)"

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self._rules = rules
        self.reads = self.writes = frozenset(rules)

    def identity(self) -> Identity:
        return Identity("map_batches", {"encoder": Encoder(self._rules)._identity()}, None)

    def convert(self, block: Block) -> dict[str, Column]:
        given = block.select(list(self._rules)).columns
        encoded = {name: rule.encode(name, given[name]) for name, rule in self._rules.items()}
        return block.columns_with(encoded)

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known


def fit(
    op: Op,
    encoders: Sequence[Scale | Categories],
    scan: Callable[[Op], Generator[Block, None, None]],
) -> Encoder:
    """Workers convert the columns, and the caller adds them up in the order of the stream."""
    by_column = _by_column(encoders)
    check_whole_pass("fit", op)
    accumulators = {name: encoder.accumulator(name) for name, encoder in by_column.items()}
    rows = 0
    with as_data_error("fit"), closing(scan(apply(op, _ConvertForFit(by_column)))) as blocks:
        for block in blocks:
            rows += len(block)
            for name, accumulator in accumulators.items():
                values: Any = block.columns[name]
                if type(values) is list:  # The engine has joined blocks of different types.
                    values = by_column[name].prepare(name, values)
                accumulator.add(values)
        if not rows:
            raise DataError("fit: the pipeline has no rows to learn from.")
        return Encoder({name: accumulator.finish() for name, accumulator in accumulators.items()})


def _by_column(encoders: Sequence[Scale | Categories]) -> dict[str, Scale | Categories]:
    by_column: dict[str, Scale | Categories] = {}
    for encoder in encoders:
        if not isinstance(encoder, Scale | Categories):
            raise ArgumentError(
                f"fit takes fl.Scale(...) and fl.Categories(...), but got {encoder!r:.60}."
            )
        for name in encoder.columns:
            if by_column.setdefault(name, encoder) is not encoder:
                raise ArgumentError(f"fit: two encoders have the column {name!r}. Give it to one.")
    if not by_column:
        raise ArgumentError('fit needs a column to learn, as in fit(fl.Scale(["age"])).')
    return by_column


class _ConvertForFit(Conversion):
    name = "fit"

    def __init__(self, by_column: Mapping[str, Scale | Categories]) -> None:
        self._asked = by_column
        self.reads = frozenset(by_column)

    def identity(self) -> Identity:
        return Identity(self.name, {"encoders": self._asked}, None)

    def convert(self, block: Block) -> dict[str, Column]:
        given = block.select(list(self._asked)).columns
        return {name: encoder.prepare(name, given[name]) for name, encoder in self._asked.items()}

    def needs(self, projection: Projection) -> Projection:
        return self.reads
