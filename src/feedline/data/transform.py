"""Transforms: the steps that are pure functions of a block, such as `map`, `filter` and `tokenize`.

Any executor may run a transform, on blocks of any size, in any order, or twice. A transform also
declares which columns it reads and writes, and whether it keeps every row. From that, the plan
works out whether it can be deferred until each rank has its own rows, and which columns to read.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.column import ABSENT
from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.errors import ArgumentError, check_choice, check_columns, check_int, no_such_column
from feedline.order.indices import Indices

OnError: TypeAlias = Literal["raise", "skip", "mask"]
SKIP_REMEDY = 'Pass on_error="skip" to leave such rows out.'
SLICE_BYTES = 4 << 20
"""A transform whose result may be far larger than its input hands it on in slices of this size."""


class Identity(NamedTuple):
    """A step in the user's own terms, for states and caches. No internal name enters it."""

    name: str
    """The name of the public function or method."""
    arguments: Mapping[str, Any]
    """The arguments that decide the rows, by their public names. A cache's fingerprint hashes them,
    so an argument that is added later must be left out while it has its default."""
    signature: str | None
    """The step's text in a state's signature, which names all that saved positions rely on. None if
    positions do not depend on the step."""
    format1: Mapping[str, Any] = MappingProxyType({})
    """Further values that a cache fingerprint of format 1 hashes. They alone decide no row."""


@dataclass(frozen=True)
class ErrorPolicy:
    """What becomes of a row that a step cannot handle."""

    on_error: OnError = "raise"
    max_errors: int | None = None
    remedy: str = ""
    """The sentence that ends the message when the error is raised."""
    account: str = ""
    """An id of the step. Errors with the same id count together towards `max_errors`."""

    @classmethod
    def checked(
        cls, on_error: OnError, max_errors: int | None, allowed: Sequence[str], remedy: str
    ) -> "ErrorPolicy":
        check_choice("on_error", on_error, allowed)
        if max_errors is not None:
            check_int("max_errors", max_errors, least=0)
            if on_error == "raise":
                raise ArgumentError(
                    f'max_errors is {max_errors}, but on_error is "raise", which stops at the '
                    'first error. Pass on_error="skip" as well.'
                )
        return cls(on_error, max_errors, remedy, uuid.uuid4().hex)

    @property
    def arguments(self) -> dict[str, Any]:
        return {"on_error": self.on_error, "max_errors": self.max_errors}


@dataclass(frozen=True)
class RowError:
    """A row that a step could not handle, and so left out of its result."""

    row: int
    """The row's index in the block or task."""
    place: tuple[int, int]
    """The row's file and offset, as `Origins.place` gives them."""
    step: str
    reason: str
    policy: ErrorPolicy
    cause: BaseException | None = None
    key: int = 0
    """The row's key in `Origins`, which tells apart the rows that were made from one."""

    @property
    def identity(self) -> Hashable:
        """A value that is equal if the same row fails in the same way again."""
        return self.place, self.key, self.reason


@dataclass(frozen=True)
class Outcome:
    """What a transform made of a block."""

    block: Block
    parents: Indices | None = None
    """The input row of each output row, ascending. None if they are the same rows."""
    row_errors: Sequence[RowError] = ()
    events: Mapping[str, int] = field(default_factory=dict)
    """How many rows an argument dropped or changed, by event, such as "filtered"."""

    def within(self, rows: Indices) -> "Outcome":
        """Renumber the outcome of some `rows` of a block, so that it counts in the whole block."""
        parents = rows[: len(self.block)] if self.parents is None else rows[self.parents]
        errors = [replace(each, row=int(rows[each.row])) for each in self.row_errors]
        return Outcome(self.block, parents, errors, self.events)


