"""The saved form of a loader's place. Its keys and their meaning are frozen by `FORMAT`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

from feedline.core.errors import StateError, listed, unknown_format
from feedline.core.node import Node
from feedline.core.order import derive
from feedline.loader.epochs import Epochs
from feedline.loader.place import Place
from feedline.loader.reweighting import branch_path, mixes, reweighted

FORMAT = 1
State: TypeAlias = dict[str, str | int]


@dataclass(frozen=True)
class StateFormat:
    """Writes and reads the states of one loader."""

    node: Node
    seed: int
    lanes: int

    def write(self, place: Place, own: Sequence[int]) -> State:
        """With lanes, each of the `own` ones has a key, and the other keys agree on all ranks."""
        if self.lanes == 1:
            return self._common(place)
        state = self._common(replace(place, position=None, eras={}))
        positions = place.position[1] if place.position else {}
        for lane in own:
            eras = {key: era for key, era in place.eras.items() if key.startswith(f"{lane}:")}
            content = _compact([positions.get(str(lane)), eras])
            state[f"lane_{lane}"] = _lane_check(state, lane, content) + content
        return state

    def read(self, saved: object, epochs: Epochs, own: Sequence[int]) -> Place:
        states: Sequence[Any] = saved if isinstance(saved, list | tuple) and saved else [saved]
        state = self._checked(states[0])
        if any(self._checked(other)["check"] != state["check"] for other in states[1:]):
            raise StateError("The states in the list were saved at different steps.")
        weights = json.loads(state["weights"])
        self._check_pipeline(json.loads(state["pipeline"]), weights)
        place = Place(
            int(state["epoch"]),
            int(state["rows"]),
            int(state["earlier_rows"]),
            json.loads(state["position"]),
            json.loads(state["carried"]),
            bool(state["reweighted"]),
            json.loads(state["eras"]),
        )
        if self.lanes > 1:
            place = _with_lanes(place, {k: v for each in states for k, v in each.items()}, own)
        return reweighted(epochs, place, weights)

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
            "reweighted": int(place.reweighted),
            "eras": _compact(place.eras),
            **self._plan,
        }
        return state | {"check": _check(state)}

    @cached_property
    def _plan(self) -> dict[str, str]:
        weights = {found.path: found.mix.weights for found in mixes(self.node)}
        return {"weights": _compact(weights), "pipeline": _compact(_signatures(self.node))}

    def _checked(self, state: Any) -> Mapping[str, Any]:
        if not isinstance(state, Mapping) or "format" not in state:
            raise StateError(f"Expected what Loader.state_dict() gave, but got {state!r:.80}.")
        if state["format"] != FORMAT:
            raise StateError(unknown_format("The state", state["format"], FORMAT))
        keys = list(self._common(Place()))
        if missing := [key for key in keys if key not in state]:
            raise StateError(f"The state is incomplete: it lacks {listed(missing)}.")
        if _check({key: state[key] for key in keys if key != "check"}) != state["check"]:
            raise StateError("The state is damaged or was edited: its checksum does not match.")
        for name, value in (("seed", self.seed), ("lanes", self.lanes)):
            if int(state[name]) != value:
                raise StateError(
                    f"The state was saved with {name}={state[name]}, but this loader has "
                    f"{name}={value}. Pass {name}={state[name]}."
                )
        return state

    def _check_pipeline(self, saved: Mapping[str, str], mixed: Mapping[str, Any]) -> None:
        current = json.loads(self._plan["pipeline"])
        for branch in sorted(saved.keys() | current.keys(), key=len, reverse=True):
            other = current if branch in saved else saved
            if saved.get(branch) == current.get(branch) or _comes_or_goes(branch, other, mixed):
                continue
            what = f"The source {branch!r}" if branch else "The pipeline or its data"
            raise StateError(
                f"{what} has changed since the state was saved, so its position means nothing. "
                f"It was {saved.get(branch, 'absent')}, and now it is "
                f"{current.get(branch, 'absent')}. Files may move, but must keep their relative "
                "names and their sizes."
            )


def _comes_or_goes(branch: str, other: Mapping[str, str], mixed: Mapping[str, Any]) -> bool:
    """Whether the branch lies within a source of a mix that the `other` pipeline lacks."""
    while branch and branch not in other:
        branch = branch.rpartition("/")[0]
        if branch in other:
            return branch in mixed
    return False


def _signatures(node: Node, branch: str = "") -> dict[str, str]:
    """For each branch of the pipeline, by its path, all that its positions rely on."""
    found: dict[str, str] = {}
    for name, below in node.branches.items():
        found |= _signatures(below, branch_path(branch, name))
    if signature := node.signature():
        found[branch] = f"{found[branch]}.{signature}" if branch in found else signature
    return found


def _with_lanes(place: Place, state: Mapping[str, Any], own: Sequence[int]) -> Place:
    if missing := [lane for lane in own if f"lane_{lane}" not in state]:
        raise StateError(
            f"This rank needs the lanes {listed(missing)}, which the state lacks. With lanes, "
            "save the state of every rank, and load the list of them."
        )
    positions = {}
    eras: dict[str, Any] = {}
    for lane in own:
        text = str(state[f"lane_{lane}"])
        if text[:16] != _lane_check(state, lane, text[16:]):
            raise StateError(f"Lane {lane} of the state is damaged, or is from another step.")
        positions[str(lane)], its_eras = json.loads(text[16:])
        eras |= its_eras
    begun = any(position is not None for position in positions.values())
    position = [place.earlier + place.rows, positions] if begun else None
    return replace(place, position=position, eras=eras)


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _check(state: Mapping[str, Any]) -> str:
    return f"{derive(*(f'{key}={value}' for key, value in state.items())):016x}"


def _lane_check(state: Mapping[str, Any], lane: int, content: str) -> str:
    return _check({"state": state["check"], str(lane): content})
