"""The saved form of a loader's place. Its keys and their meaning are frozen by `FORMAT`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline.core.errors import StateError, listed
from feedline.core.node import Node
from feedline.core.order import derive
from feedline.core.stream import Position

FORMAT = 1


@dataclass(frozen=True)
class Place:
    """Where the next step starts."""

    epoch: int = 0
    rows: int = 0
    """Delivered in this epoch, on all ranks together."""
    earlier: int = 0
    """Rows of the stream that came before this epoch, if epochs carry on through it."""
    position: Position = None
    """None if it has to be worked out from the rows."""
    carried: Mapping[str, Any] = field(default_factory=dict)
    """What the epoch before left for this one to start from."""


def signatures(node: Node, branch: str = "") -> dict[str, str]:
    """For each branch of the pipeline, by its path, all that its positions rely on."""
    found: dict[str, str] = {}
    for name, below in node.inputs.items():
        found |= signatures(below, f"{branch}/{name}".lstrip("/") if name else branch)
    if signature := node.signature():
        found[branch] = f"{found[branch]}.{signature}" if branch in found else signature
    return found


def to_state(place: Place, seed: int, pipeline: Mapping[str, str]) -> dict[str, str | int]:
    state: dict[str, str | int] = {
        "format": FORMAT,
        "seed": str(seed),  # It may not fit the 64 bits of a tensor.
        "epoch": place.epoch,
        "rows": place.rows,
        "earlier_rows": place.earlier,
        "position": _compact(place.position),
        "carried": _compact(place.carried),
        "pipeline": _compact(pipeline),
    }
    return state | {"check": _check(state)}


def from_state(state: Mapping[str, Any], seed: int, pipeline: Mapping[str, str]) -> Place:
    if not isinstance(state, Mapping) or "format" not in state:
        raise StateError(f"Expected what Loader.state_dict() gave, but got {state!r:.80}.")
    if state["format"] != FORMAT:
        raise StateError(
            f"The state has format {state['format']!r}, but this version of feedline reads format "
            f"{FORMAT}. Use the version that saved it, or a later one."
        )
    keys = list(to_state(Place(), seed, pipeline))
    if missing := [key for key in keys if key not in state]:
        raise StateError(f"The state is incomplete: it lacks {listed(missing)}.")
    if _check({key: state[key] for key in keys if key != "check"}) != state["check"]:
        raise StateError("The state is damaged or was edited: its checksum does not match.")
    if state["seed"] != str(seed):
        raise StateError(
            f"The state was saved with seed={state['seed']}, but this loader has seed={seed}. "
            f"Pass seed={state['seed']}."
        )
    _check_pipeline(json.loads(state["pipeline"]), pipeline)
    position, carried = json.loads(state["position"]), json.loads(state["carried"])
    return Place(
        int(state["epoch"]), int(state["rows"]), int(state["earlier_rows"]), position, carried
    )


def _check_pipeline(saved: Mapping[str, str], current: Mapping[str, str]) -> None:
    for branch in sorted(saved.keys() | current.keys(), key=len, reverse=True):
        if saved.get(branch) != current.get(branch):
            what = f"The source {branch!r}" if branch else "The pipeline or its data"
            raise StateError(
                f"{what} has changed since the state was saved, so its position means nothing. "
                f"It was {saved.get(branch, 'absent')}, and now it is "
                f"{current.get(branch, 'absent')}. Files may move, but must keep their relative "
                "names and their sizes."
            )


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _check(state: Mapping[str, Any]) -> str:
    return f"{derive(*(f'{key}={value}' for key, value in state.items())):016x}"
