"""Carrying a saved position over to a pipeline that has changed.

A position nests as the steps do, and a state's signature lists the steps that it had. So a level
can be put in for a new filter, or taken out. The current window is filled again from its
start. If other rows now reach it, as many as it had given may repeat, and as many may be missed.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from feedline.data.stream import Position
from feedline.errors import StateError, listed
from feedline.ops.combine import Zip
from feedline.ops.mix.inputs import SourceMark
from feedline.ops.mix.reweighting import BranchPath
from feedline.ops.mix.sample import Mix, MixOperator, main_mix
from feedline.ops.shuffle import Shuffle
from feedline.plan.added_files import Runs, among_former_files, has_added_files
from feedline.plan.apply import Apply
from feedline.plan.logical import Op
from feedline.plan.passes import Plan
from feedline.plan.physical import Operator
from feedline.plan.read import Read

_FILTER = "filter"
"""In a signature of format 2, each step that can drop or add rows."""
_SHARED = "shared"
_DIVISIBLE = (Read, Apply, Shuffle)
_BETWEEN_STEPS = re.compile(r"\.(?![^()]*\))")
_PACK_LENGTH = re.compile(r"^pack\(\d+")


def steps_of(op: Op, state_format: int) -> list[str]:
    """What one operation adds to its branch's signature, in a state of this format."""
    steps = [op.identity().signature]
    if state_format > 1:
        steps += [each.identity().signature for each in op.transforms]
        shared = [each for each in op.transforms if not (each.one_to_one or each.hidden)]
        steps += [_FILTER] * len(shared) * isinstance(op, Apply)
    return list(filter(None, steps))


def without_filters(signature: str | None) -> list[str]:
    return [step for step in _BETWEEN_STEPS.split(signature or "") if step != _FILTER]


class _Move(NamedTuple):
    """Turns the positions that an operation had when it was saved into those that it has now."""

    apply: Callable[[Position], Position] = lambda position: position
    changed: bool = False
    """Whether it now gives other rows."""
    added: Runs | None = None
    """Files that were added to its source, if a later shuffle is to divide the pass."""

    def __call__(self, position: Position) -> Position:
        return None if position is None else self.apply(position)


