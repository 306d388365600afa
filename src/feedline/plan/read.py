"""The leaves of a plan: what a source must be able to do, and the operation that reads one."""

import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import methodcaller
from typing import NamedTuple, Self

from feedline.data.origin import FILE_BITS, Origin
from feedline.data.schema import Projection, Schema
from feedline.data.stream import Position, Stream
from feedline.data.transform import Chain, Identity
from feedline.order.spec import ORDER_1, OrderSpec
from feedline.plan.added_files import Runs, has_added_files, open_with_added_files
from feedline.plan.logical import Op, Properties, Size
from feedline.plan.physical import Operator, Scope
from feedline.runtime.metrics import warning_if_all_skipped


class Window(NamedTuple):
    """A shuffle's window, as one of its sources sees it."""

    part: float
    """The fraction of the source's rows that the window holds."""
    share: float
    """The source's `Scope.share`."""
    fragment_bytes: int

    def reach(self, fragments: int, slots: int) -> float:
        """From how many places the window gets rows, if the source is read in this many slots."""
        return min(fragments, max(slots, self.part * fragments))


class RowSource(ABC):
    """Rows that are stored somewhere. A source is picklable, and gives the same rows every time."""

    counted: bool
    """Whether it has `locate`."""
    scatters: bool
    """Whether it obeys `Scope.scatter`."""
    shards_by_bytes = False
    """Whether, under `OrderSpec.by_bytes`, it obeys `Scope.shard` for any number of shards."""
    pending: Chain = ()
    """Deferred transforms that its rows already have when they leave it."""
    series: Sequence[str] = ()
    """Like `Op.series`, for a source whose rows were made by another pipeline, such as a cache."""
    correction = ""
    """If release 0.1.0 read the wrong files here, a text on why its states do not fit, and what to
    do."""

    @property
    @abstractmethod
    def schema(self) -> Schema: ...

    @abstractmethod
    def identity(self) -> Identity: ...

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def count(self) -> int | None: ...

    @abstractmethod
    def size(self, order: OrderSpec) -> Size: ...

    @abstractmethod
    def open(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        """One pass, from `position` on. Only the projected columns are needed."""

    def locate(self, scope: Scope, row: int) -> Position:
        raise AssertionError(f"{self.describe()} is not counted")

    def size_of(self, order: OrderSpec, projection: Projection) -> Size:
        """`size`, if only these columns are needed."""
        return self.size(order)

    def shuffled_bytes(self) -> float:
        """The size to compare with `OrderSpec.small_bytes`. 0 if order 2 shuffles it no better."""
        rows, row_bytes = self.size(ORDER_1)
        return rows * (row_bytes + ORDER_1.row_overhead) if rows < math.inf else 0

    def reach(self, order: OrderSpec, window: Window) -> float:
        """From how many places a shuffle's window gets its rows. Infinite if from everywhere."""
        return 1

    def shuffle_advice(self) -> str | None:
        """Advice for the user on how to have it read from more places, if there is a way."""
        return None

    def fragments(self, order: OrderSpec) -> int:
        """For a source that obeys `Scope.shard`, the number of fragments that it can hand out."""
        return 1

    def added_since(self, signature: str) -> Runs | None:
        """The files added since it had that signature, if it can find them and read them apart."""
        return None

    def as_saved(self, signature: str) -> "RowSource":
        """For data that has revisions: the source at the one that a saved signature names."""
        return self

    def part(self, runs: Runs, *, inside: bool) -> "RowSource":
        """A source of only the files inside, or outside, the runs that `added_since` gave."""
        raise AssertionError(f"{self.describe()} has no parts")

    @property
    def whole(self) -> "RowSource":
        """The source that this is a `part` of, by whose file numbers its rows' origins go."""
        return self

    @cached_property
    def first_file(self) -> int:
        """The number of its first file in origins. It is random, so no two sources share one."""
        return (uuid.uuid4().int >> 92) << FILE_BITS

    @abstractmethod
    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        """The public origins of the rows at ascending `offsets` of a file."""

    @abstractmethod
    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        """The places of the rows at ascending `offsets` in words, such as a file and a line."""

    def folders(self) -> dict[int, str]:
        """The folder in which a row's relative paths start, by the number of the row's file."""
        return {}


@dataclass(frozen=True, eq=False)
class Read(Op):
    """The operation that reads a source. The passes set `projection` and `may_scatter`."""

    source: RowSource
    projection: Projection = None
    may_scatter: bool = False

    @property
    def branches(self) -> Mapping[str, Op]:
        return {}

    def with_branches(self, branches: Mapping[str, Op]) -> Self:
        return self

    def with_projection(self, projection: Projection) -> Self:
        return replace(self, projection=projection)

    def in_random_order(self) -> Self:
        return replace(self, may_scatter=True)

    def identity(self) -> Identity:
        return self.source.identity()

    def describe(self) -> str:
        return self.source.describe()

    def analyze(self) -> Properties:
        return Properties(
            schema=self.source.schema,
            pending=(self.source.pending,),
            endless=False,
            counted=self.source.counted,
            grouped=False,
            fixed_order=True,
            fixed_rows=True,
            scatters=self.source.scatters,
            windowed=False,
            input_order="any",
        )

    def count(self) -> int | None:
        return self.source.count()

    def size(self, order: OrderSpec) -> Size:
        return self.source.size_of(order, self.projection)

    def series(self) -> Iterable[str]:
        return self.source.series

    def lower(self) -> "ReadOperator":
        return ReadOperator(self)


class ReadOperator(Operator[Read]):
    def open(self, scope: Scope, position: Position) -> Stream:
        if has_added_files(position):
            return open_with_added_files(self.op, scope, position)
        scope.run.metrics.origins.register(self.op.source.whole)
        spans = self.op.source.open(self._scope(scope), self.op.projection, position)
        if position is None and scope.shard == (0, 1):
            spans = warning_if_all_skipped(spans, scope.run.metrics, ["read"])
        return map(methodcaller("then", scope.first_steps), spans) if scope.first_steps else spans

    def locate(self, scope: Scope, row: int) -> Position:
        return self.op.source.locate(self._scope(scope), row)

    def _scope(self, scope: Scope) -> Scope:
        return replace(scope, scatter=scope.scatter and self.op.may_scatter)


def sources_of(op: Op) -> list[RowSource]:
    return [each.source for each in op.walk() if isinstance(each, Read)]


def folders_of(op: Op) -> dict[int, str]:
    """`RowSource.folders`, for all sources of a plan."""
    return {file: folder for each in sources_of(op) for file, folder in each.folders().items()}
