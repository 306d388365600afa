"""The logical plan: a tree of frozen operations that hold the user's arguments.

Each method of `Pipeline` puts one `Op` on top of the tree, whose leaves read sources. An operation
never runs. It says what it is (`identity`), what its rows are like (`analyze`, `count`, `size`),
and which physical operator runs it (`lower`). None of those methods has a default, since an answer
that is inherited by accident would give a wrong batch without any error.

A pass is one run through an operation's rows. An epoch is a pass over the whole plan, and `repeat`
and mixes make several passes over their inputs.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.data.transform import Chain, Identity
from feedline.order.spec import OrderSpec

if TYPE_CHECKING:
    from feedline.plan.physical import Operator


class Size(NamedTuple):
    """An estimate of a pass, from the sizes of files. `rows` is infinite if endless or unknown.

    Windows are sized by it, so it shapes the order and must depend on the data alone.
    """

    rows: float
    row_bytes: float


@dataclass(frozen=True, kw_only=True)
class Properties:
    """What is known of an operation's rows without running it."""

    schema: Schema
    pending: tuple[Chain, ...]
    """For each source, the deferred transforms that its rows still have after this operation."""
    endless: bool
    counted: bool
    """Whether any row can be found by arithmetic, with `Operator.locate`. That depends only on the
    formats and the steps, and never on what has been read."""
    grouped: bool
    """Whether each row stands for a group of rows, which becomes one batch."""
    fixed_order: bool
    """Whether every pass has the same order, under every seed."""
    fixed_rows: bool
    """Whether an origin stands for the same content in every pass, under every seed. `split` needs
    that, and rows that are packed after a shuffle lack it."""
    scatters: bool
    """Whether its sources can read their fragments in random order. If so, a later shuffle may
    start with small windows."""
    windowed: bool
    """Whether its positions count rows from an earlier point of its input, such as a window's
    start. A resume then reads the rows from that point again."""
    input_order: Literal["any", "fixed", "random"]
    """The order in which its sources should be read: as stored ("fixed"), at random ("random"), or
    as later operations prefer ("any")."""


@dataclass(frozen=True, eq=False)
class Op(ABC):
    """One operation of a plan, with all that feeds it. It is immutable and picklable."""

    @property
    @abstractmethod
    def branches(self) -> Mapping[str, "Op"]:
        """The operations that feed it, by name. The only input of an ordinary step is named ""."""

    @abstractmethod
    def with_branches(self, branches: Mapping[str, "Op"]) -> Self:
        """A copy that is fed by these operations instead."""

    @abstractmethod
    def identity(self) -> Identity:
        """Its public name and arguments, for a state's signature and a cache's fingerprint."""

    @abstractmethod
    def describe(self) -> str:
        """The step in words, for `explain` and for error messages."""

    @abstractmethod
    def analyze(self) -> Properties:
        """Work out its properties from those of its inputs. Callers use the cached `properties`."""

    @abstractmethod
    def count(self) -> int | None:
        """The rows in a pass, if the pass ends and they can be known without reading them."""

    @abstractmethod
    def size(self, order: OrderSpec) -> Size:
        """An estimate of its rows and their size, which needs no full read."""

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
        """The branches that give rows, which leaves out the sources of a mix with weight 0."""
        return self.branches

    @property
    def transforms(self) -> Chain:
        """The transforms that this operation itself applies."""
        return ()

    def needs(self, projection: Projection) -> Projection:
        """The columns that must go in for the projected ones to come out."""
        for transform in reversed(self.transforms):
            projection = transform.needs(projection)
        return projection

    def with_projection(self, projection: Projection) -> Self:
        """A copy that makes only these columns, if the operation can save work that way."""
        return self

    def in_random_order(self) -> Self:
        """A copy that may give its rows in any order, if the operation has that choice."""
        return self

    def series(self) -> Iterable[str]:
        """The name of a series for each numbered step in this operation. See `Transform.series`."""
        return [each.series for each in self.transforms if each.series is not None]

    def shuffled_bytes(self) -> Mapping[object, float]:
        """The bytes of each source that this operation shuffles. See `OrderSpec.small_bytes`."""
        return {}

    @cached_property
    def ordinals(self) -> Counter[str]:
        """For each series, how many steps it has up to here. That is the next step's number."""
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
    """An operation with one input."""

    input: Op

    @property
    def branches(self) -> Mapping[str, Op]:
        return {"": self.input}

    def with_branches(self, branches: Mapping[str, Op]) -> Self:
        return replace(self, input=branches[""])


@dataclass(frozen=True, eq=False)
class NaryOp(Op):
    """An operation that combines several pipelines, which it knows by name."""

    sources: Mapping[str, Op]
    joins_columns: ClassVar[bool] = False
    """Whether each row has the columns of all sources, and not those of one."""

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