class Changes:
    """The differences between a saved pipeline and a plan. It refuses those it cannot follow."""

    def __init__(
        self, plan: Plan, saved: Callable[[BranchPath], str | None], state_format: int, lanes: int
    ) -> None:
        """`saved` gives a branch's signature, as it is spelled in `state_format`."""
        self._plan, self._saved, self._state_format, self._lanes = plan, saved, state_format, lanes
        self._found: list[str] = []
        self._at_risk: Counter[str] = Counter()
        self._grown: set[BranchPath] = set()
        self._seen_whole: set[BranchPath] = set()
        self._move_marks: Callable[[Any], Any] = lambda marks: marks
        self._move = self._branch(plan.root, ())

    def follow(self, position: Position) -> Position:
        """The position that one lane has now. Its rows at risk are added to the report."""
        return self._move(position)

    def carried(self, carried: Mapping[str, Any]) -> Mapping[str, Any]:
        """As `follow`, for where the sources of a mix stood when the epoch before ended."""
        return {key: [number, self._move_marks(marks)] for key, (number, marks) in carried.items()}

    @property
    def exact(self) -> bool:
        return not self._at_risk

    def report(self) -> str:
        risks = [f"{rows:,} row{'s' * (rows > 1)} of {at}" for at, rows in self._at_risk.items()]
        bound = f"Up to {' and '.join(risks)} may repeat, and as many may be missed."
        if late := listed(sorted("/".join(path) for path in self._seen_whole)):
            bound += f" The mix has seen {late} whole, so added files may wait for the next epoch."
        return (
            f"The pipeline has changed since the state was saved: {'; '.join(self._found)}. Each "
            f"source goes on where it was. {bound if risks else 'No row repeats or is missed.'}"
        )

    def _branch(self, operator: Operator[Any], path: BranchPath) -> _Move:
        if (signature := self._saved(path)) is None:  # A source that has joined a mix.
            return _Move()
        return self._step(operator, _BETWEEN_STEPS.split(signature), path, divided=False)

    def _step(
        self, operator: Operator[Any], old: list[str], path: BranchPath, divided: bool
    ) -> _Move:
        """Match an operator and its inputs with `old`, the saved steps up to and including it.

        `divided` says that a later shuffle will put added files after the former ones.
        """
        op = operator.op
        own, own_filters = _without_last_filters(steps_of(op, self._state_format))
        kept, filters = _without_last_filters(old)
        if not own:
            return self._step(operator.input, old, path, divided)
        if own[0] != _SHARED and kept[-1:] == [_SHARED]:
            self._note("a filter is gone", path)
            below = self._step(operator, kept[:-1], path, divided)
            return _Move(lambda at: below(at[0]), True, below.added)
        if own == [_SHARED] and kept[-1:] != own:
            self._note("a filter is new", path)
            below = self._step(operator.input, old, path, divided)
            return _Move(lambda at: [below(at), 0], True, below.added)

        earlier, was = kept[: -len(own)], kept[-len(own) :]
        if isinstance(op, Read) and not earlier and was != own:
            return self._added_files(op, was[0], path, divided)
        if _any_length(was) != _any_length(own) or bool(earlier) != ("" in op.branches):
            raise _refused(f"{'.'.join(kept) or 'nothing'} stood where {own[0]} is now", path)
        if was != own:
            self._note(f"{was[0]} is now {own[0]}", path)
        if filters != own_filters:
            self._note(f"a filter is {'new' if own_filters > filters else 'gone'}", path)

        divides = isinstance(op, Shuffle) and all(
            isinstance(each, _DIVISIBLE) for each in op.walk()
        )
        inputs = {
            name: self._branch(each, (*path, name))
            if name
            else self._step(each, earlier, path, divided or divides)
            for name, each in operator.branches.items()
        }
        if was != own and op.properties.windowed:
            inputs = {"": self._from_whole_documents(inputs[""], own[0], path)}
        move = self._around(operator, inputs, (was, filters) != (own, own_filters), path)
        if (added := move.added) is not None and not divided:
            return _Move(lambda at: among_former_files(added, move(at)), True)
        return move

    def _around(
        self, operator: Operator[Any], inputs: Mapping[str, _Move], changed: bool, path: BranchPath
    ) -> _Move:
        """The move of an operator whose own steps match, given the moves of its inputs."""
        op, is_main = operator.op, operator.op is main_mix(self._plan.root.op)
        changed = changed or any(each.changed for each in inputs.values())
        if changed and isinstance(op, Zip):
            raise _refused("zip would pair other rows", path)
        if changed and isinstance(op, Mix) and op.until == "shortest" and not is_main:
            raise _refused('a mix with until="shortest" is joined with others', path)

        def change(name: str, position: Position) -> Position:
            return inputs[name](position)

        def apply(position: Position) -> Position:
            if has_added_files(position):
                return position | {"at": move(position["at"])}
            # The current row counts too, since a later step may have used part of it.
            at = operator.offset_at
            if changed and at is not None and (rows := position[at] + op.properties.windowed):
                self._at_risk[f"{op.describe() or 'a filter'}{_within(path)}"] += rows
            if isinstance(op, Mix) and op.until in ("longest", "once"):
                ended = [
                    (*path, n)
                    for n, mark in position[2].items()
                    if SourceMark(*mark).length is not None
                ]
                self._seen_whole |= {
                    at for at in ended for each in self._grown if each[: len(at)] == at
                }
            return operator.with_inputs(position, change)

        move = _Move(apply, changed, inputs.get("", _Move()).added) if inputs else _Move()
        if is_main and isinstance(operator, MixOperator) and operator.op.until == "shortest":
            self._move_marks = partial(operator.moved_marks, change=change)
        return move

    def _from_whole_documents(self, below: _Move, pack: str, path: BranchPath) -> _Move:
        """Long documents are now split elsewhere, so the current one starts again."""

        def apply(position: Position) -> Position:
            start, pieces = below(position)
            self._at_risk[f"{pack}{_within(path)}"] += pieces
            return [start, 0]

        return below._replace(apply=apply)

    def _added_files(self, op: Read, was: str, path: BranchPath, divided: bool) -> _Move:
        by_bytes = self._plan.order.by_bytes and op.source.shards_by_bytes
        added = op.source.added_since(was) if self._lanes == 1 or by_bytes else None
        if added is None:
            raise _refused(
                f"{was} is now {op.identity().signature}, in which its former files cannot be "
                "read by themselves. New data can join a mix as a source of its own",
                path,
            )
        count = sum(stop - start for start, stop in added)
        self._note(f"{count:,} added file{'s follow' if count > 1 else ' follows'} the rest", path)
        self._grown.add(path)
        if divided:
            return _Move(added=added)
        if self._lanes > 1:  # A shard's position is around its source's.
            return _Move(lambda at: [at[0], among_former_files(added, at[1])], True)
        return _Move(partial(among_former_files, added), True)

    def _note(self, change: str, path: BranchPath) -> None:
        self._found.append(f"{change}{_within(path)}")


def _without_last_filters(steps: list[str]) -> tuple[list[str], int]:
    filters = len(list(takewhile(_FILTER.__eq__, reversed(steps))))
    return steps[: len(steps) - filters], filters


def _any_length(steps: list[str]) -> list[str]:
    return [_PACK_LENGTH.sub("pack(", step) for step in steps]


def _within(path: BranchPath) -> str:
    return f" in {'/'.join(path)!r}" if path else ""


def _refused(problem: str, path: BranchPath) -> StateError:
    return StateError(
        "strict=False goes on after another length of pack, other filters and added files, but "
        f"not after this change{_within(path)}: {problem}."
    )
