"""A column of dicts in a batch of tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from operator import methodcaller
from typing import Any

from feedline.data.column import PLAIN
from feedline.errors import DataError
from feedline.loader.device import torch_module


class Records(list[Any]):
    """The rows' dicts, which a key indexes too, as it does a Hugging Face dataset.

    `records[0]` is a row's dict, and iterating gives those, as programs since 0.1.0 expect.
    `records["label"]` is what PyTorch's DataLoader would give. It is collated when first asked for,
    so that a key whose rows differ in shape, as boxes do, is in nobody's way.
    """

    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        super().__init__(rows)
        self.collated: dict[str, Any] = {}
        self._moves: list[Callable[[Any], Any]] = []

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self.collated:
            self.collated[key] = _moved(_collated(key, [row[key] for row in self]), self._moves)
        return self.collated[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, str):
            self.collated[key] = value
        else:
            super().__setitem__(key, value)

    def __contains__(self, key: object) -> bool:
        return key in self.keys() if isinstance(key, str) else super().__contains__(key)

    def keys(self) -> Any:
        return dict.fromkeys([*(key for row in self for key in row), *self.collated]).keys()

    def values(self) -> Iterator[Any]:
        return map(self.__getitem__, self.keys())

    def items(self) -> Iterator[tuple[str, Any]]:
        return zip(self.keys(), self.values(), strict=True)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self.keys() else default

    def to(self, *args: Any, **options: Any) -> "Records":
        """As a tensor's. Lightning and Accelerate move a batch by this method."""
        moved = Records(_moved(row, [methodcaller("to", *args, **options)]) for row in self)
        moved._moves = self._moves
        moved.move(self.collated, *args, **options)
        return moved

    def move(self, collated: dict[str, Any], *args: Any, **options: Any) -> None:
        """Take over what has been collated. That and all further keys go through `to`."""
        move = methodcaller("to", *args, **options)
        self.collated, self._moves = _moved(collated, [move]), [*self._moves, move]


def records_in(value: Any) -> Iterator[Records]:
    """In any nest of dicts, lists and tuples, as `transform` may return."""
    if isinstance(value, Records):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        if not PLAIN.issuperset(map(type, items)):
            yield from chain.from_iterable(map(records_in, items))


def _collated(key: str, cells: list[Any]) -> Any:
    try:
        return torch_module().utils.data.default_collate(cells)
    except (KeyError, RuntimeError, TypeError) as error:
        raise DataError(
            f"The rows' values of {key!r} cannot be collated ({type(error).__name__}: {error}). "
            "Loop over the rows' dicts, or make it a column with map and pad that with fl.Pad."
        ) from error


def _moved(value: Any, moves: list[Callable[[Any], Any]]) -> Any:
    if hasattr(value, "to"):
        for move in moves:
            value = move(value)
    elif moves and isinstance(value, Mapping):
        return {key: _moved(item, moves) for key, item in value.items()}
    elif moves and isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(_moved(item, moves) for item in value)
    return value
