"""A node describes one step of a pipeline. Opening it gives a stream, which owns the position."""

import copy
import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from feedline.core.eras import Eras
from feedline.core.order import derive
from feedline.core.origin import FILE_BITS
from feedline.core.runtime import Runtime
from feedline.core.stream import Position, Stream
from feedline.core.transform import Chain, Known, Names

WINDOW_BYTES = 48 << 20
"""The default shuffle window, divided among the sources. It shapes the order."""


@dataclass(frozen=True)
class Scope:
    """What a node must know of its surroundings to run one pass."""

    runtime: Runtime
    family: int
    """With `number`, it keys all randomness. It holds the seed and the branches taken."""
    number: int = 0
    """The pass's number in a series of passes, such as the epochs."""
    carried: dict[str, Any] = field(default_factory=dict)
    """What nodes leave for the next pass of the series. It only saves working that out again."""
    share: float = 1.0
    """The node's part of the default window and of the memory."""
    scatter: bool = False
    """A shuffle follows, so sources should read their pieces in random order."""
    wanted: Names = None
    """The columns that later steps use."""
    lane: int = 0
    hand: tuple[int, int] = (0, 1)
    """A source deals its pieces into `hand[1]` hands, and reads the one numbered `hand[0]`."""
    eras: Eras = field(default_factory=Eras)

    @property
    def salt(self) -> int:
        """The key of this pass. Lanes share it, so that they agree on how sources are dealt."""
        return derive(self.family, self.number) if self.number else self.family

    def key(self, *words: int | str) -> int:
        """A key for an arranger, which differs by lane."""
        return derive(self.salt, self.lane, *words)

    def anew(self) -> "Scope":
        """The same pass, as the first of a series of its own."""
        return replace(self, family=self.salt, number=0, carried={})

    def branch(self, name: str, among: int = 1) -> "Scope":
        return replace(self, family=derive(self.family, name), share=self.share / among)


class Size(NamedTuple):
    """An estimate from stored sizes. It shapes the order, so it depends on the data alone."""

    rows: float
    row_bytes: float


class Node(ABC):
    """Immutable and picklable. The defaults suit a step that has one input and keeps its rows."""

    inputs: Mapping[str, "Node"] = {}
    """By name. The only input of an ordinary step is named ""."""
    series: str | None = None
    """Steps of one series are numbered along the pipeline, to key their random numbers."""
    windowed = False
    """Its position counts rows from an earlier point of its input."""

    @property
    def branches(self) -> Mapping[str, "Node"]:
        """The inputs, and the sources of a mix whose weight is 0."""
        return self.inputs

    def over(self, branches: Mapping[str, "Node"]) -> "Node":
        """The same step, over other inputs."""
        node = copy.copy(self)
        node._adopt(branches)
        return node

    def _adopt(self, branches: Mapping[str, "Node"]) -> None:
        self.inputs = branches

    @abstractmethod
    def open(self, scope: Scope, position: Position) -> Stream:
        """One pass, from `position` on. Starting and resuming are this one method."""

    @abstractmethod
    def describe(self) -> str:
        """The step as `explain` shows it."""

    def signature(self) -> str | None:
        """All that a position relies on. None if the node adds nothing to positions."""
        return self.describe()

    @property
    def counted(self) -> bool:
        """Whether `locate` works. That depends on formats and steps, never on what was read."""
        return all(node.counted for node in self.inputs.values())

    def locate(self, scope: Scope, row: int) -> Position:
        """The position of a row that exists, by arithmetic."""
        raise AssertionError(f"{self.describe()} is not counted")

    def count(self) -> int | None:
        """The rows in a pass, if the pass ends and they can be known without reading them."""
        return self.inputs[""].count()

    @property
    def endless(self) -> bool:
        return any(node.endless for node in self.inputs.values())

    @property
    def size(self) -> Size:
        sizes = [node.size for node in self.inputs.values()]
        rows = math.inf if self.endless else sum(size.rows for size in sizes)
        return Size(rows, max(size.row_bytes for size in sizes))

    @property
    def columns(self) -> Known:
        names: dict[str, None] = {}
        for node in self.inputs.values():
            if (known := node.columns) is None:
                return None
            names.update(dict.fromkeys(known))
        return tuple(names)

    @property
    def token_columns(self) -> Mapping[str, int]:
        """The columns that hold token ids, each with its padding id."""
        return {k: v for node in self.inputs.values() for k, v in node.token_columns.items()}

    @property
    def pending(self) -> list[Chain]:
        """The transforms that rows have yet to pass as they leave this node, for each branch."""
        return [chain for node in self.inputs.values() for chain in node.pending]

    @property
    def fixed_order(self) -> bool:
        """Whether every pass has the same order, under every seed."""
        return self.series is None and all(node.fixed_order for node in self.inputs.values())

    @property
    def fixed_rows(self) -> bool:
        """Whether an origin stands for the same content in every pass, under every seed."""
        return all(node.fixed_rows for node in self.inputs.values())

    @property
    def grouped(self) -> bool:
        """Whether each of its rows is a group of rows, for one batch."""
        return any(node.grouped for node in self.inputs.values())

    @property
    def pieces(self) -> int:
        """For a source that obeys `Scope.hand`, how many things it has to deal."""
        return 1

    @property
    def scatters(self) -> bool:
        """Whether the sources can read in random order when a shuffle asks them to."""
        return all(node.scatters for node in self.inputs.values())

    @property
    def waits(self) -> bool:
        """Whether a transform here or before may wait for a network."""
        return any(node.waits for node in self.inputs.values())

    @cached_property
    def first_file(self) -> int:
        """For a source, the number that its first file has in origins."""
        return (uuid.uuid4().int >> 92) << FILE_BITS

    def folders(self) -> dict[int, str]:
        """The folder of each file that rows come from, by the file's number in origins."""
        return {k: v for node in self.inputs.values() for k, v in node.folders().items()}

    def ordinal(self, series: str) -> int:
        """The number of steps of `series` that come before this one."""
        return max((node.steps_of(series) for node in self.inputs.values()), default=0)

    def steps_of(self, series: str) -> int:
        return self.ordinal(series) + (self.series == series)

    def walk(self) -> Iterator["Node"]:
        """This node and all that feed it, sources first."""
        for node in self.inputs.values():
            yield from node.walk()
        yield self


class Step(Node):
    """A node with one input."""

    def __init__(self, source: Node) -> None:
        self._adopt({"": source})

    def _adopt(self, branches: Mapping[str, Node]) -> None:
        self.inputs, self.input = branches, branches[""]
