"""Resuming after the weights or the sources of a mix have changed."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from feedline.data.stream import Stream
from feedline.errors import StateError, listed
from feedline.ops.mix.sample import Mix
from feedline.ops.mix.schedule import Rule, alike, names_in, restored_rule
from feedline.plan.logical import Op
from feedline.plan.passes import Plan
from feedline.runtime.prefetch import TaskSizes
from feedline.runtime.run import Run, RunOptions
from feedline.runtime.workers import Workers

BranchPath: TypeAlias = tuple[str, ...]
"""The names of the branches that lead from the root of a plan to an operation."""


class PlacedMix(NamedTuple):
    path: BranchPath
    mix: Mix
    held: bool
    """Whether a later step holds a window of its rows, which a resume must rebuild."""


def mixes(
    op: Op, path: BranchPath = (), *, held: bool = False, begun: bool = True
) -> Iterator[PlacedMix]:
    """Each mix in a plan.

    If the saved pass had not `begun`, only sources that carry on from the pass before have windows.
    """
    if isinstance(op, Mix):
        yield PlacedMix(path, op, held)
    held = held or (begun and op.properties.windowed)
    begun = begun or (isinstance(op, Mix) and op.until == "shortest")
    for name, below in op.branches.items():
        yield from mixes(below, (*path, name) if name else path, held=held, begun=begun)


def reweight(
    plan: Plan,
    saved: Callable[[BranchPath], Rule | None],
    history: Mapping[str, Any],
    options: RunOptions,
    resume: Callable[[Plan, Run, dict[str, Any]], Stream],
    *,
    begun: bool,
) -> tuple[bool, Mapping[str, Any]]:
    """Work out where new weights take effect, at a resume.

    It returns whether any mix has changed, and `history` extended by the rounds that must keep
    their saved weights. `saved` gives the saved weights of the mix at a path. `resume` opens a plan
    at the saved position, with a weight history.
    """
    found = list(mixes(plan.root.op, begun=begun))
    changed = [(each, old) for each in found if (old := saved(each.path))]
    changed = [(each, old) for each, old in changed if not alike(old, each.mix.rule)]
    former: dict[Op, Rule] = {each.mix: old for each, old in changed if each.held}
    phases = [restored_rule(phase[1]) for each in history.values() for phase in each]
    gone = set().union(*map(names_in, phases)).difference(*(each.mix.sources for each in found))
    for each, old in changed:
        # The order of a round in tokens follows from the lengths of all its documents.
        if each.held or (each.mix.in_tokens and begun):
            gone |= names_in(old) - each.mix.sources.keys()
    if gone:
        raise StateError(
            f"{listed(sorted(gone))} is no longer in the mix, but rows of it may still be in hand. "
            "Keep it in the mix with the weight 0, which ends its use."
        )
    if not former:
        return bool(changed), history

    # Rebuilding the windows in hand, with nothing read ahead, shows the rounds that they touch.
    # That decides where the new weights take effect, so nothing in it may depend on timing.
    order, history = plan.order, dict(history)
    with closing(Workers("threads", 0)) as workers:
        run = Run(workers, options)
        run.budget.limits = run.budget.limits._replace(tasks=math.inf)
        run.sizes = TaskSizes(
            task_bytes=1 << 62,
            max_bytes=math.inf,
            max_media_bytes=order.replay_media_bytes,
            task_rows=order.replay_task_rows,
            task_seconds=math.inf,
            growth=order.replay_task_growth,
            remembered=False,
        )
        next(resume(Plan(_with_former(plan.root.op, former).lower(), order), run, history), None)
    return True, history


def reweighted_at_once(op: Op) -> Op:
    """The plan with `Mix.at_once` set on each mix whose rows no later window holds."""
    if isinstance(op, Mix):
        return replace(op, at_once=True)
    return op if op.properties.windowed else op.rewritten(reweighted_at_once)


def among_lanes(op: Op, lanes: int) -> Op:
    """The plan with `Mix.lanes` set."""
    op = op.rewritten(lambda each: among_lanes(each, lanes))
    return replace(op, lanes=lanes) if isinstance(op, Mix) else op


def _with_former(op: Op, former: Mapping[Op, Rule]) -> Op:
    rewritten = op.rewritten(lambda each: _with_former(each, former))
    return replace(rewritten, former=former.get(op)) if isinstance(rewritten, Mix) else rewritten
