"""The saved form of a loader's place.

All formats have the same keys, because `torch.distributed.checkpoint` loads only the keys that a
new loader has, and refuses a checkpoint that lacks one. Format 2 adds the order's version, the
splits and the filters to `pipeline`, escapes the names in its paths, and adds the rows' checksum to
`check`. Its `eras` also hold the totals of earlier epochs, and where a resume last changed a pass.
"""

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

from feedline.data.stream import Position, Stream
from feedline.data.totals import restored, stored
from feedline.errors import StateError, listed, unknown_format, warn
from feedline.loader.changes import Changes, steps_of, without_filters
from feedline.loader.epochs import Place, RankPlan
from feedline.ops.mix.reweighting import BranchPath, mixes, reweight
from feedline.ops.mix.schedule import Rule, restored_rule
from feedline.order.hashing import derive
from feedline.order.spec import ORDERS
from feedline.plan.apply import Apply
from feedline.plan.logical import Op
from feedline.plan.passes import Plan, compile_plan, fuse_transforms, in_saved_order, order_of
from feedline.plan.read import Read
from feedline.runtime.run import Run, RunOptions

FORMAT = 2
_FORMATS = (1, 2)
_CHECK_DIGITS = 16
_JOINS = ("sample(", "round_robin(", "concat", "zip")
State: TypeAlias = dict[str, str | int]


