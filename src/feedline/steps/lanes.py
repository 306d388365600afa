"""Lanes: the sources deal their data to several copies of a pipeline, which take turns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from feedline.core.block import Block
from feedline.core.errors import ArgumentError, DataError
from feedline.core.node import Node, Scope, Step
from feedline.core.order import Indices, inverse
from feedline.core.rows import Rows
from feedline.core.stream import Before, Position, Reader, Span, Stream
from feedline.steps.skip import Skip
from feedline.steps.take import Take
from feedline.steps.zip import Zip

MOST_LANES = 4096

# These shape the order.
_LANES_A_WINDOW = 8
_PIECES_A_HAND = 8

_MOST_LAPS = 64


def check_lanes(node: Node, lanes: int) -> None:
    if lanes > MOST_LANES:
        raise ArgumentError(f"lanes must be at most {MOST_LANES}, but it is {lanes}.")
    for each in node.walk():
        if isinstance(each, Take | Skip | Zip):
            raise ArgumentError(
                f"lanes is {lanes}, but {each.describe()} needs all rows in one place. "
                "Leave it out, or cache the pipeline up to there."
            )
    if not node.endless:
        raise ArgumentError(
            f"lanes is {lanes}, but the pipeline ends, and its lanes would end at different "
            'steps. Make it endless with repeat() or until="never".'
        )


class Lanes(Step):
    """Row `i` comes from lane `i % lanes`. Only the `own` lanes run; other rows are blanks.

    A position is `[row, {lane: its position}]`, for the own lanes.
    """

    counted = False

    def __init__(self, source: Node, lanes: int, own: Sequence[int]) -> None:
        super().__init__(_dealt(source, lanes))
        self._lanes, self._own = lanes, own

    def describe(self) -> str:
        return f"lanes({self._lanes})"

    def open(self, scope: Scope, position: Position) -> Stream:
        row, starts = position or (0, dict.fromkeys(map(str, self._own)))
        scope = replace(scope, share=scope.share / min(self._lanes, _LANES_A_WINDOW))
        readers = {
            lane: Reader(self.input.open(replace(scope, lane=lane), starts[str(lane)]))
            for lane in self._own
        }
        laps = 1
        while True:
            lanes = np.arange(row, row + laps * self._lanes) % self._lanes
            befores, taken = {}, []
            for lane, reader in readers.items():
                befores[lane] = reader.look(laps + 1).before
                taken.append(reader.take(laps).rows)
            own = np.isin(lanes, self._own)
            blanks = Rows.of(_Blank(), np.arange(len(lanes) - laps * len(taken)))
            order = inverse(np.argsort(np.where(own, lanes, self._lanes), kind="stable"))
            rows = replace(Rows.concat([*taken, blanks])[order], strand=lanes.astype(np.uint16))
            yield Span(rows, partial(_before, befores, row, self._lanes))
            row, laps = row + len(lanes), min(2 * laps, _MOST_LAPS)


def _before(befores: Mapping[int, Before], first: int, lanes: int, row: int) -> Position:
    laps, place = divmod(row, lanes)
    positions = {
        str(lane): before(laps + ((lane - first) % lanes < place))
        for lane, before in befores.items()
    }
    return [first + row, positions]


class _Blank:
    def request(self, index: Indices) -> None:
        pass

    def take(self, index: Indices) -> Block:
        raise AssertionError("these rows belong to another rank's lanes")


def _dealt(node: Node, lanes: int) -> Node:
    if not node.inputs:
        return _Dealt(node, lanes)
    return node.over({name: _dealt(below, lanes) for name, below in node.branches.items()})


class _Dealt(Step):
    """One lane's part of a source. A position is `[row of its hand, input position]`.

    Pieces are dealt into as many hands as come out even, or nearly. Lanes that share a hand all
    read it, and take its rows in turn.
    """

    counted = False

    def __init__(self, source: Node, lanes: int) -> None:
        super().__init__(source)
        pieces = max(1, source.pieces)
        fair = [n for n in range(1, lanes + 1) if lanes % n == 0 and n * _PIECES_A_HAND <= pieces]
        self._hands = max([math.gcd(lanes, pieces), *fair])
        self._lanes = lanes

    def describe(self) -> str:
        return f"deal to {self._lanes} lanes"

    def signature(self) -> None:
        return None

    def open(self, scope: Scope, position: Position) -> Stream:
        row, start = position or (0, None)
        turn, hand = divmod(scope.lane, self._hands)
        sharing = self._lanes // self._hands
        # Hands go round from pass to pass, so that an unshuffled source's heavy hand does too.
        hand = (hand + scope.number) % self._hands
        for span in self.input.open(replace(scope, hand=(hand, self._hands)), start):
            mine = np.arange((turn - row) % sharing, len(span.rows), sharing)
            yield Span(span.rows[mine], partial(_among, span.counting(row).before, mine))
            row += len(span.rows)
        if row <= turn:
            raise DataError(
                f"{self.input.describe()} has too few rows for lanes={self._lanes}. "
                "Use fewer lanes."
            )


def _among(before: Before, places: Indices, row: int) -> Position:
    return before(int(places[row]))
