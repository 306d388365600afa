"""Resuming after the weights or the sources of a mix have changed."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from feedline.core.eras import Eras, Weights, alike
from feedline.core.errors import StateError, listed
from feedline.core.node import Node
from feedline.engine.ledger import Ledger
from feedline.engine.prefetch import Grain
from feedline.engine.run import Run
from feedline.engine.workers import Workers
from feedline.loader.epochs import Epochs
from feedline.loader.place import Place
from feedline.steps.mix import Mix

# It decides the round at which new weights take effect, so nothing in it may depend on timing.
_STEADY = Grain(task_bytes=1 << 62, task_rows=256, task_seconds=math.inf)


class Found(NamedTuple):
    path: str
    mix: Mix
    held: bool
    """A later step has a window of its rows in hand."""


def mixes(node: Node, path: str = "", *, held: bool = False, begun: bool = True) -> Iterator[Found]:
    """Until a pass has `begun`, only the sources that carry on from the last have windows."""
    if isinstance(node, Mix):
        yield Found(path, node, held)
    held = held or (begun and node.windowed)
    begun = begun or (isinstance(node, Mix) and node.until == "shortest")
    for name, below in node.branches.items():
        yield from mixes(below, branch_path(path, name), held=held, begun=begun)


def branch_path(path: str, name: str) -> str:
    return f"{path}/{name}".lstrip("/") if name else path


def reweighted(epochs: Epochs, place: Place, saved: Mapping[str, Weights]) -> Place:
    """The place, with the rounds noted that must still follow the `saved` weights."""
    if place.position is None and not place.carried:
        return place
    found = list(mixes(epochs.node, begun=place.position is not None))
    changed = [
        each
        for each in found
        if not alike(saved.get(each.path, each.mix.weights), each.mix.weights)
    ]
    former: dict[object, Weights] = {mix: saved[path] for path, mix, held in changed if held}
    gone = {name for spells in place.eras.values() for _, old in spells for name in old}
    gone.difference_update(*(each.mix.branches for each in found))
    gone.update(*(saved[path].keys() - mix.branches.keys() for path, mix, held in changed if held))
    if gone:
        raise StateError(
            f"{listed(sorted(gone))} is no longer in the mix, but a window after the mix may still "
            "hold rows of it. Keep it in the mix with the weight 0, which ends its use."
        )
    if changed and place.position is not None:
        place = replace(place, reweighted=True)
    if not former:
        return place
    # Rebuilding the windows in hand, with nothing read ahead, shows the rounds that they touch.
    eras = Eras(dict(place.eras), former)
    with closing(Workers("threads", 0)) as pool:
        run = Run(pool, Ledger(), 1 << 62)
        run.grain = _STEADY
        next(epochs.open(replace(epochs.scope(run, place), eras=eras), place), None)
    return replace(place, eras=eras.spells)