@dataclass(frozen=True)
class StateFormat:
    """Writes and reads the states of one loader."""

    op: Op
    seed: int
    lanes: int

    def write(self, place: Place, own: Sequence[int]) -> State:
        """With lanes, each of the `own` lanes gets a key. All other keys agree on all ranks."""
        if self.lanes == 1:
            return self._common(place)
        change = place.change and Place(rows=place.change.in_pass)
        shared = replace(place, position=None, change=change, weight_history={}, checksum=0)
        state = self._common(shared)
        for lane in own:
            history = {k: v for k, v in place.weight_history.items() if k.startswith(f"{lane}:")}
            at_change = [_in_lane(place.change, lane)] if place.change else []
            content = _compact([_in_lane(place, lane), history, *at_change])
            state[f"lane_{lane}"] = _lane_check(state, lane, content) + content
        return state

    def digest(self, place: Place) -> str:
        return _hashed({"state": self.write(replace(place, totals={}), ())["check"]})

    def at_revisions_of(self, saved: object, op: Op) -> Op:
        """The plan with its tables as the state had them, whatever was written to them since."""
        state = self._checked(_as_list(saved)[0])
        signatures, state_format = _saved_signatures(state), int(state["format"])

        def as_saved(op: Op, path: BranchPath) -> Op:
            if isinstance(op, Read):
                source = op.source.as_saved(signatures.get(_key(path, state_format), ""))
                return op if source is op.source else replace(op, source=source)
            below = {
                n: as_saved(each, (*path, n) if n else path) for n, each in op.branches.items()
            }
            return op if below == op.branches else _rebound(op.with_branches(below))

        return as_saved(op, ())

    def in_order_of(self, saved: object, op: Op) -> Op:
        """The plan in the state's order, even if it has gained a source or the default changed."""
        version, small = _saved_order(self._checked(_as_list(saved)[0]))
        op = in_saved_order(op, version, small=small)
        if version != (own := order_of(op).version):
            remedy = "Leave with_order out" if version in ORDERS else "Upgrade feedline"
            raise StateError(
                f"The state was saved in order {version}, but this pipeline has order {own}. "
                f"{remedy}."
            )
        return op

    def read(
        self, saved: object, rank_plan: RankPlan, options: RunOptions, *, strict: bool
    ) -> Place:
        """The place that a state stands for, carried over to this pipeline if that has changed."""
        states = _as_list(saved)
        state = self._checked(states[0])
        if any(self._checked(other)["check"] != state["check"] for other in states[1:]):
            raise StateError("The states in the list were saved at different steps.")
        weights, state_format = json.loads(state["weights"]), int(state["format"])
        signatures = _saved_signatures(state)
        differs = self._differs(signatures, weights, state_format, strict)
        place = _place_of(state)
        if self.lanes > 1:
            merged = {key: value for each in states for key, value in each.items()}
            place = _with_lanes(place, merged, rank_plan.own_lanes)
        if differs:
            plan = compile_plan(self.op)._replace(order=rank_plan.plan.order)
            changes = Changes(
                plan,
                lambda path: signatures.get(_key(path, state_format)),
                state_format,
                self.lanes,
            )
            place = self._changed(place, changes)
            if not (strict and changes.exact):
                warn(changes.report())
        if place.position is None and not place.carried:
            return place

        def resume(plan: Plan, run: Run, history: dict[str, Any]) -> Stream:
            scope = replace(rank_plan.scope(run, place), weight_history=history)
            return rank_plan.open(scope, place, plan)

        def saved_weights(path: BranchPath) -> Rule | None:
            saved = weights.get(_key(path, state_format))
            return saved and restored_rule(saved)

        begun = place.position is not None
        changed, history = reweight(
            rank_plan.plan, saved_weights, place.weight_history, options, resume, begun=begun
        )
        if history is not place.weight_history and self.lanes > 1:  # It covers the own lanes only.
            own = {str(lane): _in_lane(place, lane) for lane in rank_plan.own_lanes}
            place = replace(place, position=[place.in_pass, own])
        return replace(_as_change(place) if changed else place, weight_history=history)

    def _changed(self, place: Place, changes: Changes) -> Place:
        position = place.position
        if self.lanes > 1 and position is not None:
            position = [position[0], {lane: changes.follow(at) for lane, at in position[1].items()}]
        else:
            position = changes.follow(position)
        return _as_change(replace(place, position=position, carried=changes.carried(place.carried)))

    def _common(self, place: Place) -> State:
        state: State = {
            "format": FORMAT,
            "seed": str(self.seed),  # It may not fit the 64 bits of a tensor.
            "lanes": self.lanes,
            "epoch": place.epoch,
            "rows": place.rows,
            "earlier_rows": place.earlier,
            "position": _compact(place.position),
            "carried": _compact(place.carried),
            "reweighted": int(place.change is not None),
            "eras": _compact(_eras(place)),
            **self._description,
        }
        return state | {"check": _sealed(state, f"{place.checksum:x}")}

    @cached_property
    def _description(self) -> dict[str, str]:
        """The keys that describe the pipeline, and so are the same at every step."""
        weights = {_key(found.path, FORMAT): found.mix.rule for found in mixes(self.op)}
        order = order_of(self.op, self.lanes)
        pipeline: dict[str, Any] = {"order": order.version, "branches": self._signatures(FORMAT)}
        if order.version > 1:
            pipeline["small"] = not order.by_bytes
        return {"weights": _compact(weights), "pipeline": _compact(pipeline)}

    def _signatures(self, state_format: int) -> dict[str, str]:
        """For each branch of the plan, all that its positions rely on, as a format spells it."""
        found: dict[str, str] = {}
        for path, op in _branches(fuse_transforms(self.op), ()):
            for signature in steps_of(op, state_format):
                key = _key(path, state_format)
                found[key] = f"{found[key]}.{signature}" if key in found else signature
        return found

    def _checked(self, state: Any) -> Mapping[str, Any]:
        if not isinstance(state, Mapping) or "format" not in state:
            raise StateError(f"Expected what Loader.state_dict() gave, but got {state!r:.80}.")
        if state["format"] not in _FORMATS:
            raise StateError(unknown_format("The state", state["format"], FORMAT))
        keys = list(self._common(Place()))
        if missing := [key for key in keys if key not in state]:
            raise StateError(f"The state is incomplete: it lacks {listed(missing)}.")
        content = {key: state[key] for key in keys if key != "check"}
        if _sealed(content, str(state["check"])[_CHECK_DIGITS:]) != state["check"]:
            raise StateError("The state is damaged or was edited: its checksum does not match.")
        for name, value in (("seed", self.seed), ("lanes", self.lanes)):
            if int(state[name]) != value:
                raise StateError(
                    f"The state was saved with {name}={state[name]}, but this loader has "
                    f"{name}={value}. Pass {name}={state[name]}."
                )
        return state

    def _correction(self, branch: str, was: str) -> str:
        """Why the branch reads other files than it did in release 0.1.0, if its source knows."""
        for path, op in _branches(self.op, ()):
            if isinstance(op, Read) and _key(path, 1) == branch:
                return "" if was.startswith(op.identity().signature or "") else op.source.correction
        return ""

    def _differs(
        self, saved: Mapping[str, str], mixed: Mapping[str, Any], state_format: int, strict: bool
    ) -> bool:
        """Whether some branch has other steps than it had. It raises if that is not allowed."""
        current, differs = self._signatures(state_format), False
        for branch in sorted(saved.keys() | current.keys(), key=len, reverse=True):
            was, now = saved.get(branch), current.get(branch)
            if was == now or _comes_or_goes(branch, current if was else saved, mixed):
                continue
            differs = True
            # Format 1 did not tell one filter from two in a row, so that is never refused.
            if was and now and (not strict or without_filters(was) == without_filters(now)):
                continue
            what = f"The source {branch!r}" if branch else "The pipeline or its data"
            if was and state_format == 1 and (correction := self._correction(branch, was)):
                raise StateError(f"{what} has changed since the state was saved. {correction}")
            raise StateError(
                f"{what} has changed since the state was saved, so its position means nothing. "
                f"It was {was or 'absent'}, and now it is {now or 'absent'}. Files may move, but "
                "must keep their relative names and their sizes. To go on after another length of "
                "pack, other filters or added files, pass strict=False. Any other change must be "
                "undone."
            )
        return differs


