"""The rules of epochs, in one place: where they start, when they end, and what comes next."""

import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from feedline.core.node import Node, Scope
from feedline.core.runtime import Runtime
from feedline.core.stream import Position, Stream, without_first
from feedline.engine.scan import root_scope
from feedline.loader.state import Place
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
        return replace(scope, carried=dict(place.carried))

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
            return Place(place.epoch + 1, carried=carried)
        if self.steps and rows // self.step_rows >= self.steps:
            return Place(place.epoch + 1, 0, place.earlier + rows, position)
        return Place(place.epoch, rows, place.earlier, position)

    def find(self, runtime: Runtime, known: Place, rows: int) -> Place | None:
        """The place `rows` rows into the epoch of `known`, or None if the epoch is shorter."""
        # No column is wanted: only the shared work that decides on rows needs to run.
        scope = replace(self.scope(runtime, known), wanted=frozenset())
        if self.node.counted:
            stream = from_row(self.node, scope, known.earlier + rows)
        else:
            onward = known.position is not None and known.rows <= rows
            skip = rows - known.rows if onward else known.earlier + rows
            stream = self.node.open(scope, known.position if onward else None)
            stream = without_first(_with_progress(stream, skip), skip)
        span = next(stream, None)
        return span and Place(known.epoch, rows, known.earlier, span.before(0))


def _with_progress(stream: Stream, total: int) -> Stream:
    """Shows a bar on a terminal, once running forward has taken a while."""
    start, done = time.monotonic(), 0
    for span in stream:
        yield span
        done += len(span.rows)
        if time.monotonic() - start > _PATIENCE and sys.stderr.isatty():
            break
    else:
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Seeking", total=total, completed=done)
        for span in stream:
            progress.advance(task, len(span.rows))
            yield span
