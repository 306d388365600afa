"""What `fit` returns: a function of columns that saves as JSON."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from feedline.data.block import Block
from feedline.data.column import Column
from feedline.data.schema import ColumnNames
from feedline.data.transform import Identity, Transform
from feedline.errors import StateError, unknown_format
from feedline.io.stores.small_files import LocalPath, local_path, read_whole, write_whole
from feedline.tabular.categories import Numbering
from feedline.tabular.conversion import Conversion
from feedline.tabular.scale import Scaling
from feedline.tabular.values import Category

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
        return Identity("map_batches", {"encoder": _saved(self._rules)}, None)

    def convert(self, block: Block) -> dict[str, Column]:
        given = block.select(list(self._rules)).columns
        encoded = {name: rule.encode(name, given[name]) for name, rule in self._rules.items()}
        return {**block.columns, **encoded}

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known
