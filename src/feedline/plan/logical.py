"""The logical plan: a tree of frozen operations that hold the user's arguments.

An operation says what it is (`identity`) and what its rows are like (`analyze`, `count`, `size`).
None of those has a default, since an answer that is inherited by accident is a wrong batch.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.data.transform import Chain, Identity
from feedline.order.spec import OrderSpec

if TYPE_CHECKING:
    from feedline.plan.physical import Operator


class Size(NamedTuple):
    """An estimate from stored sizes. It shapes the order, so it depends on the data alone."""

    rows: float
    row_bytes: float


@dataclass(frozen=True, kw_only=True)
class Properties:
    schema: Schema
    pending: tuple[Chain, ...]
    """The transforms that rows have yet to pass as they leave, for each source."""
    endless: bool
    counted: bool
    """Whether `locate` works. That depends on formats and steps, never on what was read."""
    grouped: bool
    """Whether each row is a group of rows, for one batch."""
    fixed_order: bool
    """Whether every pass has the same order, under every seed."""
    fixed_rows: bool
    """Whether an origin stands for the same content in every pass, under every seed."""
    scatters: bool
    """Whether a shuffle may start with small windows, as its sources can be read at random."""
    windowed: bool
    """Whether a position counts rows from an earlier point of the input."""
    input_order: Literal["any", "fixed", "random"]
    """The order in which it wants its sources read. "any" leaves that to later operations."""


@dataclass(frozen=True, eq=False)
class Op(ABC):
    """Immutable and picklable."""

    @property
    @abstractmethod
    def branches(self) -> Mapping[str, "Op"]:
        """All that feeds it, by name. The only input of an ordinary step is named ""."""

    @abstractmethod
    def with_branches(self, branches: Mapping[str, "Op"]) -> Self: ...

    @abstractmethod
    def identity(self) -> Identity: ...

    @abstractmethod
    def describe(self) -> str:
        """The step, for people."""

    @abstractmethod
    def analyze(self) -> Properties: ...

    @abstractmethod
    def count(self) -> int | None:
        """The rows in a pass, if the pass ends and they can be known without reading them."""

    @abstractmethod
    def size(self, order: OrderSpec) -> Size: ...

    @abstractmethod
    def lower(self) -> "Operator[Any]":
        """The physical operator that runs it."""

    @cached_property
    def properties(self) -> Properties:
        return self.analyze()

    @property
    def columns(self) -> ColumnNames:
        return self.properties.schema.names

    @property
    def inputs(self) -> Mapping[str, "Op"]:
        """The branches that give rows: all but the sources of a mix whose weight is 0."""
        return self.branches

    @property
    def transforms(self) -> Chain:
        return ()

    def needs(self, projection: Projection) -> Projection:
        """The columns that must go in for the projected ones to come out."""
        for transform in reversed(self.transforms):
            projection = transform.needs(projection)
        return projection

    def with_projection(self, projection: Projection) -> Self:
        """For an operation that makes columns: one that need make only these."""
        return self

    def in_random_order(self) -> Self:
        """For an operation that has a choice: one that gives its rows in any order, if asked."""
        return self

    def series(self) -> Iterable[str]:
        """The series that it adds a step to, once for each step."""
        return [each.series for each in self.transforms if each.series is not None]

    def shuffled_bytes(self) -> Mapping[object, float]:
        """For each source, how much of it this operation shuffles. See `OrderSpec.small_bytes`."""
        return {}

    @cached_property
    def ordinals(self) -> Counter[str]:
        """For each series, the steps up to and including this one: the number of the next."""
        before: Counter[str] = Counter()
        for each in self.inputs.values():
            before |= each.ordinals
        return before + Counter(self.series())

    def walk(self) -> Iterator["Op"]:
        """This operation and all its inputs, sources first."""
        for each in self.inputs.values():
            yield from each.walk()
        yield self

    def rewritten(self, change: Callable[["Op"], "Op"]) -> Self:
        """The same operation, with `change` applied to each branch."""
        return self.with_branches({name: change(each) for name, each in self.branches.items()})


@dataclass(frozen=True, eq=False)
class UnaryOp(Op):
    input: Op

    @property
    def branches(self) -> Mapping[str, Op]:
        return {"": self.input}

    def with_branches(self, branches: Mapping[str, Op]) -> Self:
        return replace(self, input=branches[""])


@dataclass(frozen=True, eq=False)
class NaryOp(Op):
    sources: Mapping[str, Op]

    @property
    def branches(self) -> Mapping[str, Op]:
        return self.sources

    def with_branches(self, branches: Mapping[str, Op]) -> Self:
        return replace(self, sources=branches)

    def input_properties(self) -> list[Properties]:
        return [each.properties for each in self.inputs.values()]


def is_io_bound(op: Op) -> bool:
    """Whether a transform of the plan may wait for a network."""
    return any(transform.io_bound for each in op.walk() for transform in each.transforms)
