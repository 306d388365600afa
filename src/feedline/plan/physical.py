"""Physical operators: each opens a stream at a position, and may find a row's by arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from feedline.data.stream import Position, Stream, without_first
from feedline.data.totals import Total, Totals
from feedline.data.transform import Chain
from feedline.order.hashing import derive
from feedline.order.spec import OrderSpec
from feedline.plan.logical import Op, UnaryOp
from feedline.runtime.run import Run

Logical = TypeVar("Logical", bound=Op)
InputChange: TypeAlias = Callable[[str, Position], Position]
"""From the name of an input and a position of it, to another position."""


@dataclass(frozen=True)
class Scope:
    """What an operator must know of its surroundings to run one pass."""

    run: Run
    order: OrderSpec
    base_seed: int
    """With `number`, it keys all randomness. It holds the seed and the branches taken."""
    number: int = 0
    """The pass's number in a series of passes, such as the epochs."""
    carried: dict[str, Any] = field(default_factory=dict)
    """What operators leave for the next pass of the series. It only saves working that out."""
    share: float = 1.0
    """The operator's part of the default window."""
    task_share: float = 1.0
    """Its part of the budget for tasks. That is larger where a rank runs few of the lanes."""
    scatter: bool = False
    """A shuffle asks its sources to read their fragments in random order.

    The plan says which sources may. Whether a shuffle asks is in its position, as is `share` in a
    mix's, since a resume may have added sources to the mix.
    """
    fragment_bytes: int = 0
    """Under `OrderSpec.by_bytes`, the size of fragment that suits the shuffle that asks."""
    window_rows: float = 0
    """With `share`, about how many of an operator's rows that shuffle holds at a time."""
    own_slots: tuple[float, float] = (0, 0)
    """The part of all slots whose rows this rank is going to read. It shapes no order."""
    lane: int = 0
    lanes: int = 1
    """Under `OrderSpec.by_bytes`, how many there are. With several, a pass may be empty."""
    shard: tuple[int, int] = (0, 1)
    """A source divides its fragments into `shard[1]` shards, and reads number `shard[0]`."""
    weight_history: dict[str, Any] = field(default_factory=dict)
    """See `ops.mix.rounds`."""
    totals: dict[str, Total] | None = None
    """Where operators leave the totals of a pass as it ends. None unless a loader reports them,
    which it does for a mix that all its rows come through."""
    tagged: bool = False
    """A later step counts that mix's tokens, so it needs `RowRefs.source`."""
    first_steps: Chain = ()
    """Transforms that rows pass as they leave their source, to be looked at."""

    @property
    def ranks(self) -> float:
        """Among about how many the reading of the operator's rows is divided."""
        low, high = self.own_slots
        return 1 / (high - low) if high > low else 1

    @property
    def pass_seed(self) -> int:
        """Lanes share it, so that they agree on how sources are sharded."""
        return derive(self.base_seed, self.number) if self.number else self.base_seed

    def key(self, *words: int | str) -> int:
        """A key for an order operation, which differs by lane."""
        return derive(self.pass_seed, self.lane, *words)

    def anew(self) -> "Scope":
        """The same pass, as the first of a series of its own."""
        return replace(self, base_seed=self.pass_seed, number=0, carried={})

    def later(self, passes: int) -> "Scope":
        return replace(self, number=self.number + passes)

    def branch(self, name: str, among: int = 1) -> "Scope":
        """For one of several inputs."""
        scope = replace(self.reseeded(name), totals=None, tagged=False)
        return replace(scope, share=self.share / among, task_share=self.task_share / among)

    def reseeded(self, name: str) -> "Scope":
        return replace(self, base_seed=derive(self.base_seed, name))

    def leave(self, totals: Totals) -> None:
        if self.totals is not None:
            self.totals.update(totals)


class Operator(ABC, Generic[Logical]):
    """It holds no position: the streams that it opens do."""

    input_at: ClassVar[int | None] = None
    """Where a position holds that of the only input. None if the two are the same."""
    offset_at: ClassVar[int | None] = None
    """Where a position counts rows from an earlier point of the input, if it does."""

    def __init__(self, op: Logical) -> None:
        self.op = op
        self.branches = {name: each.lower() for name, each in op.branches.items()}

    @property
    def input(self) -> "Operator[Any]":
        return self.branches[""]

    @abstractmethod
    def open(self, scope: Scope, position: Position) -> Stream:
        """One pass, from `position` on. Starting and resuming are this one method."""

    def locate(self, scope: Scope, row: int) -> Position:
        """The position of a row that exists. Only an operation that is `counted` has this."""
        raise AssertionError(f"{self.op.describe()} is not counted")

    def input_position(self, position: Position) -> Position:
        return position if position is None or self.input_at is None else position[self.input_at]

    def with_inputs(self, position: Position, change: InputChange) -> Position:
        """The position, with `change` applied to each that it holds of an input."""
        changed = change("", self.input_position(position))
        at = self.input_at
        return changed if at is None else [*position[:at], changed, *position[at + 1 :]]

    def totals(self, position: Position) -> Totals:
        """What the mix that all rows come through has given before a row."""
        if position is None or not isinstance(self.op, UnaryOp):
            return {}
        return self.input.totals(self.input_position(position))

    def from_row(self, scope: Scope, row: int) -> Stream:
        """A pass from its row `row` on: by arithmetic if it is counted, else by running it."""
        if not row:
            return self.open(scope, None)
        if not self.op.properties.counted:
            return without_first(self.open(scope, None), row)
        if (rows := self.op.count()) is not None and row >= rows:
            return iter(())
        return self.open(scope, self.locate(scope, row))