class Transform(ABC):
    """A pure function of a block.

    A subclass implements `apply` and `identity`. The attributes have cautious defaults for `reads`
    and `writes`, and setting those lets the plan run the transform later and read fewer columns.
    """

    name: str
    """The step as the user wrote it, for errors and `explain`."""
    one_to_one: bool = True
    """Whether each row gives exactly one row, from that row alone. Such a transform is deferred."""
    drops_only: bool = False
    """Whether it only leaves rows out, and changes none."""
    keeps_data: bool = False
    """Whether it only chooses or renames columns, so that it is not worth joining blocks for."""
    calls_user: bool = False
    """Whether it runs the user's code."""
    hidden: bool = False
    """Whether it is part of another step, which `explain` shows in its place."""
    reads_narrowly: bool = False
    """Whether the step that a hidden transform is part of needs no further columns either. Those
    may then stay unread."""
    io_bound: bool = False
    """Whether it may wait for a network, so that more tasks than CPUs should run at once."""
    reads: Projection = None
    """The columns that it looks at. None stands for any."""
    writes: Projection = None
    """The columns that it adds, changes or removes. None stands for any."""
    consumes: frozenset[str] = frozenset()
    """The columns that it replaces without changing or keeping their cells. These need no copy."""
    checked: bool = False
    """Whether `reads` was found among the known columns. A row without one then has None there."""
    policy: ErrorPolicy = ErrorPolicy()
    series: str | None = None
    """The name of a series in which it is numbered, so that like steps draw different numbers."""
    ordinal: int = 0
    """Its number in that series, counted from the source."""

    @abstractmethod
    def apply(self, block: Block) -> Outcome: ...

    @abstractmethod
    def identity(self) -> Identity: ...

    def bind(self, schema: Schema, ordinal: int) -> None:
        """Called as the transform joins a plan, with the schema of its input.

        A resume at another revision of a table calls it again, on a shallow copy.
        """
        check_columns(self.name, sorted(self.reads or ()), schema.names)
        self.checked, self.ordinal = schema.names is not None, ordinal

    def schema(self, before: Schema) -> Schema:
        """The schema of its output."""
        writes = frozenset() if self.drops_only else self.writes
        types = before.types_after(frozenset() if self.one_to_one else self.reads, writes)
        tokens = self.token_columns(before.tokens)
        shifted = before.shifted and "labels" not in (writes or ())
        row_tokens = None if writes is None or "input_ids" in writes else before.row_tokens
        unpadded = before.unpadded | self.unpadded
        decoded = frozenset() if writes is None else before.decoded | self.decoded
        names = self.columns(before.names)
        return Schema(names, tokens, types, shifted, row_tokens, unpadded, decoded)

    @property
    def unpadded(self) -> frozenset[str]:
        """The columns that it adds to `Schema.unpadded`."""
        return frozenset()

    @property
    def decoded(self) -> frozenset[str]:
        """The columns that it adds to `Schema.decoded`."""
        return frozenset()

    def columns(self, known: ColumnNames) -> ColumnNames:
        """The columns that come out, given those that go in."""
        return known if self.drops_only else None

    def needs(self, projection: Projection) -> Projection:
        """The columns that must go in for the projected ones to come out."""
        if projection is None or self.reads is None or self.writes is None:
            return None
        return (projection - self.writes) | self.reads

    def token_columns(self, before: Mapping[str, int]) -> Mapping[str, int]:
        """The columns that hold token ids after this step, each with its padding id."""
        return before

    @property
    def label(self) -> str:
        """The name, numbered where that alone would not tell two steps apart."""
        return (
            f"{self.name} #{self.ordinal + 1}" if "<" in self.name and self.ordinal else self.name
        )

    @property
    def code(self) -> Hashable:
        """A value that is equal for transforms that run the same code, and so are about as fast."""
        return self

    def describe(self) -> str:
        return self.name

    def row_error(
        self, block: Block, row: int, reason: str, cause: BaseException | None = None
    ) -> RowError:
        place, key = block.origins.place(row), int(block.origins.keys[row])
        return RowError(row, place, self.label, reason, self.policy, cause, key)

    @property
    def required(self) -> Iterable[str]:
        """The columns without which a row is bad."""
        return self.reads or ()

    def lacking(self, block: Block) -> dict[int, str]:
        """The rows that lack a required column, each with that column's name.

        It is empty if the columns were checked when the plan was built.
        """
        names = () if self.checked else sorted(self.required, reverse=True)
        cells = ((name, block.get(name)) for name in names)
        return {
            row: name
            for name, values in cells
            if isinstance(values, list)
            for row, cell in enumerate(values)
            if cell is ABSENT
        }

    def run(self, block: Block) -> Outcome:
        """`apply`, with an error for each row that lacks a required column."""
        if not (lacking := self.lacking(block)):
            return self.apply(block)

        def reason(row: int) -> str:
            problem = no_such_column(lacking[row], block.slice(row, row + 1).present())
            return f"{problem} If only some rows have it, name it in read(columns=[...])"

        whole = self.without(block, np.isin(np.arange(len(block)), list(lacking)), reason)
        if whole.parents is None or not len(whole.block):
            return whole
        outcome = self.apply(whole.block).within(whole.parents)
        row_errors = sorted([*outcome.row_errors, *whole.row_errors], key=lambda each: each.row)
        return replace(outcome, row_errors=row_errors)

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        """`run`, in slices that each pass the rest of the chain before the next is made.

        A step overrides it if its result is far larger than its input, or differs in type from row
        to row. `parents` and errors count from the start of `block`. Slices need not be in order.
        """
        for start, some in block.narrow_slices():
            outcome = self.run(some)
            yield outcome if some is block else outcome.within(start + np.arange(len(some)))

    def ahead_of(self, rest: "Chain") -> "Transform":
        """The transform to run when `rest` follows in the same task, so it can save them work."""
        return self

    def without(
        self, block: Block, bad: NDArray[np.bool_], reason: Callable[[int], str]
    ) -> Outcome:
        """The outcome of a check: the rows that are not `bad`, and an error for each that is."""
        rows, kept = np.flatnonzero(bad), np.flatnonzero(~bad)
        if len(rows) and self.policy.on_error == "raise":
            rows, kept = rows[:1], kept[: rows[0]]
        row_errors = [self.row_error(block, row, reason(row)) for row in rows.tolist()]
        return Outcome(block.take(kept) if len(rows) else block, kept, row_errors)

    def stop_at(
        self, block: Block, row: int, reason: str, cause: BaseException | None = None
    ) -> Outcome:
        """The outcome for a fatal error at `row`: the rows before it, and then the error.

        The error is raised whatever `on_error` says, since the rows after it are not in the
        outcome.
        """
        error = self.row_error(block, row, reason, cause)
        if self.policy.on_error != "raise":
            error = replace(error, policy=ErrorPolicy())
        if row == 0:
            return Outcome(Block({}, block.origins[:0]), None, [error])
        good = self.run(block.slice(0, row))
        return replace(good, row_errors=[*good.row_errors, error])


Chain: TypeAlias = tuple[Transform, ...]


def split_chain(chain: Chain) -> tuple[Chain, Chain]:
    """Split a chain into the transforms that decide which rows remain, and those that can wait.

    A one-to-one transform can wait if each transform after it either waits too, or is a filter on
    columns that it does not write.
    """
    later: list[Transform] = []
    tested: frozenset[str] = frozenset()
    now: list[Transform] = []
    for index in reversed(range(len(chain))):
        step = chain[index]
        if step.drops_only and step.reads is not None:
            tested |= step.reads
            now.append(step)
        elif step.one_to_one and not (tested and (step.writes is None or step.writes & tested)):
            later.append(step)
        else:
            return (*chain[: index + 1], *reversed(now)), tuple(reversed(later))
    return tuple(reversed(now)), tuple(reversed(later))
