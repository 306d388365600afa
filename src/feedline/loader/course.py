"""All that follows from a loader's rank and world size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from feedline.core.errors import LengthError
from feedline.core.node import Node
from feedline.engine.deal import Dealer
from feedline.loader.batches import Batcher
from feedline.loader.epochs import Epochs
from feedline.steps.lanes import Lanes


@dataclass(frozen=True)
class Course:
    """One rank's way through the stream. Nothing is counted until a length is needed."""

    node: Node
    seed: int
    lanes: int
    steps_per_epoch: int | Literal["count"] | None
    count: Callable[[], int]
    """Runs one pass of the pipeline, and gives its rows."""
    dealer: Dealer
    batcher: Batcher

    @cached_property
    def own_lanes(self) -> list[int]:
        return self.dealer.portion.lanes(self.lanes) if self.lanes > 1 else [0]

    @cached_property
    def epochs(self) -> Epochs:
        steps = self.steps_per_epoch
        if steps == "count":
            steps = max(1, self._steps_in(self.count()))
        node = Lanes(self.node, self.lanes, self.own_lanes) if self.lanes > 1 else self.node
        return Epochs(node, self.seed, self.dealer.portion.step_rows, steps and int(steps))

    @property
    def length(self) -> int:
        """The steps in a whole epoch."""
        if self.epochs.steps is not None:
            return self.epochs.steps
        if (rows := self.node.count()) is None:
            why = "never ends" if self.node.endless else "must be run to be counted"
            how = "a number" if self.node.endless else 'a number, or "count"'
            raise LengthError(f"The pipeline {why}. For a length, set steps_per_epoch to {how}.")
        return self._steps_in(rows)

    def _steps_in(self, rows: int) -> int:
        full, short = divmod(rows, self.dealer.portion.step_rows)
        return full + bool(short and self.dealer.portion.last != "drop")
