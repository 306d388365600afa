"""`fit`: one pass that learns an encoder."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

from feedline.data.block import Block
from feedline.data.column import Column
from feedline.data.schema import Projection
from feedline.errors import ArgumentError, DataError
from feedline.plan.apply import apply, check_whole_pass
from feedline.plan.logical import Op
from feedline.tabular.categories import Categories
from feedline.tabular.conversion import Conversion
from feedline.tabular.encoder import Encoder
from feedline.tabular.scale import Scale
from feedline.tabular.values import blaming


def fit(
    op: Op,
    encoders: Sequence[Scale | Categories],
    scan: Callable[[Op], Generator[Block, None, None]],
) -> Encoder:
    """Workers convert the columns, and the caller adds them up in the order of the stream."""
    asked = _by_column(encoders)
    check_whole_pass("fit", op)
    counters = {name: encoder.counter(name) for name, encoder in asked.items()}
    rows = 0
    with blaming("fit"), closing(scan(apply(op, _Prepare(asked)))) as blocks:
        for block in blocks:
            rows += len(block)
            for name, counter in counters.items():
                values: Any = block.columns[name]
                if type(values) is list:  # The engine has joined blocks of different types.
                    values = asked[name].prepare(name, values)
                counter.add(values)
        if not rows:
            raise DataError("fit: the pipeline has no rows to learn from.")
        return Encoder({name: counter.finish() for name, counter in counters.items()})


def _by_column(encoders: Sequence[Scale | Categories]) -> dict[str, Scale | Categories]:
    asked: dict[str, Scale | Categories] = {}
    for encoder in encoders:
        if not isinstance(encoder, Scale | Categories):
            raise ArgumentError(
                f"fit takes fl.Scale(...) and fl.Categories(...), but got {encoder!r:.60}."
            )
        for name in encoder.columns:
            if asked.setdefault(name, encoder) is not encoder:
                raise ArgumentError(f"fit: two encoders have the column {name!r}. Give it to one.")
    if not asked:
        raise ArgumentError('fit needs a column to learn, as in fit(fl.Scale(["age"])).')
    return asked


class _Prepare(Conversion):
    name = "fit"

    def __init__(self, asked: Mapping[str, Scale | Categories]) -> None:
        self._asked = asked
        self.reads = frozenset(asked)

    def convert(self, block: Block) -> dict[str, Column]:
        given = block.select(list(self._asked)).columns
        return {name: encoder.prepare(name, given[name]) for name, encoder in self._asked.items()}

    def needs(self, wanted: Projection) -> Projection:
        return self.reads
