"""From where the time went, to the step that holds training up and what to do about it."""

from collections.abc import Mapping
from typing import NamedTuple

from feedline.core.node import Node
from feedline.engine.ledger import Work
from feedline.steps.apply import Transforms
from feedline.steps.function import RowFunction
from feedline.steps.map_batches import BatchFunction

_TOLERATED_WAIT = 0.05
_IDLE_BELOW = 0.5
_MORE_CPUS = 'Give it more workers, or the CPUs of other machines with executor="ray".'
_ENGINE_REMEDIES = {
    "read": "Read fewer columns, or a format that decodes faster, as cache() writes one.",
    "gather": "Drop the columns that are not needed with select.",
    "arrange": "Use a smaller shuffle window, or fewer sources.",
    "batch": "Use larger batches, fewer columns, or a cheaper collate.",
}


class Diagnosis(NamedTuple):
    step: str | None
    advice: str
    wants_lanes: bool = False


class Setting(NamedTuple):
    node: Node
    world_size: int
    lanes: int
    threads: bool


def diagnose(
    setting: Setting, work: Mapping[str, Work], waited: float, elapsed: float
) -> Diagnosis:
    if not work or waited <= _TOLERATED_WAIT * elapsed:
        return Diagnosis(None, "The loader keeps up.")
    if sum(each.seconds for each in work.values()) < _IDLE_BELOW * waited:
        advice = "Raise memory= to read further ahead, or keep downloads with read(cache=...)."
        return Diagnosis("storage", f"The bottleneck is storage: the workers are idle. {advice}")

    node = setting.node
    step = max(work, key=lambda name: work[name].seconds)
    chains = [each.chain for each in node.walk() if isinstance(each, Transforms)]
    chains += node.pending  # A source can bring a transform of its own.
    transform = next((each for chain in chains for each in chain if each.label == step), None)
    if transform is None:
        shared = step == "arrange" or (step != "batch" and not node.counted)
    else:
        shared = not any(transform in chain for chain in node.pending)

    wants_lanes = shared and setting.lanes < setting.world_size
    if wants_lanes:
        remedy = (
            f"Each of the {setting.world_size} ranks runs it for the rows of the others too. Run "
            "it once with cache(), or divide it with lanes= if the pipeline is endless."
        )
    elif transform is None:
        remedy = _ENGINE_REMEDIES.get(step, _MORE_CPUS)
    elif setting.threads and isinstance(transform, RowFunction | BatchFunction):
        remedy = 'Python code runs on one thread at a time: pass executor="processes".'
    else:
        remedy = _MORE_CPUS
    return Diagnosis(step, f"The bottleneck is {step}. {remedy}", wants_lanes)
