"""Physical operators, which run a plan, and the `Scope` that they hand down to their inputs.

An operator opens a stream at a position. If its operation is counted, it can also compute the
position of any row without reading, which is how a seek is fast.
"""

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
"""A function from an input's name and its position to a new position for it."""


@dataclass(frozen=True)
class Scope:
    """What an operator must know of its surroundings to run one pass.

    Each operator opens its inputs with a copy, in which it changes what concerns them.
    """

    run: Run
    order: OrderSpec
    base_seed: int
    """A hash of the loader's seed and of the branches that lead here. With `number`, it keys all
    random numbers."""
    number: int = 0
    """The pass's number in a series of passes, such as the epochs."""
    carried: dict[str, Any] = field(default_factory=dict)
    """What operators leave for the next pass of the series, such as where a mix's sources stopped.
    It can always be worked out again, so it only saves time."""
    share: float = 1.0
    """The operator's fraction of the default shuffle window."""
    task_share: float = 1.0
    """Its fraction of the budget for tasks. That exceeds `share` if a rank runs few lanes."""
    scatter: bool = False
    """Whether a shuffle asks its sources to read their fragments in random order.

    The plan says which sources may do so. A shuffle keeps this flag in its position, and a mix
    keeps `share` in its own, because a resume may add sources and must not change either.
    """
    fragment_bytes: int = 0
    """Under `OrderSpec.by_bytes`, the size of fragment that suits the shuffle that asks."""
    window_rows: float = 0
    """The rows in that shuffle's window, divided by its `share`. Multiplied by an operator's own
    `share`, it is about how many of that operator's rows the window holds."""
    own_slots: tuple[float, float] = (0, 0)
    """The range of slots whose rows this rank is going to read, as fractions. It guides reading
    ahead, and never shapes the order."""
    lane: int = 0
    lanes: int = 1
    """The number of lanes, under `OrderSpec.by_bytes`. With several, a lane's pass may be empty."""
    shard: tuple[int, int] = (0, 1)
    """A source divides its fragments into `shard[1]` shards, and reads number `shard[0]`."""
    weight_history: dict[str, Any] = field(default_factory=dict)
    """The former weights that some rounds of a mix must keep. See `ops/mix/rounds.py`."""
    totals: dict[str, Total] | None = None
    """Where operators leave each source's totals as a pass ends. It is None unless the loader
    reports totals, which it does for a mix that all its rows come through."""
    tagged: bool = False
    """Whether a later step counts that mix's tokens, and so needs `RowRefs.source` to be set."""
    first_steps: Chain = ()
    """Transforms that rows pass as they leave their source, by which `source_rows` sees them."""

    @property
    def ranks(self) -> float:
        """About how many ranks share the reading of the operator's rows."""
        low, high = self.own_slots
        return 1 / (high - low) if high > low else 1

    @property
    def pass_seed(self) -> int:
        """The seed of this pass. Lanes share it, so that they agree on how sources are sharded."""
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
        """The scope for the input `name`, with its own seed and one of `among` equal shares."""
        scope = replace(self.reseeded(name), totals=None, tagged=False)
        return replace(scope, share=self.share / among, task_share=self.task_share / among)

    def reseeded(self, name: str) -> "Scope":
        return replace(self, base_seed=derive(self.base_seed, name))

    def leave(self, totals: Totals) -> None:
        """Report the totals of the pass that is ending, if they are wanted."""
        if self.totals is not None:
            self.totals.update(totals)


class Operator(ABC, Generic[Logical]):
    """Runs one logical operation. It has no state of its own: each stream that it opens does."""

    input_at: ClassVar[int | None] = None
    """The index at which a position holds its input's position. None if the two are the same."""
    offset_at: ClassVar[int | None] = None
    """The index at which a position counts rows from an earlier point of the input, if it does."""

    def __init__(self, op: Logical) -> None:
        self.op = op
        self.branches = {name: each.lower() for name, each in op.branches.items()}

    @property
    def input(self) -> "Operator[Any]":
        return self.branches[""]

    @abstractmethod
    def open(self, scope: Scope, position: Position) -> Stream:
        """The stream of one pass, from `position` on. Starting and resuming are both this."""

    def locate(self, scope: Scope, row: int) -> Position:
        """The position of a row that exists. Only an operation that is `counted` has this."""
        raise AssertionError(f"{self.op.describe()} is not counted")

    def input_position(self, position: Position) -> Position:
        return position if position is None or self.input_at is None else position[self.input_at]

    def with_inputs(self, position: Position, change: InputChange) -> Position:
        """The position, with `change` applied to each input's position within it."""
        changed = change("", self.input_position(position))
        at = self.input_at
        return changed if at is None else [*position[:at], changed, *position[at + 1 :]]

    def totals(self, position: Position) -> Totals:
        """What each source has given before a position, for the mix that all rows come through."""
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
