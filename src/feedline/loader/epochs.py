"""The rules of epochs, in one place: where they start, when they end, and what comes next."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from feedline.core.eras import Eras
from feedline.core.errors import ArgumentError
from feedline.core.node import Node, Scope
from feedline.core.progress import counting
from feedline.core.runtime import Runtime
from feedline.core.stream import Position, Stream, without_first
from feedline.engine.scan import root_scope
from feedline.loader.place import Place
from feedline.steps.skip import from_row

_PATIENCE = 2.0


@dataclass(frozen=True)
class Epochs:
    """An epoch is a pass, or else `steps` steps of an endless stream, or else there are none."""

    node: Node
    seed: int
    step_rows: int
    steps: int | None

    @property
    def exist(self) -> bool:
        return self.steps is not None or not self.node.endless

    def scope(self, runtime: Runtime, place: Place) -> Scope:
        scope = root_scope(runtime, self.seed, 0 if self.node.endless else place.epoch)
        return replace(scope, carried=dict(place.carried), eras=Eras(dict(place.eras)))

    def open(self, scope: Scope, place: Place) -> Stream:
        if place.position is not None:
            yield from self.node.open(scope, place.position)
        else:
            yield from from_row(self.node, scope, place.earlier + place.rows)

    def start_of(self, epoch: int) -> Place:
        earlier = epoch * self.steps * self.step_rows if self.steps else 0
        return Place(epoch, earlier=earlier)

    def after(
        self, place: Place, rows: int, position: Position, carried: Mapping[str, Any]
    ) -> Place:
        """The place after `rows` more rows. A position of None means that the pass has ended."""
        rows += place.rows
        if position is None:
            return Place(place.epoch + 1, carried=carried, eras=place.eras if carried else {})
        if self.steps and rows // self.step_rows >= self.steps:
            earlier = place.earlier + rows
            return replace(place, epoch=place.epoch + 1, rows=0, earlier=earlier, position=position)
        return replace(place, rows=rows, position=position)

    def find(self, runtime: Runtime, known: Sequence[Place], rows: int) -> Place | None:
        """The place `rows` rows into the epoch of the `known` places, or None if it is shorter."""
        passed = [place for place in known if place.position is not None and place.rows <= rows]
        start = max(passed, key=lambda place: place.rows, default=known[0])
        if start.reweighted and not passed:
            raise ArgumentError("That step came before the resume that changed the mix.")
        # No column is wanted: only the shared work that decides on rows needs to run.
        scope = replace(self.scope(runtime, start), wanted=frozenset())
        if self.node.counted and not start.reweighted:
            stream = from_row(self.node, scope, start.earlier + rows)
        else:
            skip = rows - start.rows if passed else start.earlier + rows
            stream = self.node.open(scope, start.position if passed else None)
            stream = without_first(_with_progress(stream, skip), skip)
        span = next(stream, None)
        return span and replace(start, rows=rows, position=span.before(0))


def _with_progress(stream: Stream, total: int) -> Stream:
    """Shows a bar on a terminal, once running forward has taken a while."""
    start, done = time.monotonic(), 0
    for span in stream:
        yield span
        done += len(span.rows)
        if time.monotonic() - start > _PATIENCE:
            break
    else:
        return
    with counting("Seeking", done, total) as advance:
        for span in stream:
            advance(len(span.rows))
            yield span
