"""Warnings for a `split` that leaves rows of one ranking query in several parts."""

from collections.abc import Collection, Iterable, Iterator
from itertools import product
from typing import NamedTuple

from feedline.errors import warn
from feedline.ops.split import SplitPart
from feedline.plan.logical import Op
from feedline.tabular.conversion import Category


class _SplitInPlan(NamedTuple):
    input: Op
    part: SplitPart
    by_row: bool
    """It drew each row by itself, and no later `flat_map` can have made a query out of one row."""


def warn_of_split_by_row(operation: str, ops: Iterable[Op], group: str | None) -> None:
    """Warn of a split that draws each row by itself. The plan alone shows that."""
    if group is not None and any(split.by_row for op in ops for split in _splits(op)):
        warn(
            f"{operation}: group is {group!r}, but split has divided single rows, which cuts "
            f"queries in two. {_remedy(group)}"
        )


def warn_of_shared_queries(
    operation: str, train: Op, other: Op, group: str | None, shared: Collection[Category]
) -> None:
    """Warn if two parts of any other split turn out to have query ids in common.

    Equal ids mean nothing in data that no split has parted: each LibSVM file counts from 0.
    """
    if shared and any(
        one.input is two.input
        and (one.part.high <= two.part.low or two.part.high <= one.part.low)
        and not (one.by_row or two.by_row)
        for one, two in product(_splits(train), _splits(other))
    ):
        warn(
            f"{operation}: split has cut queries in two: at least {len(shared)} of them have rows "
            f"both here and in the training data. {_remedy(group)}"
        )


def _remedy(group: str | None) -> str:
    return f"Keep each query in one part with split(..., by={group!r})."


def _splits(op: Op, same_rows: bool = True) -> Iterator[_SplitInPlan]:
    for step in reversed(op.transforms):
        if isinstance(step, SplitPart) and 0 < step.share < 1:
            yield _SplitInPlan(op.inputs[""], step, same_rows and step.by is None)
        same_rows &= step.one_to_one or step.identity().name != "flat_map"
    for each in op.inputs.values():
        yield from _splits(each, same_rows)