def _rebound(op: Op) -> Op:
    """Fit the transforms to their input again, since another revision may have other columns."""
    if not isinstance(op, Apply):
        return op
    schema, chain = op.input.properties.schema, tuple(map(copy.copy, op.chain))
    for step in chain:
        step.bind(schema, step.ordinal)
        schema = step.schema(schema)
    return replace(op, chain=chain)


def _eras(place: Place) -> dict[str, Any]:
    """What the key `eras` holds: former weights, earlier totals, and the place of a change."""
    eras = dict(place.weight_history)
    if totals := stored(place.totals):
        eras["totals"] = totals
    if change := place.change:
        eras["change"] = [change.in_pass, change.position, change.checksum]
    return eras


def _place_of(state: Mapping[str, Any]) -> Place:
    history = json.loads(state["eras"])
    totals, change = restored(history.pop("totals", {})), history.pop("change", None)
    place = Place(
        int(state["epoch"]),
        int(state["rows"]),
        int(state["earlier_rows"]),
        json.loads(state["position"]),
        json.loads(state["carried"]),
        change and Place(rows=change[0], position=change[1], checksum=change[2]),
        history,
        int(state["check"][_CHECK_DIGITS:] or "0", 16),
        totals,
    )
    if int(state["reweighted"]) and not change:  # Format 1 does not say where.
        return replace(place, change=Place(rows=place.in_pass, position=place.position))
    return place


def _as_change(place: Place) -> Place:
    """The place, marked as the one at which a resume has changed this pass."""
    if place.position is None:
        return place
    change = Place(rows=place.in_pass, position=place.position, checksum=place.checksum)
    return replace(place, change=change)


def _as_list(saved: object) -> Sequence[Any]:
    return saved if isinstance(saved, list | tuple) and saved else [saved]


def _saved_signatures(state: Mapping[str, Any]) -> dict[str, str]:
    pipeline = json.loads(state["pipeline"])
    signatures: dict[str, str] = pipeline if int(state["format"]) == 1 else pipeline["branches"]
    return signatures


def _saved_order(state: Mapping[str, Any]) -> tuple[int, bool]:
    """The order's version, and whether the plan was too small for it to change any row."""
    pipeline = {"order": 1} if state["format"] == 1 else json.loads(state["pipeline"])
    return pipeline["order"], bool(pipeline.get("small"))


def _comes_or_goes(branch: str, other: Mapping[str, str], mixed: Mapping[str, Any]) -> bool:
    """Whether the branch lies within a source of a mix that the `other` pipeline lacks."""
    if branch in other:
        return False
    while branch:
        branch = branch.rpartition("/")[0]
        # In format 1, `web/extra` may be a name beside `web`. Only a join has branches below it.
        if other.get(branch, "").startswith(_JOINS):
            return branch in mixed
    return False


def _branches(op: Op, path: BranchPath) -> Iterator[tuple[BranchPath, Op]]:
    for name, below in op.branches.items():
        yield from _branches(below, (*path, name) if name else path)
    yield path, op


def _key(path: BranchPath, state_format: int) -> str:
    if state_format == 1:
        return "/".join(path).lstrip("/")
    return "/".join(name.replace("%", "%25").replace("/", "%2F") for name in path)


def _with_lanes(place: Place, state: Mapping[str, Any], own: Sequence[int]) -> Place:
    """The place with each lane's position, from the merged states of all ranks."""
    if missing := [lane for lane in own if f"lane_{lane}" not in state]:
        raise StateError(
            f"This rank needs the lanes {listed(missing)}, which the state lacks. With lanes, "
            "save the state of every rank, and load the list of them."
        )
    positions, at_change = {}, {}
    history: dict[str, Any] = {}
    for lane in [int(key[5:]) for key in state if re.fullmatch(r"lane_\d+", key)]:
        text = str(state[f"lane_{lane}"])
        if text[:_CHECK_DIGITS] != _lane_check(state, lane, text[_CHECK_DIGITS:]):
            raise StateError(f"Lane {lane} of the state is damaged, or is from another step.")
        positions[str(lane)], its_history, *rest = json.loads(text[_CHECK_DIGITS:])
        at_change[str(lane)] = rest[0] if rest else positions[str(lane)]
        history |= its_history
    begun = any(position is not None for position in positions.values())
    position = [place.in_pass, positions] if begun else None
    change = place.change and replace(place.change, position=[place.change.in_pass, at_change])
    return replace(place, position=position, change=change, weight_history=history)


def _in_lane(place: Place, lane: int) -> Position:
    return place.position[1].get(str(lane)) if place.position else None


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _hashed(state: Mapping[str, Any]) -> str:
    return f"{derive(*(f'{key}={value}' for key, value in state.items())):016x}"


def _sealed(state: Mapping[str, Any], checksum: str) -> str:
    """The key `check`: a hash of the state, followed by the checksum of the rows."""
    return _hashed({**state, "checksum": checksum} if checksum else state) + checksum


def _lane_check(state: Mapping[str, Any], lane: int, content: str) -> str:
    return _hashed({"state": state["check"], str(lane): content})
