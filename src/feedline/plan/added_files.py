"""Finishing a pass over a source that gained files while it was being read.

More files change the order of the whole pass, so a saved position means nothing in it. The pass
therefore goes on over the former files, and then reads the added ones. Until it ends, a position is
`{"added": runs of files, "begun": whether those are being read, "at": the position there}`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeAlias, cast

from feedline.data.stream import Before, Position, Span, Stream
from feedline.plan.logical import Op
from feedline.plan.physical import Scope

if TYPE_CHECKING:
    from feedline.plan.read import Read

Runs: TypeAlias = Sequence[Sequence[int]]
"""Ranges of a source's files, each as `[start, stop]`."""


def among_former_files(added: Runs, position: Position) -> Position:
    """A position from before the files were added, as a position of the pass that includes them."""
    return _placed(added, False, position)


def has_added_files(position: Position) -> bool:
    """Whether the position is in a pass that is divided into former and added files."""
    return isinstance(position, dict)


def open_with_added_files(op: Op, scope: Scope, position: Position) -> Stream:
    """The rest of such a pass. `op` reads one source, and may also shuffle it."""
    added, at = position["added"], position["at"]
    for begun in (False, True)[position["begun"] :]:
        for rows, before in _over(op, added, begun).lower().open(scope, at):
            yield Span(rows, partial(_before, added, begun, before))
        at = None


def _over(op: Op, added: Runs, begun: bool) -> Op:
    """The plan over only the added files if `begun`, and otherwise over only the former ones."""
    if op.branches:
        return op.rewritten(lambda each: _over(each, added, begun))
    read = cast("Read", op)
    return replace(read, source=read.source.part(added, inside=begun))


def _before(added: Runs, begun: bool, before: Before, row: int) -> Position:
    return _placed(added, begun, before(row))


def _placed(added: Runs, begun: bool, at: Position) -> Position:
    return {"added": added, "begun": begun, "at": at}
